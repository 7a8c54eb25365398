"""Passes over products of dequantised operands, which is how ONNX writes fp8 and int8 models."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from emu.dtypes.formats import BF16, E4M3, F16, F32, INT32, Format
from emu.isa.target import FNUZ_FP8, Target
from emu.kernels.evaluate import products_of
from emu.kernels.graph import Kernel, Node
from emu.kernels.natures import MatrixProduct, ScaledMatrixProduct
from emu.kernels.op import is_number, scalar
from emu.kernels.registry import ops
from emu.kernels.trace import Symbol
from emu.kernels.types import element_count
from emu.kernels.zero_points import integer_conv, integer_matmul
from emu.passes.recipes import Multiply
from emu.passes.rewriting import Pass, ProductPass, Rewrite

_SCHEDULE = ("instruction", "promote_every", "split_k", "remainder_first")


def _dequantizers(made_by: Mapping[str, Node], node: Node, *, through_casts: bool = False) -> list[Node | None]:
    """For each operand of a matrix product, the `dequantize` that makes it, or None.

    `through_casts` looks past the casts between wide floats that `to-f16` and its kin put in.
    """

    def source_of(name: str) -> Node | None:
        source = made_by.get(name)
        while through_casts and source and source.is_a(ops.cast) and source.options["dtype"] in (F32, F16, BF16):
            source = made_by.get(source.args["x"])
        return source if source and source.is_a(ops.dequantize) else None

    is_product = isinstance(node.op.nature, MatrixProduct)
    return [source_of(node.args[slot]) for slot in node.op.multiplied] if is_product else []


def _as_symbol(rewrite: Rewrite, given: Any, form: Format) -> Symbol:
    return rewrite.constant(scalar(given, form)) if is_number(given) else given


class _Quantized(NamedTuple):
    x: Symbol
    scale: Symbol
    zero_point: Symbol | None
    axis: int | None  # From the end. None for one scale.
    group: int | None


def _quantized(rewrite: Rewrite, node: Node) -> _Quantized:
    args = rewrite.args(node)
    x, scale, zero_point = args["x"], _as_symbol(rewrite, args["scale"], F32), args.get("zero_point")
    if zero_point is not None:
        zero_point = _as_symbol(rewrite, zero_point, INT32)
        known = rewrite.constant_of(zero_point)
        zero_point = None if known is not None and not known.astype(np.float64).any() else zero_point
    parameters = [given for given in (scale, zero_point) if given is not None and element_count(given.shape) != 1]
    axis = node.options["axis"] % max(x.ndim, 1) - x.ndim if parameters else None
    if node.options["group"] is None and any(given.ndim > 1 for given in parameters):
        axis = 0  # They may vary along any axes.
    return _Quantized(x, rewrite.converted(scale, F32), zero_point, axis, node.options["group"])


class FoldQdq(ProductPass):
    name = "fold-qdq"

    def replace(self, rewrite: Rewrite, node: Node, target: Target) -> Any:
        sources = _dequantizers(rewrite.made_by, node, through_casts=True)
        if not (node.is_a(ops.matmul, ops.conv) and any(sources)):
            return None
        a, b = (_quantized(rewrite, source) if source else None for source in sources)
        if "c" in node.args or rewrite.old.types[node.names[0]].dtype != F32:
            return rewrite.left_alone(node, "it has a c, or its result is not f32")
        if any(side and side.x.format.bits > 8 for side in (a, b)):
            return rewrite.left_alone(node, "an operand has more than 8 bits")
        multiply = self.multiplier({key: node.options[key] for key in _SCHEDULE})
        scales_weights_first = node.is_a(ops.matmul) and not (a and b and not b.group)
        if node.is_a(ops.conv):
            result = _conv(rewrite, node, a, b, multiply)
        elif scales_weights_first:
            result = _weights(rewrite, node, b, multiply)
        else:
            assert a and b
            result = _both(node, a, b, multiply)
        if isinstance(result, str):  # The reason why it cannot be folded.
            return rewrite.left_alone(node, result)
        forms = [str(side.x.format) for side in (a, b) if side]
        if scales_weights_first:
            text = f"it scales its {forms[-1]} weights on their way to the unit, and then multiplies floats"
        else:
            text = f"it multiplies {' by '.join(forms)} as it is, and then scales"
        rewrite.changed(node.names[0], text)
        return result


def fold_hints(kernel: Kernel, target: Target) -> list[str]:
    """A line for the user if a quantised model would leave the target's matrix units idle, and otherwise none."""
    made_by = {name: node for node in kernel.nodes for name in node.names}
    count = sum(
        product.unit.is_ieee_chain and any(_dequantizers(made_by, node, through_casts=True))
        for node, product in products_of(kernel, target)
    )
    if not count or not target.units:
        return []
    return [
        f"hint: {count:,} product(s) of dequantised operands run in floats on fma, and not on a matrix unit of "
        f"{target}. The pass fold-qdq multiplies the quantised values, as a runtime would"
    ]


def _both(node: Node, a: _Quantized, b: _Quantized, multiply: Multiply) -> Any:
    turned = {key: node.options[key] for key in ("transpose_a", "transpose_b")}
    if min(a.x.ndim, b.x.ndim) < 2 or a.x.format.kind != b.x.format.kind:
        return "its operands are vectors, or one holds integers and the other floats"
    if (
        a.group
        or a.axis not in (None, -1 if turned["transpose_a"] else -2)
        or b.axis not in (None, -2 if turned["transpose_b"] else -1)
    ):
        return "a scale varies along K or the batch"
    if a.x.format.is_float:
        if a.zero_point is not None or b.zero_point is not None:
            return "a float operand has a zero point"
        return multiply("scaled_matmul", a.x, b.x, a.scale, b.scale, **turned)

    def column(given: Symbol | None, shape: list[int]) -> Any:
        return None if given is None else ops.reshape(given, shape)

    left, right = (
        ops.transpose(side.x, [*range(side.x.ndim - 2), -1, -2]) if flag else side.x
        for side, flag in zip((a, b), turned.values(), strict=True)
    )
    zero_points = column(a.zero_point, [-1, 1]), column(b.zero_point, [-1])
    total = integer_matmul(left, right, *zero_points, functools.partial(multiply, "matmul"))
    return ops.mul(ops.cast(total, F32), column(a.scale, [-1, 1]) * column(b.scale, [-1]))


def _weights(rewrite: Rewrite, node: Node, b: _Quantized | None, multiply: Multiply) -> Any:
    x, depth_axis = rewrite.args(node)["a"], -1 if node.options["transpose_b"] else -2
    if b is None or b.x.ndim != 2 or node.options["transpose_a"] or x.format.bits not in (16, 32):
        return "only its first operand is quantised, or is transposed, or the weights are not one matrix"
    if b.axis not in (None, depth_axis if b.group else -3 - depth_axis):
        return "the weights' scales are neither per column nor in groups along K"
    settings = {key: node.options[key] for key in ("transpose_b", "input_precision")}
    return multiply("dequant_matmul", x, b.x, b.scale, b.zero_point, group=b.group, out_dtype=F32, **settings)


def _conv(rewrite: Rewrite, node: Node, a: _Quantized | None, b: _Quantized | None, multiply: Multiply) -> Any:
    if not (a and b) or a.x.format.kind != b.x.format.kind:
        return "a convolution is folded only if both operands are quantised, to floats or to integers alike"
    if a.axis is not None or b.group or b.axis not in (None, -b.x.ndim):
        return "a scale varies along K"
    conv = functools.partial(multiply, "conv", **{key: node.options[key] for key in ("strides", "dilations", "groups")})
    if a.zero_point is None and b.zero_point is None:
        total = conv(a.x, b.x, pads=node.options["pads"])
    elif a.x.format.is_float or element_count(b.x.shape) is None:
        return "it has a zero point, and its operands are floats or its filters' size is not known"
    else:
        total = integer_conv(a.x, b.x, a.zero_point, b.zero_point, conv, node.options["pads"])
    scales = ops.reshape(a.scale, []) * ops.reshape(b.scale, [-1] + [1] * (b.x.ndim - 2))
    return ops.mul(rewrite.converted(total, F32), scales)


class OcpToFnuz(Pass):
    """The same byte is worth half as much in e4m3fnuz, so with twice the scale it gives the same value."""

    name = "ocp-to-fnuz"

    def replace(self, rewrite: Rewrite, node: Node, target: Target) -> Any:
        args, sources = rewrite.args(node), _dequantizers(rewrite.made_by, node)
        scales = node.op.nature.scales if isinstance(node.op.nature, ScaledMatrixProduct) else ()
        if scales:
            operands = [args[slot] for slot in node.op.multiplied]
        else:
            operands = [source and rewrite.args(source)["x"] for source in sources]
        forms = [None if x is None else x.format for x in operands]
        if E4M3 not in forms:
            return None
        if target.types is None or set(target.types.fp8) != set(FNUZ_FP8):
            return rewrite.left_alone(node, f"{target} has no FNUZ types")
        if forms != [E4M3, E4M3] or (scales and node.argument_types(rewrite.old.types)[scales[0]].dtype.bits == 8):
            return rewrite.left_alone(node, "its operands are not both e4m3 with plain scales")
        if scales:
            args = _reread(rewrite, args, node.op.multiplied, scales)
        for slot, source in zip(node.op.multiplied, sources, strict=False):
            assert source
            [args[slot]] = rewrite.emit(source, _reread(rewrite, rewrite.args(source), ("x", "zero_point"), ("scale",)))
        rewrite.changed(node.names[0], "its operands are reread as e4m3fnuz, and their scales doubled")
        return rewrite.emit(node, args)


def _reread(rewrite: Rewrite, args: dict[str, Any], data: tuple[str, ...], scales: tuple[str, ...]) -> dict[str, Any]:
    for slot in (slot for slot in (*data, *scales) if slot in args):
        given = _as_symbol(rewrite, args[slot], F32)
        if slot in scales:
            result = rewrite.converted(given, F32) * 2
        elif given.format == E4M3:
            codes = ops.bitcast(given, "uint8")
            result = ops.bitcast(ops.where(ops.isnan(given), 0x80, ops.where(codes == 0x80, 0, codes)), "e4m3fnuz")
        else:
            result = rewrite.converted(given, F32) * 0.5
        args[slot] = result if rewrite.constant_of(given) is None else rewrite.constant(rewrite.value(result))
    return args
