"""A layer's error on the reference's own inputs to it: that of quantising, apart from that of the chip's arithmetic."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emu.check.accuracy.outputs import ratio_of_norms, squared_distance, squared_norm
from emu.check.accuracy.precisions import Precision
from emu.check.pair import as_float64
from emu.dtypes.cast import converted
from emu.dtypes.formats import BF16, F16, F32, F64, TF32, Array, Format, format_of
from emu.isa.target import Target
from emu.kernels.registry import ops
from emu.passes import recipes
from emu.passes.recipes import Quantized, Recipe


class Layer(NamedTuple):
    """One product of the reference. Its first operand counts as the activations, and the rest as the weights."""

    name: str
    operands: Sequence[Array]  # With the reference's values.
    types: Sequence[Format]  # What the model holds them in.
    retypes: Sequence[bool]  # Which of them a float precision changes.
    # The product of such operands: on a target, with or without tf32, or with no target in float64.
    multiply: Callable[[Sequence[Array], Target | None, bool], Array]
    why_left_alone: Callable[[Recipe], str | None]
    geometry: dict[str, Any] | None = None  # A convolution's.


def weighted_product(
    geometry: dict[str, Any] | None,
    settings: dict[str, Any],
    operands: Sequence[Array],
    target: Target | None,
    tf32: bool,
) -> Array:
    """A `multiply` for x and weights [N, K], or with a geometry for a convolution."""
    op, options = (ops.matmul, {"transpose_b": True}) if geometry is None else (ops.conv, geometry)
    if target is None:
        x, w = (converted(operand, F64) for operand in operands)
        # BLAS's order of summation is far below anything that is measured here.
        with np.errstate(all="ignore"):
            return x @ w.T if geometry is None else op(x, w, target="ieee", **options)
    if tf32 or format_of(operands[0].dtype) != F32:
        settings = settings | {"input_precision": "tf32" if tf32 else None}
    return np.asarray(op(*operands, target=target, **options, **settings))


@dataclasses.dataclass
class Tally:
    """Sums over every call of one layer, in one run."""

    position: int
    truth: float = 0.0  # These three are squared norms.
    quantization: float = 0.0
    arithmetic: float = 0.0
    counts: Array = dataclasses.field(default_factory=lambda: np.zeros((2, 3)))  # Of each side: all, clipped, flushed.
    left_alone: str | None = None

    def to_json(self, name: str) -> dict[str, Any]:
        shares = {
            f"{side}_{what}": float(count / max(counts[0], 1))
            for side, counts in zip(("activations", "weights"), self.counts, strict=True)
            for what, count in zip(("clipped", "flushed"), counts[1:], strict=True)
        }
        return {
            "name": name,
            "position": self.position,
            "quantization_error": float(ratio_of_norms(self.quantization, self.truth)),
            "arithmetic_error": float(ratio_of_norms(self.arithmetic, self.truth)),
            **shares,
            "left_alone": self.left_alone,
        }


class Rounded:
    """A layer at one precision. Targets that share the precision share this."""

    def __init__(self, layer: Layer, truth: Array, precision: Precision) -> None:
        self._layer, self._is_tf32 = layer, precision.form is TF32
        self._left_alone = layer.why_left_alone(precision.recipe) if precision.recipe else None
        self._recipe = None if self._left_alone else precision.recipe
        self._operands = self._quantized(precision.form)
        values = list(map(_values, self._operands))
        self._counts = np.array(list(map(_counts, layer.operands, self._operands, values)))
        self._exact = as_float64(layer.multiply(values, None, False))
        self._truth, self._quantization = squared_norm(truth), squared_distance(self._exact, truth)

    def _quantized(self, form: Format | None) -> list[Quantized]:
        layer, recipe = self._layer, self._recipe
        held = []
        for x, own, is_retyped in zip(layer.operands, layer.types, layer.retypes, strict=True):
            x = converted(x, own if form is None or not is_retyped else F32 if form is TF32 else form)
            is_cut = form is TF32 and x.dtype == F32.dtype
            held.append(ops.cast(x, TF32, rounding="toward_zero") if is_cut else x)
        if recipe is None:
            return list(map(Quantized, held))
        if layer.geometry is not None:
            return [recipes.for_convolution(recipe, x) for x in held]
        return [recipe.activations(held[0]), recipe.weights(held[1])]

    def add_to(self, tally: Tally, target: Target) -> None:
        tally.arithmetic += squared_distance(as_float64(self._on(target)), self._exact)
        tally.truth += self._truth
        tally.quantization += self._quantization
        tally.counts += [self._counts[0], self._counts[1:].sum(0)]
        tally.left_alone = tally.left_alone or self._left_alone

    def _on(self, target: Target) -> Array:
        def multiply(op: str, *tensors: Array, **options: Any) -> Any:
            return getattr(ops, op)(*tensors, target=target, **options)

        if self._recipe is None:
            operands = [operand.elements for operand in self._operands]
            return self._layer.multiply(operands, target, self._is_tf32 and operands[0].dtype == F32.dtype)
        x, w = self._operands
        if self._layer.geometry is not None:
            return np.asarray(recipes.convolution(multiply, x, w, **self._layer.geometry))
        return np.asarray(self._recipe.product(multiply, x, w))


def _values(operand: Quantized) -> Array:
    """What the operand stands for, exactly."""
    if operand.scales is None:
        is_float = format_of(operand.elements.dtype).is_float
        return np.asarray(converted(operand.elements, F64) if is_float else operand.elements)
    scales = converted(operand.scales, F64) * (1 if operand.tensor_scale is None else float(operand.tensor_scale))
    return np.asarray(ops.dequantize(operand.elements, scales, group=operand.group, out_dtype=F64))


def _counts(original: Array, operand: Quantized, values: Array) -> tuple[int, int, int]:
    """How many elements it has, how many lie beyond its range, and how many have become zero."""
    form = format_of(operand.elements.dtype)
    if not form.is_float and operand.scales is None:
        return original.size, 0, 0
    codes = form.codes(operand.elements)
    if form.is_float:
        magnitudes = codes & form.magnitude_mask
        is_at_an_end = magnitudes >= form.max_code
    else:
        magnitudes, is_at_an_end = codes, (codes == form.magnitude_mask) | (codes == form.sign_bit)
    ends, zeros = np.flatnonzero(is_at_an_end), magnitudes == 0
    before, after = (abs(as_float64(x.flat[ends])) for x in (original, values))
    is_clipped = before > after * (1 + form.top_half_step / form.largest)
    if form in (F32, F16, BF16):  # These overflow.
        is_clipped = np.isfinite(before) & ~np.isfinite(after)
    flushed = np.count_nonzero(zeros & (original != 0)) if zeros.any() else 0
    return original.size, int(np.count_nonzero(is_clipped)), int(flushed)
