"""Tiles for the families whose steps are ordinary additions: the IEEE chains, E, P and the integer units."""

from emu.host.lanes import Lanes
from emu.host.routine import Routine
from emu.isa.gemm.tile import SUM_RANGE, Tile, give_up, outside
from emu.isa.units import Unit


def ieee_chain(routine: Routine, unit: Unit) -> None:
    tile = Tile(routine, unit.accumulate.native, unit.accumulate.native)
    fused = unit.family == "fma" and unit.accumulate.is_float
    with tile.blocks(1) as k:
        for total, (a, b) in zip(tile.sums, tile.operands(k), strict=True):
            total.set(a.fma(b, total.get()) if fused else a * b + total.get())
    tile.store()


def exact_block(routine: Routine, unit: Unit) -> None:
    """Family E, wherever float64 holds every partial sum of the block."""
    tile = Tile(routine, "f32", "f32")
    wide = tile.variables(0, "f64")
    with tile.blocks(unit.block_length) as k:
        for block, total in zip(wide, tile.sums, strict=True):
            block.set(total.get().to("f64") + 0.0)
        with routine.loop(unit.block_length) as offset:
            for block, product in zip(wide, tile.products(k + offset), strict=True):
                x, y = block.get(), product.to("f64")
                block.set(give_up(~(((x + y) - x).equals(y) & ((x + y) - y).equals(x)), x + y))
        for block, total in zip(wide, tile.sums, strict=True):
            total.set(block.get().to("f32"))
    tile.store()


def pairwise(routine: Routine, unit: Unit) -> None:
    """Family P. Within range nothing is subnormal, and a chain that starts from +0 never reaches -0."""
    tile = Tile(routine, "f32", "f32")

    def tree(k: Lanes, length: int) -> list[Lanes]:
        if length == 1:
            return tile.products(k)
        return [x + y for x, y in zip(tree(k, length // 2), tree(k + length // 2, length // 2), strict=True)]

    for total in tile.sums:
        total.set(give_up(outside(total.get(), SUM_RANGE), total.get() + 0.0))
    with tile.blocks(unit.block_length) as k:
        for total, block in zip(tile.sums, tree(k, unit.block_length), strict=True):
            total.set(total.get() + block)
    tile.store()


def small_integers(routine: Routine, unit: Unit) -> None:
    """Operands of at most 8 bits. One call's products sum to less than 2^24, so float32 adds them exactly."""
    tile = Tile(routine, "f32", "i32")
    exact = tile.variables(0, "f32")
    length = {"int_saturating": unit.block_length, "int_pairs": 2}.get(unit.family, 1)
    with tile.blocks(length) as k:
        for position, operands in enumerate(zip(*(tile.operands(k + offset) for offset in range(length)), strict=True)):
            (a, b), *rest = operands
            block = a * b if rest or unit.family == "int_saturating" else a.multiply_add(b, exact[position].get())
            for a, b in rest:
                block = a.multiply_add(b, block)
            if unit.family == "int_saturating":
                tile.sums[position].set(_saturating_add(tile.sums[position].get(), block.to("i32")))
            elif unit.family == "int_pairs":
                exact[position].set(exact[position].get() + block.at_least(-(2**15)).at_most(2**15 - 1))
            else:
                exact[position].set(block)
    for total, part in zip(tile.sums, exact, strict=True):
        total.set(total.get() + part.get().to("i32"))
    tile.store()


def _saturating_add(x: Lanes, y: Lanes) -> Lanes:
    total = x + y
    return ((x ^ total) & (y ^ total) < 0).select(x >> 31 ^ 2**31 - 1, total)
