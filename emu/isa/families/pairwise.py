"""Family P (CDNA2): float32 products, added as a tree of neighbours and then to c. Every step flushes subnormals."""

from collections.abc import Iterator
from typing import Any, Self

import pydantic

from emu.dtypes.formats import F32, Format
from emu.errors import InputError
from emu.host.jitable import jitable
from emu.host.lanes import Lanes
from emu.host.routine import Routine
from emu.isa.families.shared.floats import FloatUnit
from emu.isa.gemm.blocks import Accumulator, Block, leading_exponent, nearest
from emu.isa.gemm.tile import RangedTile
from emu.isa.traits import ErrorRate, GeneralStep, Geometry, Packing, Parameters, Reading, Tiling
from emu.isa.units import MAX_BLOCK_LENGTH, NARROW_FLOATS, Length


class Pairwise(FloatUnit):
    letter = "P"
    operand_types = NARROW_FLOATS
    accumulator_types = (F32,)
    block_multiple = 1
    reading = Reading(flushes_subnormals=True)
    zero_block_changes_c = True  # A sum that was flushed to -0 becomes +0.
    probe_order = 3

    instruction_length: Length

    @pydantic.model_validator(mode="after")
    def _is_a_whole_tree(self) -> Self:
        if self.block_length.bit_count() != 1 or self.instruction_length % self.block_length:
            raise InputError("family P needs a block_length that is a power of two and divides instruction_length")
        return self

    def tiling(self, a: Format, b: Format) -> Tiling:
        return Tiling(_tile, Packing("ranged"))

    def general_step(self) -> GeneralStep:
        return GeneralStep(_step, (self.instruction_length,))

    def error_rate(self) -> ErrorRate:
        # Each step may flush, which costs as much as a rounding 26 binades higher.
        return ErrorRate(F32.unit_roundoff, F32.unit_roundoff, F32.lowest_exponent + 26)

    @classmethod
    def guesses(cls, operand: Format, accumulate: Format) -> Iterator[Parameters]:
        yield {"instruction_length": MAX_BLOCK_LENGTH}

    @classmethod
    def with_block_length(cls, guess: Parameters, length: int) -> Parameters | None:
        return guess | {"block_length": length, "instruction_length": length} if length.bit_count() == 1 else None

    @classmethod
    def completions(cls, guess: Parameters) -> list[Parameters]:
        block = guess["block_length"]
        return [guess | {"instruction_length": length} for length in range(block, MAX_BLOCK_LENGTH + 1, block)]


@jitable
def _step(block: Block, c: float, accumulator: Accumulator, parameters: Any) -> float:
    instruction_length = parameters[0]
    if block.first_k % instruction_length == 0 and leading_exponent(c) < accumulator.lowest_exponent:
        c = 0.0
    level, count = block.scratch, block.length
    for index in range(count):
        level[index] = _flushed(block.products[index], accumulator)
    while count > 1:
        count //= 2
        for index in range(count):
            level[index] = _flushed(level[2 * index] + level[2 * index + 1], accumulator)
    return _flushed(c + level[0], accumulator)


@jitable
def _flushed(x: float, accumulator: Accumulator) -> float:
    """Rounded to nearest, with a zero of its sign in place of a subnormal."""
    x = nearest(x, accumulator)
    return x * 0.0 if leading_exponent(x) < accumulator.lowest_exponent else x


def _tile(routine: Routine, unit: Pairwise, geometry: Geometry) -> None:
    """Within the tiles' range nothing is subnormal, and a chain that starts from +0 never reaches -0."""
    tile = RangedTile(routine, geometry)

    def tree(k: Lanes, length: int) -> list[Lanes]:
        if length == 1:
            return tile.products(k)
        half = length // 2
        return [left + right for left, right in zip(tree(k, half), tree(k + half, half), strict=True)]

    for total in tile.sums:
        total.set(total.get() + 0.0)
    with tile.blocks(unit.block_length) as k:
        for total, block in zip(tile.sums, tree(k, unit.block_length), strict=True):
            total.set(total.get() + block)
    tile.store()
