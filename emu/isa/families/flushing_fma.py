"""Family X (x86's `vdpbf16ps`): two fused multiply-adds, the odd k first. Each flushes subnormals."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from emu.dtypes.formats import BF16, F32, Format
from emu.host.jitable import jitable
from emu.host.routine import Routine
from emu.isa.families.shared.floats import FloatUnit
from emu.isa.families.shared.nans import NEGATIVE_NAN, nan_with
from emu.isa.gemm.blocks import Accumulator, Block, flushed, is_invalid, sum_to_odd, without_subnormals
from emu.isa.gemm.tile import RangedTile
from emu.isa.traits import ErrorRate, GeneralStep, Geometry, Packing, Parameters, Reading, Tiling


class FlushingFma(FloatUnit):
    letter = "X"
    operand_types = (BF16,)
    accumulator_types = (F32,)
    block_multiple = 1
    reading = Reading(flushes_as_float32=True)
    zero_block_changes_c = True  # -0 becomes +0.
    probe_order = 10
    nan_code = None

    block_length: Literal[2]

    def tiling(self, a: Format, b: Format) -> Tiling:
        return Tiling(_tile, Packing("ranged"))

    def general_step(self) -> GeneralStep:
        return GeneralStep(_step)

    def error_rate(self) -> ErrorRate:
        # Each step may flush, which costs as much as a rounding 26 binades higher.
        return ErrorRate(0, 2 * F32.unit_roundoff, F32.lowest_exponent + 26)

    def cpu_instruction(self) -> str:
        return "vdpbf16ps"

    @classmethod
    def guesses(cls, operand: Format, accumulate: Format) -> Iterator[Parameters]:
        yield {"block_length": 2}

    @classmethod
    def with_block_length(cls, guess: Parameters, length: int) -> Parameters | None:
        return guess if length == 2 else None


@jitable
def _step(block: Block, c: float, accumulator: Accumulator, parameters: Any) -> float:
    c = without_subnormals(c, accumulator)
    for k in (1, 0):
        product = block.products[k]
        if math.isnan(product) and not is_invalid(product):
            c = product
        elif not math.isnan(c):
            total = sum_to_odd(product, c)
            c = nan_with(NEGATIVE_NAN) if math.isnan(total) else flushed(total, accumulator)
    return c


def _tile(routine: Routine, unit: FlushingFma, geometry: Geometry) -> None:
    tile = RangedTile(routine, geometry)
    with tile.blocks(2) as k:
        for offset in (1, 0):
            for total, (a, b) in zip(tile.sums, tile.operands(k + offset), strict=True):
                total.set(a.multiply_add(b, total.get()))
    tile.store()
