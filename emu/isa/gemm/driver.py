"""Running the tiles over a whole product, then the general loop over what they left."""

import functools
import math

import numpy as np

from emu.dtypes.cast import converted
from emu.dtypes.formats import F32, Array
from emu.host.threads import run_tasks, thread_count
from emu.isa.gemm import general
from emu.isa.gemm.arranging import Operands, arranged
from emu.isa.gemm.layout import Region, describe, divide
from emu.isa.gemm.plan import Plan, carrier_of, plan, tiling_of
from emu.isa.gemm.region_loop import Walk, region_loop
from emu.isa.selection import Product
from emu.isa.units import Scales

_SLAB = 4096  # Of K. It bounds the time of a task, and the cost of computing an output again.
_TASK_PRODUCTS = 1 << 23
_COST_OF_GENERAL_LOOP = 32  # For one output, as a multiple of the wide tile's.
# Fewer products than this do not repay compiling or loading another tile.
LEAST_FOR_ANOTHER_TILE = 1 << 16


def chain(
    product: Product, a: Array, b: Array, c: Array | None, scales: Scales | None = None, *, use_tiles: bool = True
) -> Array:
    """`Machine.chain`. Without tiles it is slow, but compiles nothing for this unit, whose sums float32 must hold."""
    total = _by_slabs(product, Operands(a, b, c, scales), use_tiles and tiling_of(product) is not None, 0)
    assert total is not None
    return converted(total, product.unit.accumulate)


def promoted_chains(product: Product, a: Array, b: Array, c: Array | None, every: int) -> Array | None:
    """`Machine.promoted_chains`. It declines if a NaN turns up, since then each addition has its say in the code."""
    unit = product.unit
    if unit.accumulate != F32 or unit.scale or every % unit.step or every > _SLAB or tiling_of(product) is None:
        return None
    return _by_slabs(product, Operands(a, b, c, None), True, every)


def _by_slabs(product: Product, operands: Operands, use_tiles: bool, promote_every: int) -> Array | None:
    a, b, c, scales = operands
    unit, shape, depth = product.unit, (*a.shape[:-1], b.shape[-1]), a.shape[-1]
    group = unit.scale_length or 1
    if unit.scale:  # Compiled code reads as many scales as it needs, unchecked.
        groups = -(depth // -group)
        assert scales and scales.a.shape == (*a.shape[:-1], groups) and scales.b.shape[-2:] == (groups, shape[-1])
    if a.ndim > 2 and a.size and b.size and _is_shared(b) and (scales is None or _is_shared(scales.b)):
        # One b serves the whole batch, so make one tall product, which packs it once.
        rows, first = math.prod(a.shape[:-1]), (0,) * (b.ndim - 2)
        a, b, c = a.reshape(rows, -1), b[first], None if c is None else c.reshape(rows, -1)
        scales = Scales(scales.a.reshape(rows, -1), scales.b[first]) if scales else None

    carrier = carrier_of(product) if use_tiles else F32
    if 0 in shape:
        return np.empty(shape, carrier.dtype)
    total = None if c is None else converted(c, carrier)
    slab = _SLAB - _SLAB % (promote_every or unit.step)
    for start in range(0, depth, slab):
        ks = slice(start, start + slab)
        own_scales = scales.part(slice(ks.start // group, ks.stop // group)) if scales else None
        own = Operands(a[..., ks], b[..., ks, :], total, own_scales)
        if use_tiles:
            total, is_finished = _by_tiles(product, own, promote_every)
        else:
            total, is_finished = np.full((*a.shape[:-1], shape[-1]), math.nan, np.float32), False
        if not is_finished:
            if promote_every:
                return None
            _finish(product, own, total)
    assert total is not None
    return total.reshape(shape)


def _is_shared(x: Array) -> bool:
    """Whether every matrix of the batch is the same one."""
    return not any(x.strides[:-2])


def _by_tiles(product: Product, operands: Operands, promote_every: int) -> tuple[Array, bool]:
    """The result, and whether it is final. If not, its NaNs are outputs that the tiles gave up."""
    depth, tiling = operands.a.shape[-1], tiling_of(product)
    is_large = operands.a.size * operands.b.shape[-1] >= LEAST_FOR_ANOTHER_TILE
    product, (a, b, c, scales), shape, restored = arranged(product, operands, is_large)
    result = np.empty((*b.shape[:-2], 1 if shape == "dots" else a.shape[-2], b.shape[-1]), carrier_of(product).dtype)
    addresses, strides = describe(a, b, c, result, scales)
    may_widen = bool(is_large and tiling and tiling.wide)
    nans: dict[Region, int] = {}

    def run(chosen: Plan, regions: list[Region]) -> None:
        loop, walk = region_loop(), Walk(depth, promote_every, int(may_widen and not chosen.is_complete))

        def run_region(region: Region) -> None:
            count = loop(chosen.routines, addresses, strides, walk, region)
            nans[region] = 0 if chosen.is_complete and not promote_every else count

        run_tasks("matmul", run_region, regions)

    whole = Region(0, addresses.shape[1], 0, result.shape[-2], 0, result.shape[-1])
    run(plan(product, shape), _tile_regions(whole, depth))
    if may_widen and (bad := [part for part, count in nans.items() if count * _COST_OF_GENERAL_LOOP > part.outputs]):
        run(plan(product, shape, is_wide=True), bad)
    return restored(result), not any(nans.values())


def _finish(product: Product, operands: Operands, result: Array) -> None:
    """Compute each NaN of the result again, by the general loop."""
    a, b, c, scales = operands
    addresses, strides = describe(a, b, c, result, scales)
    whole, depth = Region(0, addresses.shape[1], 0, a.shape[-2], 0, b.shape[-1]), a.shape[-1]
    finish = functools.partial(general.finisher(product), addresses, strides, depth)
    run_tasks("matmul", finish, divide(whole, depth, 128, 32, _TASK_PRODUCTS >> 4))


def _tile_regions(whole: Region, depth: int) -> list[Region]:
    """Large regions pack each operand fewer times, but every thread needs a few."""
    # To pack an element costs about as much as four products.
    products = whole.last_matrix * (whole.last_row + 4) * whole.last_column * depth
    if products < _TASK_PRODUCTS // 4 and whole.outputs < 1 << 16:
        return [whole]
    threads = thread_count()
    wanted = min(4 * threads, products // (_TASK_PRODUCTS // 4)) if threads > 1 else 1
    sizes = [(256, 512), (256, 256), (128, 256), (128, 128), (64, 128), (64, 64)]
    if whole.last_row <= 64:
        sizes[:0] = [(64, 4096), (64, 1024)]
    elif depth <= 16 and whole.last_column <= 64:
        sizes[:0] = [(1024, 64)]
    for rows, columns in sizes:
        if len(regions := divide(whole, depth, rows, columns, _TASK_PRODUCTS)) >= wanted:
            break
    return regions
