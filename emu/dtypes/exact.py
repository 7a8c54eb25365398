"""The slow twin of decoding and rounding: exact fractions, written as the definition reads."""

import functools
import math
from fractions import Fraction
from typing import Literal, NamedTuple

from emu.dtypes.formats import Format, Rounding
from emu.errors import InputError


class Number(NamedTuple):
    negative: bool
    magnitude: Fraction = Fraction(0)
    kind: Literal["finite", "infinite", "nan"] = "finite"
    payload: Fraction = Fraction(0)  # A NaN's fraction field, as a number below 1.

    @property
    def value(self) -> Fraction:
        return -self.magnitude if self.negative else self.magnitude

    @property
    def is_zero(self) -> bool:
        return self.kind == "finite" and self.magnitude == 0


ZERO = Number(False)
NAN = Number(False, kind="nan", payload=1 - Fraction(1, 2**64))


def number(value: Fraction | float) -> Number:
    if isinstance(value, float) and not math.isfinite(value):
        return NAN if math.isnan(value) else Number(value < 0, kind="infinite")
    negative = math.copysign(1, value) < 0 if isinstance(value, float) else value < 0
    return Number(negative, abs(Fraction(value)))


@functools.cache
def two_to(exponent: int) -> Fraction:
    return Fraction(2) ** exponent


def leading_exponent(magnitude: Fraction) -> int:
    """floor(log2(magnitude))"""
    guess = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
    return guess if magnitude >= two_to(guess) else guess - 1


@functools.lru_cache(maxsize=1 << 16)
def decode(code: int, form: Format) -> Number:
    code = (code >> form.padding_bits) % 2**form.bits
    negative = code >= form.sign_bit > 0
    if not form.is_float:
        return number(code - 2**form.bits if negative else code)
    magnitude = code - form.sign_bit if negative else code
    field, fraction = divmod(magnitude, 2**form.fraction_bits)
    significand = Fraction(fraction, 2**form.fraction_bits)
    if form.specials == "negative_zero" and code == form.nan_code:
        return Number(False, kind="nan")
    if magnitude == form.infinity_code:
        return Number(negative, kind="infinite")
    if magnitude > form.max_code:
        return Number(negative, kind="nan", payload=significand if form.specials == "ieee" else Fraction(0))
    if field == 0 and form.has_zero:
        return Number(negative, significand * two_to(form.lowest_exponent))
    return Number(negative, (1 + significand) * two_to(field - form.bias))


def encode(
    x: Number,
    form: Format,
    rounding: Rounding = "nearest_even",
    saturate: bool = False,
    flush_subnormals: bool = False,
    noise: int = 0,
) -> int:
    """The code that `x` rounds to. `noise` is the 32 random bits of stochastic rounding."""
    if form.kind == "bool":
        return int(not x.is_zero)
    if form.kind == "int":
        return _encode_integer(x, form, rounding, noise)
    if x.kind == "nan" or (x.negative and not form.signed and not x.is_zero):
        return _encode_nan(x, form)
    saturate = saturate or form.specials == "none"
    beyond_range = form.infinity_code or form.nan_code or form.max_code
    if x.kind == "infinite":
        code = form.max_code if saturate else beyond_range
    elif x.is_zero:
        code = 0 if form.has_zero or saturate else beyond_range
    else:
        code = _round_magnitude(x, form, rounding, noise)
        if code > form.max_code:
            stops_short = rounding in ("toward_zero", "odd", "up" if x.negative else "down")
            code = form.max_code if saturate or stops_short else beyond_range
        elif flush_subnormals and form.has_zero and code < 2**form.fraction_bits:
            code = 0
    if x.negative and (code != 0 or form.has_negative_zero):
        code |= form.sign_bit
    return code << form.padding_bits


def rounded(x: Number, form: Format) -> Number:
    """The nearest value of the format, with ties to even."""
    return decode(encode(x, form), form)


def stochastic_noise(seed: int, index: int) -> int:
    """The top 32 bits of output number `index` of SplitMix64, whose state starts as the mixed seed."""

    def mix(word: int) -> int:
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return word ^ word >> 31

    return mix((mix(seed) + (index + 1) * 0x9E3779B97F4A7C15) % 2**64) >> 32


def _round_magnitude(x: Number, form: Format, rounding: Rounding, noise: int) -> int:
    """The code of the rounded magnitude, as if the exponent field had no upper end."""
    exponent = max(leading_exponent(x.magnitude), form.lowest_exponent)
    steps, rest = divmod(x.magnitude / two_to(exponent - form.fraction_bits), 1)
    below = (exponent + form.bias - 1) * 2**form.fraction_bits + steps
    return max(below + _goes_away(rounding, x.negative, below % 2 == 1, rest, noise), 0)


def _goes_away(rounding: Rounding, negative: bool, odd: bool, rest: Fraction, noise: int) -> bool:
    """Whether a magnitude that lies `rest` of the way between two neighbours takes the greater."""
    if rest == 0:
        return False
    return {
        "nearest_even": rest * 2 > 1 or (rest * 2 == 1 and odd),
        "nearest_away": rest * 2 >= 1,
        "toward_zero": False,
        "up": not negative,
        "down": negative,
        "odd": not odd,
        "stochastic": rest * 2**32 + noise >= 2**32,
    }[rounding]


def _encode_integer(x: Number, form: Format, rounding: Rounding, noise: int) -> int:
    if x.kind == "nan":
        return 0
    whole, rest = divmod(x.magnitude if x.kind == "finite" else two_to(64), 1)
    whole += _goes_away(rounding, x.negative, whole % 2 == 1, rest, noise)
    return int(min(max(-whole if x.negative else whole, form.least), form.largest)) % (1 << form.bits)


def _encode_nan(x: Number, form: Format) -> int:
    if form.nan_code is None:
        raise InputError(f"{form} has no NaN, but a value to be stored in it is NaN. Replace the NaNs first")
    code = form.nan_code
    if form.infinity_code is not None:
        code = form.infinity_code | 2 ** (form.fraction_bits - 1) | math.floor(x.payload * 2**form.fraction_bits)
    return (code | form.sign_bit * x.negative) << form.padding_bits
