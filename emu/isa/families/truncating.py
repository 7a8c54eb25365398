"""Family T (NVIDIA): the products and c are cut toward zero below the greatest exponent, added, and rounded once."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pydantic

from emu.dtypes.formats import F16, F32, Format
from emu.errors import InputError
from emu.host.jitable import jitable
from emu.host.lanes import Lanes
from emu.host.routine import Routine
from emu.isa.families.shared.floats import FloatUnit
from emu.isa.formulas import power_of_two
from emu.isa.gemm import wide
from emu.isa.gemm.aligned import NO_SAY, PRODUCT_BITS, AlignedTile
from emu.isa.gemm.blocks import (
    EVERY_PRODUCT,
    Accumulator,
    Block,
    Selection,
    cut_sum,
    is_selected,
    leading_exponent,
    rounded,
    two_to,
)
from emu.isa.gemm.packing import FLAG_BITS
from emu.isa.gemm.tile import SUM_RANGE, exponent_of
from emu.isa.traits import ErrorRate, GeneralStep, Geometry, Packing, Parameters, Reading, Tiling
from emu.isa.units import MAX_ALIGNMENT_BITS, NARROW_FLOATS, AlignmentBits

LOWEST_FLOOR = -300


class Truncating(FloatUnit):
    letter = "T"
    operand_types = NARROW_FLOATS
    accumulator_types: ClassVar[tuple[Format, ...]] = (F32, F16)
    block_multiple = 1
    reading = Reading()
    zero_block_changes_c = False  # For the units that NVIDIA has made, whose results fit their own windows.
    probe_order: ClassVar[int | None] = 4

    alignment_bits: AlignmentBits
    exponent_floor: Annotated[pydantic.StrictInt, pydantic.Field(ge=LOWEST_FLOOR, le=0)]
    result_bits: Annotated[pydantic.StrictInt, pydantic.Field(ge=1)]
    rounding: Literal["toward_zero", "nearest_even"]

    @pydantic.model_validator(mode="after")
    def _result_fits_the_accumulator(self) -> Self:
        most = self.accumulate.fraction_bits
        if self.result_bits > most:
            raise InputError(f"result_bits is {self.result_bits}, but {self.accumulate} has only {most} fraction bits")
        return self

    def tiling(self, a: Format, b: Format) -> Tiling | None:
        packing = Packing("aligned", window=self.alignment_bits + PRODUCT_BITS)
        return Tiling(_tile, packing, _wide_tile) if self.fits_a_tile else None

    def general_step(self) -> GeneralStep:
        return GeneralStep(_step, self.step_parameters)

    def error_rate(self) -> ErrorRate:
        cut = 2.0**-self.alignment_bits
        lowest = max(self.accumulate.lowest_exponent, self.exponent_floor)
        # A block cuts c too, and rounds its sum.
        return ErrorRate(cut, cut + self.result_error, lowest, cuts_toward_zero=True)

    @property
    def fits_a_tile(self) -> bool:
        """A tile holds each cut term in an int32, and rounds toward zero only into float32."""
        return self.alignment_bits <= 28 and (self.accumulate == F32 or self.rounding == "nearest_even")

    @property
    def step_parameters(self) -> tuple[int, ...]:
        """As `truncated_sum` reads them."""
        return self.alignment_bits, self.exponent_floor, self.result_bits, self.rounding == "toward_zero"

    @property
    def result_error(self) -> float:
        """Of rounding a block's sum, relative to its binade."""
        last_place = 2.0**-self.result_bits
        return last_place / 2 if self.rounding == "nearest_even" else last_place

    @classmethod
    def guesses(cls, operand: Format, accumulate: Format) -> Iterator[Parameters]:
        alignments, widths = range(MAX_ALIGNMENT_BITS, 0, -1), range(accumulate.fraction_bits, 0, -1)
        for bits, width, rounding in itertools.product(alignments, widths, ("toward_zero", "nearest_even")):
            yield {"alignment_bits": bits, "exponent_floor": LOWEST_FLOOR, "result_bits": width, "rounding": rounding}

    @classmethod
    def completions(cls, guess: Parameters) -> list[Parameters]:
        return [guess | {"exponent_floor": floor} for floor in range(LOWEST_FLOOR, 1)]


@jitable
def _step(block: Block, c: float, accumulator: Accumulator, parameters: Any) -> float:
    return truncated_sum(block, EVERY_PRODUCT, c, accumulator, parameters)


@jitable
def truncated_sum(block: Block, selection: Selection, c: float, accumulator: Accumulator, parameters: Any) -> float:
    """The selected products and c, added as this family adds them."""
    bits, floor, result_bits, toward_zero = parameters[0], parameters[1], parameters[2], parameters[3]
    special = 0.0 if math.isfinite(c) else c
    for index in range(block.length):
        if is_selected(index, selection) and not math.isfinite(block.products[index]):
            special += block.products[index]
    if special != 0:
        return special
    if c != 0:
        floor = max(floor, leading_exponent(c), accumulator.lowest_exponent)
    total, top = cut_sum(block, selection, floor, bits)
    total += np.trunc(c * two_to(bits - top)) * two_to(top - bits)
    return rounded(total, accumulator, result_bits, toward_zero) + 0.0  # Adding +0 makes every zero +0.


def _tile(routine: Routine, unit: Truncating, geometry: Geometry) -> None:
    tile = TruncatingTile(routine, unit, geometry)
    tile.emit(lambda k, sums: tile.truncated_sum(k, range(unit.block_length), (0,), sums))


def _wide_tile(routine: Routine, unit: Truncating, geometry: Geometry) -> None:
    tile, form, bits = wide.WideTile(routine, geometry, unit.block_length), unit.accumulate, unit.alignment_bits

    def rounded_sum(total: Lanes) -> Lanes:
        last_place = wide.binade(total, form) * 2.0**-unit.result_bits
        steps, shifter = total * wide.reciprocal(last_place), 1.5 * 2.0**52
        result = (steps.trunc() + 0.0 if unit.rounding == "toward_zero" else steps + shifter - shifter) * last_place
        if form == F32:  # Its conversion makes the infinities.
            return result
        return (abs(result) > form.largest).select(result * math.inf, result)

    def block(k: Lanes, sums: list[Lanes]) -> list[Lanes]:
        tops = []
        for top, c in zip(tile.tops(k, unit.exponent_floor), (total.get() for total in tile.sums), strict=True):
            tops.append(c.equals(0).select(top, top.at_least(exponent_of(c).at_least(form.lowest_exponent))))
        scales = [wide.two_to(bits - top) for top in tops]
        terms = zip(tile.cut_sums(k, scales), sums, scales, strict=True)
        return [rounded_sum((total + (c * scale).trunc()) * wide.reciprocal(scale)) for total, c, scale in terms]

    tile.emit(block)


class TruncatingTile(AlignedTile):
    unit: Truncating

    def tops(self, k: Lanes, starts: range, offsets: Sequence[int], sums: list[Lanes]) -> list[Lanes]:
        """E: the greatest exponent of the products at k + start + offset and of c, but at least the floor."""
        floor = max(self.unit.exponent_floor << FLAG_BITS, NO_SAY)
        greatest = self.greatest_exponents(k, starts, offsets, floor)
        return self.unpacked([top.at_least(self._packed_exponent(c)) for top, c in zip(greatest, sums, strict=True)])

    def truncated_sum(self, k: Lanes, starts: range, offsets: Sequence[int], sums: list[Lanes]) -> list[Lanes]:
        """The products at k + start + offset, and c, added as this family adds them."""
        tops = self.tops(k, starts, offsets, sums)
        cut_c = [(c * power_of_two(self.bits - top)).to("i32") for c, top in zip(sums, tops, strict=True)]
        parts = self.cut_sums(k, starts, offsets, tops)
        last_places, result_bits = [power_of_two(top - self.bits) for top in tops], self.unit.result_bits

        # A product is below 4 x 2^E, and c below 2 x 2^E. That tells which types hold their sum exactly.
        bound = (4 * len(starts) * len(offsets) + 2) << self.bits
        if self.unit.rounding == "toward_zero" and bound > 1 << 24 and len(parts) == 1:
            totals = self._in_int32(parts[0], cut_c, may_wrap=bound > 1 << 31)
            return [toward_zero(x, result_bits) * place for x, place in zip(totals, last_places, strict=True)]
        if bound <= 1 << 31:
            parts = [[products + c for products, c in zip(parts[0], cut_c, strict=True)]]
        else:
            parts.append(cut_c)
        kind = "f32" if bound <= 1 << 24 else "f64"
        totals = [sum((part.to(kind) for part in rest), first.to(kind)) for first, *rest in zip(*parts, strict=True)]

        scaled_totals = list(zip(totals, last_places, strict=True))
        if self.unit.rounding == "toward_zero":
            return [toward_zero(total, result_bits).to("f32") * last_place for total, last_place in scaled_totals]
        exact = [total.to("f64") * last_place.to("f64") for total, last_place in scaled_totals]
        return self.to_nearest(exact, result_bits)

    def _in_int32(self, products: list[Lanes], cut_c: list[Lanes], may_wrap: bool) -> list[Lanes]:
        """Their sums, as float32 rounded toward zero. One so near to 2^31 that it may have wrapped is given up."""
        results = []
        for flags, part, c in zip(self.flags, products, cut_c, strict=True):
            total = part + c
            magnitude = abs(total).view("u32")
            if may_wrap:
                flags.set(flags.get() | ((magnitude + (2 << self.bits)) >> 31).view("i32"))
            # With the bit cleared that follows the first 24, the conversion rounds down.
            cut = (magnitude & ~(magnitude >> 24)).view("i32").to("f32")
            results.append((cut.view("i32") | (total & -(2**31))).view("f32"))
        return results

    def to_nearest(self, values: list[Lanes], fraction_bits: int) -> list[Lanes]:
        """float64 values, rounded within the accumulator's range. An overflow is left to the general loop."""
        form, results = self.unit.accumulate, []
        for flags, x in zip(self.flags, values, strict=True):
            exponent_field = x.view("u64") & (0x7FF << 52)
            binade = exponent_field.view("f64").at_least(2.0**form.lowest_exponent)
            # The last place of x + shifter is that of the result, so the addition rounds. It also makes any zero +0.
            shifter = binade * (1.5 * 2.0 ** (52 - fraction_bits))
            result = ((x + shifter) - shifter).to("f32")
            flags.set(flags.get() | (abs(result) > form.largest).to("i32"))
            results.append(result)
        return results

    def _packed_exponent(self, c: Lanes) -> Lanes:
        """c's exponent in the accumulator's own encoding, shifted as the operands' are."""
        exponent = exponent_of(c)
        if self.unit.accumulate != F32:
            exponent = c.equals(0).select(-SUM_RANGE, exponent.at_least(self.unit.accumulate.lowest_exponent))
        return exponent << FLAG_BITS


def toward_zero(x: Lanes, fraction_bits: int) -> Lanes:
    """Clear all but the first `fraction_bits` of each float's fraction."""
    dropped = (23 if x.type == "f32" else 52) - fraction_bits
    return (x.view(f"i{x.width}") & -(1 << dropped)).view(x.type)
