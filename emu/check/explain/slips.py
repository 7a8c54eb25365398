"""Common slips in a kernel: a scale that is ignored or not clamped, a mask that is off by one, unasked quantising."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from emu.check.chains import k_axes, operands_of
from emu.check.explain.candidates import Arguments, Build, Change, Proposal, again, origin, rewritten
from emu.dtypes.formats import E2M1, E4M3, F32
from emu.kernels.graph import Kernel, Node
from emu.kernels.ops.block_quantization import NVFP4_GROUP
from emu.kernels.registry import ops
from emu.kernels.types import element_count
from emu.passes.recipes import RECIPES

Slip = tuple[str, str, Build]  # Its kind, its words, and how to record it.

_OFF_BY_ONE = {"less": "less_equal", "less_equal": "less", "greater": "greater_equal", "greater_equal": "greater"}
# The type, and what the greatest magnitude is divided by.
_QUANTISERS = (("int8", 127), ("int8", 127.5), ("e4m3", 448), ("e4m3fnuz", 240))


def slips(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    for find in (_ignored_scales, _unclamped_scales, _masks, _quantised_activations):
        for kind, text, build in find(kernel, node):
            change = Change(kind, origin(node), text, {kind: text}, cost=int(kind == "quantising"))
            yield change, functools.partial(rewritten, kernel, node, build)


def _ignored_scales(kernel: Kernel, node: Node) -> Iterator[Slip]:
    def without(keys: tuple[str, ...], args: Arguments) -> Any:
        def ones(scale: Any) -> Any:
            if isinstance(scale, int | float):
                return 1.0
            return ops.cast(ops.cast(scale, F32) * 0 + 1, scale.format)  # So that it is cut as the scale is.

        return again(node, args(node) | {key: ones(args(node)[key]) for key in keys})

    scales = [key for key in node.op.scales if key in node.args]
    for keys in [(key,) for key in scales] + [("scale_a", "scale_b")] * ("scale_a" in scales):
        yield "ignored_scale", f"{' and '.join(keys)} ignored", functools.partial(without, keys)
    if node.options.get("scale", 1) != 1:
        yield "ignored_scale", "the scale ignored", lambda args: again(node, args(node), scale=1.0)
    if node.is_a(ops.mul):
        sizes = {key: element_count(given.shape) or 0 for key, given in node.argument_types(kernel.types).items()}
        if sizes["a"] != sizes["b"]:
            kept = max(sizes, key=sizes.__getitem__)
            yield "ignored_scale", "the scale ignored", lambda args: ops.identity(args(node)[kept])


def _unclamped_scales(kernel: Kernel, node: Node) -> Iterator[Slip]:
    def build(loses_its_elements: bool, args: Arguments) -> Any:
        given = args(node)
        x, axis = given["x"], node.options["axis"] % given["x"].ndim
        elements, _ = again(node, given)
        groups = ops.reshape(ops.cast(x, F32), [*x.shape[:axis], -1, NVFP4_GROUP, *x.shape[axis + 1 :]])
        overall = given.get("tensor_scale", 1.0)
        overall = overall if isinstance(overall, int | float) else ops.reshape(ops.cast(overall, F32), [])
        scales = ops.cast(ops.max(ops.abs(groups), axis + 1) / E2M1.largest / overall, E4M3)
        if loses_its_elements:
            is_lost = ops.gather(ops.isnan(scales), np.arange(x.shape[axis]) // NVFP4_GROUP, axis=axis)
            elements = ops.where(is_lost, 0, elements)
        return elements, scales

    if node.is_a(ops.quantize_nvfp4):
        text = "the scale not clamped, so that one past 448 is NaN"
        yield "unclamped_scale", text, functools.partial(build, False)
        yield "unclamped_scale", f"{text}, and its elements zeros", functools.partial(build, True)


def _masks(kernel: Kernel, node: Node) -> Iterator[Slip]:
    if other := _OFF_BY_ONE.get(node.op.name):
        yield "mask", f"a mask off by one: {other} for {node.op.name}", lambda args: getattr(ops, other)(**args(node))
    if node.is_a(ops.attention):
        yield from _attention_masks(kernel, node)
    if node.is_a(ops.softmax):

        def with_a_zero(args: Arguments) -> Any:
            axis = node.options["axis"]
            return ops.slice(again(node, {"x": ops.pad(args(node)["x"], after=1, axis=axis)}), 0, -1, axis=axis)

        yield "mask", "a mask off by one: one more element, read as zero", with_a_zero


def _attention_masks(kernel: Kernel, node: Node) -> Iterator[Slip]:
    queries, keys = (kernel.types[node.args[key]].lengths[-2] for key in "qk")
    diagonal = keys - queries if node.options["causal"] == "bottom_right" else 0

    def with_diagonal(offset: int, args: Arguments) -> Any:
        return again(node, args(node) | {"mask": np.tri(queries, keys, diagonal + offset, bool)}, causal=False)

    def with_keys(count: int, args: Arguments) -> Any:
        resized = {key: ops.slice(ops.pad(args(node)[key], after=1, axis=-2), 0, count, axis=-2) for key in "kv"}
        return again(node, args(node) | resized)

    def with_mask_moved(offset: int, args: Arguments) -> Any:
        moved = ops.gather(args(node)["mask"], (np.arange(keys) - offset).clip(0, keys - 1), axis=-1)
        return again(node, args(node) | {"mask": moved})

    for offset, word in ((1, "more"), (-1, "fewer")):
        if "mask" in node.args:
            text = f"a mask off by one: moved to the {'right' if offset > 0 else 'left'}"
            yield "mask", text, functools.partial(with_mask_moved, offset)
        elif node.options["causal"]:
            text = f"a causal mask off by one: each query sees one key {word}"
            yield "mask", text, functools.partial(with_diagonal, offset)
        else:
            yield "mask", f"a mask off by one: one key {word} at the end", functools.partial(with_keys, keys + offset)


def _quantised_activations(kernel: Kernel, node: Node) -> Iterator[Slip]:
    if not node.is_a(ops.matmul, ops.dequant_matmul):
        return
    types, first = node.argument_types(kernel.types), operands_of(node)[0]
    if not types[first].dtype.is_float or types[first].dtype.bits not in (16, 32):
        return

    def restored(element: str, divisor: float, axis: int | None, args: Arguments) -> Any:
        x = args(node)[first]
        step = ops.cast(ops.max(ops.abs(x), axis, keepdims=True), F32) / divisor
        levels = ops.cast(ops.cast(x, F32) / step, element, saturate=True)
        return again(node, args(node) | {first: ops.cast(ops.cast(levels, F32) * step, x.format)})

    def by_recipe(name: str, args: Arguments) -> Any:
        a, b = args(node).values()
        operands = (RECIPES[name].activations(x) for x in (a, b if node.options["transpose_b"] else ops.transpose(b)))
        return RECIPES[name].product(lambda op, *tensors, **own: getattr(ops, op)(*tensors, **own), *operands)

    for element, divisor in _QUANTISERS:
        for axis, whose in ((k_axes(node, types)[0], "each row's"), (None, "the tensor's")):
            text = f"activations quantised on the fly to {element}, by {whose} greatest magnitude / {divisor}"
            yield "quantising", text, functools.partial(restored, element, divisor, axis)
    if node.is_a(ops.matmul) and "c" not in types and types["b"].rank == 2 and not node.options["transpose_a"]:
        for name in ("int8", "fp8"):
            yield (
                "quantising",
                f"both operands quantised on the fly, by the recipe {name}",
                functools.partial(by_recipe, name),
            )
