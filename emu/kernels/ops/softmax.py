"""Its steps are in float32, or in float64 for float64, and its sums follow `order` as [reductions](#reductions) do."""

import math
from typing import Literal, get_args

import numpy as np

from emu.dtypes.formats import BF16, F16, F32, F64, Array, DType, Format, format_of
from emu.errors import InputError
from emu.isa.formulas import Formula, Value, specialise
from emu.isa.machine import Machine
from emu.isa.scalar import approximations
from emu.kernels import elementary, torch_orders
from emu.kernels.defining import op
from emu.kernels.example import Example
from emu.kernels.natures import Softmax
from emu.kernels.op import Count, Integer, Real, scalar
from emu.kernels.ops.layout import padded
from emu.kernels.reducing import ORDERS_AND_TORCH, LaneCount, Order, OrderOrTorch, itself, reduce, total
from emu.kernels.types import TensorType, axis_of, check_kind

MaskedRow = Literal["zero", "nan"]

# The blocks and the types of intermediates that devices use.
BLOCKS = (16, 32, 64, 128, 256)
INTERMEDIATES = (None, "f16", "bf16")


def working_format(x: Array | TensorType) -> Format:
    return F64 if format_of(x.dtype) == F64 else F32


def float_result(x: TensorType, out_dtype: Format | None) -> TensorType:
    if out_dtype is not None and not (out_dtype.is_float and out_dtype.has_zero):
        raise InputError(f"out_dtype is {out_dtype}, but must be a float type such as bf16")
    return x.as_type(out_dtype or x.dtype)


def greater_number(a: Value, b: Value) -> Value:
    """It passes over a NaN in b, which reaches the result through its exponential."""
    return a.at_least(b)


def row_maximum(machine: Machine, x: Array) -> Array:
    return reduce(machine, greater_number, scalar(-math.inf, format_of(x.dtype)), Order(), itself, x)[..., None]


def exp_below(x: Value, greatest: Value) -> Value:
    """While a row has held only -inf, its exponentials are 0 and not NaN."""
    return elementary.exp(x - greatest.equals(-math.inf).select(0, greatest))


def _cuda_exp_below(x: Value, greatest: Value) -> Value:
    return approximations.expf(x - greatest.equals(-math.inf).select(0, greatest))


def rescaled_total(so_far: Value, greatest_before: Value, greatest: Value, block_total: Value) -> Value:
    return so_far * exp_below(greatest_before, greatest) + block_total


def _share(masked_row: str, part: Value, whole: Value) -> Value:
    return whole.equals(0).select(0, part / whole) if masked_row == "zero" else part / whole


def share(machine: Machine, form: Format, part: Array, whole: Array, masked_row: MaskedRow) -> Array:
    """part / whole. The memory of `part` may be reused."""
    return machine.apply(specialise(_share, masked_row), form, part, whole, reuse=True)


def _scaled(x: Value, scale: Value) -> Value:
    return x * scale


def _narrow_exp_below(rounded: Formula, x: Value, greatest: Value) -> Value:
    distance = rounded(x - greatest.equals(-math.inf).select(0, greatest))
    return rounded(elementary.exp(distance))


def _softmax_type(
    x: TensorType, axis: int, block: int | None, intermediate: Format | None, out_dtype: Format | None, order: str
) -> TensorType:
    if order == "torch":
        torch_orders.check_rows(x, [axis_of(axis, x)], has_other_settings=bool(block or intermediate))
    if intermediate not in (None, working_format(x)) and (intermediate not in (F16, BF16) or block or x.dtype == F64):
        raise InputError(f"intermediate is {intermediate}, but must be f16 or bf16, with no block, and x not f64")
    check_kind("x", x, "float")
    axis_of(axis, x)
    return float_result(x, out_dtype)


@op(
    _softmax_type,
    Softmax(),
    example=Example("x:T:M,N"),
    alternatives=ORDERS_AND_TORCH
    | {"block": (None, *BLOCKS), "intermediate": INTERMEDIATES, "masked_row": get_args(MaskedRow)},
    library=torch_orders.source,
)
def softmax(
    machine: Machine,
    x: Array,
    *,
    axis: Integer = -1,
    scale: Real = 1.0,
    block: Count | None = None,
    order: OrderOrTorch = "lanes",
    lanes: LaneCount = 32,
    masked_row: MaskedRow = "nan",
    intermediate: DType | None = None,
    out_dtype: DType | None = None,
) -> Array:
    """exp(scale * x), normalised along `axis`. `scale` may have any sign, or be zero.

    1. t = x * scale, with the scale first rounded to the working type.
    2. With no `block`, in two passes: m is the greatest t, and s is the sum of exp(t - m).
    3. With a `block`, online: from m = -inf and s = +0, for each run of that many elements in ascending order, m' is
       the greater of m and the run's greatest t, and s = s * exp(m - m') + the run's sum of exp(t - m'), not fused.
    4. y = exp(t - m) / s, which is then rounded to `out_dtype`, by default x's.

    With an `intermediate` of f16 or bf16, and no block, t - m, its exponential and the finished s are rounded to it.
    `order="torch"` has the exp and the sums of [PyTorch on an NVIDIA GPU](libraries.md#pytorchs-softmax-sums-and-norms).
    A row in which t is all -inf gives NaN, or zeros with `masked_row="zero"`. One with NaN or +inf gives NaN.
    """  # noqa: E501
    form, sums = working_format(x), Order(order, lanes)
    t = np.moveaxis(x, axis, -1)
    is_copy = scale != 1 or x.dtype != form.dtype
    if is_copy:
        t = machine.apply(_scaled, form, t, scalar(scale, form))
    if order == "torch" and form == F32:
        parts = machine.apply(_cuda_exp_below, form, t, row_maximum(machine, t), reuse=is_copy)
        whole = torch_orders.softmax_totals(machine, parts, x.itemsize)
    elif intermediate is not None and (narrow := machine.precision(intermediate)) != form:
        exponential = specialise(_narrow_exp_below, machine.rounding_to(narrow))
        parts = machine.apply(exponential, form, t, row_maximum(machine, t), reuse=is_copy)
        whole = machine.convert(machine.convert(total(machine, form, sums, itself, parts), narrow), form)
    elif block is None or block >= t.shape[-1]:
        parts = machine.apply(exp_below, form, t, row_maximum(machine, t), reuse=is_copy)
        whole = total(machine, form, sums, itself, parts)
    else:
        greatest, whole = _online(machine, t, block, sums)
        parts = machine.apply(exp_below, form, t, greatest, reuse=is_copy)
    return np.moveaxis(share(machine, out_dtype or format_of(x.dtype), parts, whole, masked_row), -1, axis)


def _online(machine: Machine, t: Array, block: int, sums: Order) -> tuple[Array, Array]:
    form = format_of(t.dtype)
    nothing, count = scalar(-math.inf, form), -(t.shape[-1] // -block)
    runs = padded(t, -1, 0, count * block - t.shape[-1], nothing).reshape(*t.shape[:-1], count, block)
    runs = np.moveaxis(runs, -2, 0)
    greatest = machine.fold(greater_number, nothing, row_maximum(machine, runs), keep_every_step=True)
    totals = total(machine, form, sums, itself, machine.apply(exp_below, form, runs, greatest))
    before = padded(greatest[:-1], 0, 1, 0, nothing)
    return greatest[-1], machine.fold(rescaled_total, scalar(0, form), before, greatest, totals)
