"""Which classes of edge some inputs have reached. They are measured in the model's run, not taken on trust."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from emu.check.chains import Chain, chains_of, is_plain_product
from emu.check.pair import as_float64
from emu.dtypes.cast import cast
from emu.dtypes.formats import NEAREST, Array, CastMode, Format, format_of
from emu.isa.target import Target
from emu.isa.tuned import TunedMachine
from emu.kernels.evaluate import evaluate_with, products_of
from emu.kernels.graph import Kernel, Node
from emu.kernels.natures import Summation
from emu.testing.edge_values import narrows

Test = tuple[str, Callable[[], Any]]

_SAMPLE = 8  # Rows and columns of a product.
_ALWAYS_MEASURED = 200


class Coverage(TunedMachine):
    """It runs a kernel as the model does. `reached` has each class that applies to it."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.chip, self.reached, self._runs = target, dict[str, bool](), 0
        self._is_quantising = False
        self.sizes: dict[str, list[int]] = {}  # The least and the greatest length of each named dimension.

    def note_sizes(self, kernel: Kernel, inputs: Mapping[str, Array]) -> None:
        for name, declared in kernel.inputs.items():
            for dimension, length in zip(declared.shape, inputs[name].shape, strict=True):
                if isinstance(dimension, str):
                    seen = [*self.sizes.get(dimension, ()), length]
                    self.sizes[dimension] = [min(seen), max(seen)]

    def run(self, kernel: Kernel, inputs: Mapping[str, Array]) -> None:
        self._runs += 1
        if self._runs > 1 and (all(self.reached.values()) or (self._runs > _ALWAYS_MEASURED and self._runs % 10)):
            return
        products_of(kernel, self.chip)
        with np.errstate(all="ignore"):
            for x in inputs.values():
                self._measure(_of_values(x))
            evaluate_with(kernel, inputs, self._step)

    def _step(self, node: Node, args: dict[str, Any]) -> tuple[Array, ...]:
        for chain in chains_of(node, args, self.chip)[:1] if is_plain_product(node) else ():
            self._measure(_of_product(chain))
        nature = node.op.nature
        sums_axes = isinstance(nature, Summation) and nature.over != "windows"
        if sums_axes and format_of(args["x"].dtype).is_float and args["x"].size:
            axis = node.options["axis"]
            self._measure([("cancelling sum", lambda: _cancels(as_float64(args["x"]), axis))])
        self._is_quantising = node.op.quantizes_by is not None
        return node.op.evaluate(self, args, node.options)

    def cast(self, x: Array, form: Format, mode: CastMode = NEAREST) -> Array:
        if narrows(format_of(x.dtype), form) and form.has_zero:
            self._measure(_of_rounding(x, form, self._is_quantising))
        return super().cast(x, form, mode)

    def _measure(self, tests: Any) -> None:
        for name, test in tests:
            self.reached[name] = self.reached.get(name, False) or bool(np.any(test()))


def _of_values(x: Array) -> Iterator[Test]:
    form = format_of(x.dtype)
    magnitudes = form.codes(x) & form.magnitude_mask
    yield "extreme value", lambda: magnitudes == form.max_code
    if form.is_float and form.has_zero:
        yield "subnormal", lambda: (magnitudes > 0) & (magnitudes >> form.fraction_bits == 0)
    if form.has_negative_zero:
        yield "negative zero", lambda: form.codes(x) == form.sign_bit
    if form.infinity_code:
        yield "infinity", lambda: magnitudes == form.infinity_code
    if form.nan_code is not None:
        yield "NaN", lambda: form.is_nan(x)


def _of_rounding(x: Array, form: Format, is_quantising: bool) -> Iterator[Test]:
    source = format_of(x.dtype)

    def offsets() -> Array:
        """From the midpoint of the two values around each, in the source's last places."""
        values = np.nan_to_num(as_float64(x), posinf=0, neginf=0)
        low, high = (as_float64(cast(values, form, CastMode(way, saturate=True))) for way in ("down", "up"))
        step = np.ldexp(1.0, np.frexp(values)[1] - 1 - source.fraction_bits) if source.is_float else 1
        return np.where(low < high, abs(values - (low + high) / 2) / step, np.inf)

    if is_quantising:
        yield "quantisation boundary", lambda: offsets() <= 1
    if source.is_float or form.is_float:
        yield "tie", lambda: offsets() == 0
        yield "next to a tie", lambda: abs(offsets() - 2.5) < 2  # From 1 to 4 places away.
    if source.largest > form.largest:
        yield (
            "overflow threshold",
            lambda: (abs(as_float64(x)) > form.largest) & (abs(as_float64(x)) <= form.largest * 1.25),
        )
    if source.is_float and form.is_float:
        yield "subnormal result", lambda: (as_float64(x) != 0) & (abs(as_float64(x)) < 2.0**form.lowest_exponent)


def _cancels(terms: Array, axis: Any) -> Array:
    return np.asarray(abs(terms.sum(axis)) < abs(terms).sum(axis) * 2.0**-12)


def _of_product(chain: Chain) -> Iterator[Test]:
    (unit, a_form, b_form), depth = chain.product, chain.a.shape[-1]
    if unit.block_length > 1:
        yield "ragged K", lambda: depth % unit.block_length
    if not (unit.accumulate.is_float and chain.a.size and chain.b.size):
        return

    def products() -> Array:
        a, b = chain.corner(_SAMPLE).values()
        return np.asarray(a[:, None] * b.T)

    def is_at_the_window_edge() -> Array:
        sizes = np.log2(abs(products()[..., : unit.block_length]))
        return np.asarray(abs(sizes.max(-1, keepdims=True) - sizes - (unit.alignment_bits or 0)) <= 1)

    yield "cancelling sum", lambda: _cancels(products(), -1)
    spans = [form.highest_exponent - form.lowest_exponent + form.fraction_bits for form in (a_form, b_form)]
    if unit.alignment_bits and unit.block_length > 1 and sum(spans) >= unit.alignment_bits:
        yield "gap at the window's edge", is_at_the_window_edge
