"""Finding a model's layers among PyTorch's products, and quantising them."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from emu.dtypes.formats import F64, Array, Format, format_of
from emu.dtypes.tensors import shape_text
from emu.passes.recipes import Recipe
from emu.torch.modes import Functions, steered
from emu.torch.products import Chip
from emu.torch.report import Report

# These are a layer if their last tensor is a parameter, as in GPT-2, or in `x @ weight.T`.
_PRODUCTS = {torch.mm, torch.addmm, torch.matmul, Tensor.mm, Tensor.addmm, Tensor.matmul, Tensor.__matmul__}
_CONVOLUTIONS = {functional.conv1d, functional.conv2d, functional.conv3d}


class Marking(Functions):
    """It notes when PyTorch is inside a layer's forward pass. The dispatcher alone cannot tell weights from values."""

    is_in_layer = False

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_linear = func is functional.linear or (func in _PRODUCTS and _is_weight(args[-1] if args else None))
        if is_linear and args and args[0].ndim > 2:  # So that PyTorch makes one product of it, and not a batch.
            args = (args[0].contiguous(), *args[1:])
        outer = self.is_in_layer
        self.is_in_layer = is_linear or func in _CONVOLUTIONS or func is functional.multi_head_attention_forward
        try:
            return steered(func, *args, **kwargs)
        finally:
            self.is_in_layer = outer


def _is_weight(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 2 and any(isinstance(own, torch.nn.Parameter) for own in (x, x._base))


class LayerChip(Chip):
    """A chip that treats the layers apart from the other products."""

    def __init__(self, chip: Chip, marking: Marking) -> None:
        super().__init__(chip.target, chip.settings, chip.evidence)
        self._marking = marking

    def run(self, op: str, *tensors: Any, **own: Any) -> Array:
        x, w, result = tensors[0], tensors[1], None
        if self._marking.is_in_layer and op == "conv":
            result = self.layer(x, w, own)
        elif self._marking.is_in_layer and op == "matmul" and x.ndim > 1:
            is_repeated = w.ndim == 3 and len(w) and w.strides[0] == 0
            if w.ndim == 2 or is_repeated:
                result = self.layer(x, (w[0] if is_repeated else w).T, None)
        return self.plain(op, *tensors, **own) if result is None else result

    def plain(self, op: str, *tensors: Any, **own: Any) -> Array:
        return super().run(op, *tensors, **own)

    @abstractmethod
    def layer(self, x: Array, w: Array, geometry: dict[str, Any] | None) -> Array | None:
        """x times the transpose of w, or with `geometry` their convolution. None has it run as any product does."""


class QuantizingChip(LayerChip):
    def __init__(self, chip: Chip, marking: Marking, recipe: Recipe, report: Report) -> None:
        super().__init__(chip, marking)
        self._recipe, self._report = recipe, report

    def layer(self, x: Array, w: Array, geometry: dict[str, Any] | None) -> Array | None:
        recipe, weights = self._recipe, f"weights {shape_text(w.shape)}"
        if reason := why_left_alone(recipe, format_of(w.dtype), w.shape):
            self._report.left_alone[f"{weights}: {reason}"] += 1
            return None
        self._report.quantized[weights] += 1
        return np.asarray(recipe.product(self.plain, recipe.activations(x), recipe.weights(w)))


def why_left_alone(recipe: Recipe, form: Format, shape: tuple[int, ...]) -> str | None:
    if len(shape) > 2:
        return "in PyTorch, a recipe is for linear layers"
    return f"it is in {form}" if form == F64 or form.bits < 16 else recipe.why_unsuited(shape)
