"""exp, log and their kin, as formulas of IEEE operations alone, so that every host and GPU gives the same bits.

exp and exp2 work in their argument's type. The others work in float64, and so are almost always correctly rounded in
any narrower type. docs/accuracy.md has their errors.
"""

import math

from emu.isa.formulas import (
    ESTIMATES,
    Value,
    nearest_whole,
    polynomial,
    power_of_two,
    signed_bits,
    two_product,
    two_sum,
    with_sign_of,
)

LOG2_E = float.fromhex("0x1.71547652b82fep+0")
# ln 2 as two floats, for each width.
_LN2 = {
    32: (float.fromhex("0x1.62e43p-1"), float.fromhex("-0x1.05c61p-29")),
    64: (float.fromhex("0x1.62e42fefa39efp-1"), float.fromhex("0x1.abc9e3b39803fp-56")),
}
_EXP_TAIL = {width: [1 / math.factorial(k) for k in range(2, last + 1)] for width, last in ((32, 7), (64, 13))}
_ATANH_TAIL = [2 / k for k in range(5, 27, 2)]
_TWO_OVER_ROOT_PI = float.fromhex("0x1.20dd750429b6dp+0")
_ROOT_HALF = float.fromhex("0x1.6a09e667f3bcdp-1")
_ERF_TAIL = [_TWO_OVER_ROOT_PI * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(1, 14)]
# (1 + 2x) exp(x^2) erfc(x) in powers of (x - 4) / (x + 4), for x from 0.5 to 28: mpmath.chebyfit with 22 terms.
_ERFC = (
    1.2329951186255526, -0.13962111684056253, 0.015379652102619027, 0.0680970542546948,
    -0.10103906603625375, 0.09373283499828751, -0.06633036581360713, 0.03716751553818893,
    -0.01619773403826592, 0.0050319699756138135, -0.0007577734486762808, -0.00019925671345040716,
    0.00015062249512264785, -2.4398983809134553e-05, -1.12247322473501e-05, 5.7086428044048145e-06,
    2.9955790685567077e-07, -8.22559563206072e-07, 6.702452833728971e-08, 1.0568025135820959e-07,
    -1.2224048303152388e-08, -1.0476718674668371e-08,
)  # fmt: skip
# By mpmath.chebyfit too, each within 2^-38. The first is the normal distribution's tail beyond x, over t exp(-x^2 / 2),
# in powers of t = 4 / (x + 4), for x from 0 to 8. The second is 2^x, for x from -1/2 to 1/2.
_ROUGH_TAIL = (
    0.0997387528116096, 0.09965407009365082, 0.09445198270650698, 0.07436898103274728, 0.09488637753578047,
    -0.061160625753665564, 0.2748650962687307, -0.4335085941544864, 0.5512540312587617, -0.4876875153927212,
    0.25884978410581144, -0.07493697690174166, 0.009224636389515456,
)  # fmt: skip
_ROUGH_EXP2 = (
    1.0, 0.6931471805459335, 0.2402265069581299, 0.05550410941205933, 0.009618129159402558, 0.0013333450568000645,
    0.00015403455852453838, 1.5310079402249296e-05, 1.3255224878668817e-06,
)  # fmt: skip


def _expm1_near_zero(r: Value) -> Value:
    return polynomial(r, _EXP_TAIL[r.width]).fma(r * r, r)


def _reduced(x: Value) -> tuple[Value, Value]:
    """r and n, with x = r + n ln 2."""
    whole, n = nearest_whole(x * LOG2_E)
    high, low = _LN2[x.width]
    return whole.fma(-low, whole.fma(-high, x)), n


def _scaled(x: Value, n: Value, vanishes: Value) -> Value:
    """x 2^n, rounded once. What vanishes is zeroed first, because some CPUs are slow to underflow."""
    return vanishes.select(0, x) * power_of_two(n >> 1) * power_of_two(n - (n >> 1))


def exp(x: Value, correction: Value | None = None) -> Value:
    """exp(x + correction), where that is far below x's last place."""
    limit = 104 if x.width == 32 else 746
    r, n = _reduced(x.at_least(-limit).at_most(limit))
    if correction is not None:
        r = r + (abs(x) < limit).select(correction, 0)
    return _scaled(_expm1_near_zero(r) + 1, n, x <= -limit)


def exp2(x: Value) -> Value:
    limit = 151 if x.width == 32 else 1076
    clamped = x.at_least(-limit).at_most(limit)
    whole, n = nearest_whole(clamped)
    return _scaled(_expm1_near_zero((clamped - whole) * _LN2[x.width][0]) + 1, n, x <= -limit)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive finite float64, as a sum of two. With x = m 2^n, it is 2 atanh(s) + n ln 2."""
    is_tiny = x < 2.0**-1022
    bits = signed_bits(is_tiny.select(x * 2.0**54, x))
    n = (bits - signed_bits(x.like(_ROOT_HALF))) >> 52
    m = (bits - (n << 52)).view("f64")
    whole = n.to("i32").to("f64") - is_tiny.select(x.like(54), 0)
    divisor, divisor_low = two_sum(m, x.like(1))
    s = (m - 1) / divisor
    s_low = s.fma(-divisor_low, s.fma(-divisor, m - 1)) / divisor
    square, square_low = two_product(s, s)
    cube, cube_low = two_product(square, s)
    third = cube / 1.5
    third_low = (third.fma(-1.5, cube) + square_low.fma(s, cube_low)) / 1.5
    rest = polynomial(square, _ATANH_TAIL).fma(cube * square, (s_low * 2).fma(square + 1, third_low))
    series, series_low = two_sum(s * 2, third)
    steps, steps_low = two_product(whole, _LN2[64][0])
    total, total_low = two_sum(steps, series)
    return two_sum(total, total_low + (whole.fma(_LN2[64][1], steps_low) + (series_low + rest)))


def log(x: Value) -> Value:
    x = x.to("f64")
    ordinary = (x < math.inf).select(_log_parts(x)[0], x)
    return x.equals(0).select(-math.inf, (x < 0).select(math.nan, ordinary))


def power(x: Value, y: Value) -> Value:
    x, y = x.to("f64"), y.to("f64")
    high, low = _log_parts(abs(x))
    high = x.equals(0).select(-math.inf, (abs(x) < math.inf).select(high, abs(x)))
    product, product_low = two_product(high, y)
    magnitude = abs(x).equals(1).select(1, exp(product, low.fma(y, product_low)))
    is_whole = y.floor().equals(y)
    is_odd = is_whole & ~(y * 0.5).floor().equals(y * 0.5)
    result = is_odd.select(with_sign_of(x, magnitude), magnitude)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, result)
    return y.equals(0).select(1, y.equals(2).select(x * x, result))


def rsqrt(x: Value) -> Value:
    return 1 / x.to("f64").sqrt()


def tanh(x: Value) -> Value:
    x = x.to("f64")
    r, n = _reduced(abs(x).at_most(20) * 2)
    expm1 = _expm1_near_zero(r).fma(power_of_two(n), power_of_two(n) - 1)
    return with_sign_of(x, expm1 / (expm1 + 2))


def _erf_near_zero(x: Value) -> Value:
    return x.fma(_TWO_OVER_ROOT_PI, x * (x * x) * polynomial(x * x, _ERF_TAIL))


def _erfc(x: Value, square: Value, square_low: Value) -> Value:
    """For x from 0.5, given its square as a sum of two."""
    x = x.at_most(28)
    return polynomial((x - 4) / (x + 4), _ERFC) / x.fma(2, 1) * exp(-square, -square_low)


def erf(x: Value) -> Value:
    x = x.to("f64")
    size = abs(x)
    return with_sign_of(x, (size < 0.625).select(_erf_near_zero(size), 1 - _erfc(size, *two_product(x, x))))


def sigmoid(x: Value) -> Value:
    x = x.to("f64")
    small = exp(-abs(x))
    return (x < 0).select(small, 1) / (small + 1)


def _gated(x: Value, gate: Value) -> Value:
    """x times a gate that is 0 at -inf, where the limit is -0."""
    return x.at_least(-1e300) * gate


def silu(x: Value) -> Value:
    return _gated(x.to("f64"), sigmoid(x))


def gelu(x: Value) -> Value:
    x = x.to("f64")
    scaled = x * _ROOT_HALF
    tail = _erfc(abs(scaled), *two_product(x * 0.5, x)) * 0.5
    near_zero = _erf_near_zero(scaled).fma(0.5, 0.5)
    return _gated(x, (abs(scaled) < 0.5).select(near_zero, (x < 0).select(tail, 1 - tail)))


def _gelu_roughly(x: Value) -> Value:
    """`python -m scripts.estimates` shows on every float32 that it changes no bit."""
    size = (abs(x) < 8).select(abs(x), 8).to("f64")
    t, exponent = 4 / (size + 4), size * size * (-LOG2_E / 2)
    whole, n = nearest_whole(exponent)
    tail = polynomial(t, _ROUGH_TAIL) * t * polynomial(exponent - whole, _ROUGH_EXP2) * power_of_two(n)
    x = (x > -8).select(x, math.nan).to("f64")
    return x * (x < 0).select(tail, 1 - tail)


ESTIMATES[gelu] = _gelu_roughly


def gelu_by_tanh(x: Value) -> Value:
    x = x.to("f64")
    return _gated(x, sigmoid((x * x).fma(0.044715, 1) * x * (2 * _TWO_OVER_ROOT_PI * _ROOT_HALF)))
