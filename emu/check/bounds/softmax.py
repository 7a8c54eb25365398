"""Bounds on softmax and attention."""

import math

import numpy as np

from emu.check.bounds import pointwise
from emu.check.bounds.accumulation import Side, dot, rates_of
from emu.check.bounds.context import Context
from emu.check.bounds.intervals import Ball, Interval, choose, least_step
from emu.check.bounds.products import side
from emu.dtypes.formats import NEAREST, SATURATING, TF32, Array, Format
from emu.isa.selection import Product, select
from emu.kernels.op import scalar
from emu.kernels.ops.softmax import working_format

_QUERIES_AT_ONCE = 256
_LEAST_SHARE = 2.0**-14  # It leaves a device's exp room for its own error.


def _scaled(x: Ball, scale: float, form: Format) -> Ball:
    """A device may fold log2(e) into the scale, which costs three roundings."""
    return x.times(Interval.exactly(scalar(scale, form)).ball()).rounded(form, 3)


def _weights(t: Ball, form: Format, narrow: Format | None) -> tuple[Ball, Array]:
    """The softmax of the last axis; and the rows that have no finite result, which are the same in any order."""
    count, u = t.centre.shape[-1], form.unit_roundoff
    greatest, is_free = t.centre.max(-1, keepdims=True), ~np.isfinite(t.radius).all(-1, keepdims=True)
    is_odd, is_live = ~np.isfinite(greatest), t.centre > -np.inf
    distance = np.where(is_live & ~is_odd, greatest - t.centre, 0)
    narrow_u, function_error = narrow.unit_roundoff if narrow else 0, 2 * pointwise.FUNCTION_ULPS * u
    radius = np.where(is_live & ~is_free, t.radius, 0)
    reach = distance + radius + radius.max(-1, keepdims=True)
    slip = radius + (4 * u + narrow_u) * reach + 1.01 * (function_error + narrow_u)
    tiny = max(2.0**form.lowest_exponent, least_step(narrow) if narrow else 0)
    low, high = (np.where(is_live, np.exp(way * slip - distance), 0) for way in (-1, 1))
    # Each element may cost the total an addition, and an online rescaling.
    growth = np.exp(1.01 * (count * (function_error + 2 * u) + 3 * u + narrow_u + 2 * count * tiny))
    ends = (
        np.maximum(np.nan_to_num(low / high.sum(-1, keepdims=True)) / growth - 2 * tiny, 0),
        np.minimum(np.nan_to_num(high / low.sum(-1, keepdims=True), nan=1), 1) * growth + 2 * tiny,
    )
    may_overflow = bool(narrow and count * growth > narrow.largest)
    weights = Ball.between(*(np.where(is_live, end, 0) for end in ends))
    return weights.freed(np.asarray(is_free | may_overflow)), is_odd & ~is_free


def _true_weights(t: Array) -> Array:
    """The softmax of the last axis, with zeros for a row that has none."""
    exponentials = np.exp(t - t.max(-1, keepdims=True))
    return np.asarray(np.nan_to_num(exponentials / exponentials.sum(-1, keepdims=True), posinf=0))


def _held_weights(context: Context, t: Ball, weights: Ball, form: Format) -> Ball:
    """A typical term lost from the total changes each weight by a share of itself."""
    true = _true_weights(t.centre)
    share = max(1 / t.centre.shape[-1], _LEAST_SHARE)
    return _held_about(context, true, true * share + 2.0 ** (form.lowest_exponent + 2), weights, form)


def _held_about(context: Context, true: Array, typical_term: Array, ball: Ball, form: Format) -> Ball:
    """`held_to`, for a ball whose centre may be far from the true value."""
    around = Ball(true, ball.radius + abs(ball.centre - true))
    held = context.held_to(typical_term, "weight's share", around, form)
    is_held = held.radius < around.radius
    return Ball(np.where(is_held, true, ball.centre), np.where(is_held, held.radius, ball.radius))


def _with_odd_rows(context: Context, interval: Interval, is_odd: Array) -> Interval:
    if not is_odd.any():
        return interval
    [model] = context.model(context.ends(1))
    return Interval(*(choose(is_odd, model, end) for end in interval))


def softmax(context: Context, shape: tuple[int, ...]) -> Interval:
    if not context.args["x"].low.size:
        return pointwise.unrounded(context)
    options, form = context.options, working_format(context.args["x"].low)
    x = Interval(*(np.moveaxis(end, options["axis"], -1) for end in context.args["x"])).ball()
    narrow = None if options["intermediate"] == form else options["intermediate"]
    t = _scaled(x, options["scale"], form)
    weights, is_odd = _weights(t, form, narrow)
    weights = _held_weights(context, t, weights, form)
    interval = weights.interval(form).cast(context.result)
    moved = Interval(*(np.moveaxis(end, -1, options["axis"]) for end in interval))
    return _with_odd_rows(context, moved, np.moveaxis(is_odd, -1, options["axis"]))


def attention(context: Context, shape: tuple[int, ...]) -> Interval:
    args, options = context.args, context.options
    if not all(args[name].low.size for name in "qkv"):
        return pointwise.unrounded(context)
    context.require_exact(but=("q", "k", "v"))
    [request] = context.node.op.requests(context.node.op.types_of(context.ends(0)), options)
    product, form = select(context.target, *request), working_format(args["q"].low)
    (queries, width), keys = args["q"].low.shape[-2:], args["k"].low.shape[-2]
    scale = 1 / math.sqrt(width) if options["scale"] is None else options["scale"]
    diagonal = keys - queries if options["causal"] == "bottom_right" else 0 if options["causal"] else keys
    centre, radius, is_odd = np.empty(shape), np.empty(shape), np.empty(shape, bool)

    def matrix(name: str, head: tuple[int, ...], rows: slice, transposed: bool = False) -> Side:
        def of(x: Array) -> Array:
            own = head[:-1] + tuple(at * x.shape[-3] // shape[-3] for at in head[-1:])
            part: Array = np.broadcast_to(x, (*shape[:-3], *x.shape[-3:]))[own][rows]
            return part.T if transposed else part

        return side(
            Interval.exactly(of(args[name].low)) if args[name].is_exact else Interval(*map(of, args[name])), product.a
        )

    for head in np.ndindex(shape[:-2]):
        k, v = matrix("k", head, slice(None), transposed=True), matrix("v", head, slice(None))
        for first in range(0, queries, _QUERIES_AT_ONCE):
            rows = slice(first, first + _QUERIES_AT_ONCE)
            scores = dot(product.unit, form, matrix("q", head, rows), k, None)
            t, keep = _scaled(scores.ball, scale, form), np.tri(len(scores.ball.centre), keys, first + diagonal, bool)
            if "mask" in args:
                mask = np.broadcast_to(args["mask"].low, (*shape[:-1], keys))[head][rows]
                if mask.dtype == bool:
                    keep = keep & mask
                else:
                    t = t.plus(Interval.exactly(mask).cast(form).ball()).rounded(form)
            t = Ball(np.where(keep, t.centre, -np.inf), np.where(keep, t.radius, 0))
            weights, odd = _weights(t, form, None)
            true, values = _true_weights(t.centre), np.nan_to_num(v.values.centre, posinf=0, neginf=0)
            typical_term = true**2 @ abs(values)  # Heavy keys count for more, and masked ones for nothing.
            weighted = _weighted(product, form, weights, v)
            centre[head][rows], radius[head][rows] = _held_about(context, true @ values, typical_term, weighted, form)
            is_odd[head][rows] = odd & np.isfinite(v.values.magnitude).all(0)
    interval = (
        Ball(centre, radius).interval(form).cast(context.result, SATURATING if context.result.bits <= 8 else NEAREST)
    )
    return _with_odd_rows(context, interval, is_odd)


def _weighted(product: Product, form: Format, weights: Ball, v: Side) -> Ball:
    """The chain is rescaled as it goes, so its errors are bounded relative to its terms, and not by a binade."""
    narrow, rates, count = product.a, rates_of(product.unit, form), weights.centre.shape[-1]
    flushes, least = product.unit.reading.may_flush, 2.0**narrow.lowest_exponent
    is_free = ~np.isfinite(weights.magnitude).all(-1, keepdims=True) | ~np.isfinite(v.values.magnitude).all(0)
    p, values = (Ball(*(np.nan_to_num(x, posinf=0, neginf=0) for x in ball)) for ball in (weights, v.values))
    is_live = p.magnitude > 0
    rounding = narrow.unit_roundoff * (1 + (narrow is TF32)) * p.magnitude + (least if flushes else least_step(narrow))
    p = p.widened(rounding * is_live)
    values = values.widened(np.where(flushes & (values.magnitude - 2 * values.radius < least), values.magnitude, 0))
    magnitudes = p.magnitude @ values.magnitude
    raised = max(least, 2.0 ** product.unit.reading.lowest_exponent(narrow)) if product.unit.alignment_bits else 0.0
    aligned = (p.magnitude + raised * is_live) @ np.maximum(values.magnitude, raised)
    rate = count * (rates.product + rates.block + rates.addition + form.unit_roundoff + 2.0**-51)
    error = np.expm1(rate) * (aligned + 2.0**rates.lowest_exponent)
    total = Ball(p.centre @ values.centre, np.maximum(magnitudes - abs(p.centre) @ abs(values.centre), 0) + error)
    return total.rounded(form, 2).freed(is_free | (values.magnitude.sum(0) * np.exp(rate) * 2 > form.largest))
