"""Tiles for the families that cut each product at a distance below the block's greatest exponent: T, S, G, H and R.

A product is exact in float32. Scaled by a power of two and converted to an integer, it is cut as the hardware cuts it.
"""

from collections.abc import Sequence

from emu.dtypes.formats import F32
from emu.host.lanes import Lanes
from emu.host.routine import Routine, Variable
from emu.isa.formulas import power_of_two
from emu.isa.gemm.packing import FLAG_BITS
from emu.isa.gemm.tile import SUM_RANGE, Tile, exponent_of, give_up, outside
from emu.isa.units import GROUP_LENGTH, Unit

_NO_SAY = -SUM_RANGE << FLAG_BITS


def has_tile(unit: Unit) -> bool:
    assert unit.alignment_bits
    if unit.family in ("R", "R2"):
        return unit.block_length << (unit.alignment_bits + 2) <= 1 << 31
    if unit.family == "G":
        return unit.rounding == "toward_zero"
    return unit.alignment_bits <= 28 and (unit.accumulate == F32 or unit.rounding == "nearest_even")


def build(routine: Routine, unit: Unit) -> None:
    tile = _AlignedTile(routine, unit)
    step = {"T": tile.truncated, "S": tile.truncated, "G": tile.grouped, "H": tile.through_f16}.get(
        unit.family, tile.rounded_down
    )
    with tile.blocks(unit.block_length) as k:
        for total, result in zip(tile.sums, step(k, [total.get() for total in tile.sums]), strict=True):
            total.set(result)
    for total, flags in zip(tile.sums, tile.flags, strict=True):
        total.set(give_up(flags.get() & (1 << FLAG_BITS) - 1 > 0, total.get()))
    tile.store()


class _AlignedTile(Tile):
    def __init__(self, routine: Routine, unit: Unit) -> None:
        super().__init__(routine, "f32", "f32")
        assert unit.alignment_bits
        self.unit, self.bits = unit, unit.alignment_bits
        self.flags = [Variable(outside(total.get(), SUM_RANGE).to("i32")) for total in self.sums]

    def truncated(self, k: Lanes, sums: list[Lanes]) -> list[Lanes]:
        return self._truncated_sum(k, range(self.unit.block_length), (0,), sums)

    def grouped(self, k: Lanes, sums: list[Lanes]) -> list[Lanes]:
        """A group's products share their scales, so float32 adds them exactly."""
        length, result_bits = self.unit.block_length, self.unit.result_bits or 0
        tops = self._tops(k, range(0, length, 4), range(4), sums)
        scales = [power_of_two((self.bits - top).to("i64")) for top in tops]
        totals = [Variable((c.to("f64") * scale).trunc()) for c, scale in zip(sums, scales, strict=True)]
        with self.routine.loop(length, GROUP_LENGTH) as start:
            groups = self.variables(0, "f32")
            with self.routine.loop(GROUP_LENGTH) as offset:
                for group, (a, b) in zip(groups, self.operands(k + start + offset), strict=True):
                    group.set(a.multiply_add(b, group.get()))
            for total, group, scale in zip(totals, groups, scales, strict=True):
                total.set(total.get() + (group.get().to("f64") * scale).trunc())
        units = [power_of_two((top - self.bits).to("i64")) for top in tops]
        return [
            (_toward_zero(total.get(), result_bits) * one).to("f32") + 0.0
            for total, one in zip(totals, units, strict=True)
        ]

    def through_f16(self, k: Lanes, sums: list[Lanes]) -> list[Lanes]:
        fours = range(0, self.unit.block_length, 4)
        first = self._truncated_sum(k, fours, (0, 1), [c.like(0) for c in sums])
        second = self._truncated_sum(k, fours, (2, 3), first)
        results = [block + c for block, c in zip(second, sums, strict=True)]
        if self.unit.accumulate == F32:
            return results
        return self._to_nearest([result.to("f64") for result in results], self.unit.accumulate.fraction_bits)

    def rounded_down(self, k: Lanes, sums: list[Lanes]) -> list[Lanes]:
        count = 2 if self.unit.family == "R2" else 1
        lanes = []
        for lane in range(count):
            starts = range(lane, self.unit.block_length, count)
            tops = self._trusted(self._greatest_exponents(k, starts, (0,), _NO_SAY))
            [cut] = self._cut_sums(k, starts, (0,), tops)
            lanes.append(list(zip(cut, tops, strict=True)))
        return [self._add_rounding_down(parts, c) for c, *parts in zip(sums, *lanes, strict=True)]

    def _greatest_exponents(self, k: Lanes, starts: range, offsets: Sequence[int], floor: int) -> list[Lanes]:
        """Over the products at k + start + offset."""
        greatest = [Variable(row.like(floor)) for row in self.exponent_sums(0)]
        with self.routine.loop(starts.stop, starts.step, starts.start) as start:
            for offset in offsets:
                for top, exponent in zip(greatest, self.exponent_sums(k + start + offset), strict=True):
                    top.set(top.get().at_least(exponent))
        return self.split_rows([top.get() for top in greatest])

    def _trusted(self, packed_exponents: list[Lanes]) -> list[Lanes]:
        for flags, packed in zip(self.flags, packed_exponents, strict=True):
            flags.set(flags.get() | packed)
        return [packed >> FLAG_BITS for packed in packed_exponents]

    def _cut_sums(self, k: Lanes, starts: range, offsets: Sequence[int], tops: list[Lanes]) -> list[list[Lanes]]:
        """Sums of the cut products, in units of 2^(top - bits): as many partial sums as int32 needs."""
        scales = [power_of_two(self.bits - top) for top in tops]
        per_sum = max((1 << (29 - self.bits)) // len(offsets), 1)
        partial_sums = []
        for part in (starts[first : first + per_sum] for first in range(0, len(starts), per_sum)):
            totals = self.variables(0, "i32")
            with self.routine.loop(part.stop, part.step, part.start) as start:
                for offset in offsets:
                    for total, product, scale in zip(totals, self.products(k + start + offset), scales, strict=True):
                        total.set(total.get() + (product * scale).to("i32"))
            partial_sums.append([total.get() for total in totals])
        return partial_sums

    def _tops(self, k: Lanes, starts: range, offsets: Sequence[int], sums: list[Lanes]) -> list[Lanes]:
        floor = max((self.unit.exponent_floor or 0) << FLAG_BITS, _NO_SAY)
        greatest = self._greatest_exponents(k, starts, offsets, floor)
        return self._trusted([top.at_least(self._say_of(c)) for top, c in zip(greatest, sums, strict=True)])

    def _truncated_sum(self, k: Lanes, starts: range, offsets: Sequence[int], sums: list[Lanes]) -> list[Lanes]:
        unit = self.unit
        assert unit.result_bits
        tops = self._tops(k, starts, offsets, sums)
        cut_c = [(c * power_of_two(self.bits - top)).to("i32") for c, top in zip(sums, tops, strict=True)]
        parts = self._cut_sums(k, starts, offsets, tops)
        bound = (4 * len(starts) * len(offsets) + 2) << self.bits
        if bound <= 1 << 31:
            parts = [[products + c for products, c in zip(parts[0], cut_c, strict=True)]]
        else:
            parts.append(cut_c)
        wide = "f32" if bound <= 1 << 24 else "f64"
        totals = [sum((part.to(wide) for part in rest), first.to(wide)) for first, *rest in zip(*parts, strict=True)]
        units = [power_of_two(top - self.bits) for top in tops]
        if unit.rounding == "toward_zero":
            return [
                _toward_zero(total, unit.result_bits).to("f32") * one for total, one in zip(totals, units, strict=True)
            ]
        exact = [total.to("f64") * one.to("f64") for total, one in zip(totals, units, strict=True)]
        return self._to_nearest(exact, unit.result_bits)

    def _say_of(self, c: Lanes) -> Lanes:
        exponent = exponent_of(c)
        if self.unit.accumulate != F32:
            exponent = c.equals(0).select(-SUM_RANGE, exponent.at_least(self.unit.accumulate.lowest_exponent))
        return exponent << FLAG_BITS

    def _to_nearest(self, values: list[Lanes], fraction_bits: int) -> list[Lanes]:
        """Adding and taking away a much larger number rounds a float64, and makes any zero +0."""
        form, results = self.unit.accumulate, []
        for flags, x in zip(self.flags, values, strict=True):
            binade = (x.view("u64") & 0x7FF << 52).view("f64").at_least(2.0**form.lowest_exponent)
            shifter = binade * (1.5 * 2.0 ** (52 - fraction_bits))
            results.append(((x + shifter) - shifter).to("f32"))
            flags.set(flags.get() | (abs(results[-1]) > form.largest).to("i32"))
        return results

    def _add_rounding_down(self, lanes: list[tuple[Lanes, Lanes]], c: Lanes) -> Lanes:
        (products, products_top), *other = lanes
        for lane_sum, lane_top in other:
            both_top = products_top.at_least(lane_top)
            products = _shifted(products, both_top - products_top) + _shifted(lane_sum, both_top - lane_top)
            products_top = both_top
        c_exponent = exponent_of(c)
        top = products_top.at_least(c_exponent)
        if self.unit.family == "R2":
            c = (c_exponent < top - self.bits - 1).select(0, c)
        # However far below the window c lies, it must keep its sign to be rounded down.
        scale = power_of_two((self.bits - top.at_most(c_exponent + self.bits + 2)).at_most(127))
        cut_c = (c * scale).floor()
        last_place = (products_top - self.bits).at_least(top - 32)
        cut_products = _shifted(products, last_place - (products_top - self.bits))
        total = cut_products.to("f64") * power_of_two(last_place - top + self.bits).to("f64") + cut_c.to("f64")
        code, dropped = total.view("i64"), (1 << (52 - 31)) - 1
        cut_total = (code + (code >> 63 & dropped) & ~dropped).view("f64")
        result: Lanes = cut_total.to("f32") * power_of_two(top - self.bits)
        return result


def _shifted(x: Lanes, count: Lanes) -> Lanes:
    return x >> count.at_most(31)


def _toward_zero(x: Lanes, fraction_bits: int) -> Lanes:
    dropped = (23 if x.type == "f32" else 52) - fraction_bits
    return (x.view(f"i{x.width}") & -(1 << dropped)).view(x.type)
