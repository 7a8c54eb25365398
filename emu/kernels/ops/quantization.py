"""Quantisation. Its arithmetic is in float32, or in float64 for float64.

A scale or zero point is one value, a vector along `axis`, or a tensor of x's rank that broadcasts to it. With `group`
it may instead have x's shape with `axis` that many times shorter. `method` is `divide`, for x / scale, or `reciprocal`,
for x * (1 / scale), which rounds twice and can give another result near a tie.
"""

from typing import Annotated, Literal, get_args

import numpy as np

from emu.dtypes.formats import F32, F64, INT32, INT64, Array, CastMode, DType, Format
from emu.dtypes.tensors import shape_text
from emu.errors import InputError
from emu.isa.formulas import Value, plus, specialise
from emu.isa.machine import Machine
from emu.kernels.defining import op
from emu.kernels.example import Example
from emu.kernels.natures import Monotonic
from emu.kernels.op import Count, Flag, Integer
from emu.kernels.ops.softmax import float_result, working_format
from emu.kernels.types import Dimension, Shape, TensorType, axis_of, check_kind, differ, element_count

Scale = Annotated[Array, F32]
ZeroPoint = Annotated[Array, INT32]
Method = Literal["divide", "reciprocal"]

SCALES = (2.0**-7, 2.0**-3)


def fits(given: Shape, wanted: Shape) -> bool:
    """Whether it has that rank, and broadcasts to it."""
    return len(given) == len(wanted) and not any(a != 1 and differ(a, b) for a, b in zip(given, wanted, strict=True))


def group_count(name: str, x: TensorType, axis: int, group: int) -> Dimension:
    if not isinstance(length := x.shape[axis], int):
        return None
    if length % group:
        divisors = [size for size in range(1, min(length, 4096) + 1) if length % size == 0]
        nearest = sorted(sorted(divisors, key=lambda size: abs(size - group))[:3])
        raise InputError(
            f"a group of {group} does not divide axis {axis} of {name}, {x}. "
            f"Pad that axis to {length + -length % group}, or take a group such as {', '.join(map(str, nearest))}"
        )
    return length // group


def check_scale(name: str, scale: TensorType) -> None:
    if not scale.dtype.is_float:
        raise InputError(f"{name} is {scale}, but must be a float tensor")


def _check_parameters(
    x: TensorType, scale: TensorType, zero_point: TensorType | None, axis: int, group: int | None
) -> None:
    check_scale("scale", scale)
    for name, given in {"scale": scale, "zero_point": zero_point}.items():
        if given is None or (element_count(given.shape) == 1 and group is None and axis == -1):
            continue
        along = axis_of(axis, x)
        whole = x if group is None else x.with_length(along, group_count("x", x, along, group))
        if element_count(given.shape) != 1 and not fits(given.shape, whole.shape):
            if group is not None:
                raise InputError(f"{name} is {given}, but {x} in groups of {group} needs {shape_text(whole.shape)}")
            if not fits(given.shape, (x.shape[along],)):
                raise InputError(
                    f"{name} is {given}, but {x} takes one value, {shape_text((x.shape[along],))} along axis {axis}, "
                    f"or what broadcasts to {shape_text(x.shape)} at that rank. For groups, give `group`"
                )


def in_groups(x: Array, axis: int, group: int) -> Array:
    """With `axis` split into groups and their elements."""
    return x.reshape(*x.shape[:axis], x.shape[axis] // group, group, *x.shape[axis + 1 :])


def _lined_up(x: Array, parameters: list[Array], axis: int, group: int | None) -> list[Array]:
    """x and its parameters, in shapes that broadcast."""
    axis %= max(x.ndim, 1)

    def placed(given: Array) -> Array:
        if given.size == 1:
            return given.reshape(())
        if group is not None:
            return np.expand_dims(given, axis + 1)
        return given if given.ndim == x.ndim else given.reshape(given.size, *[1] * (x.ndim - 1 - axis))

    return [x if group is None else in_groups(x, axis, group), *map(placed, parameters)]


def quotient_by(method: str, x: Value, scale: Value) -> Value:
    scale = scale.to(x.type)
    return x / scale if method == "divide" else x * (1 / scale)


def _shifted(x: Value, zero_point: Value) -> Value:
    return zero_point.equals(0).select(x, x + zero_point.to(x.type))


def _plus_whole(x: Value, zero_point: Value) -> Value:
    return plus(x.to("i64"), zero_point.to("i64"))


def dequantized(form: Format, q: Value, scale: Value, zero_point: Value) -> Value:
    if q.is_float or q.width <= 16 >= zero_point.width:
        return (q.to(form.native) - zero_point.to(form.native)) * scale.to(form.native)
    return (q.to("i64") - zero_point.to("i64")).to(form.native) * scale.to(form.native)


def check_zero_point(form: Format, zero_point: TensorType | None) -> None:
    if zero_point is not None and (
        zero_point.dtype.kind == "bool" or (zero_point.dtype.is_float and not form.is_float)
    ):
        raise InputError(f"zero_point is {zero_point}, but for {form} it must be an integer tensor")


def _quantize_type(
    x: TensorType, scale: TensorType, zero_point: TensorType | None, dtype: Format, axis: int, group: int | None
) -> TensorType:
    check_kind("x", x, "float")
    if dtype.kind == "bool" or not dtype.has_zero or dtype.bits > 16:
        raise InputError(f"dtype is {dtype}, but must be a type of at most 16 bits, such as int8 or e4m3")
    check_zero_point(dtype, zero_point)
    _check_parameters(x, scale, zero_point, axis, group)
    return x.as_type(dtype)


@op(
    _quantize_type,
    Monotonic(only_in=("x",)),
    domain=lambda: {"scale": SCALES, "zero_point": (0, 7)},
    example=Example("x:T:N scale:f32:", dtype="int8"),
    quantizes_by="given_scale",
    alternatives={
        "rounding": ("nearest_even", "toward_zero", "nearest_away", "down", "up"),
        "saturate": (False, True),
        "method": get_args(Method),
    },
)
def quantize(
    machine: Machine,
    x: Array,
    scale: Scale,
    zero_point: ZeroPoint | None = None,
    *,
    dtype: DType,
    axis: Integer = -1,
    group: Count | None = None,
    method: Method = "divide",
    rounding: Literal["nearest_even", "nearest_away", "toward_zero", "up", "down"] = "nearest_even",
    saturate: Flag = True,
) -> Array:
    """x / scale + zero_point, as `dtype`.

    For an integer type the quotient is rounded to a whole number, NaN to 0, then the zero point is added, and the sum
    is clamped. For a float type the zero point is added first, and `saturate` is as in `cast`.
    """
    values, *parameters = _lined_up(x, [scale] if zero_point is None else [scale, zero_point], axis, group)
    form, mode = working_format(x), CastMode(rounding, saturate)
    q = machine.apply(specialise(quotient_by, method), form, values, parameters[0])
    if zero_point is not None and dtype.is_float:
        q = machine.apply(_shifted, form, q, parameters[1], reuse=True)
    elif zero_point is not None:
        q = machine.apply(_plus_whole, INT64, machine.cast(q, INT32, mode), parameters[1])
    return machine.cast(q, dtype, mode).reshape(x.shape)


def _dequantize_type(
    x: TensorType, scale: TensorType, zero_point: TensorType | None, axis: int, group: int | None, out_dtype: Format
) -> TensorType:
    if x.dtype.kind == "bool" or x.dtype.bits > 32:
        raise InputError(f"x is {x}, but must hold integers or floats of at most 32 bits")
    check_zero_point(x.dtype, zero_point)
    _check_parameters(x, scale, zero_point, axis, group)
    return float_result(x, out_dtype)


@op(
    _dequantize_type,
    Monotonic(only_in=("x",)),
    domain=lambda: {"scale": SCALES, "zero_point": (0, 7)},
    example=Example("x:T:N scale:f32:", "int8"),
)
def dequantize(
    machine: Machine,
    x: Array,
    scale: Scale,
    zero_point: ZeroPoint | None = None,
    *,
    axis: Integer = -1,
    group: Count | None = None,
    out_dtype: DType = "f32",  # type: ignore[assignment]
) -> Array:
    """(x - zero_point) * scale, each step rounded, and then rounded to `out_dtype`. It reads MX and NVFP4 too."""
    operands = _lined_up(x, [scale, np.zeros((), np.int8) if zero_point is None else zero_point], axis, group)
    form = machine.precision(F64 if out_dtype == F64 else working_format(scale))
    return machine.apply(specialise(dequantized, form), out_dtype, *operands).reshape(x.shape)
