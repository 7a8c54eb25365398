"""Running the tiles over a whole product, then the general loop over what they left."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from emu.dtypes.cast import converted
from emu.dtypes.formats import F32, Array
from emu.host.compiler import compile_function, jitable
from emu.host.copying import copy_items
from emu.host.intrinsics import IEEE_MODE, call, pointer, stack_array, swap_float_mode
from emu.host.threads import run_tasks, thread_count
from emu.isa.gemm import general, tile
from emu.isa.gemm.layout import RESULT, A, B, C, Region, describe, divide
from emu.isa.gemm.packing import ARGUMENTS
from emu.isa.gemm.plan import Plan, Routines, plan
from emu.isa.gemm.tile import DEPTH, ROWS
from emu.isa.selection import Product

_SLAB = 4096  # Of K. It bounds the time of a task, and the cost of computing an output again.
_TASK_PRODUCTS = 1 << 23


def chain(product: Product, a: Array, b: Array, c: Array | None, *, use_tiles: bool = True) -> Array:
    """Without tiles it is slow, but compiles nothing for this unit. That needs an accumulator that float32 holds."""
    form, chosen = product.unit.accumulate, plan(product) if use_tiles else Plan(F32, None, False)
    total = None if c is None else converted(c, chosen.carrier)
    slab = _SLAB - _SLAB % product.unit.step
    for start in range(0, a.shape[-1], slab):
        total = _chain_slab(product, chosen, a[..., start : start + slab], b[..., start : start + slab, :], total)
    assert total is not None
    return converted(total, form)


def _chain_slab(product: Product, chosen: Plan, a: Array, b: Array, c: Array | None) -> Array:
    result = np.empty((*a.shape[:-1], b.shape[-1]), chosen.carrier.dtype)
    if result.size == 0:
        return result
    depth = a.shape[-1]
    addresses, strides = describe(a, b, c, result)
    whole = Region(0, addresses.shape[1], 0, a.shape[-2], 0, b.shape[-1])
    unfinished = []
    if routines := chosen.routines:
        driver = _driver()

        def run_tiles(region: Region) -> None:
            if driver(routines, addresses, strides, depth, region) and not chosen.tiles_are_complete:
                unfinished.append(region)

        run_tasks("matmul", run_tiles, _tile_regions(whole, depth))
    else:
        result.fill(math.nan)
        unfinished.append(whole)
    if unfinished:
        finish = functools.partial(general.compiled(), *general.parameters(product), addresses, strides, depth)
        regions = [part for region in unfinished for part in divide(region, depth, 128, 32, _TASK_PRODUCTS >> 4)]
        run_tasks("matmul", finish, regions)
    return result


def _tile_regions(whole: Region, depth: int) -> list[Region]:
    """Large regions pack each operand fewer times, but every thread needs a few."""
    products = whole.last_matrix * whole.last_row * whole.last_column * depth
    if products < _TASK_PRODUCTS // 128:
        return [whole]
    wanted = min(4 * thread_count(), products // _TASK_PRODUCTS)
    for rows, columns in ((256, 512), (256, 256), (128, 256), (128, 128), (64, 128), (64, 64)):
        if len(regions := divide(whole, depth, rows, columns, _TASK_PRODUCTS)) >= wanted:
            break
    return regions


@functools.cache
def _driver() -> Callable[..., Any]:
    table = numba.int64[:, ::1]
    routines, region = (numba.types.NamedUniTuple(numba.int64, len(kind._fields), kind) for kind in (Routines, Region))
    return compile_function(_drive, (routines, table, table, numba.int64, region))


def _drive(routines: Routines, addresses: Array, strides: Array, depth: int, region: Region) -> bool:
    """Compute a region of the result. Returns whether any of it is NaN."""
    mode = swap_float_mode(IEEE_MODE)
    rows, columns = region.last_row - region.first_row, region.last_column - region.first_column
    padded_rows, padded_columns = _round_up(rows, ROWS), _round_up(columns, routines.columns)
    pitch, size = padded_columns + 16, routines.sum_size  # An odd pitch keeps rows out of each other's cache sets.
    a_count, b_count = padded_rows * DEPTH, routines.columns * DEPTH
    memory = np.empty(64 + 12 * (a_count + b_count) + padded_rows * pitch * size, np.uint8)
    a_values = _round_up(np.int64(memory.ctypes.data), 64)
    a_exponents = a_values + a_count * routines.value_size
    b_values = a_exponents + a_count * 4
    b_exponents = b_values + b_count * routines.value_size
    sums = b_exponents + b_count * 2
    arguments = stack_array(ARGUMENTS, np.int64)
    found_nan = False
    for matrix in range(region.first_matrix, region.last_matrix):
        a = addresses[A, matrix] + region.first_row * strides[A, 0]
        b = addresses[B, matrix] + region.first_column * strides[B, 1]
        c = addresses[C, matrix] + region.first_row * strides[C, 0] + region.first_column * strides[C, 1]
        for row in range(padded_rows):
            place, length = sums + row * pitch * size, columns if row < rows else 0
            copy_items(c + row * strides[C, 0], strides[C, 1], place, length, size)
            for word in range(length * size // 4, padded_columns * size // 4):
                pointer(place, np.int32)[word] = 0
        for k in range(0, depth, routines.depth):
            length = min(routines.depth, depth - k)
            padded = _round_up(length, routines.block_length)
            source = (a + k * strides[A, 1], strides[A, 0], strides[A, 1], rows, length)
            _call(routines.pack_a, arguments, (*source, padded_rows, padded, DEPTH, a_values, a_exponents))
            for column in range(0, columns, routines.columns):
                width = routines.columns
                source = (
                    b + k * strides[B, 0] + column * strides[B, 1],
                    strides[B, 0],
                    strides[B, 1],
                    length,
                    columns - column,
                )
                _call(routines.pack_b, arguments, (*source, padded, width, width, b_values, b_exponents))
                arguments[tile.B_VALUES], arguments[tile.B_EXPONENTS] = b_values, b_exponents
                arguments[tile.SUMS_STRIDE], arguments[tile.LENGTH] = pitch, padded
                for row in range(0, rows, ROWS):
                    arguments[tile.A_VALUES] = a_values + row * DEPTH * routines.value_size
                    arguments[tile.A_EXPONENTS] = a_exponents + row * DEPTH * 4
                    arguments[tile.SUMS] = sums + (row * pitch + column) * size
                    call(routines.tile, arguments)
        result = addresses[RESULT, matrix] + region.first_row * strides[RESULT, 0] + region.first_column * size
        for row in range(rows):
            place = sums + row * pitch * size
            if routines.has_nan and size == 4:
                found_nan |= _unify_nans(pointer(place, np.int32), columns, np.int32(0x7F800000), np.int32(2**31 - 1))
            elif routines.has_nan:
                found_nan |= _unify_nans(pointer(place, np.int64), columns, 0x7FF << 52, 2**63 - 1)
            copy_items(place, size, result + row * strides[RESULT, 0], columns, size)
    swap_float_mode(mode)
    memory[0] = 0  # Keeps it allocated until here.
    return found_nan


@jitable
def _round_up(number: Any, multiple: int) -> Any:
    return (number + multiple - 1) // multiple * multiple


@jitable
def _call(routine: int, arguments: Any, values: Any) -> None:
    for position in range(len(values)):
        arguments[position] = values[position]
    call(routine, arguments)


@jitable
def _unify_nans(codes: Any, count: int, infinity: Any, nan: Any) -> bool:
    nans = 0
    for index in range(count):
        nans += codes[index] & nan > infinity
    if nans:
        for index in range(count):
            if codes[index] & nan > infinity:
                codes[index] = nan
    return nans > 0
