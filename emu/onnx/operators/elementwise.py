"""Arithmetic, logic, activations and casts."""

import functools
import math
from typing import Any

from emu.dtypes.formats import E8M0, F64
from emu.errors import UnsupportedError
from emu.kernels.registry import ops
from emu.onnx.files import format_of_code
from emu.onnx.operators.table import OPERATORS, Call, as_type, lengths, operator

_SAME = ("Add", "Sub", "Mul", "Neg", "Abs", "Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh", "Erf", "Sigmoid", "Relu")
_COMPARING = ("Equal", "Less", "Greater", "IsNaN", "Where")
_RENAMED = {"LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal", "Xor": "not_equal"}
_RENAMED |= {"And": "logical_and", "Or": "logical_or", "Not": "logical_not"}


def _direct(name: str, call: Call, *operands: Any, **options: Any) -> Any:
    return getattr(ops, name)(*operands, **options)


def _left_to_right(name: str, call: Call, *operands: Any) -> Any:
    return functools.reduce(getattr(ops, name), operands)


OPERATORS.update(
    {
        name: functools.partial(_direct, ours)
        for name, ours in ({name: name.lower() for name in _SAME + _COMPARING} | _RENAMED).items()
    }
)
OPERATORS.update(
    {
        name: functools.partial(_left_to_right, ours)
        for name, ours in {"Min": "minimum", "Max": "maximum", "Sum": "add"}.items()
    }
)
OPERATORS.update(
    {
        name: functools.partial(_direct, "round", rounding=how)
        for name, how in {"Floor": "down", "Ceil": "up", "Round": "nearest_even"}.items()
    },
    Identity=lambda call, x: x,
    Reciprocal=lambda call, x: 1 / x,
    Div=lambda call, a, b: a / b if a.format.is_float else ops.truncate_div(a, b),
    Mod=lambda call, a, b: ops.remainder(a, b, sign_of="a" if call.get("fmod") else "b"),
    Gelu=lambda call, x: ops.gelu(x, approximate=call.get("approximate")),
    Clip=lambda call, x, low=None, high=None: x if low is None and high is None else ops.clip(x, low, high),
    LeakyRelu=lambda call, x: ops.where(x < 0, x * call.get("alpha"), x),
    PRelu=lambda call, x, slope: ops.where(x < 0, x * slope, x),
    HardSigmoid=lambda call, x: ops.clip(x * call.get("alpha") + call.get("beta"), 0, 1),
)


def log1p(x: Any) -> Any:
    """In float64. The quotient makes up for what rounding 1 + x loses."""
    x = as_type(x, F64)
    return ops.where((whole := x + 1) == 1, x, ops.log(whole) * (x / (whole - 1)))


@operator("Softplus")
def _softplus(call: Call, x: Any) -> Any:
    wide = as_type(x, F64)
    return as_type(ops.relu(wide) + log1p(ops.exp(-abs(wide))), x.format)


@operator("Sign")
def _sign(call: Call, x: Any) -> Any:
    return ops.where(x > 0, 1, ops.where(x < 0, -1, x) if x.format.signed else x)


@operator("Pow")
def _pow(call: Call, a: Any, b: Any) -> Any:
    if a.format == b.format and a.format.is_float:
        return ops.pow(a, b)
    return as_type(ops.pow(as_type(a, F64), as_type(b, F64)), a.format)


@operator("IsInf")
def _is_inf(call: Call, x: Any) -> Any:
    wide = as_type(x, F64)
    above, below = (
        wide == (sign * math.inf if call.get(key) else math.nan)
        for sign, key in ((1, "detect_positive"), (-1, "detect_negative"))
    )
    return ops.logical_or(above, below)


@operator("Cast", "CastLike")
def _cast(call: Call, x: Any, like: Any = None) -> Any:
    form = format_of_code(call.get("to")) if like is None else like.format
    if not form.is_float or form.bits > 8 or form == x.format:
        return as_type(x, form)
    if form.nan_code is None and x.format.nan_code is not None:  # ONNX takes NaN to a zero.
        x = ops.where(ops.isnan(x), -0.0, x)
    rounding = (
        {"nearest": "nearest_away"}.get(mode := call.get("round_mode", "up"), mode) if form == E8M0 else "nearest_even"
    )
    return ops.cast(x, form, rounding=rounding, saturate=bool(call.get("saturate", 1)))


@operator("BitCast")
def _bitcast(call: Call, x: Any) -> Any:
    return ops.bitcast(ops.cast(x, "uint8") if x.format.kind == "bool" else x, format_of_code(call.get("to")))


@operator("Dropout")
def _dropout(call: Call, x: Any, ratio: Any = None, training: Any = None) -> Any:
    if training is not None and call.value(training) and (ratio is None or call.value(ratio)):
        raise UnsupportedError("in training mode it is random")
    return [x, ops.broadcast_to(call.constant(True, bool), lengths(x))] if call.output_count > 1 else x
