"""NVIDIA's ex2.approx, rcp.approx and rsqrt.approx: a quadratic from a table, in integers.

The scheme is the one that Carleton's ptx-math describes. The coefficients are fitted to our recording of an H100.
"""

import functools
import json
import math
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from emu.dtypes.formats import F32, INT32, Array
from emu.isa.formulas import Value, signed_bits, specialise, with_sign_of
from emu.isa.machine import Machine

Instruction = Literal["ex2", "rcp", "rsqrt"]

TABLE_FILE = Path(__file__).with_name("approximate_tables.json")
_LEAST_NORMAL = 2.0**-126


class Scheme(NamedTuple):
    """With t the argument's low bits, the result is (C0 2^a + C1 t 2^b + C2 square(t) + offset) / 2^point."""

    low_bits: int
    shifts: tuple[int, int]
    offset: int
    point: int


SCHEMES = {
    "ex2": Scheme(17, (32, 19), 0x6FC4 << 18, 57),
    "rcp": Scheme(16, (30, 17), 0x67E7 << 17, 56),
    "rsqrt": Scheme(17, (31, 17), 0xFFFF << 17, 57),
}


@functools.cache
def short_squares(low_bits: int) -> Array:
    """The hardware squares 17 bits, and leaves out every partial product below 2^19."""
    bits = [np.arange(1 << low_bits) << 17 - low_bits >> place & 1 for place in range(17)]
    places = [(i, j, i + j + (i != j)) for j in range(17) for i in range(j + 1)]
    squares = sum((bits[i] & bits[j]) << weight for i, j, weight in places if weight >= 19)
    return np.asarray(squares >> 2 * (17 - low_bits))


@functools.cache
def _coefficients(instruction: Instruction) -> Array:
    return np.array(json.loads(TABLE_FILE.read_text())[instruction], np.int32).T.copy()


def approximate(machine: Machine, x: Array, instruction: Instruction, flush_subnormals: bool) -> Array:
    low_bits = SCHEMES[instruction].low_bits
    arguments = machine.apply(specialise(_argument, instruction, flush_subnormals), INT32, x)
    rows = [np.asarray(column.take(arguments >> low_bits)) for column in _coefficients(instruction)]
    squares = np.asarray(short_squares(low_bits).take(arguments & (1 << low_bits) - 1))
    return machine.apply(specialise(_result, instruction, flush_subnormals), F32, x, *rows, squares)


def _prescale(instruction: str, flushes: bool, x: Value) -> Value:
    """The unit itself always flushes. The compiler gets round that by scaling the input, and later the result."""
    if flushes:
        return x.like(1)
    if instruction == "ex2":
        return (x < -126).select(0.5, x.like(1))
    scale = (abs(x) < _LEAST_NORMAL).select(2.0**24, x.like(1))
    return (abs(x) > 2.0**126).select(0.25, scale) if instruction == "rcp" else scale


def _reduced(instruction: str, x: Value) -> tuple[Value, Value]:
    """The argument of the table, and the power of two that scales its result."""
    if instruction == "ex2":
        fixed = ((abs(x) < 255).select(abs(x), 255) * 2.0**23).to("i32")
        fixed = (x < 0).select(-fixed - (fixed & 0x7FFFFF > 0).to("i32"), fixed)
        return fixed & 0x7FFFFF, fixed >> 23
    exponent, fraction = (signed_bits(x) >> 23 & 0xFF) - 127, signed_bits(x) & 0x7FFFFF
    return (fraction, -exponent) if instruction == "rcp" else (fraction | (exponent & 1) << 23, -(exponent >> 1))


def _argument(instruction: str, flushes: bool, x: Value) -> Value:
    return _reduced(instruction, x * _prescale(instruction, flushes, x))[0]


def _result(
    instruction: str, flushes: bool, x: Value, constant: Value, slope: Value, curve: Value, square: Value
) -> Value:
    scheme, scale = SCHEMES[instruction], _prescale(instruction, flushes, x)
    x = x * scale
    argument, exponent = _reduced(instruction, x)
    low = (argument & (1 << scheme.low_bits) - 1).to("i64")
    total = (constant.to("i64") << scheme.shifts[0]) + (slope.to("i64") * low << scheme.shifts[1])
    total = total + curve.to("i64") * square + scheme.offset
    # The total is from a half to 2. Thirty of its bits fit a float64 exactly, whose own bits are then cut.
    near_one = (signed_bits((total >> scheme.point - 30).to("f64") * 2.0**-30) >> 29 << 29).view("f64").to("f32")
    if instruction == "rsqrt":
        near_one = argument.equals(0).select(1, near_one)
    field = (signed_bits(near_one) >> 23) + exponent
    y = (field < 1).select(0, (field > 254).select(math.inf, (signed_bits(near_one) + (exponent << 23)).view("f32")))
    if instruction == "ex2":
        return x.is_nan().select(x, scale.equals(1).select(y, y * y))
    y = with_sign_of(x, (abs(x) < _LEAST_NORMAL).select(math.inf, (abs(x) < math.inf).select(y, 0)))
    if instruction == "rcp":
        return x.is_nan().select(x, y * scale)
    return (x > -_LEAST_NORMAL).select(y * scale.sqrt(), math.nan)


def _divisor_scale(b: Value) -> Value:
    return _prescale("rcp", False, b)


def _scaled_divisor(b: Value) -> Value:
    return b * _divisor_scale(b)


def _times_reciprocal(a: Value, b: Value, reciprocal: Value) -> Value:
    return a * _divisor_scale(b) * reciprocal


def full_range_quotient(machine: Machine, a: Array, b: Array) -> Array:
    """div.full.f32, which is what Triton makes of `/`."""
    reciprocal = approximate(machine, machine.apply(_scaled_divisor, F32, b), "rcp", True)
    return machine.apply(_times_reciprocal, F32, a, b, reciprocal)
