"""One output of each family of matrix unit, step by step as docs/arithmetic.md defines it."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from emu.dtypes.exact import NAN, ZERO, Number, leading_exponent, number, rounded, two_to
from emu.dtypes.formats import F16, F32, Format
from emu.isa.reference.ieee import add, multiply, non_finite_sum
from emu.isa.selection import Product
from emu.isa.units import GROUP_LENGTH, Unit


class Term(NamedTuple):
    """A number, and the exponent by which the hardware aligns it. That need not be its leading bit's."""

    number: Number
    exponent: int
    counts_as_non_zero: bool = False


class Element(NamedTuple):
    number: Number
    scale: Number | None = None


def dot(product: Product, a: Sequence[Element], b: Sequence[Element], c: Number) -> Number:
    unit = product.unit
    terms = [_term(product, x, y) for x, y in zip(a, b, strict=True)] + [Term(ZERO, 0)] * (-len(a) % unit.step)
    for start in range(0, len(terms), unit.block_length):
        if unit.family == "P" and start % unit.step == 0:
            c = _plus_zero_if_small(c, F32)
        c = _BLOCKS[unit.family](unit, terms[start : start + unit.block_length], c)
    return NAN if c.kind == "nan" else c


def _term(product: Product, a: Element, b: Element) -> Term:
    unit, x, y = product.unit, a.number, b.number
    if unit.family == "P":
        x, y = _plus_zero_if_small(x, product.a), _plus_zero_if_small(y, product.b)
    forms = (F16, F16) if unit.family == "H" else (product.a, product.b)
    term = Term(multiply(x, y), 0 if unit.family == "G" else _exponent(x, forms[0]) + _exponent(y, forms[1]))
    for scale in (a.scale, b.scale):
        if scale is not None and unit.scale is not None:
            term = Term(multiply(term.number, scale), term.exponent + _exponent(scale, unit.scale))
    return term


def _exponent(x: Number, form: Format) -> int:
    return max(leading_exponent(x.magnitude), form.lowest_exponent) if x.magnitude else form.lowest_exponent


def _cut(value: Fraction, exponent: int, direction: Callable[[Fraction], int]) -> Fraction:
    """`value` as a multiple of 2^exponent."""
    return direction(value / two_to(exponent)) * two_to(exponent)


def _truncated(unit: Unit, products: list[Term], c: Number) -> Number:
    assert unit.alignment_bits and unit.result_bits and unit.exponent_floor is not None
    form = unit.accumulate
    terms = [*products, Term(c, _exponent(c, form))]
    if special := non_finite_sum([term.number for term in terms]):
        return special
    top = max(
        [unit.exponent_floor, *(term.exponent for term in terms if term.counts_as_non_zero or not term.number.is_zero)]
    )
    total = Fraction(sum(_cut(term.number.value, top - unit.alignment_bits, math.trunc) for term in terms))
    direction: Callable[[Fraction], int] = math.trunc if unit.rounding == "toward_zero" else round
    result = _cut(total, _exponent(number(total), form) - unit.result_bits, direction)
    return Number(result < 0, kind="infinite") if abs(result) > form.largest else number(result)


def _grouped(unit: Unit, products: list[Term], c: Number) -> Number:
    groups = [products[start : start + GROUP_LENGTH] for start in range(0, len(products), GROUP_LENGTH)]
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


def _rounded_down(unit: Unit, products: list[Term], c: Number) -> Number:
    assert unit.alignment_bits
    bits = unit.alignment_bits
    overflows = [Number(term.number.negative, kind="infinite") for term in products if term.number.magnitude >= 2**128]
    if special := non_finite_sum([c, *overflows, *(term.number for term in products)]):
        return special
    lanes = [products[0::2], products[1::2]] if unit.family == "R2" else [products]
    lane_sums = {}
    for position, lane in enumerate(lanes):
        if exponents := [term.exponent for term in lane if not term.number.is_zero]:
            cut = [_cut(term.number.value, max(exponents) - bits, math.trunc) for term in lane]
            lane_sums[position] = (Fraction(sum(cut)), max(exponents))
    tops = [exponent for _, exponent in lane_sums.values()]
    products_sum = Fraction(sum(_cut(value, max(tops) - bits, math.floor) for value, _ in lane_sums.values()))
    top = max([_exponent(c, F32), *tops])
    if unit.family == "R2" and _exponent(c, F32) < top - bits - 1:
        c = ZERO
    total = _cut(products_sum, top - 32, math.floor) + _cut(c.value, top - bits, math.floor)
    result = rounded(number(_cut(total, _exponent(number(total), F32) - 31, math.floor)), F32)
    return result._replace(negative=total < 0)


def _wrapped(total: Fraction, form: Format) -> Number:
    return number((total + form.sign_bit) % 2**form.bits - form.sign_bit)


def _clamped(total: Fraction, bits: int) -> Fraction:
    return min(max(total, -two_to(bits - 1)), two_to(bits - 1) - 1)


def _integer(unit: Unit, products: list[Term], c: Number) -> Number:
    values = [term.number.value for term in products]
    if unit.family == "int_pairs":
        values = [_clamped(left + right, 16) for left, right in zip(values[::2], values[1::2], strict=True)]
    total = sum(values, c.value)
    return number(_clamped(total, 32)) if unit.family == "int_saturating" else _wrapped(total, unit.accumulate)


def _ieee(unit: Unit, products: list[Term], c: Number) -> Number:
    if not unit.accumulate.is_float:
        return _integer(unit, products, c)
    product = products[0].number
    return rounded(add(product if unit.family == "fma" else rounded(product, unit.accumulate), c), unit.accumulate)


_BLOCKS: dict[str, Callable[[Unit, list[Term], Number], Number]] = {
    "T": _truncated,
    "S": _truncated,
    "G": _grouped,
    "H": _through_f16,
    "E": _exact,
    "P": _pairwise,
    "R": _rounded_down,
    "R2": _rounded_down,
    "int": _integer,
    "int_saturating": _integer,
    "int_pairs": _integer,
    "fma": _ieee,
    "mul_add": _ieee,
}
