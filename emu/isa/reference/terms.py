"""What the slow twins of the matrix units share."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from emu.dtypes.exact import Number, leading_exponent, rounded, two_to
from emu.dtypes.formats import F32, Format


class Term(NamedTuple):
    """A number, and the exponent by which the hardware aligns it. That need not be its leading bit's."""

    number: Number
    exponent: int
    counts_as_non_zero: bool = False
    operand_nan: Number | None = None  # The first of a product's two operands that is a NaN.


def exponent_in(x: Number, form: Format) -> int:
    return max(leading_exponent(x.magnitude), form.lowest_exponent) if x.magnitude else form.lowest_exponent


def cut(value: Fraction, exponent: int, direction: Callable[[Fraction], int]) -> Fraction:
    """`value` as a multiple of 2^exponent."""
    return direction(value / two_to(exponent)) * two_to(exponent)


def signed_zero_if_small(x: Number) -> Number:
    return Number(x.negative) if x.kind == "finite" and x.magnitude < two_to(F32.lowest_exponent) else x


def flushed_after_rounding(x: Number) -> Number:
    """Rounded to nearest at 24 bits with no least exponent, and then a zero of its sign if it is below 2^-126."""
    if x.kind != "finite" or x.is_zero:
        return x
    magnitude = cut(x.magnitude, leading_exponent(x.magnitude) - F32.fraction_bits, round)
    return rounded(signed_zero_if_small(Number(x.negative, magnitude)), F32)
