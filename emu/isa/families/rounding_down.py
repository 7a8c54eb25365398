"""Family R (CDNA3): the products are cut toward zero and summed, and that sum and c are rounded down to be added."""

import math
from collections.abc import Iterator
from typing import Any

from emu.dtypes.formats import F32, Format
from emu.host.jitable import jitable
from emu.host.lanes import Lanes
from emu.host.routine import Routine
from emu.isa.families.shared.floats import FloatUnit
from emu.isa.families.shared.nans import NEGATIVE_NAN
from emu.isa.formulas import power_of_two
from emu.isa.gemm import wide
from emu.isa.gemm.aligned import NO_SAY, PRODUCT_BITS, AlignedTile
from emu.isa.gemm.blocks import EVERY_PRODUCT, Accumulator, Block, cut_sum, leading_exponent, nearest, rounded_down
from emu.isa.gemm.tile import exponent_of
from emu.isa.traits import ErrorRate, GeneralStep, Geometry, Packing, Parameters, Reading, Tiling
from emu.isa.units import MAX_ALIGNMENT_BITS, NARROW_FLOATS, AlignmentBits

BELOW_EVERY_PRODUCT = -400  # The greatest exponent of a block of zeros.
_SUM_BITS = 32  # The adder's width.
_TO_OVERFLOW = 1024 - 128  # Raised by this many binades, a product overflows float64 if it would float32.


class RoundingDown(FloatUnit):
    letter = "R"
    operand_types = NARROW_FLOATS
    accumulator_types = (F32,)
    block_multiple = 1
    reading = Reading()
    zero_block_changes_c = True  # A sum that underflowed to -0 becomes +0.
    probe_order = 5
    nan_code = NEGATIVE_NAN

    alignment_bits: AlignmentBits

    def tiling(self, a: Format, b: Format) -> Tiling | None:
        window = self.alignment_bits + PRODUCT_BITS
        fits_int32 = self.block_length << window <= 1 << 31
        return Tiling(_tile, Packing("aligned", window=window), _wide_tile) if fits_int32 else None

    def general_step(self) -> GeneralStep:
        return GeneralStep(_step, (self.alignment_bits,))

    def error_rate(self) -> ErrorRate:
        cut = 2.0**-self.alignment_bits
        # A block cuts c and, in R2, two sums. It rounds down twice in the adder, and then to nearest.
        return ErrorRate(cut, 3 * cut + 2.0**-30 + F32.unit_roundoff, F32.lowest_exponent)

    @classmethod
    def guesses(cls, operand: Format, accumulate: Format) -> Iterator[Parameters]:
        return ({"alignment_bits": bits} for bits in range(MAX_ALIGNMENT_BITS, 0, -1))


@jitable
def _step(block: Block, c: float, accumulator: Accumulator, parameters: Any) -> float:
    bits, special = parameters[0], non_finite_sum(block, c)
    if special != 0:
        return special
    products, products_top = cut_sum(block, EVERY_PRODUCT, BELOW_EVERY_PRODUCT, bits)
    return add_rounding_down(products, products_top, c, accumulator, bits)


@jitable
def non_finite_sum(block: Block, c: float) -> float:
    """The block's NaN or infinity, or 0 if it has neither. A product beyond float32's range is an infinity."""
    special = 0.0 if math.isfinite(c) else c
    for index in range(block.length):
        if not abs(block.products[index]) < 2.0**128:
            special += block.products[index] * math.inf
    return special


@jitable
def add_rounding_down(products: float, products_top: int, c: float, accumulator: Accumulator, bits: int) -> float:
    top = max(products_top, leading_exponent(c), accumulator.lowest_exponent)
    total = rounded_down(products, top - _SUM_BITS) + rounded_down(c, top - bits) + 0.0
    last_place = max(leading_exponent(total), accumulator.lowest_exponent) - (_SUM_BITS - 1)
    return nearest(rounded_down(total, last_place), accumulator)


def _tile(routine: Routine, unit: RoundingDown, geometry: Geometry) -> None:
    tile = RoundingDownTile(routine, unit, geometry)

    def block(k: Lanes, sums: list[Lanes]) -> list[Lanes]:
        products = tile.sums_of_products(k, range(unit.block_length))
        return [tile.add_rounding_down(total, top, c) for (total, top), c in zip(products, sums, strict=True)]

    tile.emit(block)


def _wide_tile(routine: Routine, unit: RoundingDown, geometry: Geometry) -> None:
    tile, bits = wide.WideTile(routine, geometry, unit.block_length), unit.alignment_bits

    def floored(x: Lanes, last_place: Lanes) -> Lanes:
        return (x * wide.reciprocal(last_place)).floor() * last_place

    def added(products: Lanes, products_top: Lanes, c: Lanes) -> Lanes:
        of_products, of_c = wide.two_to(products_top), wide.binade(c, F32)
        top = (of_products > of_c).select(of_products, of_c)
        total = floored(products * of_products * 2.0**-bits, top * 2.0**-_SUM_BITS) + floored(c, top * 2.0**-bits) + 0.0
        return floored(total, wide.binade(total, F32) * 2.0 ** (1 - _SUM_BITS))

    def block(k: Lanes, sums: list[Lanes]) -> list[Lanes]:
        # With a greater top, a product is infinite.
        tops = [top.at_most(F32.highest_exponent) for top in tile.tops(k, BELOW_EVERY_PRODUCT)]
        totals = tile.cut_sums(k, [wide.two_to(bits - _TO_OVERFLOW - top) for top in tops], 2.0**_TO_OVERFLOW)
        return [added(*terms) for terms in zip(totals, tops, sums, strict=True)]

    tile.emit(block)


class RoundingDownTile(AlignedTile):
    def sums_of_products(self, k: Lanes, starts: range) -> list[tuple[Lanes, Lanes]]:
        """For the products at k + start: their cut sum, in units of 2^(top - bits), and top."""
        tops = self.unpacked(self.greatest_exponents(k, starts, (0,), NO_SAY))
        [totals] = self.cut_sums(k, starts, (0,), tops)
        return list(zip(totals, tops, strict=True))

    def add_rounding_down(self, products: Lanes, products_top: Lanes, c: Lanes) -> Lanes:
        """The sum is formed in units of 2^(top - bits)."""
        c_exponent = exponent_of(c)
        top = products_top.at_least(c_exponent)
        c = self.kept(c, c_exponent, top)
        # However far below the window c lies, it must keep its sign to be rounded down.
        scale = power_of_two((self.bits - top.at_most(c_exponent + self.bits + 2)).at_most(127))
        cut_c = (c * scale).floor()
        if self.bits == _SUM_BITS - 8 and self.unit.block_length <= 16:
            total = _sum_in_two_parts(products, top - products_top, cut_c.to("i32"))
        else:
            last_place = (products_top - self.bits).at_least(top - _SUM_BITS)
            cut_products = shifted_down(products, last_place - (products_top - self.bits))
            wide = cut_products.to("f64") * power_of_two(last_place - top + self.bits).to("f64") + cut_c.to("f64")
            total = _rounded_down_to_sum_bits(wide).to("f32")
        result: Lanes = total * power_of_two(top - self.bits)
        return result

    def kept(self, c: Lanes, c_exponent: Lanes, top: Lanes) -> Lanes:
        """What the adder gets of c."""
        return c


def shifted_down(x: Lanes, count: Lanes) -> Lanes:
    """x / 2^count, rounded down. The count is limited because a shift by 32 or more is undefined."""
    return x >> count.at_most(31)


def _sum_in_two_parts(products: Lanes, shift: Lanes, c: Lanes) -> Lanes:
    """products / 2^shift + c, as an adder with 8 bits below the point gives it. It is quicker than float64."""
    whole = shifted_down(products, shift) + c
    fraction = (shifted_down(products, (shift - 8).at_least(0)) << (8 - shift).at_least(0)) & 0xFF
    # The adder keeps 32 bits, so a sum from 2^24 on loses its fraction's last bit, and one from 2^25 on two bits.
    excess = (whole ^ (whole >> 31)) >> 24
    fraction = fraction & ~(excess | excess >> 1).at_most(3)
    # float32 holds both parts, so the addition is the one rounding.
    high, low = whole & ~0xFF, (whole & 0xFF) << 8 | fraction
    return low.to("f32").multiply_add(2.0**-8, high.to("f32"))


def _rounded_down_to_sum_bits(x: Lanes) -> Lanes:
    """Clearing a float's low bits rounds it toward zero, so a negative one's magnitude is first raised."""
    code, low_bits = x.view("i64"), (1 << (53 - _SUM_BITS)) - 1
    if_negative = (code >> 63) & low_bits
    return ((code + if_negative) & ~low_bits).view("f64")
