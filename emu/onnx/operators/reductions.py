"""Reductions, softmax and norms."""

import functools
import math
from typing import Any

import numpy as np

from emu.dtypes.formats import F16, F32, F64
from emu.kernels.registry import ops
from emu.onnx.files import format_of_code
from emu.onnx.operators.elementwise import log1p
from emu.onnx.operators.table import OPERATORS, Call, Handler, along_channels, as_type, lengths, operator


def _wide(x: Any) -> Any:
    return as_type(x, F32) if x.format.is_float and x.format.bits < 32 else x


def _real(x: Any) -> Any:
    return _wide(x) if x.format.is_float else as_type(x, F64)


def _reduce(reduction: Handler, call: Call, x: Any, axes: Any = None) -> Any:
    chosen = call.integers(axes, "axes") or ([] if call.get("noop_with_empty_axes") else None)
    return as_type(reduction(x, chosen, keepdims=bool(call.get("keepdims"))), x.format)


def _sum_of_squares(x: Any, *rest: Any, **options: Any) -> Any:
    return ops.sum((wide := _wide(x)) * wide, *rest, **options)


def _log_of_sum(x: Any, *rest: Any, **options: Any) -> Any:
    total = as_type(ops.sum(x, *rest, **options), x.format)
    return ops.log(total if x.format.is_float else _real(total))


def _log_sum_exp(x: Any, axes: list[int] | None, keepdims: bool) -> Any:
    """In float64. Where even that would overflow or vanish, the greatest element is taken out first."""
    wide = as_type(x, F64)
    greatest = ops.max(wide, axes, keepdims=True)
    shift = ops.where(ops.logical_and(abs(greatest) > 500, abs(greatest) < math.inf), greatest, 0)
    total = ops.log(ops.sum(ops.exp(wide - shift), axes, keepdims=True)) + shift
    return total if keepdims else ops.squeeze(total, list(range(x.ndim)) if axes is None else axes)


_REDUCTIONS: dict[str, Handler] = {
    "Sum": ops.sum,
    "Prod": ops.prod,
    "Max": ops.max,
    "Min": ops.min,
    "Mean": lambda x, *rest, **options: ops.mean(x if x.format.is_float else _real(x), *rest, **options),
    "L1": lambda x, *rest, **options: ops.sum(abs(x), *rest, **options),
    "LogSum": _log_of_sum,
    "LogSumExp": _log_sum_exp,
    "SumSquare": _sum_of_squares,
    "L2": lambda x, *rest, **options: ops.sqrt(_sum_of_squares(_real(x), *rest, **options)),
}
OPERATORS.update({f"Reduce{name}": functools.partial(_reduce, reduction) for name, reduction in _REDUCTIONS.items()})


def _position(name: str, call: Call, x: Any) -> Any:
    ties = "last" if call.get("select_last_index") else "first"
    return getattr(ops, name)(x, call.get("axis"), keepdims=bool(call.get("keepdims")), ties=ties)


OPERATORS.update(
    ArgMax=functools.partial(_position, "argmax"),
    ArgMin=functools.partial(_position, "argmin"),
    TopK=lambda call, x, k: ops.top_k(x, *call.integers(k), axis=call.get("axis"), largest=bool(call.get("largest"))),
    GlobalMaxPool=lambda call, x: ops.max(x, list(range(2, x.ndim)), keepdims=True),
    GlobalAveragePool=lambda call, x: as_type(ops.mean(x, list(range(2, x.ndim)), keepdims=True), x.format),
)


@operator("CumSum")
def _cumsum(call: Call, x: Any, axis: Any) -> Any:
    flags = {key: bool(call.get(key)) for key in ("exclusive", "reverse")}
    return as_type(ops.cumsum(x, *call.integers(axis), **flags), x.format)


def _by_rows(function: Handler, call: Call, x: Any) -> Any:
    """Before opset 13, all axes from `axis` on are one."""
    axis = call.get("axis")
    if call.opset >= 13 or axis in (-1, x.ndim - 1):
        return function(x, axis=axis)
    shape = lengths(x)
    return ops.reshape(function(ops.reshape(x, [math.prod(shape[:axis]), math.prod(shape[axis:])]), axis=-1), shape)


def _softmax(x: Any, axis: int) -> Any:
    """ONNX's tests need the float16 steps of its function body."""
    return ops.softmax(x, axis=axis, intermediate=F16 if x.format == F16 else None)


def _log_softmax(x: Any, axis: int) -> Any:
    """The 1 of a greatest element is kept out of the sum, so that a result near zero keeps its digits."""
    wide = as_type(x, F64)
    below = wide - ops.max(wide, axis, keepdims=True)
    others = ops.sum(ops.where(below == 0, 0, ops.exp(below)), axis, keepdims=True)
    return as_type(below - log1p(others + (ops.sum(below == 0, axis, keepdims=True, accumulate=F64) - 1)), x.format)


OPERATORS.update(Softmax=functools.partial(_by_rows, _softmax), LogSoftmax=functools.partial(_by_rows, _log_softmax))


def _norm_options(call: Call, x: Any) -> dict[str, Any]:
    intermediate = F64 if x.format == F64 else format_of_code(call.get("stash_type"))
    return {
        "axis": list(range(call.get("axis") % x.ndim, x.ndim)),
        "eps": call.get("epsilon"),
        "intermediate": intermediate,
    }


@operator("LayerNormalization")
def _layer_norm(call: Call, x: Any, weight: Any, bias: Any = None) -> Any:
    return ops.layer_norm(x, weight, bias, **_norm_options(call, x)) if call.output_count == 1 else None


@operator("RMSNormalization")
def _rms_norm(call: Call, x: Any, weight: Any) -> Any:
    return ops.rms_norm(x, weight, out_dtype=weight.format, **_norm_options(call, x))


@operator("InstanceNormalization")
def _instance_norm(call: Call, x: Any, weight: Any, bias: Any) -> Any:
    parameters = (along_channels(vector, x.ndim) for vector in (weight, bias))
    return ops.layer_norm(x, *parameters, axis=list(range(2, x.ndim)), eps=call.get("epsilon"))


@operator("BatchNormalization")
def _batch_norm(call: Call, x: Any, *vectors: Any) -> Any:
    wide, running = _wide(x), []
    weight, bias, mean, variance = (along_channels(as_type(vector, wide.format), x.ndim) for vector in vectors)
    if call.get("training_mode"):
        axes, momentum, before = [0, *range(2, x.ndim)], call.get("momentum"), (mean, variance)
        mean = ops.mean(wide, axes, keepdims=True)
        variance = ops.mean((distance := wide - mean) * distance, axes, keepdims=True)
        for old, new, given in zip(before, (mean, variance), vectors[2:], strict=True):
            running.append(as_type(ops.reshape(old * momentum + new * (1 - momentum), [-1]), given.format))
    return [as_type((wide - mean) / ops.sqrt(variance + call.get("epsilon")) * weight + bias, x.format), *running]


@operator("LpNormalization")
def _lp_norm(call: Call, x: Any) -> Any:
    wide, axis = as_type(x, F64), call.get("axis")
    norm = {
        1: lambda: ops.sum(abs(wide), axis, keepdims=True),
        2: lambda: _REDUCTIONS["L2"](wide, axis, keepdims=True),
    }[call.get("p")]()
    return as_type(ops.where(norm == 0, np.float64(0), wide / norm), x.format)
