"""A kernel of each op, with named dimensions, for any type that it takes."""

from typing import Any

from emu.dtypes.formats import Format, format_of
from emu.kernels.graph import Kernel, kernel_of_op
from emu.kernels.registry import find_op
from emu.kernels.types import TensorType


def _each(ops: str, tensors: str, usual: str = "f32", **options: Any) -> dict[str, tuple[str, str, dict[str, Any]]]:
    return dict.fromkeys(ops.split(), (tensors, usual, options))


# A tensor is NAME:TYPE:SHAPE, where T is the chosen type. An op that is not here has operands of [N].
_TEMPLATES = {
    **_each("cast", "x:T:N", dtype="bf16"),
    **_each("bitcast", "x:T:N", dtype="int32"),
    **_each("wrap", "x:T:N", "int32", dtype="int8"),
    **_each("pack", "x:T:M,N", "int4"),
    **_each("unpack", "x:T:M,N", "uint8", dtype="int4"),
    **_each("truncate_div", "a:T:N b:T:N", "int32"),
    **_each("logical_and logical_or", "a:T:N b:T:N", "bool"),
    **_each("logical_not", "x:T:N", "bool"),
    **_each("where", "condition:bool:N a:T:N b:T:N"),
    **_each("clip", "x:T:N low:T:N high:T:N"),
    **_each("nvidia_approx", "x:T:N", instruction="ex2"),
    **_each("transpose nonzero softmax cumsum argmax argmin", "x:T:M,N"),
    **_each("sum prod mean max min expand_dims", "x:T:M,K", axis=1),
    **_each("top_k", "x:T:M,K", k=1),
    **_each("reshape", "x:T:M,N", shape=[-1]),
    **_each("squeeze", "x:T:1,N", axis=0),
    **_each("broadcast_to", "x:T:M,1", shape=[1, 3]),
    **_each("slice", "x:T:N", step=2),
    **_each("pad", "x:T:N value:T:", before=1),
    **_each("concat", "first:T:M second:T:N"),
    **_each("gather", "x:T:M,N indices:int64:P"),
    **_each("gather_elements", "x:T:M,N indices:int64:P,N"),
    **_each("scatter", "x:T:M,N indices:int64:P updates:T:P,N", reduce="add"),
    **_each("scatter_elements", "x:T:M,N indices:int64:P,N updates:T:P,N", reduce="add"),
    **_each("layer_norm", "x:T:M,N weight:T:N bias:T:N"),
    **_each("rms_norm", "x:T:M,N weight:T:N"),
    **_each("max_pool average_pool", "x:T:1,M,N", window=[3], pads=[1, 1]),
    **_each("matmul", "a:T:M,K b:T:K,N", "bf16"),
    **_each("conv", "x:T:1,K,N w:T:M,K,3", "bf16", pads=[1, 1]),
    **_each("attention", "q:T:M,16 k:T:K,16 v:T:K,8", "bf16"),
    **_each("scaled_matmul", "a:T:M,K b:T:K,N scale_a:f32: scale_b:f32:", "e4m3"),
    **_each("dequant_matmul", "x:T:M,K w:int8:K,N scale:f32:N", "bf16"),
    **_each("quantize", "x:T:N scale:f32:", dtype="int8"),
    **_each("dequantize", "x:T:N scale:f32:", "int8"),
    **_each("quantize_mx", "x:T:M,32", dtype="e4m3"),
    **_each("quantize_nvfp4", "x:T:M,16 tensor_scale:f32:"),
}


def template_kernel(op: str, operands: Format | None, options: dict[str, Any]) -> Kernel:
    plain = " ".join(f"{name}:T:N" for name, slot in find_op(op).slots.items() if slot.required)
    tensors, usual, defaults = _TEMPLATES.get(op, (plain, "f32", {}))
    types = {}
    for name, dtype, shape in (tensor.split(":") for tensor in tensors.split()):
        lengths = tuple(int(length) if length.isdecimal() else length for length in shape.split(",") if length)
        types[name] = TensorType((operands or format_of(usual)) if dtype == "T" else format_of(dtype), lengths)
    return kernel_of_op(
        op, {"tensors": tuple(types.values())} if op == "concat" else types, defaults | options, list(types)
    )
