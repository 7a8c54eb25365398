"""Convolution and pooling, for x [batch, channels, *lengths].

`strides` and `dilations` have a number for each spatial axis, and default to 1. `pads` has those before each axis, and
then those after each.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import pydantic

from emu.dtypes.formats import F64, Array, DType, Format, format_of
from emu.errors import InputError
from emu.isa.machine import Machine
from emu.isa.scalar import arithmetic
from emu.isa.selection import default_accumulator
from emu.kernels import schedule
from emu.kernels.defining import op
from emu.kernels.example import Example
from emu.kernels.natures import Extreme, MatrixProduct, Summation
from emu.kernels.op import Count, Integer, Request, scalar
from emu.kernels.ops.layout import padded
from emu.kernels.ops.products import InputPrecision, Instruction, as_matrices, check_precision, request
from emu.kernels.ops.reductions import accumulator, divided_by_count
from emu.kernels.reducing import Order, itself, reduce, total
from emu.kernels.schedule import SplitK
from emu.kernels.types import Dimension, Shape, TensorType, check_kind, differ

Counts = tuple[Count, ...]
Pads = tuple[Annotated[Integer, pydantic.Field(ge=0)], ...]
_SERIAL = Order("serial")


class Geometry(NamedTuple):
    window: Sequence[Any]
    strides: Sequence[int] | None
    pads: Sequence[int] | None
    dilations: Sequence[int] | None

    def axes(self) -> list[tuple[Any, int, int, int, int]]:
        """The window's length, stride, dilation, and padding before and after."""
        rank = len(self.window)
        pads = self.pads or [0] * 2 * rank
        return list(
            zip(
                self.window,
                self.strides or [1] * rank,
                self.dilations or [1] * rank,
                pads[:rank],
                pads[rank:],
                strict=True,
            )
        )

    def lengths(self, x: TensorType) -> Shape:
        rank = len(self.window)
        if x.rank != rank + 2 or not rank:
            raise InputError(f"x is {x}, but a window of {rank} axes needs [batch, channels] and as many more")
        for name, given, count in (
            ("strides", self.strides, rank),
            ("pads", self.pads, 2 * rank),
            ("dilations", self.dilations, rank),
        ):
            if given is not None and len(given) != count:
                raise InputError(f"{name} is {list(given)}, but needs {count} numbers")
        lengths: list[Dimension] = []
        for length, (size, stride, dilation, before, after) in zip(x.shape[2:], self.axes(), strict=True):
            room = (
                length + before + after - (size - 1) * dilation
                if isinstance(length, int) and isinstance(size, int)
                else None
            )
            if size == 0 or (room is not None and room < 1):
                raise InputError(f"the window {list(self.window)} does not fit in {x} and its padding")
            lengths.append(room and (room - 1) // stride + 1)
        return tuple(lengths)

    def windows(self, x: Array, fill: Array | None = None) -> Array:
        """A view of [batch, channels, *positions, *window]."""
        for axis, (_, _, _, before, after) in enumerate(self.axes(), 2):
            x = padded(x, axis, before, after, fill)
        for axis, (size, stride, dilation, _, _) in enumerate(self.axes(), 2):
            x = np.lib.stride_tricks.sliding_window_view(
                x.view(f"u{x.itemsize}"), (size - 1) * dilation + 1, axis
            ).view(x.dtype)
            x = x[(slice(None),) * axis + (slice(None, None, stride), ..., slice(None, None, dilation))]
        return x

    def flat_windows(self, x: Array, fill: Array | None = None) -> Array:
        windows = self.windows(x, fill)
        return windows.reshape(*windows.shape[: x.ndim], math.prod(self.window))


def _conv_type(
    x: TensorType,
    w: TensorType,
    strides: Counts | None,
    pads: Pads | None,
    dilations: Counts | None,
    groups: int,
    accumulate: Format | None,
    input_precision: str | None,
    promote_every: int | None,
    split_k: SplitK,
) -> TensorType:
    check_precision(x, w, input_precision)
    lengths = Geometry(w.shape[2:], strides, pads, dilations).lengths(x)
    filters, channels = w.shape[:2]
    if (isinstance(channels, int) and differ(x.shape[1], channels * groups)) or (
        isinstance(filters, int) and filters % groups
    ):
        raise InputError(
            f"x is {x} and w is {w}, but in {groups} group(s) w must be [a multiple of that, x's channels / that, ...]"
        )
    form = schedule.result_format(accumulate or default_accumulator(x.dtype), promote_every, split_k)
    return TensorType(form, (x.shape[0], filters, *lengths))


def _conv_products(
    x: TensorType, w: TensorType, instruction: str | None, accumulate: Format | None, input_precision: str | None
) -> list[Request]:
    return [request(x.dtype, w.dtype, instruction, accumulate, input_precision)]


@op(
    _conv_type,
    MatrixProduct(("x", "w"), windowed=True),
    products=_conv_products,
    nan="own",
    example=Example("x:T:1,K,N w:T:M,K,3", "bf16", pads=[1, 1]),
)
def conv(
    machine: Machine,
    x: Array,
    w: Array,
    *,
    strides: Counts | None = None,
    pads: Pads | None = None,
    dilations: Counts | None = None,
    groups: Count = 1,
    instruction: Instruction | None = None,
    accumulate: DType | None = None,
    input_precision: InputPrecision | None = None,
    promote_every: Count | None = None,
    split_k: SplitK = 1,  # type: ignore[assignment]
    remainder_first: Count | None = None,
) -> Array:
    """Cross-correlation with w [filters, channels / groups, *window], as a `matmul` of x's windows by each group of w.

    k runs over a filter's elements in row-major order: by channel, and within it by position. Padding is +0, and takes
    part. The result is the accumulator.
    """
    product = machine.select(*request(format_of(x.dtype), format_of(w.dtype), instruction, accumulate, input_precision))
    windows, depth = Geometry(w.shape[2:], strides, pads, dilations).windows(x), math.prod(w.shape[1:])
    batch, positions = len(x), windows.shape[2 : x.ndim]
    by_group = np.moveaxis(windows.reshape(batch, groups, w.shape[1], *windows.shape[2:]), 2, x.ndim)
    filters = w.reshape(groups, len(w) // groups, depth)
    a, b, _ = as_matrices(by_group.reshape(batch, groups, math.prod(positions), depth), filters, False, True)
    return schedule.multiply(
        machine, product, a, b, None, promote_every, split_k, remainder_first=remainder_first
    ).mT.reshape(batch, len(w), *positions)


def _pool_type(
    x: TensorType, window: Counts, strides: Counts | None, pads: Pads | None, dilations: Counts | None
) -> TensorType:
    check_kind("x", x, "float", "int")
    return x.with_shape((*x.shape[:2], *Geometry(window, strides, pads, dilations).lengths(x)))


def _average_type(
    x: TensorType, window: Counts, strides: Counts | None, pads: Pads | None, dilations: Counts | None
) -> TensorType:
    check_kind("x", x, "float")
    return _pool_type(x, window, strides, pads, dilations)


@op(_pool_type, Extreme(), example=Example("x:T:1,M,N", window=[3], pads=[1, 1]), type_class="pooling")
def max_pool(
    machine: Machine,
    x: Array,
    window: Counts,
    *,
    strides: Counts | None = None,
    pads: Pads | None = None,
    dilations: Counts | None = None,
) -> Array:
    """Each window's `max`. Padding takes no part."""
    form = format_of(x.dtype)
    least = scalar(-math.inf if form.infinity_code else form.least, form)
    return reduce(
        machine,
        arithmetic.maximum,
        least,
        _SERIAL,
        itself,
        Geometry(window, strides, pads, dilations).flat_windows(x, least),
    )


@op(
    _average_type,
    Summation("windows", averaged=True),
    example=Example("x:T:1,M,N", window=[3], pads=[1, 1]),
    type_class="pooling",
)
def average_pool(
    machine: Machine,
    x: Array,
    window: Counts,
    *,
    strides: Counts | None = None,
    pads: Pads | None = None,
    dilations: Counts | None = None,
) -> Array:
    """Each window's serial `mean` in row-major order, rounded to x's type. Padding is not counted."""
    geometry, form = Geometry(window, strides, pads, dilations), accumulator(format_of(x.dtype), None)
    sums = total(machine, form, _SERIAL, itself, geometry.flat_windows(machine.convert(x, form)))[..., 0]
    counts = geometry.flat_windows(np.ones((1, 1, *x.shape[2:]), np.uint8)).sum(-1).astype(F64.dtype)
    return machine.apply(divided_by_count, format_of(x.dtype), sums, counts)
