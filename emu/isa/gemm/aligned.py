"""The tile of the families that cut each product at a distance below its block's greatest exponent, the top.

A product is exact in float32. Scaled by a power of two and converted to an integer, it is cut as the hardware cuts it.
"""

from collections.abc import Callable, Sequence

from emu.host.lanes import Lanes
from emu.host.routine import Routine, Variable
from emu.isa.formulas import power_of_two
from emu.isa.gemm.packing import FLAG_BITS
from emu.isa.gemm.tile import SUM_RANGE, Tile, give_up, outside
from emu.isa.traits import Geometry
from emu.isa.units import Unit

NO_SAY = -SUM_RANGE << FLAG_BITS  # A packed exponent below that of every product in the tiles' range.
PRODUCT_BITS = 2  # A product is below 2^2 times the power of two that it is aligned by.
EVERY_TERM_COUNTS = 3000  # The window of a unit in which even the least product can change the sum.

_FLAG_MASK = (1 << FLAG_BITS) - 1


class AlignedTile(Tile):
    """Methods that take `starts` and `offsets` loop over the first and unroll the second."""

    def __init__(self, routine: Routine, unit: Unit, geometry: Geometry) -> None:
        super().__init__(routine, geometry, "f32", "f32")
        assert unit.alignment_bits
        self.unit, self.bits = unit, unit.alignment_bits
        # An output with any of its low FLAG_BITS set here is left to the general loop.
        self.flags = [Variable(outside(total.get(), SUM_RANGE).to("i32")) for total in self.sums]

    def emit(self, block: Callable[[Lanes, list[Lanes]], list[Lanes]]) -> None:
        """The whole tile. `block(k, sums)` gives the sums after the block that starts at k."""
        with self.blocks(self.unit.block_length) as k:
            results = block(k, [total.get() for total in self.sums])
            for total, result in zip(self.sums, results, strict=True):
                total.set(result)
        for total, flags in zip(self.sums, self.flags, strict=True):
            total.set(give_up((flags.get() & _FLAG_MASK) > 0, total.get()))
        self.store()

    def greatest_exponents(self, k: Lanes, starts: range, offsets: Sequence[int], floor: int) -> list[Lanes]:
        """Over the products at k + start + offset. They and `floor` are packed exponents."""
        greatest = [Variable(row.like(floor)) for row in self.exponent_sums(0)]
        with self.routine.loop(starts.stop, starts.step, starts.start) as start:
            for offset in offsets:
                for top, exponent in zip(greatest, self.exponent_sums(k + start + offset), strict=True):
                    top.set(top.get().at_least(exponent))
        return self.split_rows([top.get() for top in greatest])

    def unpacked(self, packed_tops: list[Lanes]) -> list[Lanes]:
        """The plain exponents. Their flags are kept, so that an output whose top has one is given up."""
        for flags, packed in zip(self.flags, packed_tops, strict=True):
            flags.set(flags.get() | packed)
        return [packed >> FLAG_BITS for packed in packed_tops]

    def cut_sums(self, k: Lanes, starts: range, offsets: Sequence[int], tops: list[Lanes]) -> list[list[Lanes]]:
        """Sums of the cut products, in units of 2^(top - bits): as many partial sums as int32 needs."""
        scales = [power_of_two(self.bits - top) for top in tops]
        products_per_sum = 1 << (31 - PRODUCT_BITS - self.bits)
        starts_per_sum = max(products_per_sum // len(offsets), 1)
        partial_sums = []
        for first in range(0, len(starts), starts_per_sum):
            part = starts[first : first + starts_per_sum]
            totals = self.variables(0, "i32")
            with self.routine.loop(part.stop, part.step, part.start) as start:
                for offset in offsets:
                    for total, product, scale in zip(totals, self.products(k + start + offset), scales, strict=True):
                        total.set(total.get() + (product * scale).to("i32"))
            partial_sums.append([total.get() for total in totals])
        return partial_sums
