"""These find a scale for each group of elements. Their arithmetic is in float32, or in float64 for float64."""

import math
from typing import Literal, get_args

import numpy as np

from emu.dtypes.formats import E2M1, E4M3, E8M0, F32, F64, SATURATING, Array, CastMode, DType, Format
from emu.errors import InputError
from emu.isa.formulas import Formula, Value, signed_bits, specialise
from emu.isa.machine import Machine
from emu.isa.scalar import approximations, arithmetic
from emu.kernels.defining import op
from emu.kernels.example import Example
from emu.kernels.natures import Exact
from emu.kernels.op import Count, Integer, scalar
from emu.kernels.ops.quantization import SCALES, Scale, check_scale, group_count, in_groups, quotient_by
from emu.kernels.ops.softmax import working_format
from emu.kernels.reducing import Order, reduce
from emu.kernels.types import TensorType, axis_of, check_kind, differ, element_count

ScaleRule = Literal["floor", "ceil", "rceil", "even"]
Nvfp4Method = Literal["divide", "reciprocal", "torchao", "vllm"]

NVFP4_GROUP = 16


def _blocks_type(x: TensorType, element: Format, scale: Format, axis: int, group: int) -> tuple[TensorType, TensorType]:
    check_kind("x", x, "float")
    axis = axis_of(axis, x)
    return x.as_type(element), x.as_type(scale).with_length(axis, group_count("x", x, axis, group))


def _mx_type(x: TensorType, dtype: Format, axis: int, group: int) -> tuple[TensorType, TensorType]:
    if not (dtype.is_float and dtype.bits <= 8 and dtype.has_zero):
        raise InputError(f"dtype is {dtype}, but must be a float of at most 8 bits: e4m3, e5m2, e3m2, e2m3 or e2m1")
    return _blocks_type(x, dtype, E8M0, axis, group)


def _finite_magnitude(x: Value) -> Value:
    return (abs(x) < math.inf).select(abs(x), math.nan)


def _greatest_magnitudes(machine: Machine, groups: Array, axis: int, magnitude: Formula = _finite_magnitude) -> Array:
    """By default, NaN for a group that is not all finite."""
    start = scalar(0, working_format(groups))
    return reduce(machine, arithmetic.maximum, start, Order(), magnitude, np.moveaxis(groups, axis + 1, -1))


def _mx_scale(element: Format, rule: str, greatest: Value) -> Value:
    if rule == "rceil":
        return (greatest / element.largest).to("f64")
    wide = greatest.to("f64")
    if rule == "even":
        carried = (signed_bits(wide) + (1 << 51 - element.fraction_bits)).view("f64")
        wide = wide.is_nan().select(wide, carried)
    return wide * 2.0**-element.highest_exponent


def _element(method: str, x: Value, scale: Value, tensor_scale: Value) -> Value:
    whole_scale = scale.to(x.type) * tensor_scale.to(x.type)
    quotient = quotient_by(method, x, whole_scale)
    return (whole_scale.equals(0) | quotient.is_nan()).select(0, quotient)


def _elements(
    machine: Machine, groups: Array, axis: int, scales: tuple[Array, Array], element: Format, method: str
) -> Array:
    own = np.expand_dims(scales[0], axis + 1)
    quotients = machine.apply(specialise(_element, method), working_format(groups), groups, own, scales[1])
    return machine.cast(quotients, element, SATURATING)


@op(
    _mx_type,
    Exact(),
    example=Example("x:T:M,32", dtype="e4m3"),
    quantizes_by="power_of_two",
    alternatives={"scale_rule": get_args(ScaleRule)},
)
def quantize_mx(
    machine: Machine,
    x: Array,
    dtype: DType,
    *,
    axis: Integer = -1,
    group: Count = 32,
    scale_rule: ScaleRule = "floor",
) -> tuple[Array, Array]:
    """OCP MX blocks: the elements, and an e8m0 scale for each group.

    With m a group's greatest magnitude, and E the exponent of `dtype`'s largest number, the scale's exponent is:

    | `scale_rule` | Exponent, clamped to ±127 |
    |---|---|
    | `floor` (OCP's) | floor(log2 m) - E |
    | `ceil` | ceil(log2 m) - E |
    | `rceil` | ceil(log2 q), where q is m / the largest number, rounded |
    | `even` | as `floor`, after m is rounded to `dtype`'s precision, with ties away from zero |

    An element is x / scale, rounded with saturation. A group with NaN or an infinity gets a NaN scale and zeros.
    """
    groups = in_groups(x, axis := axis % x.ndim, group)
    wanted = machine.apply(specialise(_mx_scale, dtype, scale_rule), F64, _greatest_magnitudes(machine, groups, axis))
    scales = machine.cast(wanted, E8M0, CastMode("up" if "ceil" in scale_rule else "down", saturate=True))
    return _elements(machine, groups, axis, (scales, scalar(1, F32)), dtype, "divide").reshape(x.shape), scales


def _nvfp4_type(x: TensorType, tensor_scale: TensorType | None, axis: int) -> tuple[TensorType, TensorType]:
    if tensor_scale is not None:
        check_scale("tensor_scale", tensor_scale)
        if differ(element_count(tensor_scale.shape), 1):
            raise InputError(f"tensor_scale is {tensor_scale}, but must be one value")
    return _blocks_type(x, E2M1, E4M3, axis, NVFP4_GROUP)


def _nvfp4_scale(greatest: Value, tensor_scale: Value) -> Value:
    return greatest / E2M1.largest / tensor_scale.to(greatest.type)


def _torchao_scale(greatest: Value, tensor_scale: Value) -> Value:
    return _nvfp4_scale(greatest, tensor_scale).at_least(2.0**E4M3.lowest_exponent)


def _torchao_element(x: Value, scale: Value, tensor_scale: Value) -> Value:
    product = x * (1 / tensor_scale.to(x.type) / scale.to(x.type))
    return product.is_nan().select(0, product)


def _quick_reciprocal(x: Value) -> Value:
    """`rcp.approx.ftz`, which float64 has no form of."""
    return approximations.rcp(x, True) if x.type == "f32" else 1 / x


def _vllm_scale(greatest: Value, tensor_scale: Value) -> Value:
    return (1 / tensor_scale).to(greatest.type) * (greatest * _quick_reciprocal(greatest.like(E2M1.largest)))


def _vllm_factor(scale: Value, tensor_scale: Value, greatest: Value) -> Value:
    global_scale, scale = (1 / tensor_scale).to(greatest.type), scale.to(greatest.type)
    return scale.equals(0).select(0, _quick_reciprocal(scale * _quick_reciprocal(global_scale)))


def _vllm_element(x: Value, factor: Value) -> Value:
    product = x.to(factor.type) * factor
    return product.is_nan().select(E2M1.largest, product)


def _magnitude(x: Value) -> Value:
    return abs(x)


def _as_torchao(machine: Machine, groups: Array, axis: int, overall: Array) -> tuple[Array, Array]:
    form = working_format(groups)
    greatest = _greatest_magnitudes(machine, groups, axis, _magnitude)
    scales = machine.cast(machine.apply(_torchao_scale, form, greatest, overall), E4M3, SATURATING)
    return machine.apply(_torchao_element, form, groups, np.expand_dims(scales, axis + 1), overall), scales


def _as_vllm(machine: Machine, groups: Array, axis: int, overall: Array) -> tuple[Array, Array]:
    form, last = working_format(groups), np.moveaxis(groups, axis + 1, -1)
    greatest = reduce(machine, arithmetic.maximum_number, scalar(math.nan, form), Order(), _magnitude, last)
    scales = machine.cast(machine.apply(_vllm_scale, form, greatest, overall), E4M3, SATURATING)
    factors = machine.apply(_vllm_factor, form, scales, overall, greatest)
    return machine.apply(_vllm_element, form, groups, np.expand_dims(factors, axis + 1)), scales


@op(
    _nvfp4_type,
    Exact(),
    domain=lambda: {"tensor_scale": SCALES},
    example=Example("x:T:M,16 tensor_scale:f32:"),
    quantizes_by="rounded_scale",
    alternatives={"method": get_args(Nvfp4Method)},
)
def quantize_nvfp4(
    machine: Machine,
    x: Array,
    tensor_scale: Scale | None = None,
    *,
    axis: Integer = -1,
    method: Nvfp4Method = "divide",
) -> tuple[Array, Array]:
    """NVFP4: e2m1 elements, and an e4m3 scale for each 16. Both are rounded with saturation.

    With m a group's greatest magnitude, t the `tensor_scale` (by default 1), and s the group's rounded scale:

    | `method` | The scale | An element | A group with NaN or an infinity |
    |---|---|---|---|
    | `divide` | m / 6 / t | x / (s * t), or 0 if s is 0 | A NaN scale, and zeros |
    | `reciprocal` | m / 6 / t | x * (1 / (s * t)), or 0 if s is 0 | A NaN scale, and zeros |
    | `torchao` | m / 6 / t, and at least 2^-6 | x * (1 / t / s) | An infinity saturates. NaN is as above. |
    | `vllm` | G * (m * rcp(6)) | x * rcp(s * rcp(G)), or x * 0 if s is 0 | An infinity saturates. m passes over a NaN, which becomes 6. |

    `torchao` is that library's PyTorch code as a CPU runs it. In `vllm`, rcp is `nvidia_approx`'s with flushing, and the
    global scale G is 1 / t, taken in t's type: to state any G exactly, give t as float64. It follows the source of
    vLLM's kernel, which we have not run on a GPU.
    """  # noqa: E501
    groups = in_groups(x, axis := axis % x.ndim, NVFP4_GROUP)
    overall = scalar(1, F32) if tensor_scale is None else tensor_scale.reshape(())
    if method in ("torchao", "vllm"):
        scaled, scales = (_as_torchao if method == "torchao" else _as_vllm)(machine, groups, axis, overall)
        return machine.cast(scaled, E2M1, SATURATING).reshape(x.shape), scales
    wanted = machine.apply(_nvfp4_scale, working_format(x), _greatest_magnitudes(machine, groups, axis), overall)
    scales = machine.cast(wanted, E4M3, SATURATING)
    return _elements(machine, groups, axis, (scales, overall), E2M1, method).reshape(x.shape), scales
