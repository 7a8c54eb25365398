"""The type of a tensor, and the rules that ops' type rules are built from.

A dimension is a length, the name of one that is bound at run time, or None if it is known only then. Rules accept what
might fit, and run again with every length known before a kernel runs.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from emu.dtypes.formats import Array, Format, format_of
from emu.dtypes.tensors import shape_text
from emu.errors import InputError

Dimension = int | str | None
Shape = tuple[Dimension, ...]


class TensorType(NamedTuple):
    dtype: Format
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}{shape_text(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def lengths(self) -> tuple[int, ...]:
        """The shape, once every dimension is bound."""
        lengths = tuple(length for length in self.shape if isinstance(length, int))
        if len(lengths) < self.rank:
            raise InputError(f"a length of {self} is known only once the kernel has run, but is needed before that")
        return lengths

    @property
    def known_bytes(self) -> int:
        return math.prod(length for length in self.shape if isinstance(length, int)) * self.dtype.dtype.itemsize

    def as_type(self, form: Format) -> "TensorType":
        return TensorType(form, self.shape)

    def with_shape(self, shape: Sequence[Dimension]) -> "TensorType":
        return TensorType(self.dtype, tuple(shape))

    def with_length(self, axis: int, length: Dimension) -> "TensorType":
        return self.with_shape((*self.shape[:axis], length, *self.shape[axis + 1 :]))


def type_of(x: Array) -> TensorType:
    return TensorType(format_of(x.dtype), x.shape)


def differ(first: Dimension, second: Dimension) -> bool:
    return isinstance(first, int) and isinstance(second, int) and first != second


def element_count(shape: Shape) -> int | None:
    lengths = [length for length in shape if isinstance(length, int)]
    return math.prod(lengths) if len(lengths) == len(shape) else None


def broadcast(**shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes.values():
        if not result or shape == result:
            result = shape
            continue
        merged: list[Dimension] = []
        for first, second in zip_longest(reversed(result), reversed(shape), fillvalue=1):
            if first == 1 or second == 1 or first == second:
                merged.append(second if first == 1 else first)
            elif differ(first, second):
                sides = " and ".join(f"{name} {shape_text(shape)}" for name, shape in shapes.items())
                raise InputError(f"cannot broadcast {sides}: {first} is not {second}, and neither is 1")
            else:
                merged.append(next((length for length in (first, second) if isinstance(length, int)), None))
        result = tuple(reversed(merged))
    return result


def check_broadcasts_to(name: str, given: TensorType, shape: Shape) -> None:
    pairs = zip(reversed(given.shape), reversed(shape), strict=False)
    if given.rank > len(shape) or any(length != 1 and differ(length, wanted) for length, wanted in pairs):
        raise InputError(f"{name} is {given}, which does not broadcast to {shape_text(shape)}")


def common_format(**operands: TensorType) -> Format:
    (first_name, first), *others = operands.items()
    for name, other in others:
        if other.dtype != first.dtype:
            raise InputError(f"{first_name} is {first} but {name} is {other}. Nothing is promoted: cast one of them")
    return first.dtype


def check_kind(name: str, given: TensorType, *kinds: str) -> None:
    """e8m0 and the 4-bit integers are for storage: they have no arithmetic."""
    if given.dtype.kind not in kinds:
        words = " or ".join({"int": "an integer", "float": "a float", "bool": "a bool"}[kind] for kind in kinds)
        raise InputError(f"{name} is {given}, but must be {words} tensor. Cast it first")
    if not given.dtype.has_zero or (given.dtype.kind == "int" and given.dtype.bits < 8):
        raise InputError(f"{name} is {given}, and {given.dtype} has no arithmetic. Cast it to a wider type first")


def axis_of(axis: int, given: TensorType, extra: int = 0) -> int:
    """`axis` counted from the front."""
    rank = given.rank + extra
    if not -rank <= axis < rank:
        fits = f"it must be from {-rank} to {rank - 1}" if rank else "a scalar has no axes"
        raise InputError(f"axis {axis} is out of range for {given}: {fits}")
    return axis % rank
