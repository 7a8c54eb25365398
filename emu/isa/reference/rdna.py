"""The slow twins of RDNA3's and RDNA4's steps."""

import math
from fractions import Fraction

from emu.dtypes.exact import ZERO, Number, decode, number, rounded, two_to
from emu.dtypes.formats import F32
from emu.isa.reference.ieee import non_finite_sum
from emu.isa.reference.terms import Term, cut, exponent_in, flushed_after_rounding, signed_zero_if_small
from emu.isa.units import Unit

_OPERAND_NAN, _NEGATIVE_NAN = decode(0xFFC00A3D, F32), decode(0xFFC00000, F32)


def _special(unit: Unit, products: list[Term], c: Number) -> Number | None:
    invalid = _OPERAND_NAN if all(form.bits <= 8 for form in unit.a + unit.b) else _NEGATIVE_NAN
    if any(term.operand_nan for term in products):
        return _OPERAND_NAN
    alone = non_finite_sum([term.number for term in products])
    if alone and alone.kind == "nan":
        return invalid
    if c.kind == "nan":
        return c
    with_c = non_finite_sum([alone or ZERO, c])
    return invalid if with_c and with_c.kind == "nan" else with_c


def complementing(unit: Unit, products: list[Term], c: Number) -> Number:
    assert unit.alignment_bits
    if special := _special(unit, products, c):
        return special
    c = signed_zero_if_small(c)
    tops = [term.exponent for term in products if not term.number.is_zero]
    tops += [] if c.is_zero else [exponent_in(c, F32) - 2]
    if not tops:
        return ZERO
    step = two_to(max(tops) - unit.alignment_bits)
    total = c.magnitude // step
    for term in products:
        units = term.number.magnitude // step
        total += units if term.number.negative == c.negative else -(units + 1)
    result = flushed_after_rounding(number((-total if c.negative else total) * step))
    return ZERO if result.is_zero else result


def flooring(unit: Unit, products: list[Term], c: Number) -> Number:
    order = unit.arithmetic()["group_order"]
    length = len(products) // len(order)
    groups = [products[place * length : (place + 1) * length] for place in order]
    for first in range(0, len(groups), 2):
        c = _flooring_step(unit, groups[first : first + 2], c)
    return c


def _flooring_step(unit: Unit, groups: list[list[Term]], c: Number) -> Number:
    assert unit.alignment_bits
    if special := _special(unit, [term for group in groups for term in group], c):
        return special
    sums, last_places = [], [exponent_in(c, F32) - 2 - unit.alignment_bits]
    for group in groups:
        if exponents := [term.exponent for term in group if not term.number.is_zero]:
            last_places.append(max(exponents) - unit.alignment_bits)
            sums.append(Fraction(sum(cut(term.number.value, last_places[-1], math.floor) for term in group)))
    last_place = max(last_places)
    if c.magnitude >= two_to(last_place) or last_place <= F32.lowest_exponent:
        sums.append(c.value)
    result = rounded(number(Fraction(sum(cut(value, last_place, math.floor) for value in sums))), F32)
    return ZERO if result.is_zero else result
