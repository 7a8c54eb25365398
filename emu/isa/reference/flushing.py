"""The slow twins of the bf16 units that flush subnormals: x86's, Arm's and Gaudi 2's."""

import math
from fractions import Fraction

from emu.dtypes.exact import Number, decode, encode, leading_exponent, number, rounded
from emu.dtypes.formats import F32
from emu.isa.reference.ieee import add, non_finite_sum
from emu.isa.reference.terms import Term, cut, flushed_after_rounding, signed_zero_if_small
from emu.isa.units import Unit


def flushing_fma(unit: Unit, products: list[Term], c: Number) -> Number:
    even, odd = products
    c = signed_zero_if_small(c)
    for term in (odd, even):
        if term.operand_nan:
            c = term.operand_nan
        elif c.kind != "nan":
            total = add(term.number, c)
            c = decode(0xFFC00000, F32) if total.kind == "nan" else flushed_after_rounding(total)
    return c


def _to_odd(x: Number) -> Number:
    if x.kind == "finite" and x.magnitude >= 2**128:
        return Number(x.negative, kind="infinite")
    return decode(encode(signed_zero_if_small(x), F32, "odd"), F32)


def to_odd(unit: Unit, products: list[Term], c: Number) -> Number:
    first, second = (_to_odd(term.number) for term in products)
    return _to_odd(add(_to_odd(add(first, second)), signed_zero_if_small(c)))


def whole_c(unit: Unit, products: list[Term], c: Number) -> Number:
    assert unit.alignment_bits
    if special := non_finite_sum([c, *(term.number for term in products)]):
        return special
    values = [term.number.value for term in products if not term.number.is_zero]
    top = max((leading_exponent(abs(value)) for value in values), default=0)
    total = Fraction(sum(cut(value, top - unit.alignment_bits, math.trunc) for value in values))
    return signed_zero_if_small(rounded(number(total + signed_zero_if_small(c).value), F32))
