"""NVIDIA's approximate instructions, bit for bit. docs/arithmetic.md describes each.

The special-function unit takes an f32, and evaluates one of the tables in `quadratics`. It flushes subnormals, except
in tanh. Without `.ftz` the assembler gets round that, by scaling the argument and then the result.
"""

import itertools
import math
from collections.abc import Callable
from typing import Literal

from emu.dtypes.formats import F32, CastMode, Format
from emu.host.values import V, Value, absolute
from emu.isa.formulas import power_of_two, signed_bits, with_sign_of
from emu.isa.scalar.conversions import convert
from emu.isa.scalar.quadratics import TANH_ROW_BITS, exact_value, value_near_one

Instruction = Literal["ex2", "rcp", "rsqrt"]  # Those that are also an op, `nvidia_approx`.

_LEAST_NORMAL = 2.0**-126
_LEAST_NORMAL_F64 = 2.0**-1022
_FRACTION = 0x7FFFFF
_TURNS_PER_RADIAN = float.fromhex("0x1.45f306p-3")  # The f32 nearest to 1 / (2 pi).
_LOG2_E_OVER_252 = float.fromhex("0x1.77313ap-8")
_LOG2_E_HIGH, _LOG2_E_LOW = float.fromhex("0x1.715476p+0"), float.fromhex("0x1.4ae0cp-26")
_TANH_FIRST_ROWS = tuple(itertools.accumulate((1 << bits for bits in TANH_ROW_BITS.values()), initial=0))


def ex2(x: V, flushes: bool) -> V:
    if not flushes:
        is_tiny = x < -126
        y = ex2(is_tiny.select(x * 0.5, x), True)
        return is_tiny.select(y * y, y)
    # x with 23 fraction bits. A negative one is complemented, unless it is whole.
    fixed = ((absolute(x) < 255).select(absolute(x), 255) * 2.0**23).to("i32")
    has_fraction = (fixed & _FRACTION) > 0
    fixed = (x < 0).select(-fixed - has_fraction.to("i32"), fixed)
    return x.is_nan().select(x, _scaled(value_near_one("ex2", fixed & _FRACTION), fixed >> 23))


def expf(x: V) -> V:
    """CUDA's accurate `expf`, which takes the whole part out of x log2(e) before `ex2`."""
    place = x.fma(_LOG2_E_OVER_252, 0.5).at_least(0).at_most(1)
    whole = (place.to("f64") * 252).floor().to("f32") - 126
    y = ex2(x.fma(_LOG2_E_LOW, x.fma(_LOG2_E_HIGH, -whole)), True)
    return y * power_of_two(whole.is_nan().select(0, whole).to("i32"))


def rcp(x: V, flushes: bool) -> V:
    if not flushes:
        scale = divisor_scale(x)
        return rcp(x * scale, True) * scale
    exponent, fraction = _fields(x)
    return x.is_nan().select(x, _inverted_at_the_ends(x, _scaled(value_near_one("rcp", fraction), -exponent)))


def rsqrt(x: V, flushes: bool) -> V:
    if not flushes:
        is_tiny = absolute(x) < _LEAST_NORMAL
        y = rsqrt(is_tiny.select(x * 2.0**24, x), True)
        return is_tiny.select(y * 2.0**12, y)
    exponent, fraction = _fields(x)
    argument = fraction | ((exponent & 1) << 23)  # The table runs from 1 to 4.
    near_one = argument.equals(0).select(1, value_near_one("rsqrt", argument))
    y = _inverted_at_the_ends(x, _scaled(near_one, -(exponent >> 1)))
    return (x > -_LEAST_NORMAL).select(y, math.nan)


def sqrt(x: V, flushes: bool) -> V:
    if not flushes:
        is_tiny = absolute(x) < _LEAST_NORMAL
        y = sqrt(is_tiny.select(x * 2.0**24, x), True)
        return is_tiny.select(y * 2.0**-12, y)
    exponent, fraction = _fields(x)
    near_one = value_near_one("sqrt", fraction | ((exponent & 1) << 23))  # The table runs from 1 to 4.
    y = (x < math.inf).select(near_one * power_of_two(exponent >> 1), x)
    return (absolute(x) < _LEAST_NORMAL).select(with_sign_of(x, x.like(0)), (x > 0).select(y, math.nan))


def lg2(x: V, flushes: bool) -> V:
    if not flushes:
        is_tiny = absolute(x) < _LEAST_NORMAL
        y = lg2(is_tiny.select(x * 2.0**24, x), True)
        return is_tiny.select(y - 24, y)
    exponent, fraction = _fields(x)
    # The logarithm with 36 fraction bits. The magnitude of a negative one is its complement, which is one unit short.
    fixed = ((exponent.to("f64") + exact_value("lg2", fraction)) * 2.0**36).floor()
    y = _cut((fixed < 0).select(fixed + 1, fixed) * 2.0**-36)
    y = x.equals(1).select(0, (x < math.inf).select(y, x))
    return (absolute(x) < _LEAST_NORMAL).select(-math.inf, (x > 0).select(y, math.nan))


def sin(x: V, flushes: bool) -> V:
    """A subnormal is as good as zero, whether or not it is flushed."""
    return (absolute(x) < math.inf).select(with_sign_of(x, _sine(angle(x))), math.nan)


def cos(x: V, flushes: bool) -> V:
    return (absolute(x) < math.inf).select(_sine(angle(x) + (1 << 23)), math.nan)


def tanh(x: V, flushes: bool) -> V:
    """It has no form that flushes."""
    exponent, fraction = _fields(x)
    binade = exponent - min(TANH_ROW_BITS)
    # After the bits that pick the row, the table takes only 17 more.
    within_binade = fraction >> (6 - binade.look_up(tuple(TANH_ROW_BITS.values())))
    argument = (binade.look_up(_TANH_FIRST_ROWS) << 17) + within_binade
    # The rows below a half hold multiples of tanh, so that they keep its precision.
    y = _cut(exact_value("tanh", argument)) * power_of_two((exponent + 1).at_most(0))
    return (absolute(x) >= 2.0**-8).select(with_sign_of(x, (absolute(x) < 8).select(y, 1)), x)


BY_NAME: dict[str, Callable[[Value, bool], Value]] = {
    function.__name__: function for function in (ex2, rcp, rsqrt, sqrt, lg2, sin, cos, tanh)
}


def approximate(instruction: str, flushes: bool, x: Value) -> Value:
    """On an f32. With its settings first, for `specialise`."""
    return BY_NAME[instruction](x, flushes)


def approximate_narrow(instruction: str, form: Format, x: Value) -> Value:
    """The code of ex2 or tanh in f16 or bf16, of x as an f32. The unit's result is cut, but overflows to infinity."""
    assert form.infinity_code and form.nan_code
    y = approximate(instruction, True, x)
    code = convert(y.view("u32"), F32, form, CastMode("toward_zero"))
    if instruction == "ex2":
        overflows = x >= form.highest_exponent + 1
        code = overflows.select(code.like(form.infinity_code), code)
    return y.is_nan().select(code.like(form.nan_code), code)


def rcp_of_upper_word(x: V) -> V:
    """rcp.approx.ftz.f64, which reads and writes only the upper 32 bits."""
    exponent, significand = _upper_fields(x)
    y = _upper_word(rcp(significand, True).to("f64") * 0.5 * power_of_two(1 - exponent.at_most(1023)))
    return _at_the_ends_of_f64(x, (y < _LEAST_NORMAL_F64).select(0, y))


def rsqrt_of_upper_word(x: V) -> V:
    """rsqrt.approx.ftz.f64, likewise."""
    exponent, significand = _upper_fields(x)
    near_one = rsqrt(significand * ((exponent & 1) + 1).to("f32"), True)
    y = _at_the_ends_of_f64(x, _upper_word(near_one.to("f64") * power_of_two(-(exponent >> 1))))
    return (_upper_word(x) > -_LEAST_NORMAL_F64).select(y, math.nan)


def refined_rsqrt(x: V) -> V:
    """rsqrt.approx.f64, for which the assembler adds to the unit's estimate two more terms of a series."""
    is_tiny = absolute(x) < _LEAST_NORMAL_F64
    x = is_tiny.select(x * 2.0**54, x)
    estimate = rsqrt_of_upper_word(x)
    error = (-x).fma(estimate * estimate, 1)
    y = error.fma(0.375, 0.5).fma(error * estimate, estimate)
    y = (x.equals(0) | x.equals(math.inf)).select(estimate, x.is_nan().select(x, y))
    return is_tiny.select(y * 2.0**27, y)


def divisor_scale(b: V) -> V:
    """The power of two that brings a divisor to where neither it nor its reciprocal is subnormal."""
    return (absolute(b) > 2.0**126).select(0.25, (absolute(b) < _LEAST_NORMAL).select(2.0**24, b.like(1)))


def full_range_quotient(a: V, b: V) -> V:
    """div.full.f32, which is what Triton makes of `/`."""
    scale, reciprocal = scaled_reciprocal(b)
    return a * scale * reciprocal


def scaled_reciprocal(b: V, *, is_full_range: bool = True) -> tuple[V, V]:
    """The two factors by which div.full.f32, or else div.approx.f32, multiplies its dividend, one after the other."""
    scale = divisor_scale(b) if is_full_range else divisor_scale(b).at_least(1)
    return scale, rcp(b * scale, True)


def angle(x: V) -> V:
    """|x| as 25 bits of a turn, less its whole turns. The assembler multiplies by 1 / (2 pi), rounding toward zero."""
    turns = _cut(absolute(x).to("f64") * _TURNS_PER_RADIAN)
    return (turns < 2.0**23).select((turns - turns.floor()) * 2.0**25, 0).to("i32")


def _sine(angle: V) -> V:
    """The table is the first quarter of a turn. The second and fourth read it backward, by complementing the bits."""
    y = _cut(exact_value("sin", (angle & (1 << 23)).equals(0).select(angle, ~angle) & _FRACTION))
    return (angle & (1 << 24)).equals(0).select(y, -y)


def _cut(x: V) -> V:
    """An f64 as an f32, rounded toward zero unless that is subnormal."""
    return (signed_bits(x) >> 29 << 29).view("f64").to("f32")


def _fields(x: V) -> tuple[V, V]:
    """The unbiased exponent field, and the fraction field."""
    return ((signed_bits(x) >> 23) & 0xFF) - 127, signed_bits(x) & _FRACTION


def _scaled(near_one: V, exponent: V) -> V:
    """near_one 2^exponent, flushed."""
    field = (signed_bits(near_one) >> 23) + exponent
    scaled = (signed_bits(near_one) + (exponent << 23)).view("f32")
    return (field < 1).select(0, (field > 254).select(math.inf, scaled))


def _inverted_at_the_ends(x: V, magnitude: V) -> V:
    """With x's sign: infinity for a zero or subnormal x, zero for an infinite one, and otherwise `magnitude`."""
    return with_sign_of(
        x, (absolute(x) < _LEAST_NORMAL).select(math.inf, (absolute(x) < math.inf).select(magnitude, 0))
    )


def _upper_word(x: V) -> V:
    return (signed_bits(x) >> 32 << 32).view("f64")


def _upper_fields(x: V) -> tuple[V, V]:
    """An f64's unbiased exponent field, and as an f32 from 1 to 2 the part of its significand in its upper word."""
    word = signed_bits(x) >> 32
    significand = ((word & 0xFFFFF).to("i32") << 3 | 127 << 23).view("f32")
    return ((word >> 20) & 0x7FF) - 1023, significand


def _at_the_ends_of_f64(x: V, magnitude: V) -> V:
    """As `_inverted_at_the_ends`. A NaN stays one only if its upper word says so."""
    size = absolute(_upper_word(x))
    y = (size < _LEAST_NORMAL_F64).select(math.inf, (size < math.inf).select(magnitude, 0))
    return size.is_nan().select(math.nan, with_sign_of(x, y))
