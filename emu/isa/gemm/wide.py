"""The aligned families' tile for values of any size. It works in float64, at half the speed, and gives up on nothing.

Infinities and NaNs take no special steps: they pass through the cutting and the sums as IEEE 754 has them.
"""

from collections.abc import Callable

from emu.dtypes.formats import Format
from emu.host.lanes import Lanes
from emu.host.routine import Routine, Variable
from emu.isa.formulas import power_of_two
from emu.isa.gemm.tile import Tile
from emu.isa.traits import Geometry


class WideTile(Tile):
    def __init__(self, routine: Routine, geometry: Geometry, block_length: int) -> None:
        super().__init__(routine, geometry, "f64", "f32")
        self.block_length = block_length

    def emit(self, block: Callable[[Lanes, list[Lanes]], list[Lanes]]) -> None:
        """The whole tile. `block(k, sums)` gives the sums after the block that starts at k, all in float64."""
        with self.blocks(self.block_length) as k:
            results = block(k, [total.get().to("f64") for total in self.sums])
            for total, result in zip(self.sums, results, strict=True):
                total.set(result.to("f32"))
        self.store()

    def tops(self, k: Lanes, floor: int) -> list[Lanes]:
        """The greatest exponent of the block's products, but at least `floor`, as i32."""
        greatest = [Variable(row.like(floor)) for row in self.exponent_sums(0)]
        with self.routine.loop(self.block_length) as offset:
            for top, exponent in zip(greatest, self.exponent_sums(k + offset), strict=True):
                top.set(top.get().at_least(exponent))
        return self.split_rows([top.get() for top in greatest])

    def cut_sums(self, k: Lanes, scales: list[Lanes], a_factor: float = 1.0) -> list[Lanes]:
        """The sums of the block's products, each scaled and cut to a whole number."""
        totals = self.variables(0, "f64")
        with self.routine.loop(self.block_length) as offset:
            for total, (a, b), scale in zip(totals, self.operands(k + offset), scales, strict=True):
                total.set(total.get() + (a * a_factor * b * scale).trunc())
        return [total.get() for total in totals]


def two_to(exponent: Lanes) -> Lanes:
    """As float64, of i32 exponents."""
    return power_of_two(exponent.to("i64"))


def binade(x: Lanes, form: Format) -> Lanes:
    """The power of two at or below each float64's magnitude, held within one step of the format's normal range."""
    leading = (x.view("u64") & (0x7FF << 52)).view("f64")
    least, most = 2.0**form.lowest_exponent, 2.0 ** (form.highest_exponent + 1)
    raised = (leading > least).select(leading, least)
    return (raised < most).select(raised, most)


def reciprocal(power: Lanes) -> Lanes:
    """Of a float64 power of two."""
    return ((2046 << 52) - power.view("i64")).view("f64")
