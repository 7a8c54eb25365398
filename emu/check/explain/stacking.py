"""Trying many sums for one output at once: the row that it is in is repeated, and each copy gets another sum."""

from collections.abc import Callable
from typing import Any

import numpy as np

from emu.check.chains import ONE_CHAIN, Chain
from emu.check.explain.candidates import Candidate, is_only_cast
from emu.check.explain.screens import Axes, Evaluator, Screen
from emu.check.pair import as_float64
from emu.dtypes.cast import converted
from emu.dtypes.formats import F32, Array, Format
from emu.errors import EmuError
from emu.isa.selection import Product
from emu.isa.target import Target
from emu.isa.tuned import TunedMachine
from emu.isa.units import Scales
from emu.kernels.graph import Node, needed_nodes, walk
from emu.kernels.natures import MatrixProduct
from emu.kernels.types import type_of

Sums = Callable[[Chain], Array]  # From a [K], b [K, N] and c [N], the sums [count, N].


class CannotStackError(Exception):
    """The kernel's shapes do not allow its row to be repeated, so the caller must try each sum alone."""


class _Machine(TunedMachine):
    """It is given `count` copies of one row, and gives each copy one of the `sums` in place of its chain."""

    def __init__(self, target: Target, form: Format, count: int, sums: Sums) -> None:
        super().__init__(target)
        self.form, self.count, self.sums = form, count, sums

    def chain(self, product: Product, a: Array, b: Array, c: Array | None, scales: Scales | None = None) -> Array:
        if a.size != self.count * a.shape[-1] or b.size != b.shape[-2] * b.shape[-1]:
            raise CannotStackError
        first_row = (0,) * (a.ndim - 1)
        row, columns = a[first_row], b.reshape(b.shape[-2:])
        start = None if c is None else c[(0,) * (c.ndim - 1)]
        if scales:
            scales = Scales(scales.a[first_row], scales.b.reshape(scales.b.shape[-2:]))
        by_column = [x for x in (columns, start, scales.b if scales else None) if x is not None]
        are_columns_alike = all(x[..., 1:].tobytes() == x[..., :-1].tobytes() for x in by_column)
        if are_columns_alike:
            columns = columns[:, :1]
            start = None if start is None else start[:1]
            scales = Scales(scales.a, scales.b[:, :1]) if scales else None
        results = converted(self.sums(Chain(product, row, columns, start, scales)), self.form)
        return np.array(np.broadcast_to(results, (self.count, b.shape[-1]))).reshape(*a.shape[:-1], -1)


def element_screen(name: str, axes: Axes, position: int, actual: Array) -> Screen:
    """A screen of one element. Its column is doubled, so that a scale for each column is still read as that."""
    if actual.ndim < 2 or actual.ndim - 2 not in axes:
        raise CannotStackError
    place = np.unravel_index(position, actual.shape)
    indices = {axis: [int(place[axis])] for axis in axes}
    if actual.ndim - 1 in axes and actual.shape[-1] > 1:
        indices[actual.ndim - 1] *= 2
    return Screen(name, axes, indices, actual)


def stacked(candidate: Candidate, node: Node, screen: Screen, count: int, sums: Sums, evaluator: Evaluator) -> Array:
    """The screen's results for each of the sums, as [count, elements]."""
    kernel, inputs = candidate.kernel, screen.inputs(candidate.tensors)
    types = {name: type_of(x) for name, x in inputs.items()}
    rows = screen.actual.ndim - 2
    later, made = [node], set(node.names)  # The node and those that depend on it, and their values.
    for other in needed_nodes(kernel.nodes, [screen.name]):
        if made.intersection(other.sources()):
            later.append(other)
            made.update(other.names)
    if screen.name not in made:
        raise CannotStackError
    form = kernel.types[node.names[0]].dtype
    if not isinstance(node.op.nature, MatrixProduct) or (form.bits < 32 and is_only_cast(kernel, node.names[0])):
        form = F32  # A promoted total is wider than the accumulator.

    def step(other: Node, args: dict[str, Any]) -> tuple[Array, ...]:
        if other is node:
            return node.op.evaluate(_Machine(candidate.target, form, count, sums), args, {**node.options, **ONE_CHAIN})
        return other.op.evaluate(TunedMachine(candidate.target), args, other.options)

    try:
        types = kernel.infer(types | {name: types[name].with_length(own, count) for name, own in screen.axes[rows]})
        needed = {name for other in later for name in other.sources()} - made
        known = evaluator.values(kernel, inputs, candidate.target, needed)
        values = {name: np.broadcast_to(known[name], types[name].lengths) for name in needed}
        values = walk(later, values, step)
    except (EmuError, ValueError):
        raise CannotStackError from None
    return np.moveaxis(values[screen.name], rows, 0).reshape(count, -1)


def gaps_of_sums(
    candidate: Candidate, node: Node, screens: list[Screen], count: int, sums: Sums, evaluator: Evaluator
) -> Array:
    """How far each of `count` sums leaves the screens from the device."""
    gaps = np.zeros(count)
    for screen in screens:
        results = as_float64(stacked(candidate, node, screen, count, sums, evaluator))
        wanted = as_float64(screen.actual).reshape(1, -1)
        relative = abs(results - wanted) / (abs(results).mean() + abs(wanted))
        gaps += np.nan_to_num(relative, nan=1, posinf=1).mean(1)
    return gaps
