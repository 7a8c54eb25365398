"""One value of a formula. It has the operators of `Lanes`, and computes each exactly before it rounds."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from emu.dtypes.exact import Number, decode, encode, number
from emu.dtypes.formats import BOOL, Format, format_of
from emu.isa.reference import ieee


def from_number(x: Number, form: Format) -> Scalar:
    """Floats round to nearest, and integers wrap."""
    return Scalar(encode(x, form) if form.is_float else math.trunc(x.value) % 2**form.bits, form)


def _arithmetic(operation: Callable[[Number, Number], Number]) -> Callable[[Scalar, Operand], Scalar]:
    return lambda x, y: from_number(operation(x.number, x.like(y).number), x.form)


def _on_integers(operation: Callable[[int, int], int]) -> Callable[[Scalar, Operand], Scalar]:
    return lambda x, y: Scalar(operation(int(x.number.value), int(x.like(y).number.value)) % 2**x.width, x.form)


def _comparison(operation: Callable[[Any, Any], bool]) -> Callable[[Scalar, Operand], Scalar]:
    def position(x: Number) -> Fraction | float:
        return x.value if x.kind == "finite" else math.nan if x.kind == "nan" else -math.inf if x.negative else math.inf

    return lambda x, y: Scalar(int(operation(position(x.number), position(x.like(y).number))), BOOL)


@dataclass(frozen=True, eq=False)
class Scalar:
    code: int
    form: Format

    @property
    def number(self) -> Number:
        return decode(self.code, self.form)

    @property
    def type(self) -> str:
        return self.form.native

    @property
    def width(self) -> int:
        return self.form.bits

    @property
    def is_float(self) -> bool:
        return self.form.is_float

    def like(self, other: Operand) -> Scalar:
        if not isinstance(other, Scalar):
            return from_number(number(other), self.form)
        if other.form != self.form:
            raise TypeError(f"cannot mix {self.form} and {other.form}")
        return other

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch; use select")

    __add__ = _arithmetic(ieee.add)
    __sub__ = _arithmetic(lambda x, y: ieee.add(x, ieee.negate(y)))
    __mul__ = _arithmetic(ieee.multiply)
    __truediv__ = _arithmetic(ieee.divide)
    __and__ = _on_integers(operator.and_)
    __or__ = _on_integers(operator.or_)
    __xor__ = _on_integers(operator.xor)
    __lshift__ = _on_integers(lambda x, count: x << count % 64)  # A formula discards lanes shifted out of range.
    __rshift__ = _on_integers(lambda x, count: x >> count % 64)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)
    equals = _comparison(operator.eq)

    def __rsub__(self, other: float) -> Scalar:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Scalar:
        return self.like(other) / self

    def __invert__(self) -> Scalar:
        return Scalar(2**self.width - 1 - self.code, self.form)

    def __neg__(self) -> Scalar:
        return Scalar(self.code ^ self.form.sign_bit, self.form) if self.is_float else 0 - self

    def __abs__(self) -> Scalar:
        return -self if self.number.negative else self

    def is_nan(self) -> Scalar:
        return Scalar(int(self.number.kind == "nan"), BOOL)

    def select(self, if_true: Operand, if_false: Operand) -> Scalar:
        typed = if_true if isinstance(if_true, Scalar) else if_false
        assert isinstance(typed, Scalar)
        return typed.like(if_true if self.code else if_false)

    def at_least(self, bound: Operand) -> Scalar:
        return (self < bound).select(bound, self)

    def at_most(self, bound: Operand) -> Scalar:
        return (self > bound).select(bound, self)

    def fma(self, factor: Operand, addend: Operand) -> Scalar:
        product = ieee.multiply(self.number, self.like(factor).number)
        return from_number(ieee.add(product, self.like(addend).number), self.form)

    def sqrt(self) -> Scalar:
        return from_number(ieee.square_root(self.number), self.form)

    def floor(self) -> Scalar:
        x = self.number
        return from_number(x._replace(magnitude=Fraction(abs(math.floor(x.value)))), self.form)

    def to(self, name: str) -> Scalar:
        return from_number(self.number, format_of(name))

    def view(self, name: str) -> Scalar:
        return Scalar(self.code, format_of(name))


Operand = Scalar | float
