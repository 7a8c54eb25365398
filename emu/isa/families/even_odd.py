"""Family R2 (CDNA3's fp8): R, but even and odd k are cut and summed apart, and a c far below the window is dropped."""

from typing import Any

from emu.dtypes.formats import Format
from emu.host.jitable import jitable
from emu.host.lanes import Lanes
from emu.host.routine import Routine
from emu.isa.families.rounding_down import (
    BELOW_EVERY_PRODUCT,
    RoundingDown,
    RoundingDownTile,
    add_rounding_down,
    non_finite_sum,
    shifted_down,
)
from emu.isa.gemm.blocks import Accumulator, Block, Selection, cut_sum, leading_exponent, rounded_down
from emu.isa.traits import GeneralStep, Geometry, Tiling

_EVEN, _ODD = Selection(mask=1, wanted=0), Selection(mask=1, wanted=1)


class EvenOdd(RoundingDown):
    letter = "R2"
    block_multiple = 2
    probe_order = 6

    def tiling(self, a: Format, b: Format) -> Tiling | None:
        plain = super().tiling(a, b)
        return plain._replace(build=_tile, wide=None) if plain else None

    def general_step(self) -> GeneralStep:
        return GeneralStep(_step, (self.alignment_bits,))


@jitable
def _step(block: Block, c: float, accumulator: Accumulator, parameters: Any) -> float:
    bits, special = parameters[0], non_finite_sum(block, c)
    if special != 0:
        return special
    even, even_top = cut_sum(block, _EVEN, BELOW_EVERY_PRODUCT, bits)
    odd, odd_top = cut_sum(block, _ODD, BELOW_EVERY_PRODUCT, bits)
    top = max(even_top, odd_top)
    products = rounded_down(even, top - bits) + rounded_down(odd, top - bits)
    if max(leading_exponent(c), accumulator.lowest_exponent) < top - bits - 1:
        c = 0.0
    return add_rounding_down(products, top, c, accumulator, bits)


def _tile(routine: Routine, unit: EvenOdd, geometry: Geometry) -> None:
    tile = _EvenOddTile(routine, unit, geometry)
    tile.emit(tile.block)


class _EvenOddTile(RoundingDownTile):
    def block(self, k: Lanes, sums: list[Lanes]) -> list[Lanes]:
        evens, odds = (self.sums_of_products(k, range(first, self.unit.block_length, 2)) for first in (0, 1))
        results = []
        for (even, even_top), (odd, odd_top), c in zip(evens, odds, sums, strict=True):
            top = even_top.at_least(odd_top)
            products = shifted_down(even, top - even_top) + shifted_down(odd, top - odd_top)
            results.append(self.add_rounding_down(products, top, c))
        return results

    def kept(self, c: Lanes, c_exponent: Lanes, top: Lanes) -> Lanes:
        return (c_exponent < top - self.bits - 1).select(0, c)
