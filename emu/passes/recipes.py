"""The recipes that quantise a linear layer, x [..., K] times the transpose of its weights [N, K].

Each is written in our ops, so that it computes on arrays and is recorded in a kernel. The weights are always an array.
Scales come from the tensor at hand, by torchao's steps. docs/quantized.md states each recipe.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from emu.dtypes.formats import BF16, E2M1, E4M3, E8M0, F32, FORMATS, Array, Format
from emu.errors import InputError, UnsupportedError, brief, unknown
from emu.isa.selection import default_accumulator, unit_for
from emu.isa.target import Target
from emu.isa.units import Scaling
from emu.kernels.ops.block_quantization import NVFP4_GROUP
from emu.kernels.registry import ops

Tensor = Any  # An array, or a value of a kernel.
Multiply = Callable[..., Tensor]  # Runs a product op, given its name and arguments, with the caller's settings.

BLOCK = 128
_PROMOTION = 128  # As torch._scaled_mm has it by default.


class Quantized(NamedTuple):
    """It stands for elements * scales * tensor_scale. With no scales, the operand is not quantised."""

    elements: Tensor
    scales: Tensor | None = None
    group: int | None = None  # How many elements of a row share a scale, if not all do.
    tensor_scale: Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Recipe(ABC):
    name: str
    element: Format
    group: int | None = None

    convolves: ClassVar[bool] = False  # Whether it suits a convolution, with a scale for each image and each filter.

    def on(self, target: Target) -> "Recipe | None":
        """The recipe in the chip's own types, or None if the chip has no unit for it."""
        for form in (E4M3, FORMATS["e4m3fnuz"]) if self.element == E4M3 else (self.element,):
            if unit_for(target, form, form, default_accumulator(form), None, self.scaling()):
                return dataclasses.replace(self, element=form)
        return None

    def scaling(self) -> Scaling | None:
        """The scales that the unit must apply itself."""
        return None

    def why_unsuited(self, weight_shape: tuple[int, ...]) -> str | None:
        """Why a layer with these weights is left alone, or None."""
        if len(weight_shape) > 2 and not self.convolves:
            return f"{self.name} is not for convolutions"
        if 0 in weight_shape:
            return "it has no weights"
        if self.group and weight_shape[1] % self.group:
            return f"its {weight_shape[1]:,} inputs are not a multiple of {self.group}"
        return None

    @abstractmethod
    def activations(self, x: Tensor) -> Quantized: ...

    def weights(self, w: Array) -> Quantized:
        return self.activations(w)

    @abstractmethod
    def product(self, multiply: Multiply, x: Quantized, w: Quantized) -> Tensor:
        """In float32."""


def _scales(greatest: Tensor, element: Format) -> Tensor:
    """In float32, after a rounding to the tensor's own type. None is zero, so zeros stay zeros."""
    divisor = element.largest if element.is_float else (element.largest - element.least) / 2
    wide = ops.div(ops.cast(greatest, F32), divisor)
    scales = ops.cast(ops.cast(wide, greatest.dtype), F32)
    if not element.is_float:
        return ops.maximum(scales, 2.0**-23)
    return ops.where(ops.equal(scales, 0), ops.maximum(wide, 2.0**-126), scales)


def _quantized(x: Tensor, scales: Tensor, element: Format, group: int | None = None) -> Quantized:
    method = "divide" if element.is_float else "reciprocal"
    return Quantized(ops.quantize(x, scales, dtype=element, group=group, method=method), scales, group)


def _in_groups(x: Tensor, element: Format, group: int) -> Quantized:
    # A reshape would need the lengths of the other axes, which a kernel may know only by name.
    groups = ops.gather(ops.abs(x), np.arange(x.shape[-1]).reshape(-1, group), axis=-1)
    return _quantized(x, _scales(ops.max(groups, -1), element), element, group)


class _ByRows(Recipe):
    convolves = True

    def activations(self, x: Tensor, axes: tuple[int, ...] = (-1,)) -> Quantized:
        return _quantized(x, _scales(ops.max(ops.abs(x), axes, keepdims=True), self.element), self.element)

    def product(self, multiply: Multiply, x: Quantized, w: Quantized) -> Tensor:
        if self.element.is_float:
            return _scaled_product(multiply, x, w, promote_every=_PROMOTION)
        total = multiply("matmul", x.elements, w.elements, transpose_b=True)
        return ops.mul(ops.mul(ops.cast(total, F32), ops.reshape(w.scales, [-1])), x.scales)


class _ByBlocks(Recipe):
    def why_unsuited(self, weight_shape: tuple[int, ...]) -> str | None:
        if not (reason := super().why_unsuited(weight_shape)) and weight_shape[0] % BLOCK:
            return f"its {weight_shape[0]:,} outputs are not a multiple of {BLOCK}"
        return reason

    def activations(self, x: Tensor) -> Quantized:
        return _in_groups(x, self.element, BLOCK)

    def weights(self, w: Array) -> Quantized:
        blocks = w.reshape(len(w) // BLOCK, BLOCK, -1, BLOCK)
        scales = _scales(ops.max(ops.abs(blocks), (1, 3)), self.element)
        return _quantized(w, np.repeat(scales, BLOCK, 0), self.element, BLOCK)

    def product(self, multiply: Multiply, x: Quantized, w: Quantized) -> Tensor:
        return _scaled_product(multiply, x, w._replace(scales=ops.slice(w.scales, step=BLOCK, axis=0)))


class _WeightsAlone(Recipe):
    def on(self, target: Target) -> Recipe:
        return self

    def activations(self, x: Tensor) -> Quantized:
        return Quantized(x)

    def weights(self, w: Array) -> Quantized:
        scales = _scales(ops.max(ops.abs(w).reshape(len(w), -1, BLOCK), -1), self.element)
        steps = BF16 if w.dtype == BF16.dtype else F32  # torchao rounds the reciprocal and the product to bf16.
        scaled = ops.mul(ops.cast(w, steps), np.repeat(ops.cast(ops.div(1, scales), steps), BLOCK, 1))
        return Quantized(ops.quantize(scaled, 1.0, dtype=self.element), scales, BLOCK)

    def product(self, multiply: Multiply, x: Quantized, w: Quantized) -> Tensor:
        return multiply(
            "dequant_matmul", x.elements, w.elements, w.scales, group=BLOCK, transpose_b=True, out_dtype=F32
        )


class _Mx(Recipe):
    def scaling(self) -> Scaling:
        return Scaling(E8M0, 32)

    def activations(self, x: Tensor) -> Quantized:
        elements, scales = ops.quantize_mx(x, self.element, scale_rule="rceil")
        return Quantized(elements, scales, self.group)

    def product(self, multiply: Multiply, x: Quantized, w: Quantized) -> Tensor:
        return _scaled_product(multiply, x, w, group=self.group)


class _Nvfp4(Recipe):
    def scaling(self) -> Scaling:
        return Scaling(E4M3, NVFP4_GROUP)

    def activations(self, x: Tensor) -> Quantized:
        wanted = ops.div(ops.cast(ops.max(ops.abs(x)), F32), E4M3.largest * E2M1.largest)
        tensor_scale = ops.maximum(wanted, 2.0**-120)  # Below that, the quantiser's 1 / t / 2^-6 would overflow.
        elements, scales = ops.quantize_nvfp4(x, tensor_scale, method="torchao")
        return Quantized(elements, scales, self.group, tensor_scale)

    def product(self, multiply: Multiply, x: Quantized, w: Quantized) -> Tensor:
        return ops.mul(_scaled_product(multiply, x, w), ops.mul(x.tensor_scale, w.tensor_scale))


def _scaled_product(multiply: Multiply, x: Quantized, w: Quantized, **options: Any) -> Tensor:
    return multiply("scaled_matmul", x.elements, w.elements, x.scales, w.scales, transpose_b=True, **options)


def for_convolution(recipe: Recipe, x: Tensor) -> Quantized:
    """Images or filters, each with one scale. The recipe must be one that `convolves`."""
    assert isinstance(recipe, _ByRows)
    return recipe.activations(x, tuple(range(1, x.ndim)))


def convolution(multiply: Multiply, x: Quantized, w: Quantized, **geometry: Any) -> Tensor:
    """In float32, for operands from `for_convolution`."""
    if x.elements.dtype == np.int8:
        total = ops.cast(multiply("conv", x.elements, w.elements, **geometry), F32)
    else:
        total = multiply("conv", x.elements, w.elements, **geometry, promote_every=_PROMOTION)
    return ops.mul(ops.mul(total, ops.reshape(w.scales, [-1] + [1] * (total.ndim - 2))), x.scales)


RECIPES = {
    recipe.name: recipe
    for recipe in (
        _ByRows("fp8", E4M3),
        _ByRows("int8", FORMATS["int8"]),
        _ByBlocks("fp8-block", E4M3, BLOCK),
        _WeightsAlone("int4", FORMATS["int4"], BLOCK),
        _Mx("mxfp8", E4M3, 32),
        _Mx("mxfp4", E2M1, 32),
        _Nvfp4("nvfp4", E2M1, NVFP4_GROUP),
    )
}


def plain_name(given: object) -> str:
    """A recipe's or a precision's name, however it was typed."""
    if not isinstance(given, str):
        raise InputError(f"expected a name such as 'fp8', got {brief(given)}")
    return given.strip().lower().replace("_", "-")


def find_recipe(name: str, target: Target) -> Recipe:
    if (name := plain_name(name)) not in RECIPES:
        raise unknown("recipe", name, RECIPES)
    if recipe := RECIPES[name].on(target):
        return recipe
    others = [other.name for other in RECIPES.values() if other.on(target)]
    raise UnsupportedError(f"{target} has no unit for {name}. Its recipes are {', '.join(others)}")
