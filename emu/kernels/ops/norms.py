"""Norms over `axis`, which may be a list. `weight` and `bias` broadcast against x, and may have any float type.

Every operand, eps too, is rounded to `intermediate`, as is each step; nothing is fused. That type is by default
float32, or float64 for float64. Sums follow `order` as [reductions](#reductions) do. The result is rounded to
`out_dtype`, by default x's. A row with NaN gives NaN, and a square that overflows makes r zero. `order="torch"` has
the steps of [PyTorch on an NVIDIA GPU](libraries.md#pytorchs-softmax-sums-and-norms) in place of these.
"""

from typing import Annotated

import pydantic

from emu.dtypes.formats import F32, F64, Array, DType, Format, format_of
from emu.isa.formulas import Formula, Value, specialise
from emu.isa.machine import Machine
from emu.kernels import elementary, torch_orders
from emu.kernels.defining import op
from emu.kernels.example import Example
from emu.kernels.natures import Norm
from emu.kernels.op import Real, scalar
from emu.kernels.ops.layout import Integers, distinct_axes
from emu.kernels.ops.reductions import accumulator, divided_by_count
from emu.kernels.ops.softmax import INTERMEDIATES, float_result
from emu.kernels.reducing import (
    ORDERS_AND_TORCH,
    LaneCount,
    Order,
    OrderOrTorch,
    itself,
    to_last_axis,
    total,
    with_axes_kept,
)
from emu.kernels.types import TensorType, check_broadcasts_to, check_kind, type_of

Epsilon = Annotated[Real, pydantic.Field(ge=0)]


def _norm_type(
    x: TensorType,
    weight: TensorType | None,
    bias: TensorType | None,
    axis: tuple[int, ...],
    intermediate: Format | None,
    out_dtype: Format | None,
    order: str,
) -> TensorType:
    for name, operand in {"x": x, "weight": weight, "bias": bias}.items():
        if operand is not None:
            check_kind(name, operand, "float")
            check_broadcasts_to(name, operand, x.shape)
    axes = distinct_axes(axis, x)
    if order == "torch":
        torch_orders.check_norm(x, axes, intermediate)
    accumulator(x.dtype, intermediate)
    return float_result(x, out_dtype)


def _squared_distance(rounded: Formula, x: Value, centre: Value) -> Value:
    distance = rounded(x - centre)
    return rounded(distance * distance)


def _inverse_deviation(rounded: Formula, squares: Value, count: Value, eps: Value) -> Value:
    variance = rounded(divided_by_count(squares, count))
    return elementary.rsqrt(rounded(variance + eps))


def _normalised(rounded: Formula, x: Value, centre: Value, factor: Value, weight: Value, bias: Value) -> Value:
    scaled = rounded(rounded(x - centre) * factor)
    return rounded(rounded(scaled * weight) + bias)


def _normalise(
    machine: Machine,
    operands: tuple[Array, Array | None, Array | None],
    axis: tuple[int, ...],
    eps: float,
    intermediate: Format | None,
    sums: Order,
    out_dtype: Format | None,
    *,
    centred: bool,
) -> Array:
    x, weight, bias = operands
    result, axes = out_dtype or format_of(x.dtype), distinct_axes(axis, type_of(x))
    form = machine.precision(accumulator(format_of(x.dtype), intermediate))
    x, rounded = machine.convert(x, form), machine.rounding_to(form)
    rows = to_last_axis(x, axes)
    count, centre = scalar(rows.shape[-1], F64), scalar(0.0, form)
    if sums.name == "torch" and form == F32:
        centre, factor = torch_orders.statistics(machine, rows, scalar(eps, form), centred=centred)
        last_step: Formula = torch_orders.normalised
    else:
        if centred:
            centre = machine.apply(divided_by_count, form, total(machine, form, sums, itself, rows), count)
        squares = total(machine, form, sums, specialise(_squared_distance, rounded), rows, centre)
        factor = machine.apply(specialise(_inverse_deviation, rounded), form, squares, count, scalar(eps, form))
        last_step = specialise(_normalised, rounded)
    # Subtracting +0, multiplying by 1 and adding -0 change no bit.
    return machine.apply(
        last_step,
        result,
        x,
        with_axes_kept(centre, x.shape, axes) if centred else centre,
        with_axes_kept(factor, x.shape, axes),
        scalar(1.0, form) if weight is None else machine.convert(weight, form),
        scalar(-0.0, form) if bias is None else machine.convert(bias, form),
    )


@op(
    _norm_type,
    Norm(centred=True),
    example=Example("x:T:M,N weight:T:N bias:T:N"),
    alternatives=ORDERS_AND_TORCH | {"intermediate": INTERMEDIATES},
    library=torch_orders.source,
)
def layer_norm(
    machine: Machine,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Integers = -1,  # type: ignore[assignment]
    eps: Epsilon = 1e-5,
    intermediate: DType | None = None,
    order: OrderOrTorch = "lanes",
    lanes: LaneCount = 32,
    out_dtype: DType | None = None,
) -> Array:
    """d = x - mean(x); r = rsqrt(mean(d * d) + eps); y = d * r * weight + bias. A row with an infinity gives NaN."""
    return _normalise(machine, (x, weight, bias), axis, eps, intermediate, Order(order, lanes), out_dtype, centred=True)


@op(
    _norm_type,
    Norm(centred=False),
    example=Example("x:T:M,N weight:T:N"),
    alternatives=ORDERS_AND_TORCH | {"intermediate": INTERMEDIATES},
    library=torch_orders.source,
)
def rms_norm(
    machine: Machine,
    x: Array,
    weight: Array | None = None,
    *,
    axis: Integers = -1,  # type: ignore[assignment]
    eps: Epsilon = 1e-5,
    intermediate: DType | None = None,
    order: OrderOrTorch = "lanes",
    lanes: LaneCount = 32,
    out_dtype: DType | None = None,
) -> Array:
    """r = rsqrt(mean(x * x) + eps); y = x * r * weight. An infinity gives NaN, and the rest of its row zeros."""
    return _normalise(
        machine, (x, weight, None), axis, eps, intermediate, Order(order, lanes), out_dtype, centred=False
    )
