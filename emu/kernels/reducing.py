"""The orders in which an axis is reduced."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, get_args

import numpy as np
import pydantic

from emu.dtypes.formats import Array, Format, format_of
from emu.errors import InputError
from emu.isa.formulas import Formula, Value, plus, specialise
from emu.isa.machine import Machine

OrderName = Literal["lanes", "serial", "pairwise"]
OrderOrTorch = Literal["lanes", "serial", "pairwise", "torch"]  # `torch_orders` has the last.

# The `alternatives` of an op that has these two options.
ORDERS: dict[str, tuple[Any, ...]] = {"order": get_args(OrderName), "lanes": (4, 8, 16, 32, 64, 128, 256)}
ORDERS_AND_TORCH = ORDERS | {"order": get_args(OrderOrTorch)}


def _power_of_two(count: int) -> int:
    if not 1 <= count <= 1024 or count & (count - 1):
        raise InputError(f"it is {count}, but must be a power of two from 1 to 1024")
    return count


LaneCount = Annotated[pydantic.StrictInt, pydantic.AfterValidator(_power_of_two)]


class Order(NamedTuple):
    name: OrderOrTorch = "lanes"
    lanes: int = 32


def itself(x: Value) -> Value:
    return x


def _step(combine: Formula, term: Formula, total: Value, *values: Value) -> Value:
    return combine(total, term(*values))


def reduce(machine: Machine, combine: Formula, start: Array, order: Order, term: Formula, *operands: Array) -> Array:
    """Combine `term` of the operands along their last axis. `start` is a scalar that `combine` leaves alone.

    The result has start's type, and a term must be a value of that type.
    """
    form = format_of(start.dtype)
    *shape, length = whole = np.broadcast_shapes(*(x.shape for x in operands))
    operands = tuple(x if x.shape == whole else np.broadcast_to(x, whole) for x in operands)
    if order.name == "pairwise" and length:
        return _tree(machine, combine, form, machine.apply(term, form, *operands))
    step = specialise(_step, combine, term)  # In float64, which only a reference takes, `torch` is `lanes`.
    # Lanes beyond the length would hold only the start.
    lanes = 1 if order.name == "serial" else min(order.lanes, 1 << max(length - 1, 0).bit_length())
    rounds, rest = divmod(length, lanes)
    # Neighbours in memory make the best SIMD lanes.
    lanes_last = lanes >= 8 and abs(operands[0].strides[-1]) == operands[0].itemsize
    rank = len(shape)
    axes = (rank, *range(rank), rank + 1) if lanes_last else (rank, rank + 1, *range(rank))
    parts = [x[..., : rounds * lanes].reshape(*shape, rounds, lanes).transpose(axes) for x in operands]
    if lanes_last and not rest:
        return machine.fold_lanes(step, combine, start, *parts)
    totals = machine.fold(step, start, *parts)
    if lanes_last:
        totals = np.ascontiguousarray(_last_first(totals))
    if rest:
        tails = [_last_first(x[..., rounds * lanes :]) for x in operands]
        totals = np.concatenate([machine.apply(step, form, totals[:rest], *tails), totals[rest:]])
    return machine.butterfly(combine, totals)


def total(machine: Machine, form: Format, order: Order, term: Formula, *operands: Array) -> Array:
    """A sum from +0, which keeps its axis."""
    return reduce(machine, plus, np.zeros((), form.dtype), order, term, *operands)[..., None]


def to_last_axis(x: Array, axes: Sequence[int]) -> Array:
    """With these axes joined, in their own order, as the last."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return x.transpose(*kept, *sorted(axes)).reshape(
        *(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes)
    )


def with_axes_kept(reduced: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    return reduced.reshape([1 if axis in axes else length for axis, length in enumerate(shape)])


def _last_first(x: Array) -> Array:
    return x.transpose(-1, *range(x.ndim - 1))


def _tree(machine: Machine, combine: Formula, form: Format, level: Array) -> Array:
    while (length := level.shape[-1]) > 1:
        pairs = machine.apply(combine, form, level[..., : length - 1 : 2], level[..., 1::2])
        level = np.concatenate([pairs, level[..., -1:]], -1) if length % 2 else pairs
    return level[..., 0]
