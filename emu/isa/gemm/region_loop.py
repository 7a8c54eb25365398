"""The compiled loop that packs the operands of one region of a product, and calls its tiles."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from emu.dtypes.formats import Array
from emu.host.compiler import compile_function
from emu.host.copying import copy_items
from emu.host.intrinsics import IEEE_MODE, call, pointer, stack_array, swap_float_mode
from emu.host.jitable import jitable
from emu.isa.gemm import tile
from emu.isa.gemm.layout import A_SCALES, B_SCALES, RESULT, A, B, C, Region, corner
from emu.isa.gemm.packing import ARGUMENTS
from emu.isa.gemm.plan import Routines
from emu.isa.gemm.tile import DEPTH

ABANDONED = 1 << 62  # In place of a count of NaNs.

_FEW_ROWS = 16
_F32_INFINITY, _F32_MAGNITUDE = np.int32(0x7F800000), np.int32(2**31 - 1)
_F64_INFINITY, _F64_NAN = np.int64(0x7FF << 52), np.int64(2**63 - 1)


class Walk(NamedTuple):
    """How the loop goes over K."""

    depth: int
    promote_every: int  # A multiple of the block's length, or 0. The sums are then float32.
    may_abandon: int  # Whether to stop if most of the first tiles' outputs are NaN.


@functools.cache
def region_loop() -> Callable[[Routines, Array, Array, Walk, Region], int]:
    """It computes a region of the result, and returns how many of those outputs are NaN."""
    table = numba.int64[:, ::1]
    kinds = (Routines, Walk, Region)
    routines, walk, region = (numba.types.NamedUniTuple(numba.int64, len(kind._fields), kind) for kind in kinds)
    return compile_function(_drive, (routines, table, table, walk, region))


def _drive(routines: Routines, addresses: Array, strides: Array, walk: Walk, region: Region) -> int:
    mode = swap_float_mode(IEEE_MODE)
    rows, columns = region.last_row - region.first_row, region.last_column - region.first_column
    width, size = routines.columns, routines.sum_size
    padded_rows, padded_columns = _round_up(rows, routines.rows), _round_up(columns, width)
    pitch = padded_columns + 16  # An odd pitch keeps the sums' rows out of each other's cache sets.
    sums_size = _round_up(padded_rows * pitch * size, 64)

    # One allocation holds all the region's rows of a, one tile's columns of b, their codes in order, and the sums.
    a_count, b_count = (width if routines.is_paired else padded_rows) * DEPTH, width * DEPTH
    codes_size = max(a_count * routines.a_size, b_count * routines.b_size)
    packed_size = (routines.value_size + 4) * (a_count + b_count)
    memory = np.empty(64 + packed_size + codes_size + sums_size * (2 if walk.promote_every else 1), np.uint8)
    a_values = _round_up(np.int64(memory.ctypes.data), 64)
    a_exponents = a_values + a_count * routines.value_size
    b_values = a_exponents + a_count * 4
    b_exponents = b_values + b_count * routines.value_size
    codes = b_exponents + b_count * 2
    sums = codes + codes_size
    totals = sums + sums_size if walk.promote_every else sums

    arguments = stack_array(ARGUMENTS, np.int64)
    a_routines = routines.pack_a, routines.transpose_a, routines.a_size, codes
    b_routines = routines.pack_b, routines.transpose_b, routines.b_size, codes
    # With few rows, packing them again costs less than to read b's columns a short piece at a time.
    is_thin = routines.is_paired or 4 * rows <= width
    span = width if is_thin and strides[B, 0] == routines.b_size else padded_columns
    # And where b lies by rows, the CPU can read ahead along only so many of them.
    most = (
        routines.depth
        if strides[B, 0] == routines.b_size or rows > width
        else _round_up(_FEW_ROWS, routines.block_length)
    )
    interval, nans = walk.promote_every or walk.depth, 0
    for matrix in range(region.first_matrix, region.last_matrix):
        a, b = corner(addresses, strides, A, matrix, region), corner(addresses, strides, B, matrix, region)
        a_scales = corner(addresses, strides, A_SCALES, matrix, region)
        b_scales = corner(addresses, strides, B_SCALES, matrix, region)
        c = corner(addresses, strides, C, matrix, region)
        _clear(sums, totals + sums_size)
        if strides[C, 0] or strides[C, 1] or pointer(c, np.int32)[0] or pointer(c + size - 4, np.int32)[0]:
            for row in range(rows):
                copy_items(c + row * strides[C, 0], strides[C, 1], totals + row * pitch * size, columns, size)

        for first_column in range(0, columns, span):
            k = 0
            while k < walk.depth:
                length = min(most, routines.depth, walk.depth - k, interval - k % interval)
                padded, group = _round_up(length, routines.block_length), k // routines.scale_length
                scales = _at(a_scales, strides, A_SCALES, 0, group)
                if not routines.is_paired:
                    layout = (rows, length, padded_rows, padded, DEPTH, a_values, a_exponents)
                    _pack(a_routines, arguments, _at(a, strides, A, 0, k), layout, scales)
                for column in range(first_column, min(first_column + span, columns), width):
                    count = min(columns - column, width)
                    if routines.is_paired:
                        layout = (length, count, padded, width, width, a_values, a_exponents)
                        _pack(
                            a_routines, arguments, _at(a, strides, A, k, region.first_column + column), layout, scales
                        )
                    layout = (length, count, padded, width, width, b_values, b_exponents)
                    scales = _at(b_scales, strides, B_SCALES, group, column)
                    _pack(b_routines, arguments, _at(b, strides, B, k, column), layout, scales)
                    arguments[tile.B_VALUES], arguments[tile.B_EXPONENTS] = b_values, b_exponents
                    arguments[tile.SUMS_STRIDE], arguments[tile.LENGTH] = pitch, padded
                    for row in range(0, rows, routines.rows):
                        arguments[tile.A_VALUES] = a_values + row * DEPTH * routines.value_size
                        arguments[tile.A_EXPONENTS] = a_exponents + row * DEPTH * 4
                        arguments[tile.SUMS] = sums + (row * pitch + column) * size
                        call(routines.tile, arguments)
                    if walk.promote_every and ((k + length) % interval == 0 or k + length == walk.depth):
                        _promote(sums + column * 4, totals + column * 4, rows, width, pitch)
                    is_first = k == 0 and column == 0 and matrix == region.first_matrix
                    if is_first and walk.may_abandon and 2 * _nans(routines, totals, rows, count, pitch) > rows * count:
                        swap_float_mode(mode)
                        memory[0] = 0
                        return ABANDONED
                k += length

        nans += _nans(routines, totals, rows, columns, pitch)
        result = corner(addresses, strides, RESULT, matrix, region)
        for row in range(rows):
            copy_items(totals + row * pitch * size, size, result + row * strides[RESULT, 0], columns, size)
    swap_float_mode(mode)
    memory[0] = 0  # Keeps it allocated until here.
    return nans


@jitable
def _at(first: int, strides: Array, array: int, row: int, column: int) -> tuple[int, int, int]:
    """The address of an element of the matrix at `first`, and the matrix's two strides."""
    return first + row * strides[array, 0] + column * strides[array, 1], strides[array, 0], strides[array, 1]


@jitable
def _round_up(number: Any, multiple: int) -> Any:
    return (number + multiple - 1) // multiple * multiple


@jitable
def _pack(routines: Any, arguments: Any, source: Any, layout: Any, scales: Any) -> None:
    """The tuples hold the arguments of `packing.build`'s routine. A block that lies by columns is first transposed."""
    pack, transpose, size, codes = routines
    first, row_stride, stride = source
    rows, length, pitch = layout[0], layout[1], layout[4]
    if row_stride == size and stride != size and rows > 1:
        _call(transpose, arguments, (first, stride, rows, length, codes, pitch))
        first, row_stride, stride = codes, pitch * size, size
    _call(pack, arguments, (first, row_stride, stride) + layout + scales)  # noqa: RUF005, as numba has no *


@jitable
def _call(routine: int, arguments: Any, values: Any) -> None:
    for position in range(len(values)):
        arguments[position] = values[position]
    call(routine, arguments)


@jitable
def _clear(first: int, stop: int) -> None:
    words = pointer(first, np.int64)
    for index in range((stop - first) // 8):
        words[index] = 0


@jitable
def _promote(sums: int, totals: int, rows: int, columns: int, pitch: int) -> None:
    """Add the sums to the totals, and start them again from +0."""
    for row in range(rows):
        own, total = pointer(sums + 4 * row * pitch, np.float32), pointer(totals + 4 * row * pitch, np.float32)
        for column in range(columns):
            total[column] += own[column]
            own[column] = 0


@jitable
def _nans(routines: Routines, sums: int, rows: int, columns: int, pitch: int) -> int:
    """Count the NaNs among these sums, and give them all one code."""
    count = 0
    for row in range(rows if routines.nan else 0):
        place = sums + row * pitch * routines.sum_size
        if routines.sum_size == 4:
            count += _unify(pointer(place, np.int32), columns, _F32_INFINITY, _F32_MAGNITUDE, np.int32(routines.nan))
        else:
            count += _unify(pointer(place, np.int64), columns, _F64_INFINITY, _F64_NAN, _F64_NAN)
    return count


@jitable
def _unify(codes: Any, count: int, infinity: Any, magnitude: Any, nan: Any) -> int:
    nans = 0
    for index in range(count):  # Counting first is quicker, since it vectorises and there are seldom any.
        nans += (codes[index] & magnitude) > infinity
    if nans:
        for index in range(count):
            if (codes[index] & magnitude) > infinity:
                codes[index] = nan
    return nans
