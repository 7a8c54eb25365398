"""Running a kernel in legal orders other than its own, to see what errors they really give."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from emu.check.pair import as_float64
from emu.dtypes.formats import Array
from emu.isa.formulas import Formula, plus
from emu.isa.selection import Product
from emu.isa.target import Target
from emu.isa.tuned import TunedMachine
from emu.isa.units import Scales
from emu.kernels import natures
from emu.kernels.evaluate import evaluate_with
from emu.kernels.graph import Kernel, Node
from emu.kernels.schedule import ceiling

_SUMMING = (natures.Summation, natures.ProductOfElements, natures.Norm, natures.Softmax, natures.Multiplies)

Key = Callable[[Array], Array]  # From one output's terms, the numbers to sort them by.


class Order(NamedTuple):
    options: Mapping[str, Any]  # Each op takes those that it has.
    seed: int | None = None  # With one, the terms of each chain are shuffled.
    sorting: tuple[int, Key] | None = None  # Or they are sorted for the output at this flat position.
    chains: int = 1  # Each chain is cut into this many.


_LONGEST_CHAINS = {"promote_every": None, "split_k": 1, "order": "serial"}

# Orders of one kind differ by chance alone.
USUAL_KINDS = (
    [Order({}, seed) for seed in (None, 0, 1)],
    [Order(_LONGEST_CHAINS, seed) for seed in (None, 2, 3, 4, 5)],
)
OTHER_SCHEDULES = (
    Order({"order": "pairwise", "split_k": 2, "block": 16}),
    Order({"order": "lanes", "lanes": 4, "split_k": 3, "block": 64}),
    Order({"order": "lanes", "lanes": 32, "split_k": 16, "block": 256}),
    Order(_LONGEST_CHAINS, chains=256),
)


def sorted_for(position: int) -> Iterator[Order]:
    """The orders in which one output's partial sums grow largest."""
    for key in (np.positive, np.negative, lambda terms: -abs(terms)):
        yield Order(_LONGEST_CHAINS, sorting=(position, key))


def run_in_order(kernel: Kernel, inputs: Mapping[str, Array], target: Target, order: Order) -> dict[str, Array]:
    plain, reordering = TunedMachine(target), _Reordering(target, order)

    def step(node: Node, args: dict[str, Any]) -> tuple[Array, ...]:
        if not isinstance(node.op.nature, _SUMMING):
            return node.op.evaluate(plain, args, node.options)
        results = node.op.evaluate(reordering, args, _options(node, order))
        # Without its promotion, a product has the accumulator's type.
        return tuple(plain.convert(y, kernel.types[name].dtype) for name, y in zip(node.names, results, strict=True))

    return evaluate_with(kernel, inputs, step)


def _options(node: Node, order: Order) -> dict[str, Any]:
    changes = {key: value for key, value in order.options.items() if key in node.options}
    if "split_k" in changes:
        own = node.options["split_k"]  # With a narrow total, more splits would round more often than the kernel allows.
        changes["split_k"] = own.model_copy(update={"count": own.count if own.total else changes["split_k"]})
    if node.options.get("style"):  # It has its own tiles and order.
        changes = {}
    if node.options.get("order") == "torch":
        changes.setdefault("order", "lanes")
    if isinstance(node.op.nature, natures.Softmax) and (order.seed is not None or order.sorting):
        changes["block"] = None  # An online softmax's steps depend on each other.
    return {**node.options, **changes}


class _Reordering(TunedMachine):
    def __init__(self, target: Target, order: Order) -> None:
        super().__init__(target)
        self._order = order

    def chain(self, product: Product, a: Array, b: Array, c: Array | None, scales: Scales | None = None) -> Array:
        group = product.unit.scale_length or 1
        whole_groups = a.shape[-1] // group  # A short one stays last.

        def terms_of(position: int) -> Array:
            shape = (*a.shape[:-1], b.shape[-1])
            *batch, row, column = map(int, np.unravel_index(position % int(np.prod(shape)), shape))
            terms = as_float64(a[(*batch, row)]) * as_float64(b[tuple(batch)][:, column])
            return np.asarray(terms[: whole_groups * group].reshape(-1, group).sum(1))

        short_group = np.arange(whole_groups, ceiling(a.shape[-1], group))
        groups = np.append(self._permutation(whole_groups, terms_of), short_group)
        total = None
        for own in np.array_split(groups, min(self._order.chains, len(groups))):
            ks = (own[:, None] * group + np.arange(group)).ravel()
            ks = ks[ks < a.shape[-1]]
            start = c if total is None else None
            part = super().chain(product, a[..., ks], b[..., ks, :], start, scales and scales.part(own))
            total = part if total is None else self.apply(plus, product.unit.accumulate, total, part)
        assert total is not None
        return total

    def fold(self, formula: Formula, start: Array, *operands: Array, keep_every_step: bool = False) -> Array:
        if keep_every_step or not operands[0].size:
            return super().fold(formula, start, *operands, keep_every_step=keep_every_step)

        def terms_of(position: int) -> Array:
            by_output = operands[0].reshape(len(operands[0]), -1)
            return as_float64(by_output[:, position % by_output.shape[1]])

        steps = self._permutation(len(operands[0]), terms_of)
        return super().fold(formula, start, *(x[steps] for x in operands))

    def _permutation(self, count: int, terms_of: Callable[[int], Array]) -> Array:
        if self._order.sorting:
            position, key = self._order.sorting
            return np.argsort(key(terms_of(position)), kind="stable")
        if self._order.seed is None:
            return np.arange(count)
        return np.random.default_rng(self._order.seed).permutation(count)
