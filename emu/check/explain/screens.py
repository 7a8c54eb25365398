"""Trying a candidate on a few elements, by cutting its inputs down to the rows and columns that they need."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from emu.check.explain.candidates import Candidate, origin
from emu.check.pair import Pair
from emu.dtypes.formats import F32, Array, Format
from emu.errors import EmuError, UnsupportedError
from emu.isa.gemm.driver import chain
from emu.isa.selection import Product, unit_for
from emu.isa.target import Target
from emu.isa.tuned import TunedMachine
from emu.isa.units import Scales, Scaling
from emu.kernels.graph import Kernel, Node, flattened, needed_nodes, walk
from emu.kernels.registry import ops
from emu.kernels.types import element_count, type_of

Axes = dict[int, tuple[tuple[str, int], ...]]  # For an axis of the output, the inputs' axes that run along with it.

_MOST_TRIES = 400
_MOST_PRODUCTS_UNTILED = 1 << 19
_MOST_REMEMBERED_BYTES = 256 << 20
_WORK_OF_A_CALL = 200_000  # In products on a tile.
_SLOWDOWN_UNTILED = 100


class Evaluator:
    """It remembers the ops that candidates share, and counts its work."""

    def __init__(self) -> None:
        self.work = 0
        self._known: dict[tuple[Any, ...], tuple[tuple[Array, ...], dict[str, Any]]] = {}
        self._bytes = 0

    def values(
        self, kernel: Kernel, tensors: Mapping[str, Array], target: Target, wanted: Collection[str]
    ) -> dict[str, Array]:
        """The wanted values, and all that they are computed from."""
        machine = _Machine(target, self)

        def step(node: Node, args: dict[str, Any]) -> tuple[Array, ...]:
            operands = [id(x) if isinstance(x, np.ndarray) else repr(x) for x in flattened(args)]
            key = (node.op.name, *args, *operands, repr(node.options), target.name if node.op.products else None)
            if key in self._known:
                return self._known[key][0]
            results = node.op.evaluate(machine, args, node.options)
            size = sum(x.nbytes for x in results)
            self.work += _WORK_OF_A_CALL + 10 * size
            if self._bytes + size < _MOST_REMEMBERED_BYTES:
                self._known[key] = results, args  # The key holds the arguments' ids, so they must stay alive.
                self._bytes += size
            return results

        unknown = [node for node in kernel.nodes if node.names[0] not in tensors]
        return walk(needed_nodes(unknown, wanted), {**kernel.constants, **tensors}, step)


class _Machine(TunedMachine):
    """A small product takes the general loop, so that no tile is compiled for a unit that is only being tried."""

    def __init__(self, target: Target, evaluator: Evaluator) -> None:
        super().__init__(target)
        self.evaluator = evaluator

    def select(
        self, a: Format, b: Format, accumulate: Format, instruction: str | None, scaling: Scaling | None = None
    ) -> Product:
        assert self.target
        if not (product := unit_for(self.target, a, b, accumulate, instruction, scaling)):
            raise UnsupportedError
        return product

    def chain(self, product: Product, a: Array, b: Array, c: Array | None, scales: Scales | None = None) -> Array:
        products = a.size * b.shape[-1]
        is_small = products <= _MOST_PRODUCTS_UNTILED and product.unit.accumulate.native == F32.native
        self.evaluator.work += _WORK_OF_A_CALL + products * (_SLOWDOWN_UNTILED if is_small else 1)
        return chain(product, a, b, c, scales, use_tiles=not is_small)


class Screen:
    """A grid of one output's elements: those at `indices` along each separable axis, and all along the others."""

    def __init__(self, name: str, axes: Axes, indices: Mapping[int, Sequence[int]], actual: Array) -> None:
        self.name, self.axes, self.indices = name, axes, indices
        self.actual = self.of_output(actual)
        self._cut: dict[int, tuple[Array, Array]] = {}

    def of_output(self, x: Array) -> Array:
        for axis, chosen in self.indices.items():
            x = x.take(chosen, axis)
        return x

    def inputs(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """The parts of the tensors that the grid needs. A part is the same object each time, for the evaluator."""
        for name, x in tensors.items():
            if id(x) not in self._cut:
                part = x
                for axis, chosen in self.indices.items():
                    for own in [own for key, own in self.axes[axis] if key == name]:
                        part = part[(slice(None),) * own + (list(chosen),)]
                self._cut[id(x)] = part, x
        return {name: self._cut[id(x)][0] for name, x in tensors.items()}

    def result(self, candidate: Candidate, evaluator: Evaluator) -> Array | None:
        """The candidate's elements on the grid, or None if it cannot run."""
        try:
            inputs = self.inputs(candidate.tensors) | _added_extremes(candidate, evaluator)
            result = evaluator.values(candidate.kernel, inputs, candidate.target, [self.name])[self.name]
        except (EmuError, ValueError):  # A change's own constant may not fit the cut inputs.
            return None
        return result if result.shape == self.actual.shape else None

    def fits(self, candidate: Candidate, evaluator: Evaluator) -> bool:
        result = self.result(candidate, evaluator)
        return result is not None and are_same(result, self.actual)


def _added_extremes(candidate: Candidate, evaluator: Evaluator) -> dict[str, Array]:
    """The greatest of a whole tensor, where a change takes one. No cut of the inputs would give it."""
    kernel = candidate.kernel
    added = (node.names[0] for node in kernel.nodes if node.is_a(ops.max) and origin(node) != node.names[0])
    names = [name for name in added if element_count(kernel.types[name].shape) == 1]
    values = evaluator.values(kernel, candidate.tensors, candidate.target, names) if names else {}
    return {name: values[name] for name in names}


def are_same(first: Array, second: Array) -> bool:
    return first.tobytes() == second.tobytes() or not Pair(first, second, False).differing.size


def screen_through(name: str, axes: Axes, positions: Sequence[int] | Array, actual: Array) -> Screen:
    """A screen through these flat positions, within one matrix of a batch.

    A lone row or column is doubled, since ops read a length of 1 as one value for all.
    """
    places, indices = np.unravel_index(np.asarray(positions), actual.shape or (1,)), {}
    for axis in axes:
        chosen = list(dict.fromkeys(places[axis].tolist()))
        if axis < actual.ndim - 2:
            chosen = chosen[:1]
        elif len(chosen) == 1 and actual.shape[axis] > 1:
            chosen = chosen * 2
        indices[axis] = chosen
    return Screen(name, axes, indices, actual)


def separable_axes(candidate: Candidate, name: str, expected: Array, evaluator: Evaluator) -> Axes:
    """The output's axes along which cutting some inputs cuts the output, and changes no bit of what is left."""
    if not any(node.op.products for node in candidate.kernel.nodes):
        return {}
    by_shape = {}
    for axis in range(expected.ndim):
        if group := _axes_along(candidate, name, expected, axis):
            by_shape[axis] = group
    # Shapes cannot show that an op mixes the elements of an axis, so the axes are put to a trial, the most first.
    positions = spread_over(expected.size, 4)[::-1]
    for count in range(len(by_shape), 0, -1):
        for chosen in itertools.combinations(by_shape, count):
            axes = {axis: by_shape[axis] for axis in chosen}
            if screen_through(name, axes, positions, expected).fits(candidate, evaluator):
                return axes
    return {}


def _axes_along(candidate: Candidate, name: str, expected: Array, axis: int) -> tuple[tuple[str, int], ...]:
    """The fewest of the inputs' axes whose lengths, changed together, change just this axis of the output."""
    length, types = expected.shape[axis], dict(candidate.kernel.inputs)
    other_length = 5 if length == 3 else 3
    wanted = type_of(expected).with_length(axis, other_length).shape
    as_long = [(key, own) for key, x in candidate.tensors.items() for own in range(x.ndim) if x.shape[own] == length]
    groups = (group for size in range(1, len(as_long) + 1) for group in itertools.combinations(as_long, size))
    for group in itertools.islice(groups, _MOST_TRIES):
        changed = {key: types[key].with_length(own, other_length) for key, own in group}
        if len(changed) < len(group):  # It has two axes of one input.
            continue
        with suppress(EmuError):
            if candidate.kernel.infer(types | changed)[name].shape == wanted:
                return group
    return ()


def spread_over(size: int, count: int) -> Array:
    """Positions in no pattern that a tile could share: the fractional parts of multiples of the golden ratio."""
    fractions = np.arange(1, count + 1) * (math.sqrt(5) - 1) / 2 % 1
    return np.asarray((fractions * size).astype(np.int64))


def distance(result: Array, actual: Array) -> float:
    """From 0 for the same values to 1 for unrelated ones."""
    first, second = Pair(result, actual, False).values
    finite = abs(second[np.isfinite(second)])
    typical = float(np.median(finite)) if finite.size else 0  # So that an element near zero does not count for more.
    gaps = abs(first - second) / (abs(second) + typical + 1e-300)
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    return float(np.where(same, 0, np.nan_to_num(gaps, nan=1).clip(max=1)).mean())
