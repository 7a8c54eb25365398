"""The general loop: any float unit on any values, one output at a time. Every product is exact in float64."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from emu.dtypes.formats import F16, Array, Format
from emu.host.compiler import compile_function, jitable
from emu.host.intrinsics import IEEE_MODE, pointer, reinterpret, swap_float_mode
from emu.isa.gemm.layout import RESULT, A, B, C, Region
from emu.isa.selection import Product
from emu.isa.units import GROUP_LENGTH, MAX_BLOCK_LENGTH

_FAMILIES = ("T", "S", "G", "H", "E", "P", "R", "R2", "fma", "mul_add")
_T, _S, _G, _H, _E, _P, _R, _R2, _FMA, _MUL_ADD = range(len(_FAMILIES))
NO_SAY = -10_000  # The exponent of a zero.


class Arithmetic(NamedTuple):
    family: int
    block_length: int
    step: int
    alignment_bits: int
    exponent_floor: int
    result_bits: int
    toward_zero: int
    fraction_bits: int  # This and the next two are the accumulator's.
    lowest_exponent: int
    highest_exponent: int


class Operand(NamedTuple):
    size: int
    padding_bits: int
    sign_bit: int
    fraction_bits: int
    bias: int
    max_code: int
    infinity_code: int
    lone_nan_code: int
    lowest_exponent: int  # At which the unit aligns it.
    flushes: int
    scale_fraction_bits: int  # Of the scale in the high byte: 0 for e8m0, 3 for e4m3, and -1 if there is none.
    aligns_by_scale_alone: int


@functools.lru_cache(maxsize=4096)
def parameters(product: Product) -> tuple[Arithmetic, Operand, Operand]:
    unit, result = product.unit, product.unit.accumulate

    def operand(form: Format) -> Operand:
        return Operand(
            2 if unit.scale else form.dtype.itemsize,
            form.padding_bits,
            form.sign_bit,
            form.fraction_bits,
            form.bias,
            form.max_code,
            form.infinity_code or -1,
            form.sign_bit if form.specials == "negative_zero" else -1,
            (F16 if unit.family == "H" else form).lowest_exponent,
            int(unit.family == "P"),
            unit.scale.fraction_bits if unit.scale else -1,
            int(unit.family == "G"),
        )

    arithmetic = Arithmetic(
        _FAMILIES.index(unit.family),
        unit.block_length,
        unit.step,
        unit.alignment_bits or 0,
        unit.exponent_floor or 0,
        unit.result_bits or 0,
        int(unit.rounding == "toward_zero"),
        result.fraction_bits,
        result.lowest_exponent,
        result.highest_exponent,
    )
    return arithmetic, operand(product.a), operand(product.b)


@functools.cache
def compiled() -> Callable[..., Any]:
    table = numba.int64[:, ::1]
    arithmetic, operand, region = (
        numba.types.NamedUniTuple(numba.int64, len(kind._fields), kind) for kind in (Arithmetic, Operand, Region)
    )
    return compile_function(_finish, (arithmetic, operand, operand, table, table, numba.int64, region))


def _finish(
    unit: Arithmetic, a: Operand, b: Operand, addresses: Array, strides: Array, depth: int, region: Region
) -> None:
    """Compute each output of the region that is NaN so far. The accumulator is held as float32."""
    mode = swap_float_mode(IEEE_MODE)
    padded = (depth + unit.step - 1) // unit.step * unit.step
    numbers, integers = np.empty(2 * padded + 2 * MAX_BLOCK_LENGTH), np.empty(2 * padded, np.int64)
    products, column_values = pointer(numbers.ctypes.data, np.float64), numbers[padded:]
    exponents, column_exponents = pointer(integers.ctypes.data, np.int64), integers[padded:]
    scratch = pointer(numbers.ctypes.data + 16 * padded, np.float64)
    for matrix in range(region.first_matrix, region.last_matrix):
        for column in range(region.first_column, region.last_column):
            decoded = False
            for row in range(region.first_row, region.last_row):
                place = addresses[RESULT, matrix] + row * strides[RESULT, 0] + column * strides[RESULT, 1]
                if not math.isnan(pointer(place, np.float32)[0]):
                    continue
                if not decoded:
                    decoded, first = True, addresses[B, matrix] + column * strides[B, 1]
                    for k in range(depth):
                        column_values[k], column_exponents[k] = decode(first + k * strides[B, 0], b)
                first = addresses[A, matrix] + row * strides[A, 0]
                for k in range(depth):
                    value, exponent = decode(first + k * strides[A, 1], a)
                    products[k], exponents[k] = value * column_values[k], exponent + column_exponents[k]
                for k in range(depth, padded):
                    products[k], exponents[k] = 0.0, NO_SAY
                c = pointer(addresses[C, matrix] + row * strides[C, 0] + column * strides[C, 1], np.float32)[0]
                total = chain_blocks(unit, products, exponents, padded, float(np.float64(c)), scratch)
                pointer(place, np.int32)[0] = (
                    2**31 - 1 if math.isnan(total) else reinterpret(np.float32(total), np.int32)
                )
    swap_float_mode(mode)
    numbers[0] = integers[0] = 0  # Keeps them allocated until here.


@jitable
def decode(address: Any, form: Operand) -> tuple[float, int]:
    if form.size == 1:
        code = np.int64(pointer(address, np.uint8)[0])
    elif form.size == 2:
        code = np.int64(pointer(address, np.uint16)[0])
    else:
        code = np.int64(pointer(address, np.uint32)[0]) >> form.padding_bits
    scale_code = code >> 8
    if form.scale_fraction_bits >= 0:
        code &= 0xFF
    magnitude = code & (form.sign_bit - 1)
    field = max(magnitude >> form.fraction_bits, np.int64(1))
    value = (magnitude - ((field - 1) << form.fraction_bits)) * _two_to(field - form.bias - form.fraction_bits)
    if magnitude > form.max_code or code == form.lone_nan_code:
        value = math.inf if magnitude == form.infinity_code else math.nan
    elif form.flushes and magnitude >> form.fraction_bits == 0:
        return 0.0, NO_SAY
    exponent = max(_exponent(value), form.lowest_exponent) if magnitude else NO_SAY
    if form.scale_fraction_bits >= 0:
        scale, shift = _decode_scale(scale_code, form.scale_fraction_bits)
        value *= scale
        exponent = NO_SAY if value == 0 else shift if form.aligns_by_scale_alone else exponent + shift
    return value * (-1.0 if code & form.sign_bit else 1.0), exponent


@jitable
def _decode_scale(code: Any, fraction_bits: int) -> tuple[Any, Any]:
    if fraction_bits == 0:
        return math.nan if code == 0xFF else _two_to(code - 127), code - 127
    code &= 0x7F
    field = max(code >> 3, np.int64(1))
    return math.nan if code == 0x7F else (code - (field - 1) * 8) * _two_to(field - 10), field - 7


@jitable
def _two_to(exponent: Any) -> Any:
    return reinterpret(np.int64(exponent + 1023) << 52, np.float64)


@jitable
def _exponent(x: Any) -> Any:
    return (reinterpret(x, np.int64) >> 52 & 0x7FF) - 1023


@jitable
def _round(x: Any, unit: Arithmetic, fraction_bits: int, toward_zero: int) -> Any:
    """Into the accumulator's range of exponents. A zero keeps its sign."""
    if not math.isfinite(x):
        return x
    last_place = max(_exponent(x), unit.lowest_exponent) - fraction_bits
    steps = x * _two_to(-last_place)
    x = (np.trunc(steps) if toward_zero else np.rint(steps)) * _two_to(last_place)
    return x * math.inf if _exponent(x) > unit.highest_exponent else x


@jitable
def nearest(x: Any, unit: Arithmetic) -> Any:
    return _round(x, unit, unit.fraction_bits, np.int64(0))  # type: ignore[arg-type]


@jitable
def _round_down(x: Any, last_place: int) -> Any:
    return np.floor(x * _two_to(-last_place)) * _two_to(last_place)


@jitable
def chain_blocks(unit: Arithmetic, products: Any, exponents: Any, length: int, c: Any, scratch: Any) -> Any:
    for start in range(0, length, unit.block_length):
        stop = start + unit.block_length
        if unit.family == _G:
            _add_groups(products, exponents, start, stop)
        if unit.family in (_T, _S, _G):
            c = _truncated(unit, products, exponents, start, stop, np.int64(0), np.int64(0), c)
        elif unit.family == _H:
            block = 0.0
            for half in range(0, 4, 2):
                block = _truncated(unit, products, exponents, start, stop, np.int64(2), half, block)
            c = nearest(block + c, unit)
        elif unit.family == _P:
            c = _pairwise(unit, products, start, stop, c, scratch)
        elif unit.family in (_R, _R2):
            c = _rounded_down(unit, products, exponents, start, stop, c)
        elif unit.family == _MUL_ADD:
            c = nearest(nearest(products[start], unit) + c, unit)
        else:
            c = nearest(_sum_to_odd(products, start, stop, c + 0.0 if unit.family == _E else c, scratch), unit)
        if math.isnan(c):
            break
    return c


@jitable
def _add_groups(products: Any, exponents: Any, start: int, stop: int) -> None:
    """Each group's exact sum takes the place of its first product."""
    for first in range(start, stop, GROUP_LENGTH):
        for k in range(first + 1, first + GROUP_LENGTH):
            products[first], exponents[first] = products[first] + products[k], max(exponents[first], exponents[k])
            products[k] = 0.0


@jitable
def _cut_sum(
    products: Any, exponents: Any, start: int, stop: int, mask: Any, wanted: Any, floor: Any, bits: int
) -> tuple[Any, Any]:
    """Over each k whose place in the block has `wanted` under `mask`: the sum of the cut products, and their top."""
    top = floor
    for k in range(start, stop):
        if (k - start) & mask == wanted:
            top = max(top, exponents[k])
    total, scale = 0.0, _two_to(bits - top)
    for k in range(start, stop):
        if (k - start) & mask == wanted:
            total += np.trunc(products[k] * scale)
    return total * _two_to(top - bits), top


@jitable
def _truncated(
    unit: Arithmetic, products: Any, exponents: Any, start: int, stop: int, mask: Any, wanted: Any, c: Any
) -> Any:
    floor = unit.exponent_floor if c == 0 else max(_exponent(c), unit.lowest_exponent, unit.exponent_floor)
    special = 0.0 if math.isfinite(c) else c
    for k in range(start, stop):
        if (k - start) & mask == wanted and not math.isfinite(products[k]):
            special += products[k]
    if special != 0:
        return special
    total, top = _cut_sum(products, exponents, start, stop, mask, wanted, floor, unit.alignment_bits)
    total += np.trunc(c * _two_to(unit.alignment_bits - top)) * _two_to(top - unit.alignment_bits)
    return _round(total, unit, unit.result_bits, unit.toward_zero) + 0.0


@jitable
def _rounded_down(unit: Arithmetic, products: Any, exponents: Any, start: int, stop: int, c: Any) -> Any:
    special = 0.0 if math.isfinite(c) else c
    for k in range(start, stop):
        if not abs(products[k]) < 2.0**128:
            special += products[k] * math.inf
    if special != 0:
        return special
    bits, mask, below_all = unit.alignment_bits, np.int64(unit.family == _R2), np.int64(-400)
    even, even_top = _cut_sum(products, exponents, start, stop, mask, np.int64(0), below_all, bits)
    odd, odd_top = _cut_sum(products, exponents, start, stop, mask, np.int64(1), below_all, bits)
    products_top = max(even_top, odd_top)
    total = _round_down(even, products_top - bits) + _round_down(odd, products_top - bits)
    c_exponent = max(_exponent(c), unit.lowest_exponent)
    top = max(products_top, c_exponent)
    if unit.family == _R2 and c_exponent < top - bits - 1:
        c = 0.0
    total = _round_down(total, top - 32) + _round_down(c, top - bits) + 0.0
    return nearest(_round_down(total, max(_exponent(total), unit.lowest_exponent) - 31), unit)


@jitable
def _flushed(x: Any, unit: Arithmetic) -> Any:
    x = nearest(x, unit)
    return x * 0.0 if _exponent(x) < unit.lowest_exponent else x


@jitable
def _pairwise(unit: Arithmetic, products: Any, start: int, stop: int, c: Any, level: Any) -> Any:
    if start % unit.step == 0 and _exponent(c) < unit.lowest_exponent:
        c = 0.0
    count = stop - start
    for index in range(count):
        level[index] = _flushed(products[start + index], unit)
    while count > 1:
        count //= 2
        for index in range(count):
            level[index] = _flushed(level[2 * index] + level[2 * index + 1], unit)
    return _flushed(c + level[0], unit)


@jitable
def _two_sum(x: Any, y: Any) -> tuple[Any, Any]:
    """The rounded sum, and exactly what it lacks."""
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


@jitable
def _sum_to_odd(products: Any, start: int, stop: int, c: Any, parts: Any) -> Any:
    """The exact sum, rounded to odd, so that it can be rounded again. `parts` holds it as disjoint floats."""
    parts[0], count, rough = c, 1, c
    for k in range(start, stop):
        carry, kept = products[k], 0
        rough += carry
        for index in range(count):
            carry, lost = _two_sum(carry, parts[index])
            if lost != 0:
                parts[kept] = lost
                kept += 1
        parts[kept], count = carry, kept + 1
    if not math.isfinite(rough):
        return rough
    total = parts[count - 1]
    for index in range(count - 2, -1, -1):
        total, lost = _two_sum(total, parts[index])
        if lost != 0:
            code = reinterpret(total, np.int64) - ((lost < 0) != (total < 0))
            return reinterpret(code | 1, np.float64)
    return total
