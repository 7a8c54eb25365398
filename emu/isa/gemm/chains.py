"""One chain on any values, in compiled scalar code: decoding its operands, and its family's step on each block.

A product is described to compiled code by a table of int64, its settings, so one compiled loop serves every unit.
Only the loop over blocks is compiled for each family, and the settings hold its address.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from emu.dtypes.formats import F32, Array, Format
from emu.host.compiler import compile_callback
from emu.host.intrinsics import address, call, pointer, reinterpret, stack_array
from emu.host.jitable import jitable
from emu.isa.gemm.blocks import EXPONENT_OF_ZERO, Accumulator, Block, leading_exponent, two_to
from emu.isa.selection import Product
from emu.isa.traits import Reading
from emu.isa.units import MAX_BLOCK_LENGTH


class Encoding(NamedTuple):
    """A float format, as a unit reads it."""

    size: int  # In bytes.
    padding_bits: int
    sign_bit: int
    magnitude_mask: int
    fraction_bits: int
    bias: int
    has_zero: int
    max_code: int
    infinity_code: int  # This and the next are -1 if there is none.
    lone_nan_code: int
    lowest_exponent: int  # That the unit gives a value other than zero.
    flushes_subnormals: int
    flushes_keeping_sign: int


# Places in the settings.
_BLOCK_LOOP, _BLOCK_LENGTH, _STEP, _SCALE_LENGTH, _ALIGNS_BY_SCALE_ALONE, _NAN_CODE, _ACCUMULATOR = range(7)
A_ENCODING = _ACCUMULATOR + len(Accumulator._fields)
B_ENCODING = A_ENCODING + len(Encoding._fields)
_SCALE_ENCODING = B_ENCODING + len(Encoding._fields)
_PARAMETERS = _SCALE_ENCODING + len(Encoding._fields)

# The arguments of a loop over blocks.
_SETTINGS, _PRODUCTS, _EXPONENTS, _LENGTH, _C_BITS = range(5)
_SCRATCH_LENGTH = 2 * MAX_BLOCK_LENGTH
_QUIET_NAN = 0x7FF8 << 48


@functools.lru_cache(maxsize=4096)
def settings_of(product: Product) -> Array:
    """For a product of floats whose operands and accumulator float32 can hold."""
    unit, reading = product.unit, product.unit.reading
    step = unit.general_step()
    if step is None or unit.accumulate.native != F32.native:
        raise TypeError(f"the general loop cannot run family {unit.family} into {unit.accumulate}")
    a, b = (_encoding(form, reading) for form in product[1:])
    scale = unit.scale or F32  # Unread if there is none.
    return np.array(
        [
            _block_loop(step.function),
            unit.block_length,
            unit.step,
            unit.scale_length or 0,
            reading.aligns_by_scale_alone,
            unit.nan_code or 0,
            *accumulator_of(unit.accumulate),
            *a,
            *b,
            *_encoding(scale, Reading())._replace(sign_bit=0),  # A scale's sign is ignored.
            *step.parameters,
        ],
        np.int64,
    )


def accumulator_of(form: Format) -> Accumulator:
    return Accumulator(form.fraction_bits, form.lowest_exponent, form.highest_exponent)


@functools.cache
def _encoding(form: Format, reading: Reading) -> Encoding:
    return Encoding(
        form.dtype.itemsize,
        form.padding_bits,
        form.sign_bit,
        form.magnitude_mask,
        form.fraction_bits,
        form.bias,
        form.has_zero,
        form.max_code,
        form.infinity_code or -1,
        form.sign_bit if form.specials == "negative_zero" else -1,
        reading.lowest_exponent(form),
        reading.flushes_subnormals,
        reading.flushes_as_float32 and form.lowest_exponent == F32.lowest_exponent,
    )


@functools.cache
def _block_loop(step: Callable[..., float]) -> int:
    def block_loop(arguments: Any) -> Any:
        settings = pointer(arguments[_SETTINGS], np.int64)
        accumulator = Accumulator(settings[_ACCUMULATOR], settings[_ACCUMULATOR + 1], settings[_ACCUMULATOR + 2])
        parameters = pointer(arguments[_SETTINGS] + 8 * _PARAMETERS, np.int64)
        scratch, length = stack_array(_SCRATCH_LENGTH, np.float64), settings[_BLOCK_LENGTH]
        c = reinterpret(arguments[_C_BITS], np.float64)
        for k in range(0, arguments[_LENGTH], length):
            products = pointer(arguments[_PRODUCTS] + 8 * k, np.float64)
            exponents = pointer(arguments[_EXPONENTS] + 8 * k, np.int64)
            c = step(Block(products, exponents, length, k, scratch), c, accumulator, parameters)
            if math.isnan(c) and settings[_NAN_CODE]:
                break
        return reinterpret(c, np.int64)

    return compile_callback(block_loop)


@jitable
def run_chain(settings: Any, products: Any, exponents: Any, length: int, c: float) -> float:
    """The chain of `length` products from c. It overwrites both pointers' items, and MAX_BLOCK_LENGTH more."""
    step = settings[_STEP]
    padded = (length + step - 1) // step * step
    for k in range(length, padded):
        products[k], exponents[k] = 0.0, EXPONENT_OF_ZERO
    arguments = stack_array(5, np.int64)
    arguments[_SETTINGS], arguments[_LENGTH] = address(settings), padded
    arguments[_PRODUCTS], arguments[_EXPONENTS] = address(products), address(exponents)
    arguments[_C_BITS] = reinterpret(c, np.int64)
    total: float = reinterpret(call(settings[_BLOCK_LOOP], arguments), np.float64)
    return total


@jitable
def float32_code(settings: Any, total: float) -> int:
    """The bits of a chain's result."""
    if not math.isnan(total):
        return int(reinterpret(np.float32(total), np.int32))
    wide = reinterpret(total, np.int64)
    return int(settings[_NAN_CODE] or (wide >> 63 << 31) | 0x7FC00000 | ((wide >> 29) & 0x3FFFFF))


class Line(NamedTuple):
    """Where a row of a or a column of b lies. Strides are in bytes, and a unit without scales ignores the last two."""

    first: int
    stride: int
    first_scale: int
    scale_stride: int


@jitable
def decode_line(settings: Any, side: int, line: Line, length: int, values: Any, exponents: Any) -> None:
    """Write each element's value, times its scale, and its exponent. `side` is A_ENCODING or B_ENCODING."""
    encoding = _encoding_at(settings, side)
    for k in range(length):
        values[k], exponents[k] = _decode(line.first + k * line.stride, encoding)
    group = settings[_SCALE_LENGTH]
    if not group:
        return
    scale_encoding = _encoding_at(settings, _SCALE_ENCODING)
    for first in range(0, length, group):
        scale, shift = _decode(line.first_scale + first // group * line.scale_stride, scale_encoding)
        for k in range(first, min(first + group, length)):
            values[k] *= scale
            if values[k] == 0:
                exponents[k] = EXPONENT_OF_ZERO
            else:
                exponents[k] = shift if settings[_ALIGNS_BY_SCALE_ALONE] else exponents[k] + shift


@jitable
def _encoding_at(settings: Any, place: int) -> Encoding:
    at = pointer(address(settings) + 8 * place, np.int64)
    return Encoding(at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7], at[8], at[9], at[10], at[11], at[12])


@jitable
def _decode(place: int, form: Encoding) -> tuple[float, int]:
    """The value at an address, and its exponent."""
    if form.size == 1:
        code = np.int64(pointer(place, np.uint8)[0])
    elif form.size == 2:
        code = np.int64(pointer(place, np.uint16)[0])
    else:
        code = np.int64(pointer(place, np.uint32)[0]) >> form.padding_bits
    magnitude: Any = code & form.magnitude_mask
    field = magnitude >> form.fraction_bits
    if magnitude > form.max_code or code == form.lone_nan_code:
        payload = (magnitude - form.infinity_code) << (52 - form.fraction_bits) if form.infinity_code > 0 else 0
        value = math.inf if magnitude == form.infinity_code else reinterpret(_QUIET_NAN | payload, np.float64)
    elif form.flushes_keeping_sign and field == 0:
        value = 0.0
    elif form.flushes_subnormals and field == 0:
        return 0.0, EXPONENT_OF_ZERO
    else:
        field = max(field, form.has_zero)  # Subnormals share the exponent of field 1.
        significand = magnitude - ((field - 1) << form.fraction_bits)  # This leaves the leading 1 of a normal number.
        value = significand * two_to(field - form.bias - form.fraction_bits)
    exponent = EXPONENT_OF_ZERO if value == 0 else max(leading_exponent(value), form.lowest_exponent)
    return (-value if code & form.sign_bit else value), exponent
