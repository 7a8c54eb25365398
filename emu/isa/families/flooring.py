"""Family W4 (RDNA4): small groups of products are rounded down and summed, and two such sums are added to c."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

import pydantic

from emu.dtypes.formats import F32, Format
from emu.errors import InputError
from emu.host.jitable import jitable
from emu.host.lanes import Lanes
from emu.host.routine import Routine
from emu.isa.families.complementing import C_GUARD_BITS
from emu.isa.families.rounding_down import BELOW_EVERY_PRODUCT, shifted_down
from emu.isa.families.shared.floats import FloatUnit
from emu.isa.families.shared.nans import NEGATIVE_NAN, RDNA_NAN, rdna_special
from emu.isa.formulas import power_of_two
from emu.isa.gemm.aligned import EVERY_TERM_COUNTS, PRODUCT_BITS, AlignedTile
from emu.isa.gemm.blocks import Accumulator, Block, leading_exponent, nearest, rounded_down, two_to
from emu.isa.gemm.packing import FLAG_BITS
from emu.isa.gemm.tile import exponent_of
from emu.isa.traits import ErrorRate, GeneralStep, Geometry, Packing, Parameters, Reading, Tiling
from emu.isa.units import NARROW_FLOATS, ONE_GROUP, TWO_GROUPS, WAVE32, WAVE64, AlignmentBits

_LONGEST_GROUP = 8
_MOST_GROUPS = 8
_BELOW_EVERY_C = -100  # In a tile, the top of a group of zeros.
_REACH = 36  # Two products then lie at most 144 binades apart, and float32 has 149 below 1.


class Flooring(FloatUnit):
    letter = "W4"
    operand_types = NARROW_FLOATS
    accumulator_types = (F32,)
    block_multiple = 1
    reading = Reading()
    zero_block_changes_c = False
    probe_order = 9
    nan_code = None

    alignment_bits: AlignmentBits
    group_order: Annotated[tuple[pydantic.StrictInt, ...], pydantic.Field(min_length=1, max_length=_MOST_GROUPS)]

    @pydantic.model_validator(mode="after")
    def _has_whole_groups(self) -> Self:
        count = len(self.group_order)
        if sorted(self.group_order) != list(range(count)) or count not in (1, 2, 4, 8):
            raise InputError("group_order must number 1, 2, 4 or 8 groups from 0, each once")
        if not self.with_block_length({"group_order": self.group_order}, self.block_length):
            raise InputError(f"block_length must give {count} equal groups of at most {_LONGEST_GROUP} products")
        return self

    @property
    def group_length(self) -> int:
        return self.block_length // len(self.group_order)

    def tiling(self, a: Format, b: Format) -> Tiling | None:
        fits_int32 = (2 * self.group_length + 2) << (self.alignment_bits + PRODUCT_BITS) < 1 << 31
        return Tiling(_tile, Packing("aligned", window=EVERY_TERM_COUNTS, reach=_REACH)) if fits_int32 else None

    def general_step(self) -> GeneralStep:
        invalid = RDNA_NAN if all(form.bits <= 8 for form in self.a + self.b) else NEGATIVE_NAN
        return GeneralStep(_step, (self.alignment_bits, invalid, len(self.group_order), *self.group_order))

    def error_rate(self) -> ErrorRate:
        cut, steps = 2.0**-self.alignment_bits, max(len(self.group_order) // 2, 1)
        # A step cuts two sums and c, and rounds.
        return ErrorRate(cut, steps * (3 * cut + F32.unit_roundoff), F32.lowest_exponent)

    @classmethod
    def guesses(cls, operand: Format, accumulate: Format) -> Iterator[Parameters]:
        for order in (ONE_GROUP, TWO_GROUPS, WAVE32, WAVE64):
            for length in range(len(order), len(order) * _LONGEST_GROUP + 1, len(order)):
                for bits in range(28, 20, -1):
                    yield {"block_length": length, "alignment_bits": bits, "group_order": order}

    @classmethod
    def with_block_length(cls, guess: Parameters, length: int) -> Parameters | None:
        group, rest = divmod(length, len(guess["group_order"]))
        return guess | {"block_length": length} if 0 < group <= _LONGEST_GROUP and not rest else None


@jitable
def _step(block: Block, c: float, accumulator: Accumulator, parameters: Any) -> float:
    bits, invalid, groups = parameters[0], parameters[1], parameters[2]
    length = block.length // groups
    for first in range(0, groups, 2):
        starts = parameters[3 + first] * length, parameters[3 + min(first + 1, groups - 1)] * length
        special = rdna_special(block, starts, length, c, invalid)
        c = special if special != 0 else _added(block, starts, length, c, accumulator, bits)
    return c


@jitable
def _added(block: Block, starts: tuple[int, int], length: int, c: float, accumulator: Accumulator, bits: int) -> float:
    """The groups at these two starts, and c. If the starts are equal, there is one group."""
    first, first_top = _group(block, starts[0], length, bits)
    second, second_top = _group(block, starts[1], length * (starts[1] != starts[0]), bits)
    c_top = max(leading_exponent(c), accumulator.lowest_exponent) - C_GUARD_BITS
    last_place = max(first_top, second_top, c_top) - bits
    if abs(c) < two_to(last_place) and last_place > accumulator.lowest_exponent:
        c = 0.0
    total = rounded_down(first, last_place) + rounded_down(second, last_place) + rounded_down(c, last_place)
    return nearest(total, accumulator) + 0.0


@jitable
def _group(block: Block, start: int, length: int, bits: int) -> tuple[float, int]:
    """Its sum, and its greatest exponent."""
    top, total = BELOW_EVERY_PRODUCT, 0.0
    for k in range(start, start + length):
        top = max(top, block.exponents[k])
    for k in range(start, start + length):
        total += rounded_down(block.products[k], top - bits)
    return total, top


def _tile(routine: Routine, unit: Flooring, geometry: Geometry) -> None:
    """A product that underflowed as it was scaled would not round down, so the tile takes a narrower range."""
    tile, length = AlignedTile(routine, unit, geometry), unit.group_length

    def group(k: Lanes) -> list[tuple[Lanes, Lanes]]:
        """Its sum in units of 2^(top - bits), and top."""
        tops = tile.unpacked(tile.greatest_exponents(k, range(1), range(length), _BELOW_EVERY_C << FLAG_BITS))
        scales, totals = [power_of_two(tile.bits - top) for top in tops], [top.like(0) for top in tops]
        for offset in range(length):
            terms = zip(totals, tile.products(k + offset), scales, strict=True)
            totals = [total + (product * scale).floor().to("i32") for total, product, scale in terms]
        return list(zip(totals, tops, strict=True))

    def added(c: Lanes, *groups: tuple[Lanes, Lanes]) -> Lanes:
        top = exponent_of(c) - C_GUARD_BITS
        for _, own in groups:
            top = top.at_least(own)
        scaled = c * power_of_two(tile.bits - top)
        total = (abs(scaled) < 1).select(0, scaled.floor()).to("i32")
        for part, own in groups:
            total = total + shifted_down(part, top - own)
        return total.to("f32") * power_of_two(top - tile.bits)

    def block(k: Lanes, sums: list[Lanes]) -> list[Lanes]:
        for first in range(0, len(unit.group_order), 2):
            groups = [group(k + number * length) for number in unit.group_order[first : first + 2]]
            sums = [added(*terms) for terms in zip(sums, *groups, strict=True)]
        return sums

    tile.emit(block)
