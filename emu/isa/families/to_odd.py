"""Family O (Arm's `bfdot`): two products, their sum, and that plus c are each rounded to odd, and flushed."""

import math
from collections.abc import Iterator
from typing import Any, Self

import pydantic

from emu.dtypes.formats import BF16, F32, Format
from emu.errors import InputError
from emu.host.jitable import jitable
from emu.host.routine import Routine
from emu.isa.families.shared.floats import FloatUnit
from emu.isa.formulas import plus_to_odd
from emu.isa.gemm.blocks import Accumulator, Block, leading_exponent, rounded, sum_to_odd, two_to, without_subnormals
from emu.isa.gemm.tile import RangedTile
from emu.isa.traits import ErrorRate, GeneralStep, Geometry, Packing, Parameters, Reading, Tiling
from emu.isa.units import Length


class ToOdd(FloatUnit):
    letter = "O"
    operand_types = (BF16,)
    accumulator_types = (F32,)
    block_multiple = 2
    reading = Reading(flushes_as_float32=True)
    zero_block_changes_c = True  # -0 becomes +0.
    probe_order = 11
    nan_code = 0x7FC00000

    instruction_length: Length

    @pydantic.model_validator(mode="after")
    def _takes_pairs(self) -> Self:
        if self.block_length != 2 or self.instruction_length % 2:
            raise InputError("family O needs a block_length of 2, and an even instruction_length")
        return self

    def tiling(self, a: Format, b: Format) -> Tiling:
        return Tiling(_tile, Packing("ranged"))

    def general_step(self) -> GeneralStep:
        return GeneralStep(_step)

    def error_rate(self) -> ErrorRate:
        # Rounding to odd errs by a whole last place. A flush costs as much as a rounding 26 binades higher.
        return ErrorRate(F32.unit_roundoff, 4 * F32.unit_roundoff, F32.lowest_exponent + 26)

    @classmethod
    def guesses(cls, operand: Format, accumulate: Format) -> Iterator[Parameters]:
        yield {"block_length": 2, "instruction_length": 2}

    @classmethod
    def with_block_length(cls, guess: Parameters, length: int) -> Parameters | None:
        return guess if length == 2 else None

    @classmethod
    def completions(cls, guess: Parameters) -> list[Parameters]:
        return [guess | {"instruction_length": length} for length in (2, 4)]


@jitable
def _step(block: Block, c: float, accumulator: Accumulator, parameters: Any) -> float:
    pair = sum_to_odd(_to_odd(block.products[0], accumulator), _to_odd(block.products[1], accumulator))
    return _to_odd(sum_to_odd(_to_odd(pair, accumulator), without_subnormals(c, accumulator)), accumulator)


@jitable
def _to_odd(x: float, accumulator: Accumulator) -> float:
    x = without_subnormals(x, accumulator)
    bits = accumulator.fraction_bits
    even = rounded(x, accumulator, bits - 1, 1)
    if even == x or not math.isfinite(even):
        return even
    return even + math.copysign(two_to(leading_exponent(x) - bits), x)


def _tile(routine: Routine, unit: ToOdd, geometry: Geometry) -> None:
    tile = RangedTile(routine, geometry)
    with tile.blocks(2) as k:
        for total, first, second in zip(tile.sums, tile.products(k), tile.products(k + 1), strict=True):
            total.set(plus_to_odd(plus_to_odd(first, second), total.get()))
    tile.store()
