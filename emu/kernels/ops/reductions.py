"""Reductions. `axis` is one axis, a list of them, which are joined in row-major order, or None for all.

Elements are rounded to `accumulate`, as is every step, and the result has that type: by default float32, or float64
for float64, and for integers their own type but at least int32. Integers wrap. `order` is one of:

| `order` | Order of operations |
|---|---|
| `lanes` | As a warp: lane i starts from +0 and adds elements i, i + `lanes` and so on. Then lane i adds lane i + `lanes` / 2, then lane i + `lanes` / 4, and so on down to 1. |
| `serial` | From +0, left to right. |
| `pairwise` | Neighbours, level by level. A last element with no neighbour moves up as it is. |
| `torch` | For `sum` and `mean`: as [PyTorch on an NVIDIA GPU](libraries.md#pytorchs-softmax-sums-and-norms). The bits depend on the number of rows. |
"""  # noqa: E501

import math
from collections.abc import Callable

import numpy as np

from emu.dtypes.formats import F32, F64, INT32, Array, DType, Format, format_of
from emu.errors import InputError
from emu.isa.formulas import Formula, Value, plus, times
from emu.isa.machine import Machine
from emu.isa.scalar import arithmetic
from emu.kernels import torch_orders
from emu.kernels.defining import op
from emu.kernels.example import Example
from emu.kernels.natures import Extreme, ProductOfElements, Summation
from emu.kernels.op import Flag, Integer, scalar
from emu.kernels.ops.layout import Integers, distinct_axes
from emu.kernels.reducing import (
    ORDERS,
    LaneCount,
    Order,
    OrderName,
    OrderOrTorch,
    itself,
    reduce,
    to_last_axis,
    with_axes_kept,
)
from emu.kernels.types import TensorType, axis_of, check_kind, type_of


def accumulator(form: Format, chosen: Format | None) -> Format:
    if chosen is None:
        return (F64 if form == F64 else F32) if form.is_float else form if form.bits >= 32 else INT32
    if chosen.kind == "bool" or chosen.bits < (16 if chosen.is_float else 8) or (form.is_float and not chosen.is_float):
        kinds = "f16, bf16, f32 or f64" + ("" if form.is_float else ", or an integer of 8 bits or more")
        raise InputError(f"{form} cannot be accumulated in {chosen}. Choose {kinds}")
    return chosen


def axes_of(axis: tuple[int, ...] | None, x: TensorType) -> list[int]:
    return list(range(x.rank)) if axis is None else distinct_axes(axis, x)


def reduced_type(x: TensorType, axis: tuple[int, ...] | None, keepdims: bool) -> TensorType:
    axes = axes_of(axis, x)
    return x.with_shape(
        [1 if at in axes else length for at, length in enumerate(x.shape) if keepdims or at not in axes]
    )


def _sum_type(x: TensorType, axis: tuple[int, ...] | None, keepdims: bool, accumulate: Format | None) -> TensorType:
    return reduced_type(x, axis, keepdims).as_type(accumulator(x.dtype, accumulate))


def _ordered_type(
    x: TensorType, axis: tuple[int, ...] | None, keepdims: bool, accumulate: Format | None, order: str
) -> TensorType:
    if order == "torch":
        torch_orders.check_sum(x, axes_of(axis, x), accumulate)
    return _sum_type(x, axis, keepdims, accumulate)


def _mean_type(
    x: TensorType, axis: tuple[int, ...] | None, keepdims: bool, accumulate: Format | None, order: str
) -> TensorType:
    check_kind("x", x, "float")
    return _ordered_type(x, axis, keepdims, accumulate, order)


def _extreme_type(x: TensorType, axis: tuple[int, ...] | None, keepdims: bool) -> TensorType:
    check_kind("x", x, "float", "int", "bool")
    return reduced_type(x, axis, keepdims)


def _over_axes(x: Array, axis: tuple[int, ...] | None, keepdims: bool, reduction: Callable[[Array], Array]) -> Array:
    axes = axes_of(axis, type_of(x))
    reduced = reduction(to_last_axis(x, axes))
    return with_axes_kept(reduced, x.shape, axes) if keepdims else reduced


def _accumulated(
    machine: Machine, combine: Formula, identity: int, x: Array, accumulate: Format | None, order: Order
) -> Array:
    form = machine.precision(accumulator(format_of(x.dtype), accumulate))
    if order.name == "torch" and form == F32:
        return torch_orders.row_sums(machine, x)
    return reduce(machine, combine, scalar(identity, form), order, itself, machine.convert(x, form))


def divided_by_count(total: Value, count: Value) -> Value:
    return total / count.to(total.type)


@op(_ordered_type, Summation("axes"), example=Example("x:T:M,K", axis=1), **torch_orders.TRAITS)
def sum(
    machine: Machine,
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: Flag = False,
    accumulate: DType | None = None,
    order: OrderOrTorch = "lanes",
    lanes: LaneCount = 32,
) -> Array:
    """The sum. That of nothing is +0."""
    return _over_axes(
        x, axis, keepdims, lambda rows: _accumulated(machine, plus, 0, rows, accumulate, Order(order, lanes))
    )


@op(_sum_type, ProductOfElements(), example=Example("x:T:M,K", axis=1), alternatives=ORDERS)
def prod(
    machine: Machine,
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: Flag = False,
    accumulate: DType | None = None,
    order: OrderName = "lanes",
    lanes: LaneCount = 32,
) -> Array:
    """The product, from 1."""
    return _over_axes(
        x, axis, keepdims, lambda rows: _accumulated(machine, times, 1, rows, accumulate, Order(order, lanes))
    )


@op(_mean_type, Summation("axes", averaged=True), example=Example("x:T:M,K", axis=1), **torch_orders.TRAITS)
def mean(
    machine: Machine,
    x: Array,
    axis: Integers | None = None,
    *,
    keepdims: Flag = False,
    accumulate: DType | None = None,
    order: OrderOrTorch = "lanes",
    lanes: LaneCount = 32,
) -> Array:
    """The sum divided by the count, which is a float32 or float64. That of nothing is NaN."""

    def average(rows: Array) -> Array:
        total = _accumulated(machine, plus, 0, rows, accumulate, Order(order, lanes))
        if order == "torch" and total.dtype == F32.dtype:
            return torch_orders.means(machine, total, rows.size)
        return machine.apply(divided_by_count, format_of(total.dtype), total, scalar(rows.shape[-1], F64))

    return _over_axes(x, axis, keepdims, average)


def _extreme(machine: Machine, x: Array, axis: tuple[int, ...] | None, keepdims: bool, greatest: bool) -> Array:
    form = format_of(x.dtype)
    least, largest = (-math.inf, math.inf) if form.infinity_code else (form.least, form.largest)
    combine, start = (
        (arithmetic.maximum, scalar(least, form)) if greatest else (arithmetic.minimum, scalar(largest, form))
    )
    return _over_axes(x, axis, keepdims, lambda rows: reduce(machine, combine, start, Order(), itself, rows))


@op(_extreme_type, Extreme(), example=Example("x:T:M,K", axis=1))
def max(machine: Machine, x: Array, axis: Integers | None = None, *, keepdims: Flag = False) -> Array:
    """As `maximum` gives it, in x's type. That of nothing is -inf, or the type's least value."""
    return _extreme(machine, x, axis, keepdims, greatest=True)


@op(_extreme_type, Extreme(), example=Example("x:T:M,K", axis=1))
def min(machine: Machine, x: Array, axis: Integers | None = None, *, keepdims: Flag = False) -> Array:
    """As `minimum` gives it, in x's type. That of nothing is inf, or the type's largest value."""
    return _extreme(machine, x, axis, keepdims, greatest=False)


def _cumsum_type(x: TensorType, axis: int, accumulate: Format | None) -> TensorType:
    axis_of(axis, x)
    return x.as_type(accumulator(x.dtype, accumulate))


@op(_cumsum_type, Summation("prefixes"), example=Example("x:T:M,N"), type_class="searching")
def cumsum(
    machine: Machine,
    x: Array,
    axis: Integer = -1,
    *,
    accumulate: DType | None = None,
    exclusive: Flag = False,
    reverse: Flag = False,
) -> Array:
    """The running serial sums from +0: with `exclusive` each without its own element, with `reverse` from the end."""
    form = machine.precision(accumulator(format_of(x.dtype), accumulate))
    steps = np.moveaxis(machine.convert(x, form), axis, 0)[:: -1 if reverse else 1]
    sums = machine.fold(plus, scalar(0, form), steps, keep_every_step=True)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[:: -1 if reverse else 1], 0, axis)
