"""Family int (`mma`, `mfma`, `vpdpbusd`): exact products, and a sum that wraps."""

from emu.dtypes.formats import Array, Format
from emu.host.routine import Routine
from emu.isa.families.shared.integers import IntegerUnit, store_with
from emu.isa.gemm.tile import Tile
from emu.isa.traits import Geometry, Packing, Tiling
from emu.isa.units import Unit


class IntWrapping(IntegerUnit):
    letter = "int"
    block_multiple = 1

    def tiling(self, a: Format, b: Format) -> Tiling:
        return WRAPPING

    def may_clamp(self, a: Array, b: Array, reach: Array) -> bool:
        return False

    def cpu_instruction(self) -> str:
        return "fma"  # A wrapping sum is the same in any order.


def _tile(routine: Routine, unit: Unit, geometry: Geometry) -> None:
    tile = Tile(routine, geometry, "f32", "i32")
    float_sums = tile.variables(0, "f32")
    with tile.blocks(1) as k:
        for total, (a, b) in zip(float_sums, tile.operands(k), strict=True):
            total.set(a.multiply_add(b, total.get()))
    store_with(tile, float_sums)


def _tile_of_pairs(routine: Routine, unit: Unit, geometry: Geometry) -> None:
    """On the CPU's own dot product of two 16-bit integers, which does twice the work of a multiply-add."""
    tile = Tile(routine, geometry, "i16", "i32")
    sums = tile.variables(0, "i32")
    with tile.blocks(2) as k:
        for total, (a, b) in zip(sums, tile.pairs(k), strict=True):
            total.set(total.get() + a.dots_of_pairs(b))
    for total, part in zip(tile.sums, tile.in_order([total.get() for total in sums]), strict=True):
        total.set(total.get() + part)
    tile.store()


WRAPPING = Tiling(_tile, Packing("exact"), quicker=Tiling(_tile_of_pairs, Packing("exact", "i16"), step=2))
