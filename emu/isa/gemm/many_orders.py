"""One row of a product under thousands of schedules at once, for searches. It uses the general loop's arithmetic."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from emu.dtypes.formats import Array, Format
from emu.host.compiler import compile_function
from emu.host.intrinsics import IEEE_MODE, pointer, swap_float_mode
from emu.isa.gemm.general import NO_SAY, Arithmetic, Operand, chain_blocks, decode, nearest, parameters
from emu.isa.selection import Product
from emu.isa.units import MAX_BLOCK_LENGTH


class Orders(NamedTuple):
    """Tables of int64. A partition deals k out to splits, and a program says how their sums are added."""

    ks: Array  # [partition, K]: the k of each split in turn.
    starts: Array  # [partition, split + 1]: where each split begins in that.
    programs: Array  # [program, 2 * step]: pairs of places to add. Each sum takes the first one's place.
    schedules: Array  # [schedule]: partition, promotion or 0, splits, program, the place of the total, partials' type.


def sums_in_orders(product: Product, a: Array, b: Array, c: Array | None, orders: Orders, forms: list[Format]) -> Array:
    """[schedule, N] in float64, for a [K], b [K, N] and c [N]. `forms` are float32 and then the partials' types."""
    unit, first, second = parameters(product)
    a, columns = np.ascontiguousarray(a), np.ascontiguousarray(b.T)
    formats = np.array([(form.fraction_bits, form.lowest_exponent, form.highest_exponent) for form in forms])
    found, starts = np.empty((len(columns), len(orders.schedules))), np.zeros(len(columns)) if c is None else c
    for column, start, result in zip(columns, starts.astype(np.float64), found, strict=True):
        _compiled()(unit, first, second, a.ctypes.data, column.ctypes.data, start, *orders, formats, result)
    return found.T


@functools.cache
def _compiled() -> Callable[..., Any]:
    unit, operand = (numba.types.NamedUniTuple(numba.int64, len(kind._fields), kind) for kind in (Arithmetic, Operand))
    tables = [numba.int64[:, ::1]] * 5
    signature = (unit, operand, operand, numba.int64, numba.int64, numba.float64, *tables, numba.float64[::1])
    return compile_function(_sum_each, signature)


def _sum_each(
    unit: Arithmetic,
    a: Operand,
    b: Operand,
    row: int,
    column: int,
    c: float,
    ks: Array,
    starts: Array,
    programs: Array,
    schedules: Array,
    formats: Array,
    results: Array,
) -> None:
    mode, depth = swap_float_mode(IEEE_MODE), ks.shape[1]
    values, powers = np.empty(depth), np.empty(depth, np.int64)
    for k in range(depth):
        (x, x_power), (y, y_power) = decode(row + k * a.size, a), decode(column + k * b.size, b)
        values[k], powers[k] = x * y, x_power + y_power
    numbers, integers = np.empty(depth + 3 * MAX_BLOCK_LENGTH), np.empty(depth + MAX_BLOCK_LENGTH, np.int64)
    products, exponents = pointer(numbers.ctypes.data, np.float64), pointer(integers.ctypes.data, np.int64)
    scratch = pointer(numbers.ctypes.data + 8 * (depth + MAX_BLOCK_LENGTH), np.float64)
    partials, places = np.empty(starts.shape[1]), np.empty(starts.shape[1])
    single = Arithmetic(*unit[:7], formats[0, 0], formats[0, 1], formats[0, 2])
    for at in range(len(schedules)):
        partition, promotion, count = schedules[at, 0], schedules[at, 1], schedules[at, 2]
        if at == 0 or partition != schedules[at - 1, 0] or promotion != schedules[at - 1, 1]:
            for split in range(count):
                total, first, last = c if split == 0 else 0.0, starts[partition, split], starts[partition, split + 1]
                while first < last:
                    length = min(promotion, last - first) if promotion else last - first
                    padded = (length + unit.step - 1) // unit.step * unit.step
                    for k in range(length):
                        products[k], exponents[k] = values[ks[partition, first + k]], powers[ks[partition, first + k]]
                    for k in range(length, padded):
                        products[k], exponents[k] = 0.0, NO_SAY
                    run = chain_blocks(unit, products, exponents, padded, 0.0 if promotion else total, scratch)
                    total, first = nearest(total + run, single) if promotion else run, first + length
                partials[split] = total
        result, kind = single if promotion else unit, schedules[at, 5]
        narrow = Arithmetic(*unit[:7], formats[kind, 0], formats[kind, 1], formats[kind, 2])
        for split in range(count):
            places[split] = nearest(nearest(partials[split], narrow), result)
        for step in range(count - 1):
            left, right = programs[schedules[at, 3], 2 * step], programs[schedules[at, 3], 2 * step + 1]
            places[left] = nearest(places[left] + places[right], result)
        results[at] = places[schedules[at, 4]]
    swap_float_mode(mode)
    numbers[0] = integers[0] = 0  # Keeps them allocated until here.
