"""The general loop: it computes each output that is NaN so far, one at a time, for any float unit on any values."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from emu.dtypes.formats import Array
from emu.host.binding import bound_callback
from emu.host.compiler import compile_callback, compile_function
from emu.host.copying import address_of
from emu.host.intrinsics import IEEE_MODE, address, call, pointer, stack_array, swap_float_mode
from emu.host.jitable import jitable
from emu.isa.gemm.blocks import product_of
from emu.isa.gemm.chains import A_ENCODING, B_ENCODING, Line, decode_line, float32_code, run_chain, settings_of
from emu.isa.gemm.layout import A_SCALES, B_SCALES, RESULT, A, B, C, Region, corner
from emu.isa.selection import Product
from emu.isa.units import MAX_BLOCK_LENGTH

# The arguments of `nan_recomputer`'s callback. Each matrix takes three: its address, and its row and column strides.
ROWS, COLUMNS, DEPTH = range(3)
A_AT, B_AT, C_AT, RESULT_AT, A_SCALES_AT, B_SCALES_AT = range(3, 21, 3)
ARGUMENTS = 21


@functools.cache
def nan_recomputer(product: Product) -> int:
    """For compiled code: the address of an `int64 f(int64 *arguments)` that finishes one product after its tiles.

    It replaces each NaN of the result [M, N] by that output of a [M, K] @ b [K, N] + c [M, N]. a and b hold their
    formats' codes, and c and the result float32, whatever the accumulator. c must not overlap the result. Strides
    are in bytes. There is room for ARGUMENTS arguments, but the scales' are ignored for a unit that has none.
    """
    settings = settings_of(product)
    _settings_in_use.append(settings)
    return bound_callback(_callback(), address_of(settings))


_settings_in_use: list[Array] = []  # Compiled code holds their addresses.


def finisher(product: Product) -> Callable[[Array, Array, int, Region], None]:
    """For Python: a function(addresses, strides, depth, region) that does the same to what `layout.describe` lists."""
    return functools.partial(_region_loop(), _callback(), settings_of(product))


@functools.cache
def _callback() -> int:
    return compile_callback(_recompute_nans)


def _recompute_nans(pair: Any) -> int:
    """`pair` holds the addresses of the product's settings and of the arguments."""
    mode = swap_float_mode(IEEE_MODE)
    settings, arguments = pointer(pair[0], np.int64), pointer(pair[1], np.int64)
    depth = arguments[DEPTH]
    room = depth + MAX_BLOCK_LENGTH
    memory = np.empty(4 * room, np.int64)
    first = np.int64(memory.ctypes.data)
    products, exponents = pointer(first, np.float64), pointer(first + 8 * room, np.int64)
    b_values, b_exponents = pointer(first + 16 * room, np.float64), pointer(first + 24 * room, np.int64)
    for column in range(arguments[COLUMNS]):
        is_decoded = False
        for row in range(arguments[ROWS]):
            output = _element(arguments, RESULT_AT, row, column)
            if not math.isnan(pointer(output, np.float32)[0]):
                continue
            if not is_decoded:
                decode_line(settings, B_ENCODING, _column_of_b(arguments, column), depth, b_values, b_exponents)
                is_decoded = True
            decode_line(settings, A_ENCODING, _row_of_a(arguments, row), depth, products, exponents)
            for k in range(depth):
                products[k] = product_of(products[k], b_values[k])
                exponents[k] += b_exponents[k]
            c: Any = np.float64(pointer(_element(arguments, C_AT, row, column), np.float32)[0])
            total = run_chain(settings, products, exponents, depth, c)
            pointer(output, np.int32)[0] = float32_code(settings, total)
    swap_float_mode(mode)
    memory[0] = 0  # Keeps it allocated until here.
    return 0


@jitable
def _element(arguments: Any, matrix: int, row: int, column: int) -> int:
    place: int = arguments[matrix] + row * arguments[matrix + 1] + column * arguments[matrix + 2]
    return place


@jitable
def _row_of_a(arguments: Any, row: int) -> Line:
    codes = arguments[A_AT] + row * arguments[A_AT + 1]
    scales = arguments[A_SCALES_AT] + row * arguments[A_SCALES_AT + 1]
    return Line(codes, arguments[A_AT + 2], scales, arguments[A_SCALES_AT + 2])


@jitable
def _column_of_b(arguments: Any, column: int) -> Line:
    codes = arguments[B_AT] + column * arguments[B_AT + 2]
    scales = arguments[B_SCALES_AT] + column * arguments[B_SCALES_AT + 2]
    return Line(codes, arguments[B_AT + 1], scales, arguments[B_SCALES_AT + 1])


@functools.cache
def _region_loop() -> Callable[..., Any]:
    table, region = numba.int64[:, ::1], numba.types.NamedUniTuple(numba.int64, len(Region._fields), Region)
    return compile_function(_finish_region, (numba.int64, numba.int64[::1], table, table, numba.int64, region))


def _finish_region(
    callback: int, settings: Array, addresses: Array, strides: Array, depth: int, region: Region
) -> None:
    pair, arguments = stack_array(2, np.int64), stack_array(ARGUMENTS, np.int64)
    pair[0], pair[1] = settings.ctypes.data, address(arguments)
    arguments[ROWS] = region.last_row - region.first_row
    arguments[COLUMNS] = region.last_column - region.first_column
    arguments[DEPTH] = depth
    for matrix in range(region.first_matrix, region.last_matrix):
        for array in (A, B, C, RESULT, A_SCALES, B_SCALES):  # The arguments are in this order too.
            place = A_AT + 3 * array
            arguments[place] = corner(addresses, strides, array, matrix, region)
            arguments[place + 1], arguments[place + 2] = strides[array, 0], strides[array, 1]
        call(callback, pair)
