"""`order="torch"`: how PyTorch's CUDA kernels deal a row out to threads. docs/libraries.md says how that is known.

The rows are those of a contiguous tensor that starts on a 16-byte boundary, as one of PyTorch's own does.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emu.dtypes.formats import BF16, F16, F32, Array, Format
from emu.errors import InputError
from emu.isa.formulas import Value, plus, times
from emu.isa.machine import Machine
from emu.isa.scalar import approximations
from emu.kernels.op import scalar
from emu.kernels.reducing import ORDERS_AND_TORCH, Order, itself, total
from emu.kernels.schedule import ceiling
from emu.kernels.types import TensorType, element_count

_WARP, _VECTOR_BYTES = 32, 16
_SUM_THREADS, _SHORTEST_IN_VECTORS, _MOST_FOR_A_THREAD = 512, 128, 256
_SOFTMAX_THREADS, _LONGEST_FOR_A_WARP, _MOST_IN_REGISTERS = 1024, 2048, 9
_SOFTMAX_SHARED_BYTES = 48 * 1024 - 128
_NORM_THREADS, _NORM_VECTOR = 128, 4


def source(order: str) -> str | None:
    return "PyTorch's source; it equals the recorded calls of PyTorch 2.11 on an H100" if order == "torch" else None


TRAITS: dict[str, Any] = {"alternatives": ORDERS_AND_TORCH, "library": source}


def _refuse(problem: str) -> InputError:
    return InputError(f"order='torch' {problem}. The orders lanes, serial and pairwise take this")


def check_rows(x: TensorType, axes: Sequence[int], *, has_other_settings: bool) -> None:
    if x.dtype not in (F32, F16, BF16) or has_other_settings:
        raise _refuse(f"takes f32, f16 or bf16, and works in float32 in its own blocks, but x is {x}")
    if sorted(axes) != list(range(x.rank - len(axes), x.rank)):
        raise _refuse(f"is for the last axes, not for {list(axes)} of {x}")


def check_sum(x: TensorType, axes: Sequence[int], accumulate: Format | None) -> None:
    check_rows(x, axes, has_other_settings=accumulate not in (None, F32))
    rows, length = (element_count(part) for part in (x.shape[: x.rank - len(axes)], x.shape[x.rank - len(axes) :]))
    if rows and length and ceiling(length, math.prod(_Block.of(rows, length, x.dtype.bits // 8))) >= _MOST_FOR_A_THREAD:
        raise _refuse(f"would share rows of {length:,} among blocks by the GPU's size, which is not modelled")


def check_norm(x: TensorType, axes: Sequence[int], intermediate: Format | None) -> None:
    check_rows(x, axes, has_other_settings=intermediate not in (None, F32))
    if (element_count(x.shape[x.rank - len(axes) :]) or 0) % _NORM_VECTOR:
        raise _refuse(f"is for rows whose length is a multiple of {_NORM_VECTOR}, but x is {x}")


def _in_rounds(rows: Array, *shape: int) -> Array:
    """[..., length] as [rounds, ..., *shape], with zeros to fill the last round."""
    size = math.prod(shape)
    rounds = ceiling(rows.shape[-1], size)
    if spare := rounds * size - rows.shape[-1]:
        rows = np.concatenate([rows, np.zeros((*rows.shape[:-1], spare), rows.dtype)], -1)
    return np.moveaxis(rows.reshape(*rows.shape[:-1], rounds, *shape), rows.ndim - 1, 0)


def _across(machine: Machine, threads: Array) -> Array:
    """The last axis, added at distances from half its length down to 1."""
    return machine.butterfly(plus, np.moveaxis(threads, -1, 0))


def _by_alignment(x: Array, vector: int, work: Callable[[Array, int], Array]) -> Array:
    """`work(rows, shift)` for the rows that start `shift` elements past a vector's boundary."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    period, results = vector // math.gcd(x.shape[-1], vector), np.empty(len(rows), np.float32)
    for first in range(min(period, len(rows))):
        results[first::period] = work(rows[first::period], first * x.shape[-1] % vector)
    return results.reshape(x.shape[:-1])


def _floor_power_of_two(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)


class _Block(NamedTuple):
    """The threads that share one row of a sum."""

    height: int
    width: int

    @classmethod
    def of(cls, rows: int, length: int, item_bytes: int) -> "_Block":
        loads = length // (_VECTOR_BYTES // item_bytes) if length >= _SHORTEST_IN_VECTORS else length
        widest = _floor_power_of_two(loads)
        height = min(_floor_power_of_two(rows), _SUM_THREADS // min(widest, _WARP))
        width = min(widest, _SUM_THREADS // height)
        return cls(height if ceiling(length, width) >= min(16 * height, _MOST_FOR_A_THREAD) else 1, width)


def row_sums(machine: Machine, x: Array) -> Array:
    block, zero = _Block.of(math.prod(x.shape[:-1]), x.shape[-1], x.itemsize), scalar(0, F32)
    threads, vector = math.prod(block), _VECTOR_BYTES // x.itemsize

    def combined(accumulators: Array) -> Array:
        """From [a thread's accumulators, ..., threads]."""
        own = machine.fold(plus, zero, accumulators)
        return _across(machine, _across(machine, own.reshape(*own.shape[:-1], *block)))

    def in_vectors(rows: Array, shift: int) -> Array:
        """Elements before the first whole vector, and after the last, go one to a thread."""
        head = -shift % vector
        tail = head + (rows.shape[-1] - head) // vector * vector
        first, last = np.zeros((2, len(rows), threads, vector), np.float32)
        first[:, shift : shift + head, 0], last[:, : rows.shape[-1] - tail, 0] = rows[:, :head], rows[:, tail:]
        body = machine.fold(plus, first, _in_rounds(rows[:, head:tail], threads, vector))
        return combined(np.moveaxis(machine.apply(plus, F32, body, last), -1, 0))

    x = machine.convert(x, F32)
    if x.shape[-1] >= _SHORTEST_IN_VECTORS:
        return _by_alignment(x, vector, in_vectors)
    return combined(np.moveaxis(machine.fold(plus, zero, _in_rounds(x, 4, threads)), -2, 0))


def _scaled_by_share(sums: Value, rows: Value, elements: Value) -> Value:
    return times(sums, rows / elements)


def means(machine: Machine, sums: Array, elements: int) -> Array:
    return machine.apply(_scaled_by_share, F32, sums, scalar(sums.size, F32), scalar(elements, F32))


def softmax_totals(machine: Machine, parts: Array, item_bytes: int) -> Array:
    """The sums of the exponentials, with their axis kept."""
    length, vector, threads = parts.shape[-1], _VECTOR_BYTES // item_bytes, _SOFTMAX_THREADS
    if length <= _LONGEST_FOR_A_WARP:
        return total(machine, F32, Order(), itself, parts)

    def in_a_block(rows: Array, shift: int) -> Array:
        head = threads - shift if shift else 0
        is_shared = length % vector == 0 and length < _SOFTMAX_SHARED_BYTES // item_bytes
        tail = length if is_shared else length - (length - head) % (threads * vector)
        sums = np.zeros((len(rows), threads), np.float32)
        sums[:, threads - head :] = rows[:, :head]
        for one_round in _in_rounds(rows[:, head:tail], threads, vector):
            sums = machine.fold(plus, sums, np.moveaxis(one_round, -1, 0))
        return by_warps(machine.fold(plus, sums, _in_rounds(rows[:, tail:], threads)))

    def by_warps(sums: Array) -> Array:
        return _across(machine, _across(machine, sums.reshape(*sums.shape[:-1], threads // _WARP, _WARP)))

    if length <= _MOST_IN_REGISTERS * threads:
        return by_warps(machine.fold(plus, scalar(0, F32), _in_rounds(parts, threads)))[..., None]
    return _by_alignment(parts, vector, in_a_block)[..., None]


def _next_mean(mean: Value, x: Value, count: Value) -> Value:
    """A count of 0 marks padding."""
    return (count > 0).select((x - mean).fma(1 / count, mean), mean)


def _next_squares(squares: Value, x: Value, before: Value, after: Value, count: Value) -> Value:
    return (count > 0).select((x - before).fma(x - after, squares), squares)


def _plus_square(squares: Value, x: Value) -> Value:
    return x.fma(x, squares)


def _joint_mean(own: Value, other: Value, own_count: Value, other_count: Value) -> Value:
    share = 1 / (own_count + other_count)
    return (own_count > 0).select(other.fma(other_count * share, own * (own_count * share)), 0)


def _joint_squares(own: Value, other: Value, own_mean: Value, other_mean: Value, *counts: Value) -> Value:
    own_count, other_count = counts
    gap, share = own_mean - other_mean, 1 / (own_count + other_count)
    return (own_count > 0).select((gap * gap * other_count).fma(own_count * share, own + other), 0)


def _inverse_deviation(squares: Value, count: Value, eps: Value) -> Value:
    return approximations.rsqrt(squares / count + eps, False)


def normalised(x: Value, centre: Value, factor: Value, weight: Value, bias: Value) -> Value:
    return weight.fma(factor * (x - centre), bias)


def _by_thread(rows: Array) -> Array:
    """[steps, ..., warps, lanes]: each thread's elements in the order in which it takes them."""
    rounds = np.moveaxis(_in_rounds(rows, _NORM_THREADS // _WARP, _WARP, _NORM_VECTOR), -1, 1)
    return rounds.reshape(len(rounds) * _NORM_VECTOR, *rounds.shape[2:])


def statistics(machine: Machine, rows: Array, eps: Array, *, centred: bool) -> tuple[Array, Array]:
    """Each row's mean, and the reciprocal of its deviation. Their axis is kept."""
    x, zero = _by_thread(rows), scalar(0, F32)
    if centred:
        centre, squares = _welford(machine, x, _by_thread(np.ones(rows.shape[-1], np.float32)))
    else:
        centre, squares = zero, _across(machine, _across(machine, machine.fold(_plus_square, zero, x)))[..., None]
    return centre, machine.apply(_inverse_deviation, F32, squares, scalar(rows.shape[-1], F32), eps)


def _welford(machine: Machine, x: Array, is_real: Array) -> tuple[Array, Array]:
    """Each row's mean, and its sum of squared deviations."""
    zero, count = scalar(0, F32), is_real.sum(0)
    steps = (is_real.cumsum(0) * is_real).reshape(len(x), *[1] * (x.ndim - 3), *x.shape[-2:])
    counts = np.broadcast_to(steps, x.shape)
    after = machine.fold(_next_mean, zero, x, counts, keep_every_step=True)
    history = np.concatenate([np.zeros((1, *x.shape[1:]), np.float32), after])
    mean, squares = history[-1], machine.fold(_next_squares, zero, x, history[:-1], after, counts)
    for _ in range(2):  # The lanes of each warp, and then the warps.
        while half := mean.shape[-1] // 2:
            own, other = np.s_[..., :half], np.s_[..., half:]
            terms = mean[own], mean[other], count[own], count[other]
            squares = machine.apply(_joint_squares, F32, squares[own], squares[other], *terms)
            mean, count = machine.apply(_joint_mean, F32, *terms), count[own] + count[other]
        mean, squares, count = mean[..., 0], squares[..., 0], count[..., 0]
    return mean[..., None], squares[..., None]
