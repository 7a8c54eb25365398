"""A kernel as an ONNX model, for a runtime to approximate. Schedules and orders of summation are left to it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from emu.dtypes.formats import F32, F64, Format
from emu.errors import UnsupportedError
from emu.kernels.graph import Kernel, Node, flattened, walk
from emu.kernels.natures import Norm
from emu.kernels.ops.windows import Geometry
from emu.kernels.trace import expanded
from emu.kernels.types import TensorType, element_count
from emu.onnx.importer import type_proto

OPSET, IR_VERSION = 23, 11

# Why these are not exported. Every other op is: by `_WRITERS`, or by its trait `onnx` or `equivalent`.
DECLINED = {
    **dict.fromkeys(("bitcast", "pack", "unpack"), f"opset {OPSET} cannot read one type's bits as another's"),
    **dict.fromkeys(("quantize_mx", "quantize_nvfp4"), f"opset {OPSET} has no quantiser that finds block scales"),
    "scatter": "ONNX scatters whole slices along the first axes only",
    "nvidia_approx": "ONNX has no such instruction",
}


class _Step:
    """Writes one op. Its tensors' names and its options are attributes."""

    def __init__(self, graph: Any, node: Node, types: Mapping[str, TensorType], args: Mapping[str, Any]) -> None:
        self.graph, self.node, self.types = graph, node, node.argument_types(types)
        self.result = types[node.names[0]]
        numbers = node.op.with_numbers(node.arguments(types))
        self.tensors = {
            slot: self.constant(x) if isinstance(x, np.ndarray) else args[slot] for slot, x in numbers.items()
        }

    def __getattr__(self, name: str) -> Any:
        return self.tensors.get(name, "") if name in self.node.op.slots else self.node.options[name]

    def constant(self, values: Any, dtype: Any = None) -> str:
        self.graph.initializer.append(
            numpy_helper.from_array(np.asarray(values, dtype), f"c{len(self.graph.initializer)}")
        )
        return str(self.graph.initializer[-1].name)

    def integers(self, values: Any) -> str:
        return self.constant(values, np.int64)

    def __call__(self, operator: str, *inputs: str, results: int = 1, **attributes: Any) -> Any:
        outputs = [f"n{len(self.graph.node)}_{position}" for position in range(results)]
        self.graph.node.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs[0] if results == 1 else outputs

    def cast(self, x: str, form: Format | None = None, **attributes: Any) -> Any:
        return x and self(
            "Cast", x, to=helper.np_dtype_to_tensor_dtype((form or self.result.dtype).dtype), **attributes
        )

    def wide(self, slot: str) -> Any:
        """Runtimes have few operators in narrow types."""
        return self.cast(self.tensors.get(slot, ""), F64 if self.types[next(iter(self.types))].dtype == F64 else F32)

    def turned(self, slot: str, x: str, flag: bool) -> Any:
        rank = self.types[slot].rank
        return self("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2]) if flag and rank > 1 else x


def _cast(op: _Step) -> Any:
    source, form = op.types["x"].dtype, op.result.dtype
    to_integer = source.is_float and form.kind == "int"
    if (
        op.dtype != form
        or op.flush_subnormals
        or op.rounding not in ("nearest_even", "toward_zero" if to_integer else "")
    ):
        raise UnsupportedError("ONNX has no such cast")
    if (
        form.kind == "int"
        and source.kind != "bool"
        and (source.is_float or source.least < form.least or source.largest > form.largest)
    ):
        x = op.cast(op.x, F64)
        x = op("Round", x) if op.rounding == "nearest_even" else x
        return op.cast(
            op("Clip", x, op.constant(float(form.least)), op.constant(min(float(form.largest), 2.0**63 - 1024)))
        )
    if form.is_float and form.bits > 8 and op.saturate:
        raise UnsupportedError(f"ONNX cannot saturate to {form}")
    return op.cast(op.x, saturate=int(op.saturate)) if form.is_float and form.bits == 8 else op.cast(op.x)


def _matmul(op: _Step) -> Any:
    is_bytes = all(op.types[slot].dtype.kind == "int" and op.types[slot].dtype.bits == 8 for slot in "ab")
    form = F32 if op.result.dtype.native == "f32" else op.result.dtype
    a, b = (
        op.turned(
            slot, op.tensors[slot] if is_bytes else op.cast(op.tensors[slot], form), getattr(op, f"transpose_{slot}")
        )
        for slot in "ab"
    )
    total = op.cast(op("MatMulInteger" if is_bytes else "MatMul", a, b))
    return op("Add", total, op.c) if op.c else total


def _geometry(op: _Step, window: Any) -> dict[str, Any]:
    return {
        key: value
        for key, value in Geometry(window, op.strides, op.pads, op.dilations)._asdict().items()
        if value and key != "window"
    }


def _conv(op: _Step) -> Any:
    is_float = op.result.dtype.is_float
    return op.cast(
        op(
            "Conv" if is_float else "ConvInteger",
            *(op.wide(slot) if is_float else op.tensors[slot] for slot in "xw"),
            group=op.groups,
            **_geometry(op, None),
        )
    )


def _reduction(operator: str) -> Callable[[_Step], Any]:
    def write(op: _Step) -> Any:
        axes = range(op.types["x"].rank) if op.axis is None else op.axis
        return op(operator, op.cast(op.x), op.integers(list(axes)), keepdims=int(op.keepdims), noop_with_empty_axes=1)

    return write


def _norm(op: _Step) -> Any:
    x, axes = op.wide("x"), op.integers(op.axis)
    if op.node.op.nature == Norm(centred=True):
        x = op("Sub", x, op("ReduceMean", x, axes))
    variance = op("ReduceMean", op("Mul", x, x), axes)
    y = op("Div", x, op("Sqrt", op("Add", variance, op("CastLike", op.constant(op.eps), x))))
    for operator, slot in (("Mul", "weight"), ("Add", "bias")):
        y = op(operator, y, op.wide(slot)) if slot in op.tensors else y
    return op.cast(y)


def _softmax(op: _Step) -> Any:
    x = op.wide("x")
    return op.cast(
        op("Softmax", x if op.scale == 1 else op("Mul", x, op("CastLike", op.constant(op.scale), x)), axis=op.axis)
    )


def _attention(op: _Step) -> Any:
    if op.types["q"].rank != 4 or op.causal == "bottom_right":
        raise UnsupportedError("ONNX's Attention takes rank 4, and aligns a causal mask at the top left")
    mask = op.mask and (op.wide("mask") if op.types["mask"].dtype.is_float else op.mask)
    if mask:
        mask = op("Expand", mask, op.integers([op.types[slot].shape[-2] for slot in "qk"]))
    return op.cast(op("Attention", *map(op.wide, "qkv"), mask, is_causal=int(op.causal), scale=op.scale))


def _parameters(op: _Step, form: Format, axis: int) -> tuple[str, str, dict[str, int]]:
    is_single = element_count(op.types["scale"].shape) == 1
    scale, zero_point = (
        op.cast(op.scale, F32),
        op.cast(op.zero_point, form) if op.zero_point and op.types["zero_point"].dtype != form else op.zero_point,
    )
    if is_single:
        return op("Reshape", scale, op.integers([])), zero_point and op("Reshape", zero_point, op.integers([])), {}
    return scale, zero_point, {"axis": axis, "block_size": op.group or 0}


def _known(given: TensorType) -> list[int]:
    """Its lengths. One that is still a name counts as 1: such a graph is only asked whether it can be written."""
    return [length if isinstance(length, int) else 1 for length in given.shape]


def _quantize(op: _Step) -> Any:
    scale, zero_point, layout = _parameters(op, op.dtype, op.axis)
    # A zero point gives the type. ONNX Runtime turns int8 into uint8, and then trips over an `output_dtype`.
    zero_point = zero_point or op.constant(np.zeros(_known(op.types["scale"]) if layout else ()), op.dtype.dtype)
    return op("QuantizeLinear", op.cast(op.x, F32), scale, zero_point, saturate=int(op.saturate), **layout)


def _dequantized(op: _Step, slot: str, axis: int) -> Any:
    scale, zero_point, layout = _parameters(op, op.types[slot].dtype, axis)
    return op("DequantizeLinear", op.tensors[slot], scale, zero_point, **layout)


def _dequant_matmul(op: _Step) -> Any:
    weights = _dequantized(op, "w", int(op.transpose_b) if op.group else 1 - op.transpose_b)
    y = op("MatMul", op.wide("x"), op.turned("w", weights, op.transpose_b))
    y = op("Add", y, op.wide("bias")) if op.bias else y
    if op.activation in ("gelu", "gelu_tanh"):
        y = op("Gelu", y, approximate="tanh" if op.activation == "gelu_tanh" else "none")
    elif op.activation:
        y = op("Mul", y, op("Sigmoid", y)) if op.activation == "silu" else op(op.activation.capitalize(), y)
    return op.cast(y)


def _scaled_matmul(op: _Step) -> Any:
    if any(element_count(op.types[slot].shape) != 1 for slot in ("scale_a", "scale_b")):
        raise UnsupportedError("only scales per tensor are exported")
    y = op("MatMul", *(op.turned(slot, op.wide(slot), getattr(op, f"transpose_{slot}")) for slot in "ab"))
    scales = ["scale_a", "scale_b"]
    if op.scale_out and op.result.dtype.bits <= 8:
        scales.append("scale_out")
    for slot in scales:
        y = op("Mul", y, op("Reshape", op.wide(slot), op.integers([])))
    return op.cast(y)


def _slice(op: _Step) -> Any:
    far = 2**62 if op.step > 0 else -(2**62)
    edges = (-far if op.start is None else op.start, far if op.stop is None else op.stop, op.axis, op.step)
    return op("Slice", op.x, *(op.integers([edge]) for edge in edges))


def _position(operator: str) -> Callable[[_Step], Any]:
    return lambda op: op(
        operator, op.x, axis=op.axis, keepdims=int(op.keepdims), select_last_index=int(op.ties == "last")
    )


def _round(op: _Step) -> Any:
    if op.rounding == "toward_zero":
        return op("Mul", op("Sign", op.x), op("Floor", op("Abs", op.x)))
    return op({"up": "Ceil", "down": "Floor"}.get(op.rounding, "Round"), op.x)


_WRITERS: dict[str, Callable[[_Step], Any]] = {
    **{name: _reduction(f"Reduce{name.capitalize()}") for name in ("sum", "prod", "mean", "max", "min")},
    "cast": _cast,
    "wrap": lambda op: op.cast(op.x),
    "round": _round,
    "clip": lambda op: op("Min", op("Max", op.x, op.low or op.x), *filter(None, [op.high])),
    "remainder": lambda op: op("Mod", op.a, op.b, fmod=int(op.sign_of == "a")),
    "rsqrt": lambda op: op("Reciprocal", op("Sqrt", op.x)),
    "exp2": lambda op: op("Exp", op("Mul", op.x, op("CastLike", op.constant(math.log(2)), op.x))),
    "gelu": lambda op: op("Gelu", op.x, approximate=op.approximate),
    "reshape": lambda op: op("Reshape", op.x, op.integers(op.shape), allowzero=1),
    "transpose": lambda op: op(
        "Transpose", op.x, perm=[axis % op.result.rank for axis in op.axes] if op.axes else None
    ),
    "expand_dims": lambda op: op("Unsqueeze", op.x, op.integers(op.axis)),
    "squeeze": lambda op: op("Squeeze", op.x, op.integers(op.axis)) if op.axis else op("Identity", op.x),
    "broadcast_to": lambda op: op("Expand", op.x, op.integers(op.shape)),
    "slice": _slice,
    "concat": lambda op: op("Concat", *op.tensors["tensors"], axis=op.axis),
    "pad": lambda op: op("Pad", op.x, op.integers([op.before, op.after]), op.value, op.integers([op.axis])),
    "gather": lambda op: op("Gather", op.x, op.indices, axis=op.axis),
    "gather_elements": lambda op: op("GatherElements", op.x, op.indices, axis=op.axis),
    "scatter_elements": lambda op: op(
        "ScatterElements",
        op.x,
        op.indices,
        op("Expand", op.updates, op("Shape", op.indices)),
        axis=op.axis,
        reduction=op.reduce or "none",
    ),
    "cumsum": lambda op: op(
        "CumSum", op.cast(op.x), op.integers(op.axis), exclusive=int(op.exclusive), reverse=int(op.reverse)
    ),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "top_k": lambda op: op("TopK", op.x, op.integers([op.k]), results=2, axis=op.axis, largest=int(op.largest)),
    "softmax": _softmax,
    "layer_norm": _norm,
    "rms_norm": _norm,
    "matmul": _matmul,
    "conv": _conv,
    "max_pool": lambda op: op("MaxPool", op.x, kernel_shape=op.window, **_geometry(op, op.window)),
    "average_pool": lambda op: op("AveragePool", op.x, kernel_shape=op.window, **_geometry(op, op.window)),
    "attention": _attention,
    "quantize": _quantize,
    "dequantize": lambda op: op.cast(_dequantized(op, "x", op.axis)),
    "dequant_matmul": _dequant_matmul,
    "scaled_matmul": _scaled_matmul,
}


def export(kernel: Kernel, types: Mapping[str, TensorType]) -> Any:
    """Its inputs are i0, i1 and so on, and its outputs o0, o1 and so on."""
    graph = onnx.GraphProto(name="kernel")
    names = {name: f"i{position}" for position, name in enumerate(kernel.inputs)}
    graph.input.extend(helper.make_value_info(new, type_proto(types[old])) for old, new in names.items())
    names = _write_nodes(graph, kernel, types, names)
    for position, name in enumerate(kernel.outputs):
        graph.node.append(helper.make_node("Identity", [names[name]], [f"o{position}"]))
        graph.output.append(helper.make_value_info(f"o{position}", type_proto(types[name])))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def write_node(graph: Any, node: Node, types: Mapping[str, TensorType], args: Mapping[str, Any]) -> list[str]:
    """Add the node to the graph, and return its results' names there. `args` has those of its tensors."""
    op = node.op
    if op.name in DECLINED:
        raise UnsupportedError(f"it is not exported to ONNX: {DECLINED[op.name]}")
    for name in (*node.sources(), *node.names):
        try:
            helper.np_dtype_to_tensor_dtype(types[name].dtype.dtype)
        except (KeyError, ValueError):
            raise UnsupportedError(f"ONNX has no type {types[name].dtype}") from None
    if op.onnx:
        step = _Step(graph, node, types, args)
        return [step(op.onnx, *step.tensors.values())]
    if op.name in _WRITERS:
        results = _WRITERS[op.name](_Step(graph, node, types, args))
        return results if isinstance(results, list) else [results]
    if not op.equivalent:
        raise NotImplementedError(f"the ONNX exporter neither writes nor declines {op}")
    parts = expanded(node, types)
    sources = [name for name in flattened(args) if isinstance(name, str)]
    names = _write_nodes(graph, parts, parts.types, dict(zip(node.sources(), sources, strict=True)))
    return [names[name] for name in parts.outputs]


def _write_nodes(
    graph: Any, kernel: Kernel, types: Mapping[str, TensorType], inputs: Mapping[str, str]
) -> dict[str, str]:
    """Add the kernel's constants and nodes to the graph. From its inputs' names there, it returns every value's."""
    names = dict(inputs)
    for name, x in kernel.constants.items():
        names[name] = f"c{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(x, names[name]))
    return walk(kernel.nodes, names, lambda node, args: write_node(graph, node, types, args))
