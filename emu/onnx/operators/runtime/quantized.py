"""The quantised operators. Each rounds to an integer by the steps of ONNX Runtime's code for x86 with AVX2."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from emu.dtypes.formats import F32, F64, FORMATS, INT32, INT64, Array, Format
from emu.dtypes.packing import from_bytes
from emu.errors import UnsupportedError
from emu.kernels.registry import ops
from emu.kernels.zero_points import integer_matmul
from emu.onnx.operators.quantization import matmul_integer, requantized
from emu.onnx.operators.runtime.fused import embed_layer_norm
from emu.onnx.operators.table import OPERATORS, Call, as_type, lengths, microsoft, refuse

microsoft("QuantizeLinear")(OPERATORS["QuantizeLinear"])
microsoft("DequantizeLinear")(OPERATORS["DequantizeLinear"])


def _zero_point(call: Call, given: Any, like: Any) -> Any:
    return call.constant(0, like.dtype) if given is None else ops.reshape(given, [])


def _quantized(call: Call, y: Any, scale: Any, zero_point: Any, like: Any) -> Any:
    return ops.quantize(y, scale, _zero_point(call, zero_point, like), dtype=like.format)


def _centred(call: Call, x: Any, zero_point: Any) -> Any:
    return as_type(x, INT32) - as_type(_zero_point(call, zero_point, x), INT32)


def _repeated_side(a: Any, b: Any) -> str | None:
    """Which operand stays the same along the innermost axis that has a length, if one does."""
    for own, other in zip((*[1] * b.ndim, *a.shape)[::-1], (*[1] * a.ndim, *b.shape)[::-1], strict=True):
        if (own, other) != (1, 1):
            return "a" if own == 1 else "b" if other == 1 else None
    return "a"


@microsoft("QLinearAdd")
def _add(
    call: Call, a: Any, a_scale: Any, a_zero: Any, b: Any, b_scale: Any, b_zero: Any, scale: Any, zero: Any = None
) -> Any:
    repeated = _repeated_side(a, b)
    if repeated == "a":
        a, a_scale, a_zero, b, b_scale, b_zero = b, b_scale, b_zero, a, a_scale, a_zero
    a_zero, b_zero, zero = (as_type(_zero_point(call, given, a), F32) for given in (a_zero, b_zero, zero))
    a_ratio, b_ratio = (ops.reshape(own / scale, []) for own in (a_scale, b_scale))
    offset = zero - ops.fma(a_ratio, a_zero, b_ratio * b_zero)
    return ops.cast(ops.fma(as_type(a, F32), a_ratio, ops.fma(as_type(b, F32), b_ratio, offset)), a.format)


@microsoft("QLinearMul")
def _mul(
    call: Call, a: Any, a_scale: Any, a_zero: Any, b: Any, b_scale: Any, b_zero: Any, scale: Any, zero: Any = None
) -> Any:
    product = as_type(_centred(call, a, a_zero) * _centred(call, b, b_zero), F32)
    ratio = ops.reshape(a_scale * b_scale / scale, [])
    return ops.cast(product * ratio + as_type(_zero_point(call, zero, a), F32), a.format)


def _through_floats(
    function: Callable[..., Any], call: Call, x: Any, x_scale: Any, x_zero: Any, scale: Any, zero: Any = None
) -> Any:
    return _quantized(call, function(call, ops.dequantize(x, x_scale, x_zero)), scale, zero, x)


microsoft("QLinearSigmoid")(functools.partial(_through_floats, OPERATORS["Sigmoid"]))


@microsoft("QLinearLeakyRelu")
def _leaky_relu(call: Call, *operands: Any) -> Any:
    return _through_floats(OPERATORS["LeakyRelu"], call.with_defaults(alpha=0.01), *operands)


def _rescaled(call: Call, x: Any, x_scale: Any, x_zero: Any, scale: Any, zero: Any) -> Any:
    return _through_floats(OPERATORS["Identity"], call, x, x_scale, x_zero, scale, zero)


@microsoft("QLinearConcat")
def _concat(call: Call, scale: Any, zero: Any, *operands: Any) -> Any:
    parts = [_rescaled(call, *operands[at : at + 3], scale, zero) for at in range(0, len(operands), 3)]  # type: ignore[call-arg]
    return ops.concat(parts, axis=call.get("axis"))


@microsoft("QLinearWhere")
def _where(call: Call, condition: Any, *operands: Any) -> Any:
    return ops.where(condition, *(_rescaled(call, *operands[at : at + 3], *operands[6:]) for at in (0, 3)))


def _in_either_layout(handler: Callable[..., Any], call: Call, x: Any, *rest: Any) -> Any:
    """The handler takes the channels first."""
    if not call.get("channels_last"):
        return handler(call, x, *rest)
    y = handler(call, ops.transpose(x, [0, -1, *range(1, x.ndim - 1)]), *rest)
    return ops.transpose(y, [0, *range(2, x.ndim), 1])


@microsoft("QLinearConv")
def _conv(call: Call, *operands: Any) -> Any:
    return _in_either_layout(OPERATORS["QLinearConv"], call.with_defaults(group=1), *operands)


@microsoft("NhwcMaxPool")
def _max_pool(call: Call, x: Any) -> Any:
    return _in_either_layout(OPERATORS["MaxPool"], call.with_defaults(channels_last=1, auto_pad="NOTSET"), x)


def _global_average(call: Call, x: Any, x_scale: Any, x_zero: Any, scale: Any, zero: Any) -> Any:
    total = ops.sum(_centred(call, x, x_zero), list(range(2, x.ndim)), keepdims=True)
    factor = ops.reshape(x_scale / (scale * math.prod(lengths(x, slice(2, None)))), [])
    return _quantized(call, as_type(total, F32) * factor, 1.0, zero, x)


microsoft("QLinearGlobalAveragePool")(functools.partial(_in_either_layout, _global_average))


def _average(call: Call, x: Any, x_scale: Any, x_zero: Any, scale: Any, zero: Any = None) -> Any:
    if call.get("kernel_shape") == lengths(x, slice(2, None)) and not any(call.get("pads") or ()):
        return _global_average(call, x, x_scale, x_zero, scale, zero)
    means = OPERATORS["AveragePool"](call.with_defaults(auto_pad="NOTSET"), ops.dequantize(x, x_scale, x_zero))
    return ops.cast(means / ops.reshape(scale, []) + as_type(_zero_point(call, zero, x), F32), x.format)


microsoft("QLinearAveragePool")(functools.partial(_in_either_layout, _average))


@microsoft("QLinearSoftmax")
def _softmax(call: Call, x: Any, x_scale: Any, x_zero: Any, scale: Any, zero: Any = None) -> Any:
    """Its exponentials come from a table, in which the greatest is as large as a row's sum allows."""
    shape, axis = lengths(x), call.get("axis", -1) % x.ndim
    axes = [axis] if call.get("opset") >= 13 else list(range(axis, x.ndim))
    count = max(math.prod(shape[at] for at in axes), 1)
    step = ops.reshape(as_type(x_scale, F64), [])
    room = as_type(ops.log(call.constant(F32.largest, np.float32) / count), F64) - 5
    table = ops.cast(ops.exp((room / step + np.arange(-255.0, 1)) * step), F32)
    parts = ops.gather(table, as_type(x, INT64) + (255 - as_type(ops.max(x, axes, keepdims=True), INT64)))
    levels = ops.round(ops.reshape(1 / scale, []), rounding="down")
    total = ops.sum(parts, axes, keepdims=True, order="serial")
    shares = ops.round(as_type(parts, F64) * as_type(levels, F64) / as_type(total, F64))
    return _quantized(call, ops.cast(shares, F32), 1.0, zero, x)


@microsoft("QGemm")
def _gemm(
    call: Call,
    a: Any,
    a_scale: Any,
    a_zero: Any,
    b: Any,
    b_scale: Any,
    b_zero: Any,
    c: Any = None,
    scale: Any = None,
    zero: Any = None,
) -> Any:
    a, b = (ops.transpose(x) if call.get(key) else x for x, key in ((a, "transA"), (b, "transB")))
    total = integer_matmul(a, b, a_zero, b_zero)
    total, a_scale = total if c is None else total + c, a_scale * call.get("alpha", 1.0)
    if scale is None:
        return as_type(total, F32) * (a_scale * b_scale)
    return requantized(total, a_scale, b_scale, scale, _zero_point(call, zero, a))


@microsoft("MatMulIntegerToFloat")
def _matmul_to_float(
    call: Call, a: Any, b: Any, a_scale: Any, b_scale: Any, a_zero: Any = None, b_zero: Any = None, bias: Any = None
) -> Any:
    y = as_type(matmul_integer(call, a, b, a_zero, b_zero), F32) * (as_type(a_scale, F32) * as_type(b_scale, F32))
    return as_type(y if bias is None else y + as_type(bias, F32), b_scale.format)


@microsoft("DynamicQuantizeMatMul")
def _dynamic_matmul(call: Call, x: Any, b: Any, b_scale: Any, b_zero: Any = None, bias: Any = None) -> Any:
    a, a_scale, a_zero = OPERATORS["DynamicQuantizeLinear"](call, x)
    return _matmul_to_float(call, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@microsoft("QEmbedLayerNormalization")
def _embed_layer_norm(call: Call, tokens: Any, segments: Any, *rest: Any) -> Any:
    """After five tensors and the mask come their five scales and their five zero points."""
    tensors = [
        None if x is None else ops.dequantize(x, scale, zero)
        for x, scale, zero in zip(rest[:5], rest[6:11], rest[11:16], strict=True)
    ]
    return embed_layer_norm(call, tokens, segments, *tensors, rest[5])


def _narrow_format(call: Call) -> Format:
    if (bits := call.get("bits", 4)) not in (2, 4, 8):
        raise UnsupportedError(f"it has {bits} bits, but 2, 4 and 8 are imported")
    return FORMATS[f"uint{bits}"]


def _unpacked_rows(call: Call, packed: Any, form: Format, rows: list[int]) -> Array:
    """Each row fills whole bytes."""
    data = call.value(packed).view(np.uint8).reshape(-1)
    return from_bytes(data, form, (data.size * 8 // form.bits,)).reshape(*rows, -1)


@microsoft("MatMulNBits")
def _matmul_n_bits(
    call: Call, x: Any, w: Any, scales: Any, zero: Any = None, order: Any = None, bias: Any = None
) -> Any:
    """`accuracy_level` is the least that x may be narrowed to. We do not narrow it."""
    refuse(g_idx=order, weight_prepacked=call.get("weight_prepacked"))
    form, columns, group = _narrow_format(call), call.get("N"), call.get("block_size")
    weights = call.builder.constant(_unpacked_rows(call, w, form, [columns]))
    groups, scales = weights.shape[1] // group, ops.reshape(scales, [columns, -1])
    if missing := weights.shape[1] - call.get("K"):
        x = ops.pad(x, after=missing, axis=-1)
    if zero is not None and zero.format.is_float:
        spread = ops.gather(ops.reshape(zero, [columns, -1]), np.arange(groups * group) // group, axis=1)
        values = ops.dequantize(as_type(weights, F32) - as_type(spread, F32), scales, group=group, out_dtype=x.format)
        total = ops.matmul(x, values, transpose_b=True)
        return as_type(total if bias is None else total + as_type(bias, total.format), x.format)
    zero = 1 << form.bits - 1 if zero is None else _unpacked_rows(call, zero, form, [columns])[:, :groups]
    return ops.dequant_matmul(x, weights, scales, zero, group=group, bias=bias, transpose_b=True)


@microsoft("GatherBlockQuantized")
def _gather_quantized(call: Call, table: Any, indices: Any, scales: Any, zero: Any = None) -> Any:
    gathered, axis, group = (
        call.get("gather_axis", 0),
        call.get("quantize_axis", 1) % table.ndim,
        call.get("block_size", 128),
    )
    if table.format.bits == 8:  # Its elements are packed along the last axis.
        form, rows = _narrow_format(call), lengths(table)[:-1]
        table = call.builder.constant(_unpacked_rows(call, table, form, rows))
        middle = np.full((), 1 << form.bits - 1, form.dtype)
        zero = ops.broadcast_to(middle, lengths(scales)) if zero is None else _unpacked_rows(call, zero, form, rows)

    def chosen(given: Any, owners: Any) -> Any:
        """For each element that is gathered, its own scale or zero point."""
        if gathered % table.ndim == axis:
            return ops.gather(ops.gather(given, owners, axis=axis), indices, axis=axis)
        shift = indices.ndim - 1 if axis > gathered % table.ndim else 0
        return ops.gather(ops.gather(given, indices, axis=gathered), owners, axis=axis + shift)

    owners = np.arange(lengths(table)[axis]) // group
    elements, zero = ops.gather(table, indices, axis=gathered), None if zero is None else chosen(zero, owners)
    return ops.dequantize(elements, chosen(scales, owners), zero, out_dtype=scales.format)
