"""IEEE 754 operations before rounding: exact results, with the standard's zeros, infinities and NaNs."""

import math
from collections.abc import Sequence
from fractions import Fraction

from emu.dtypes.exact import NAN, Number, leading_exponent, number, two_to


def multiply(x: Number, y: Number) -> Number:
    kinds = {x.kind, y.kind}
    if "nan" in kinds or ("infinite" in kinds and (x.is_zero or y.is_zero)):
        return NAN
    return Number(x.negative != y.negative, x.magnitude * y.magnitude, "infinite" if "infinite" in kinds else "finite")


def non_finite_sum(terms: Sequence[Number]) -> Number | None:
    """The sum, if any term is not finite."""
    infinities = {term for term in terms if term.kind == "infinite"}
    if len(infinities) > 1 or any(term.kind == "nan" for term in terms):
        return NAN
    return infinities.pop() if infinities else None


def add(x: Number, y: Number) -> Number:
    if special := non_finite_sum([x, y]):
        return special
    return Number(x.negative and y.negative) if x.value + y.value == 0 else number(x.value + y.value)


def negate(x: Number) -> Number:
    return x._replace(negative=not x.negative)


def divide(x: Number, y: Number) -> Number:
    if y.kind == "finite":
        inverse = Number(y.negative, kind="infinite") if y.is_zero else Number(y.negative, 1 / y.magnitude)
    else:
        inverse = Number(y.negative) if y.kind == "infinite" else NAN
    return multiply(x, inverse)


def square_root(x: Number) -> Number:
    """Exact, or so near that every format rounds it as it would the root."""
    if x.kind == "nan" or (x.negative and not x.is_zero):
        return NAN
    if x.kind == "infinite" or x.is_zero:
        return x
    step = two_to(leading_exponent(x.magnitude) // 2 - 80)
    square = x.magnitude / step**2
    root = math.isqrt(math.floor(square))
    return number((root + Fraction(root * root != square, 2)) * step)
