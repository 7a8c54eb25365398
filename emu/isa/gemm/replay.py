"""One row of a product under thousands of recorded schedules at once, for searches.

This only replays steps, on the general loop's arithmetic. `kernels/schedule.py` says what the steps of a schedule are.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from emu.dtypes.formats import Array, Format
from emu.host.compiler import compile_function
from emu.host.copying import address_of
from emu.host.intrinsics import IEEE_MODE, pointer, swap_float_mode
from emu.host.jitable import jitable
from emu.isa.gemm.blocks import Accumulator, nearest, product_of
from emu.isa.gemm.chains import A_ENCODING, B_ENCODING, Line, accumulator_of, decode_line, run_chain, settings_of
from emu.isa.selection import Product
from emu.isa.units import MAX_BLOCK_LENGTH, Scales

# A step is (operation, x, y, z), and its result goes in the next free register. A program starts with two registers.
ZERO, START, FIRST_FREE = range(3)
CHAIN = 0  # The unit, over the split's products from x up to y, onto register z.
SPLIT = 1  # The sum of split x, which starts from register y.
KEEP_AS = 2  # Register x, rounded to format y, and then to the type of the additions.
ADD = 3  # Registers x and y.


class Schedules(NamedTuple):
    """Tables of int64. A dealing is one way to deal K out to splits and to sum each of them."""

    steps: Array  # [step, 4]
    programs: Array  # [program, 3]: its first step, the step after its last, and the register of its result.
    orders: Array  # [order, K]: the k of each split in turn.
    splits: Array  # [row, 2]: where a split's k begin in its order, and its program. A dealing's rows lie together.
    schedules: Array  # [schedule, 4]: its order, its dealing's first row, the format of its additions, and its program.


def replayed_sums(
    product: Product, a: Array, b: Array, c: Array | None, scales: Scales | None, tables: Schedules, forms: list[Format]
) -> Array:
    """[schedule, N] in float64, for a [K], b [K, N] and c [N]. The tables name a format by its place in `forms`."""
    settings, formats = settings_of(product), np.array([accumulator_of(form) for form in forms])
    sums = np.empty((b.shape[1], len(tables.schedules)))
    starts = np.zeros(b.shape[1]) if c is None else c.astype(np.float64)
    row = _line(a, scales.a if scales else None)
    for index, start in enumerate(starts):
        column = _line(b[:, index], scales.b[:, index] if scales else None)
        _compiled()(settings, row, column, start, tables, formats, sums[index])
    return sums.T


def _line(codes: Array, scales: Array | None) -> Line:
    scale_place = (0, 0) if scales is None else (address_of(scales), scales.strides[0])
    return Line(address_of(codes), codes.strides[0], *scale_place)


@functools.cache
def _compiled() -> Callable[..., Any]:
    table = numba.int64[:, ::1]
    line = numba.types.NamedUniTuple(numba.int64, len(Line._fields), Line)
    tables = numba.types.NamedUniTuple(table, len(Schedules._fields), Schedules)
    return compile_function(_replay, (numba.int64[::1], line, line, numba.float64, tables, table, numba.float64[::1]))


def _replay(
    product: Array, row: Line, column: Line, c: float, tables: Schedules, formats: Array, results: Array
) -> None:
    mode, depth = swap_float_mode(IEEE_MODE), tables.orders.shape[1]
    settings, room = pointer(product.ctypes.data, np.int64), depth + MAX_BLOCK_LENGTH
    floats, integers = np.empty((2, room)), np.empty((2, room), np.int64)
    products, exponents = pointer(floats[0].ctypes.data, np.float64), pointer(integers[0].ctypes.data, np.int64)
    run, run_exponents = pointer(floats[1].ctypes.data, np.float64), pointer(integers[1].ctypes.data, np.int64)
    decode_line(settings, A_ENCODING, row, depth, products, exponents)
    decode_line(settings, B_ENCODING, column, depth, run, run_exponents)
    for k in range(depth):
        products[k] = product_of(products[k], run[k])
        exponents[k] += run_exponents[k]
    terms = (products, exponents, run, run_exponents)

    steps, programs, orders, splits, schedules = tables
    # The registers of a schedule, and those of one of its splits.
    outer, inner = np.zeros(FIRST_FREE + len(steps)), np.zeros(FIRST_FREE + len(steps))
    outer[START] = c
    # Schedules that share a dealing share its splits' sums.
    split_sums, is_known = np.empty(len(splits)), np.zeros(len(splits), np.bool_)
    for index in range(len(schedules)):
        order, dealing, program = schedules[index, 0], schedules[index, 1], schedules[index, 3]
        adder = _format(formats, schedules[index, 2])
        for at in range(programs[program, 0], programs[program, 1]):
            operation, x, y = steps[at, 0], steps[at, 1], steps[at, 2]
            if operation == ADD:
                value = nearest(outer[x] + outer[y], adder)
            elif operation == KEEP_AS:
                value = nearest(nearest(outer[x], _format(formats, y)), adder)
            elif is_known[dealing + x]:
                value = split_sums[dealing + x]
            else:
                inner[START] = outer[y]
                ks, own = orders[order, splits[dealing + x, 0] :], programs[splits[dealing + x, 1]]
                _replay_split(settings, steps[own[0] : own[1]], ks, terms, inner, adder)
                value = split_sums[dealing + x] = inner[own[2]]
                is_known[dealing + x] = True
            outer[FIRST_FREE + at - programs[program, 0]] = value
        results[index] = outer[programs[program, 2]]
    swap_float_mode(mode)
    floats[0, 0] = integers[0, 0] = 0  # Keeps them allocated until here.


@jitable
def _replay_split(settings: Any, steps: Array, ks: Array, terms: Any, registers: Array, adder: Accumulator) -> None:
    """`terms` points to the products and exponents by k, and to room for those of one chain."""
    products, exponents, run, run_exponents = terms
    for at in range(len(steps)):
        operation, x, y, z = steps[at, 0], steps[at, 1], steps[at, 2], steps[at, 3]
        if operation == ADD:
            registers[FIRST_FREE + at] = nearest(registers[x] + registers[y], adder)
            continue
        for place in range(y - x):
            k = ks[x + place]
            run[place], run_exponents[place] = products[k], exponents[k]
        registers[FIRST_FREE + at] = run_chain(settings, run, run_exponents, y - x, registers[z])


@jitable
def _format(formats: Array, index: int) -> Accumulator:
    return Accumulator(formats[index, 0], formats[index, 1], formats[index, 2])
