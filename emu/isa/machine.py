"""The primitives that every op is written over. A backend that implements them has every op."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from emu.dtypes.formats import NEAREST, Array, CastMode, Format
from emu.errors import InputError
from emu.isa.selection import Product, select
from emu.isa.target import Target

# A value inside a formula: `emu.host.lanes.Lanes`, or another machine's class with the same operators.
Value = Any
Formula = Callable[..., Value]


class Machine(ABC):
    def __init__(self, target: Target | None = None) -> None:
        self.target = target

    def select(self, a: Format, b: Format, accumulate: Format, instruction: str | None) -> Product:
        if self.target is None:
            raise InputError("a product's bits depend on the chip. Give a target, such as target='h100' or 'ieee'")
        return select(self.target, a, b, accumulate, instruction)

    @abstractmethod
    def cast(self, x: Array, form: Format, mode: CastMode = NEAREST) -> Array:
        """Each element, rounded once."""

    @abstractmethod
    def apply(self, formula: Formula, form: Format, *operands: Array) -> Array:
        """A formula of each element of the broadcast operands.

        The formula gets values of the operands' `native` types. A float result is rounded to nearest into `form`, and
        any NaN becomes that format's `nan_code`. The formula must be a module-level function: its name identifies it.
        """

    @abstractmethod
    def chain(self, product: Product, a: Array, b: Array, c: Array | None) -> Array:
        """One chain over all of K for each output, from c or +0.

        a is [..., M, K], b is [..., K, N] and c is [..., M, N], all with the same leading dimensions.
        """

    def convert(self, x: Array, form: Format) -> Array:
        """`x` itself if it has that format, and otherwise rounded to nearest."""
        return x if x.dtype == form.dtype else self.cast(x, form)

    def reinterpret(self, x: Array, form: Format) -> Array:
        return x.view(form.dtype)
