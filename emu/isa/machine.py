"""The primitives that every op is written over. A backend that implements them has every op."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from emu.dtypes.formats import NEAREST, Array, CastMode, Format, format_of
from emu.errors import InputError
from emu.isa.formulas import Formula
from emu.isa.selection import Product, select
from emu.isa.target import Target
from emu.isa.units import Scales, Scaling

Task = TypeVar("Task")


class Machine(ABC):
    def __init__(self, target: Target | None = None) -> None:
        self.target = target

    def select(
        self, a: Format, b: Format, accumulate: Format, instruction: str | None, scaling: Scaling | None = None
    ) -> Product:
        if self.target is None:
            raise InputError("a product's bits depend on the chip. Give a target, such as target='h100' or 'ieee'")
        return select(self.target, a, b, accumulate, instruction, scaling)

    @abstractmethod
    def cast(self, x: Array, form: Format, mode: CastMode = NEAREST) -> Array:
        """Each element, rounded once."""

    @abstractmethod
    def apply(self, formula: Formula, form: Format, *operands: Array, reuse: bool = False) -> Array:
        """A formula of each element of the broadcast operands.

        The formula gets values of the operands' `native` types. A float result is rounded to nearest into `form`, and
        any NaN becomes that format's `nan_code`. The formula must be a module-level function: its name identifies it.
        With `reuse`, the result may overwrite the first operand.
        """

    @abstractmethod
    def fold(self, formula: Formula, start: Array, *operands: Array, keep_every_step: bool = False) -> Array:
        """total = formula(total, *operands[k]) for each k in order, from `start`, and rounded to its type each time.

        The operands have one shape, [steps, ...], and `start` broadcasts to the rest of it.
        """

    @abstractmethod
    def chain(self, product: Product, a: Array, b: Array, c: Array | None, scales: Scales | None = None) -> Array:
        """One chain over all of K for each output, from c or +0.

        a is [..., M, K], b is [..., K, N] and c is [..., M, N], all with the same leading dimensions. K is not 0.
        A block-scaled unit takes `scales`, with those leading dimensions too.
        """

    def promoted_chains(self, product: Product, a: Array, b: Array, c: Array | None, every: int) -> Array | None:
        """c, plus a chain from +0 over each `every` of K in turn, in float32. None leaves that to the caller."""
        return None

    @abstractmethod
    def rounding_to(self, form: Format) -> Formula:
        """A step for formulas: a value of the format's `native` type, rounded to the format but still of that type."""

    def fold_lanes(self, formula: Formula, combine: Formula, start: Array, *operands: Array) -> Array:
        """`fold`, and then `butterfly` over the last axis."""
        return self.butterfly(combine, np.moveaxis(self.fold(formula, start, *operands), -1, 0))

    def butterfly(self, combine: Formula, lanes: Array) -> Array:
        """Combine the two halves of the first axis, whose length is a power of two, until one element is left."""
        while half := len(lanes) // 2:
            lanes = self.apply(combine, format_of(lanes.dtype), lanes[:half], lanes[half:])
        return lanes[0, ...]

    def convert(self, x: Array, form: Format) -> Array:
        """`x` itself if it has that format, and otherwise rounded to nearest."""
        return x if x.dtype == form.dtype else self.cast(x, form)

    def reinterpret(self, x: Array, form: Format) -> Array:
        return x.view(form.dtype)

    def precision(self, form: Format) -> Format:
        """The type that this machine gives where `form` is asked for."""
        return form

    def each(self, label: str, work: Callable[[Task], None], tasks: Sequence[Task]) -> None:
        """Do independent tasks, in any order or at once."""
        for task in tasks:
            work(task)
