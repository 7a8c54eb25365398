"""Attention in tiles. By default it has our own exp and order, and with a `style` those of FlashAttention."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from emu.dtypes.formats import F32, SATURATING, Array, DType, Format, format_of
from emu.errors import InputError
from emu.isa.formulas import Value, times
from emu.isa.machine import Machine
from emu.isa.selection import Product
from emu.kernels import flash, schedule
from emu.kernels.defining import op
from emu.kernels.example import Example
from emu.kernels.natures import Attention
from emu.kernels.op import Count, Real, Request, scalar
from emu.kernels.ops import softmax
from emu.kernels.ops.products import InputPrecision, Instruction, check_precision, request
from emu.kernels.ops.softmax import MaskedRow, exp_below, working_format
from emu.kernels.reducing import ORDERS, LaneCount, Order, OrderName, itself, total
from emu.kernels.types import TensorType, broadcast, check_broadcasts_to, check_kind, common_format, differ

_SCORES_PER_TASK = 1 << 19
_PROMOTIONS = (None, 16, 32, 64, 128)


def _attention_type(
    q: TensorType,
    k: TensorType,
    v: TensorType,
    mask: TensorType | None,
    input_precision: str | None,
    promote_every: int | None,
    out_dtype: Format | None,
    style: str | None,
    key_tile: int | None,
    scale: float | None,
    block: int,
    order: str,
    lanes: int,
) -> TensorType:
    check_kind("q", q, "float")
    has_own_order = (block, order, lanes, promote_every) != (128, "lanes", 32, None)
    flash.check(style, key_tile, q, mask, scale, has_own_order)
    common_format(q=q, k=k, v=v)
    check_precision(q, k, input_precision)
    schedule.result_format(working_format(q), promote_every, schedule.NO_SPLIT)
    given = f"q is {q}, k is {k} and v is {v}"
    if q.rank < 2 or not q.rank == k.rank == v.rank:
        raise InputError(f"{given}, but all must be [..., heads, length, width] of one rank, or [length, width]")
    if differ(q.shape[-1], k.shape[-1]):
        raise InputError(f"{given}, but q and k must have the same width")
    if any(map(differ, k.shape[-3:-1], v.shape[-3:-1])):
        raise InputError(f"{given}, but k and v must have the same heads and length")
    heads, shared = (q.shape[-3], k.shape[-3]) if q.rank > 2 else (1, 1)
    if isinstance(heads, int) and isinstance(shared, int) and (heads % shared if shared else heads):
        raise InputError(f"{given}, but q's {heads} heads must be a multiple of k's {shared}")
    rows = (*broadcast(q=q.shape[:-3], k=k.shape[:-3], v=v.shape[:-3]), *q.shape[-3:-1])
    if mask is not None:
        check_kind("mask", mask, "bool", "float")
        check_broadcasts_to("mask", mask, (*rows, k.shape[-2]))
    return softmax.float_result(q.with_shape((*rows, v.shape[-1])), out_dtype)


def _attention_products(q: TensorType, instruction: str | None, input_precision: str | None) -> list[Request]:
    return [request(q.dtype, q.dtype, instruction, None, input_precision)]


def _kept(score: Value, keep: Value) -> Value:
    return keep.select(score, -math.inf)


def _masked_score(score: Value, scale: Value, mask: Value) -> Value:
    return score * scale + mask.to(score.type) if mask.is_float else _kept(score * scale, mask)


def _rescaled(so_far: Value, factor: Value, addend: Value) -> Value:
    return so_far * factor + addend


@dataclass(frozen=True)
class _Attention:
    """Every array has the same leading dimensions."""

    machine: Machine
    product: Product
    promote_every: int | None
    q: Array
    k: Array
    v: Array
    mask: Array | None
    scale: Array
    diagonal: int | None  # Query i sees the keys up to i + diagonal.
    block: int
    sums: Order

    def rows(self, first: int, last: int) -> tuple[Array, Array]:
        """The weighted sums of these queries, and their totals."""
        machine, form, batch = self.machine, format_of(self.scale.dtype), self.q.shape[:-2]
        greatest = np.full((*batch, last - first, 1), -math.inf, form.dtype)
        totals, weighted = np.zeros_like(greatest), np.zeros((*batch, last - first, self.v.shape[-1]), form.dtype)
        for start in range(0, self.k.shape[-2], self.block):
            seeing = first if self.diagonal is None else max(first, start - self.diagonal)
            if seeing >= last:
                break
            keys, live = slice(start, min(start + self.block, self.k.shape[-2])), np.s_[..., seeing - first :, :]
            t = self._scores(slice(seeing, last), keys)
            now = machine.apply(softmax.greater_number, form, greatest[live], softmax.row_maximum(machine, t))
            factor = machine.apply(exp_below, form, greatest[live], now)
            p = machine.apply(exp_below, form, t, now, reuse=True)
            totals[live] = machine.apply(
                _rescaled, form, totals[live], factor, total(machine, form, self.sums, itself, p)
            )
            carried = machine.apply(times, form, weighted[live], factor)
            weighted[live] = self._multiply(machine.convert(p, format_of(self.v.dtype)), self.v[..., keys, :], carried)
            greatest[live] = now
        return weighted, totals

    def _multiply(self, a: Array, b: Array, c: Array | None) -> Array:
        return schedule.multiply(self.machine, self.product, a, b, c, self.promote_every, schedule.NO_SPLIT)

    def _scores(self, queries: slice, keys: slice) -> Array:
        machine, form = self.machine, format_of(self.scale.dtype)
        t = self._multiply(self.q[..., queries, :], self.k[..., keys, :].mT, None)
        if self.mask is None:
            t = machine.apply(times, form, t, self.scale, reuse=True)
        else:
            t = machine.apply(_masked_score, form, t, self.scale, self.mask[..., queries, keys], reuse=True)
        if self.diagonal is not None and keys.stop - 1 > queries.start + self.diagonal:
            keep = np.tri(t.shape[-2], t.shape[-1], queries.start + self.diagonal - keys.start, bool)
            t = machine.apply(_kept, form, t, keep, reuse=True)
        return t


@op(
    _attention_type,
    Attention(("q", "k", "v")),
    products=_attention_products,
    example=Example("q:T:M,16 k:T:K,16 v:T:K,8", "bf16"),
    alternatives=ORDERS
    | {
        "block": softmax.BLOCKS,
        "masked_row": get_args(MaskedRow),
        "promote_every": _PROMOTIONS,
        "style": (None, *get_args(flash.Style)),
        "key_tile": flash.KEY_TILES,
    },
    library=flash.source,
)
def attention(
    machine: Machine,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    scale: Real | None = None,
    causal: Literal[False, True, "bottom_right"] = False,
    block: Count = 128,
    instruction: Instruction | None = None,
    input_precision: InputPrecision | None = None,
    promote_every: Count | None = None,
    order: OrderName = "lanes",
    lanes: LaneCount = 32,
    masked_row: MaskedRow = "zero",
    out_dtype: DType | None = None,
    style: flash.Style | None = None,
    key_tile: Count | None = None,
) -> Array:
    """softmax(q k' * scale + mask) v, for [..., heads, length, width]. `scale` defaults to 1 / sqrt(width).

    If k and v have fewer heads, each serves that many consecutive heads of q. A bool `mask` keeps where it is true, and
    a float one is added; it broadcasts to [..., heads, queries, keys]. With `causal=True` query i sees keys 0 to i, and
    with `"bottom_right"` the last query sees the last key. Each query starts from m = -inf, s = +0 and o = +0, and for
    each `block` of keys in ascending order, in float32 (or float64):

    1. t = (q k' as one chain on the target's unit) * scale, then + mask, not fused. A key that is masked out has -inf.
    2. m' is the greater of m and the greatest t; f = exp(m - m'); p = exp(t - m').
    3. s = s * f + the sum of p in `order`, not fused.
    4. o = one chain over (p rounded to v's type) v, which starts from o * f.

    `promote_every` cuts both chains as it does `matmul`'s.
    A causal query skips the blocks that lie wholly beyond it. The result is o / s, rounded to `out_dtype`, by default
    q's; an 8-bit type saturates. A query that sees no key gives zeros, or NaN with `masked_row="nan"`. A score of NaN
    or +inf gives a row of NaN. As on a device, a masked key's v is still multiplied by 0, so it must be finite.

    A `style` has [that library's steps](libraries.md#flashattention) in place of 1 to 4, and its width of tile unless
    `key_tile` gives one.
    """
    form, operand, width = working_format(q), format_of(q.dtype), q.shape[-1]
    product = machine.select(*request(operand, operand, instruction, None, input_precision))
    shape = (*np.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v))), *q.shape[-3:-1])
    queries, keys, shared = q.shape[-2], k.shape[-2], k.shape[-3] if k.ndim > 2 else 1
    batch = (*shape[:-2], shared, q.shape[-3] // max(shared, 1) if q.ndim > 2 else 1)
    q = np.broadcast_to(q, (*shape, width)).reshape(*batch, queries, width)
    k, v = (np.broadcast_to(x[..., None, :, :], (*batch, *x.shape[-2:])) for x in (k, v))
    if mask is not None:
        mask = np.broadcast_to(mask, (*shape, keys)).reshape(*batch, queries, keys)
    factor = scalar(1 / math.sqrt(max(width, 1)) if scale is None else scale, form)
    diagonal = keys - queries if causal == "bottom_right" else 0 if causal else None
    work = _Attention(machine, product, promote_every, q, k, v, mask, factor, diagonal, block, Order(order, lanes))
    result = machine.precision(out_dtype or operand)
    y = np.empty((*batch, queries, v.shape[-1]), result.dtype)
    step = max(_SCORES_PER_TASK // max(math.prod(batch) * min(block, keys), 1), 4)

    def finish(first: int) -> None:
        last = min(first + step, queries)
        if style and form == F32 and width:
            tile = key_tile or flash.key_tile_of(style, width, bool(causal))
            own_diagonal = None if diagonal is None else diagonal + first
            steps = flash.Steps(machine, product, style, tile, float(factor), masked_row == "zero")
            rows = steps.attend(q[..., first:last, :], k, v, own_diagonal)
        else:
            rows = softmax.share(machine, form, *work.rows(first, last), masked_row)
        y[..., first : first + step, :] = (
            machine.cast(rows, result, SATURATING) if result.bits <= 8 else machine.convert(rows, result)
        )

    machine.each("attention", finish, range(0, queries if y.size else 0, step))
    return y.reshape(*shape, v.shape[-1])
