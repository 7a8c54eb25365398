"""The passes `to-fp8`, `to-int8` and their kin, which apply a recipe to each product with a constant operand."""

from typing import Any, NamedTuple

import numpy as np

from emu.dtypes.formats import BF16, F16, F32, Array
from emu.isa.target import Target
from emu.kernels.graph import Kernel, Node
from emu.kernels.natures import Layout
from emu.kernels.registry import ops
from emu.kernels.trace import Symbol
from emu.passes import recipes
from emu.passes.recipes import Quantized, Recipe, find_recipe
from emu.passes.rewriting import Note, ProductPass, Rewrite

GEOMETRY = ("strides", "pads", "dilations", "groups")


class Layer(NamedTuple):
    """How a `matmul` or a `conv` is read as activations [..., K] and weights [N, K]."""

    activations: str  # The op's parameter.
    weights: str
    turns_activations: bool = False
    turns_weights: bool = False


def fixed_values(kernel: Kernel) -> set[str]:
    """The constants, and what only moves or casts them: an exporter may leave a transpose in the graph."""
    names = set(kernel.constants)
    for node in kernel.nodes:
        if (isinstance(node.op.nature, Layout) or node.is_a(ops.cast)) and names.issuperset(node.sources()):
            names.update(node.names)
    return names


def layer_of(kernel: Kernel, node: Node, fixed: set[str]) -> Layer | str:
    """The product as a layer that a recipe could quantise, or else the reason why it is none."""
    if not node.is_a(ops.matmul, ops.conv):
        return f"it is {node.op.name}, and not matmul or conv"
    types, options = node.argument_types(kernel.types), node.options
    first, second = node.op.multiplied
    if any(types[slot].dtype not in (F32, F16, BF16) for slot in (first, second)):
        return f"it multiplies {types[first].dtype} by {types[second].dtype}"
    if node.is_a(ops.conv):
        return Layer(first, second) if node.args[second] in fixed else "its filters are not a constant"
    if node.args[second] in fixed and types[second].rank == 2:
        return Layer(first, second, options["transpose_a"], not options["transpose_b"])
    if node.args[first] in fixed and types[first].rank == 2:
        return Layer(second, first, not options["transpose_b"], options["transpose_a"])
    return "neither operand is a constant matrix"


def _turned(x: Any) -> Any:
    return ops.transpose(x, [*range(x.ndim - 2), -1, -2]) if x.ndim > 1 else x


class ToRecipe(ProductPass):
    def run(self, kernel: Kernel, target: Target) -> tuple[Kernel, list[Note]]:
        recipe, fixed = find_recipe(self.name.removeprefix("to-"), target), fixed_values(kernel)
        rewrite = Rewrite(self.name, kernel)
        shared: dict[tuple[str, bool], Quantized] = {}  # Layers that read one tensor share its quantised form.

        def replace(node: Node) -> Any:
            if not node.op.products:
                return None
            layer = layer_of(kernel, node, fixed)
            if isinstance(layer, str):
                return rewrite.left_alone(node, layer)
            w = rewrite.value(rewrite.args(node)[layer.weights])
            w = w.T if layer.turns_weights else w
            if reason := recipe.why_unsuited(w.shape):
                return rewrite.left_alone(node, reason)
            rewrite.changed(node.names[0], f"{node.op.name} is quantised to {recipe.element}")
            if node.is_a(ops.conv):
                y = self._convolution(rewrite, node, recipe, w)
            else:
                y = self._linear(rewrite, node, recipe, layer, w, shared)
            if "c" in node.args:
                y = y + rewrite.converted(rewrite.args(node)["c"], F32)
            return rewrite.converted(y, kernel.types[node.names[0]].dtype)

        rewrite.apply(replace)
        is_changed = any(note.changed for note in rewrite.notes)
        return rewrite.kernel(kernel.outputs) if is_changed else kernel, rewrite.notes

    def _convolution(self, rewrite: Rewrite, node: Node, recipe: Recipe, w: Array) -> Any:
        with rewrite.computing():
            filters = recipes.for_convolution(recipe, w)
        images = recipes.for_convolution(recipe, rewrite.args(node)["x"])
        return recipes.convolution(self.multiplier({}), images, filters, **{key: node.options[key] for key in GEOMETRY})

    def _linear(
        self,
        rewrite: Rewrite,
        node: Node,
        recipe: Recipe,
        layer: Layer,
        w: Array,
        shared: dict[tuple[str, bool], Quantized],
    ) -> Any:
        x: Symbol = rewrite.args(node)[layer.activations]
        with rewrite.computing():
            weights = recipe.weights(w)
        key = x.name, layer.turns_activations
        if key not in shared:
            rows = ops.expand_dims(x, 0) if x.ndim == 1 else _turned(x) if layer.turns_activations else x
            if recipe.group and not isinstance(rows.shape[-1], int):  # Groups need the width, which the weights know.
                rows = ops.gather(rows, np.arange(w.shape[1]), axis=-1)
            shared[key] = recipe.activations(rows)
        y = recipe.product(self.multiplier({}), shared[key], weights)
        if x.ndim == 1:
            return ops.squeeze(y, 0)
        return _turned(y) if layer.weights == "a" else y


class ToFp8(ToRecipe):
    name = "to-fp8"


class ToInt8(ToRecipe):
    name = "to-int8"


class ToFp8Block(ToRecipe):
    name = "to-fp8-block"


class ToInt4(ToRecipe):
    name = "to-int4"


class ToMxfp8(ToRecipe):
    name = "to-mxfp8"


class ToMxfp4(ToRecipe):
    name = "to-mxfp4"


class ToNvfp4(ToRecipe):
    name = "to-nvfp4"


RECIPE_PASSES = (ToFp8, ToInt8, ToFp8Block, ToInt4, ToMxfp8, ToMxfp4, ToNvfp4)
