"""One output of each family of matrix unit, step by step as docs/arithmetic.md defines it.

These are the slow twins. They read a unit's parameters, and none of its family's traits or code.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from emu.dtypes.exact import NAN, ZERO, Number, decode, number, rounded, two_to
from emu.dtypes.formats import F16, F32, Format
from emu.isa.reference import flushing, rdna
from emu.isa.reference.ieee import add, multiply, non_finite_sum
from emu.isa.reference.terms import Term, cut, exponent_in, signed_zero_if_small
from emu.isa.selection import Product
from emu.isa.units import Unit


class Element(NamedTuple):
    number: Number
    scale: Number | None = None


class Twin(NamedTuple):
    """A family: how it forms a term from two elements, and how it adds a block of terms to c."""

    term: Callable[[Product, Element, Element], Term]
    block: Callable[[Unit, list[Term], Number], Number]
    at_each_instruction: Callable[[Number], Number] = lambda c: c
    nan: Number | None = NAN  # Every NaN result, unless the block says which.


def dot(product: Product, a: Sequence[Element], b: Sequence[Element], c: Number) -> Number:
    unit, twin = product.unit, TWINS[product.unit.family]
    terms = [twin.term(product, x, y) for x, y in zip(a, b, strict=True)]
    terms += [Term(ZERO, 0)] * (-len(a) % unit.step)
    for start in range(0, len(terms), unit.block_length):
        if start % unit.step == 0:
            c = twin.at_each_instruction(c)
        c = twin.block(unit, terms[start : start + unit.block_length], c)
    return twin.nan if twin.nan and c.kind == "nan" else c


def _plain_term(product: Product, a: Element, b: Element) -> Term:
    exponent = exponent_in(a.number, product.a) + exponent_in(b.number, product.b)
    nan = next((x for x in (a.number, b.number) if x.kind == "nan"), None)
    return Term(multiply(a.number, b.number), exponent, operand_nan=nan)


def _term_without_subnormals(product: Product, a: Element, b: Element) -> Term:
    return _plain_term(product, Element(signed_zero_if_small(a.number)), Element(signed_zero_if_small(b.number)))


def _f16_term(product: Product, a: Element, b: Element) -> Term:
    return _plain_term(Product(product.unit, F16, F16), a, b)


def _flushed_term(product: Product, a: Element, b: Element) -> Term:
    return Term(multiply(_plus_zero_if_small(a.number, product.a), _plus_zero_if_small(b.number, product.b)), 0)


def _term_aligned_by_scales(product: Product, a: Element, b: Element) -> Term:
    form = product.unit.scale
    assert form and a.scale and b.scale
    scaled = multiply(multiply(a.number, b.number), multiply(a.scale, b.scale))
    return Term(scaled, exponent_in(a.scale, form) + exponent_in(b.scale, form))


def _scaled_term(product: Product, a: Element, b: Element) -> Term:
    scaled = _term_aligned_by_scales(product, a, b)
    return Term(scaled.number, scaled.exponent + _plain_term(product, a, b).exponent)


def _truncated(unit: Unit, products: list[Term], c: Number) -> Number:
    assert unit.alignment_bits and unit.result_bits and unit.exponent_floor is not None
    form = unit.accumulate
    terms = [*products, Term(c, exponent_in(c, form))]
    if special := non_finite_sum([term.number for term in terms]):
        return special
    top = max(
        [unit.exponent_floor, *(term.exponent for term in terms if term.counts_as_non_zero or not term.number.is_zero)]
    )
    total = Fraction(sum(cut(term.number.value, top - unit.alignment_bits, math.trunc) for term in terms))
    direction: Callable[[Fraction], int] = math.trunc if unit.rounding == "toward_zero" else round
    result = cut(total, exponent_in(number(total), form) - unit.result_bits, direction)
    return Number(result < 0, kind="infinite") if abs(result) > form.largest else number(result)


def _grouped(unit: Unit, products: list[Term], c: Number) -> Number:
    groups = [products[start : start + 16] for start in range(0, len(products), 16)]
    sums = [
        Term(
            non_finite_sum([term.number for term in group]) or number(sum(term.number.value for term in group)),
            group[0].exponent,
            any(not term.number.is_zero for term in group),
        )
        for group in groups
    ]
    return _truncated(unit, sums, c)


def _through_f16(unit: Unit, products: list[Term], c: Number) -> Number:
    first = _truncated(unit, [term for k, term in enumerate(products) if k % 4 < 2], ZERO)
    second = _truncated(unit, [term for k, term in enumerate(products) if k % 4 >= 2], first)
    return rounded(add(second, c), unit.accumulate)


def _exact(unit: Unit, products: list[Term], c: Number) -> Number:
    terms = [c, *(term.number for term in products)]
    return non_finite_sum(terms) or rounded(number(sum(term.value for term in terms)), F32)


def _plus_zero_if_small(x: Number, form: Format) -> Number:
    return ZERO if x.kind == "finite" and x.magnitude < two_to(form.lowest_exponent) else x


def _pairwise(unit: Unit, products: list[Term], c: Number) -> Number:
    def flushed(x: Number) -> Number:
        x = rounded(x, F32)
        return Number(x.negative) if x.kind == "finite" and x.magnitude < two_to(F32.lowest_exponent) else x

    level = [flushed(term.number) for term in products]
    while len(level) > 1:
        level = [flushed(add(left, right)) for left, right in zip(level[::2], level[1::2], strict=True)]
    return flushed(add(c, level[0]))


def _rounding_down(unit: Unit, products: list[Term], c: Number) -> Number:
    return _lanes_rounded_down(unit, [products], c, drops_far_c=False)


def _even_odd(unit: Unit, products: list[Term], c: Number) -> Number:
    return _lanes_rounded_down(unit, [products[0::2], products[1::2]], c, drops_far_c=True)


def _lanes_rounded_down(unit: Unit, lanes: list[list[Term]], c: Number, *, drops_far_c: bool) -> Number:
    assert unit.alignment_bits
    bits, products = unit.alignment_bits, [term.number for lane in lanes for term in lane]
    overflows = [Number(x.negative, kind="infinite") for x in products if x.magnitude >= 2**128]
    if special := non_finite_sum([c, *overflows, *products]):
        return special
    lane_sums, tops = [], []
    for lane in lanes:
        if exponents := [term.exponent for term in lane if not term.number.is_zero]:
            tops.append(max(exponents))
            lane_sums.append(Fraction(sum(cut(term.number.value, tops[-1] - bits, math.trunc) for term in lane)))
    products_sum = Fraction(sum(cut(value, max(tops) - bits, math.floor) for value in lane_sums))
    top = max([exponent_in(c, F32), *tops])
    if drops_far_c and exponent_in(c, F32) < top - bits - 1:
        c = ZERO
    total = cut(products_sum, top - 32, math.floor) + cut(c.value, top - bits, math.floor)
    result = rounded(number(cut(total, exponent_in(number(total), F32) - 31, math.floor)), F32)
    return result._replace(negative=total < 0)


def _wrapped(total: Fraction, form: Format) -> Number:
    return number((total + form.sign_bit) % 2**form.bits - form.sign_bit)


def _clamped(total: Fraction, bits: int) -> Fraction:
    return min(max(total, -two_to(bits - 1)), two_to(bits - 1) - 1)


def _wrapping(unit: Unit, products: list[Term], c: Number) -> Number:
    return _wrapped(sum((term.number.value for term in products), c.value), unit.accumulate)


def _saturating(unit: Unit, products: list[Term], c: Number) -> Number:
    return number(_clamped(sum((term.number.value for term in products), c.value), 32))


def _clamping_pairs(unit: Unit, products: list[Term], c: Number) -> Number:
    values = [term.number.value for term in products]
    pairs = [_clamped(left + right, 16) for left, right in zip(values[::2], values[1::2], strict=True)]
    return _wrapped(sum(pairs, c.value), unit.accumulate)


def _fma(unit: Unit, products: list[Term], c: Number) -> Number:
    if not unit.accumulate.is_float:
        return _wrapping(unit, products, c)
    return rounded(add(products[0].number, c), unit.accumulate)


def _mul_add(unit: Unit, products: list[Term], c: Number) -> Number:
    if not unit.accumulate.is_float:
        return _wrapping(unit, products, c)
    return rounded(add(rounded(products[0].number, unit.accumulate), c), unit.accumulate)


TWINS = {
    "T": Twin(_plain_term, _truncated),
    "S": Twin(_scaled_term, _truncated),
    "G": Twin(_term_aligned_by_scales, _grouped),
    "H": Twin(_f16_term, _through_f16),
    "E": Twin(_plain_term, _exact),
    "P": Twin(_flushed_term, _pairwise, at_each_instruction=lambda c: _plus_zero_if_small(c, F32)),
    "R": Twin(_plain_term, _rounding_down, nan=decode(0xFFC00000, F32)),
    "R2": Twin(_plain_term, _even_odd, nan=decode(0xFFC00000, F32)),
    "W3": Twin(_term_without_subnormals, rdna.complementing, nan=None),
    "W4": Twin(_plain_term, rdna.flooring, nan=None),
    "X": Twin(_term_without_subnormals, flushing.flushing_fma, nan=None),
    "O": Twin(_term_without_subnormals, flushing.to_odd, nan=decode(0x7FC00000, F32)),
    "C": Twin(_term_without_subnormals, flushing.whole_c),
    "int": Twin(_plain_term, _wrapping),
    "int_saturating": Twin(_plain_term, _saturating),
    "int_pairs": Twin(_plain_term, _clamping_pairs),
    "fma": Twin(_plain_term, _fma),
    "mul_add": Twin(_plain_term, _mul_add),
}
