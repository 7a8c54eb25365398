"""Quantisation, and the integer products."""

import functools
from typing import Any

import numpy as np

from emu.dtypes.formats import F32, UINT8
from emu.kernels.registry import ops
from emu.kernels.types import element_count
from emu.kernels.zero_points import integer_conv, integer_matmul
from emu.onnx.files import format_of_code
from emu.onnx.operators.products import geometry
from emu.onnx.operators.table import Call, along_channels, as_type, lengths, operator


def _parameters(call: Call, x: Any, scale: Any, zero_point: Any) -> dict[str, Any]:
    found = {"scale": scale, "zero_point": zero_point}
    if element_count(scale.shape) == 1 and not call.get("block_size"):
        return found
    axis, group = call.get("axis", 1), call.get("block_size") or None
    if group and (length := lengths(x)[axis]) % group:  # The last block is short, so each element gets its own.
        owners = np.arange(length) // group
        return {name: None if given is None else ops.gather(given, owners, axis=axis) for name, given in found.items()}
    return found | {"axis": axis, "group": group}


@operator("QuantizeLinear")
def _quantize(call: Call, x: Any, scale: Any, zero_point: Any = None) -> Any:
    form = (
        format_of_code(call.get("output_dtype"))
        if call.get("output_dtype")
        else UINT8
        if zero_point is None
        else zero_point.format
    )
    precision = format_of_code(call.get("precision")) if call.get("precision") else scale.format
    if precision.bits == 16:  # The quotient is rounded to that type first.
        divisors = ops.dequantize(
            ops.broadcast_to(np.int8(1), lengths(x)), **_parameters(call, x, scale, None), out_dtype=precision
        )
        x, scale = as_type(x, precision) / divisors, ops.broadcast_to(np.float32(1), lengths(scale))
    return ops.quantize(
        x if x.format.is_float else as_type(x, F32),
        **_parameters(call, x, scale, zero_point),
        dtype=form,
        saturate=bool(call.get("saturate", 1)),
    )


@operator("DequantizeLinear")
def _dequantize(call: Call, x: Any, scale: Any, zero_point: Any = None) -> Any:
    form = format_of_code(call.get("output_dtype")) if call.get("output_dtype") else scale.format
    return ops.dequantize(x, **_parameters(call, x, scale, zero_point), out_dtype=form if form.has_zero else F32)


@operator("DynamicQuantizeLinear")
def _dynamic_quantize(call: Call, x: Any) -> Any:
    low, high = ops.minimum(ops.min(x), 0), ops.maximum(ops.max(x), 0)
    scale = ops.where(high == low, 1, (high - low) / 255)
    zero_point = ops.cast(0 - low / scale, UINT8)
    return ops.quantize(x, scale, zero_point, dtype=UINT8), scale, zero_point


def _per_row(given: Any) -> Any:
    return ops.reshape(given, [-1, 1]) if given is not None and given.ndim == 1 else given


@operator("MatMulInteger")
def matmul_integer(call: Call, a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Any:
    left, right = (ops.expand_dims(x, axis) if x.ndim == 1 else x for x, axis in ((a, 0), (b, 1)))
    total = integer_matmul(left, right, _per_row(a_zero), b_zero)
    return ops.squeeze(total, added) if (added := [-2] * (a.ndim == 1) + [-1] * (b.ndim == 1)) else total


@operator("ConvInteger")
def _conv_integer(call: Call, x: Any, w: Any, x_zero: Any = None, w_zero: Any = None) -> Any:
    found = geometry(call, x, lengths(w)[2:])
    conv = functools.partial(ops.conv, groups=call.get("group"), strides=found.strides, dilations=found.dilations)
    return integer_conv(x, w, x_zero, w_zero, conv, found.pads)


def requantized(total: Any, a_scale: Any, b_scale: Any, scale: Any, zero_point: Any) -> Any:
    factor = as_type(a_scale, F32) * as_type(b_scale, F32) / as_type(scale, F32)
    return ops.quantize(as_type(total, F32) * factor, 1.0, zero_point, dtype=zero_point.format)


@operator("QLinearMatMul")
def _qlinear_matmul(
    call: Call, a: Any, a_scale: Any, a_zero: Any, b: Any, b_scale: Any, b_zero: Any, *result: Any
) -> Any:
    if a.format.is_float:
        total = ops.matmul(as_type(a, F32) - as_type(_per_row(a_zero), F32), as_type(b, F32) - as_type(b_zero, F32))
    else:
        total = matmul_integer(call, a, b, a_zero, b_zero)
    return requantized(total, _per_row(a_scale), b_scale, *result)


@operator("QLinearConv")
def _qlinear_conv(call: Call, x: Any, x_scale: Any, x_zero: Any, w: Any, w_scale: Any, w_zero: Any, *rest: Any) -> Any:
    total = _conv_integer(call, x, w, x_zero, w_zero)
    if len(rest) > 2 and rest[2] is not None:
        total = total + along_channels(rest[2], x.ndim)
    return requantized(total, x_scale, along_channels(w_scale, x.ndim), *rest[:2])
