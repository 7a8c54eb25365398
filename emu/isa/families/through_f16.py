"""Family H (fp8 `mma` on Hopper and B200), which the compiler turns into two float16 instructions and an addition.

T sums the products whose k mod 4 is 0 or 1 from +0, and then the others onto that. c joins last, by an IEEE addition.
"""

from typing import Any

from emu.dtypes.formats import F16, F32, Format
from emu.host.jitable import jitable
from emu.host.lanes import Lanes
from emu.host.routine import Routine
from emu.isa.families.truncating import Truncating, TruncatingTile, truncated_sum
from emu.isa.gemm.blocks import Accumulator, Block, Selection, nearest
from emu.isa.traits import ErrorRate, GeneralStep, Geometry, Reading, Tiling
from emu.isa.units import SMALL_FLOATS

_FIRST_TWO_OF_FOUR, _LAST_TWO_OF_FOUR = Selection(mask=2, wanted=0), Selection(mask=2, wanted=2)


class ThroughF16(Truncating):
    letter = "H"
    operand_types = SMALL_FLOATS
    block_multiple = 4
    reading = Reading(widens_to=F16)
    probe_order = 7

    def tiling(self, a: Format, b: Format) -> Tiling | None:
        plain = super().tiling(a, b)
        return plain._replace(build=_tile, wide=None) if plain else None

    def general_step(self) -> GeneralStep:
        return GeneralStep(_step, self.step_parameters)

    def error_rate(self) -> ErrorRate:
        plain = super().error_rate()
        # A block cuts the first half's sum, rounds each half, and rounds once more as it adds c.
        return plain._replace(block=plain.product + 2 * self.result_error + self.accumulate.unit_roundoff)


@jitable
def _step(block: Block, c: float, accumulator: Accumulator, parameters: Any) -> float:
    first = truncated_sum(block, _FIRST_TWO_OF_FOUR, 0.0, accumulator, parameters)
    both = truncated_sum(block, _LAST_TWO_OF_FOUR, first, accumulator, parameters)
    return nearest(both + c, accumulator)


def _tile(routine: Routine, unit: ThroughF16, geometry: Geometry) -> None:
    tile, fours = TruncatingTile(routine, unit, geometry), range(0, unit.block_length, 4)

    def block(k: Lanes, sums: list[Lanes]) -> list[Lanes]:
        first = tile.truncated_sum(k, fours, (0, 1), [c.like(0) for c in sums])
        both = tile.truncated_sum(k, fours, (2, 3), first)
        results = [products + c for products, c in zip(both, sums, strict=True)]
        if unit.accumulate == F32:
            return results
        return tile.to_nearest([result.to("f64") for result in results], unit.accumulate.fraction_bits)

    tile.emit(block)
