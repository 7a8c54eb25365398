"""Bounds on matrix products."""

import functools

import numpy as np

from emu.check.bounds import pointwise
from emu.check.bounds.accumulation import Side, dot
from emu.check.bounds.context import Context
from emu.check.bounds.intervals import Ball, Interval, least_step
from emu.check.chains import Chain, chains_of, operand_values
from emu.check.pair import as_float64
from emu.dtypes.cast import converted
from emu.dtypes.formats import F32, SATURATING, Array, Format
from emu.kernels.natures import MatrixProduct
from emu.kernels.ops.scaled_matmul import by_rows, without_blocks
from emu.kernels.schedule import result_format


def side(x: Interval, form: Format, scales: Array | None = None) -> Side:
    low, least = operand_values(x.low, form, scales)
    if x.is_exact:
        return Side(Ball(low, np.zeros(())), least)
    high, other_least = operand_values(x.high, form, scales)
    return Side(Ball.between(low, high), np.maximum(least, other_least))


def _sums(context: Context) -> list[Ball]:
    """One for each group of scales."""
    lows = chains_of(context.node, context.ends(0), context.target)
    highs = chains_of(context.node, context.ends(1), context.target) if context.uncertain() else lows
    return [_sum(context, low, high) for low, high in zip(lows, highs, strict=True)]


def _sum(context: Context, low: Chain, high: Chain) -> Ball:
    unit, split = low.product.unit, context.options["split_k"]
    a_scales, b_scales = low.element_scales()  # They are exact.
    a = side(Interval(low.a, high.a), low.product.a, a_scales)
    b = side(Interval(low.b, high.b), low.product.b, b_scales)
    c = None if low.c is None or high.c is None else Interval(low.c, high.c).ball()
    form = result_format(unit.accumulate, context.options["promote_every"], split)
    total = dot(unit, form, a, b, c, split)
    return context.held_to(total.typical_term, "product", total.ball, form)


def _integers(context: Context, chain: Chain) -> Interval:
    """A wrapping sum is the same in any order. One that may saturate can be anything."""
    context.require_exact()
    [exact], unit = context.model(context.ends(0)), chain.product.unit
    limit = min((form.largest for form in context.options["split_k"].narrow_types), default=np.inf)
    a, b = abs(as_float64(chain.a)), abs(as_float64(chain.b))
    reach = a @ b + (0 if chain.c is None else abs(as_float64(chain.c)))
    may_clamp = (reach > limit) | unit.may_clamp(a, b, reach)
    if may_clamp.any():
        context.notes.append(f"{context.node} may saturate, and then has no bound")
    if context.is_narrow:
        return Interval.exactly(exact)
    return Interval.exactly(exact).freed(_shaped(context, may_clamp, exact.shape))


def _shaped(context: Context, x: Array, shape: tuple[int, ...]) -> Array:
    return (x.mT if context.nature_as(MatrixProduct).windowed else x).reshape(shape)


def matmul(context: Context, shape: tuple[int, ...]) -> Interval:
    if not context.result.is_float:
        chains = chains_of(context.node, context.ends(0), context.target)
        return _integers(context, chains[0]) if chains else pointwise.unrounded(context)
    sums = _sums(context)
    if not sums:
        return pointwise.unrounded(context)
    return Interval(*(_shaped(context, end, shape) for end in sums[0].interval(context.result)))


def _scaled_total(terms: list[tuple[Ball, Array, Array]]) -> Ball:
    """Sums, each with two scales that apply in either order, and that are then added in any order, in float32."""
    scaled, sizes = [], np.zeros(())
    for total, *scales in terms:
        first, second = (Ball(as_float64(scale), np.zeros(())) for scale in scales)
        factors = [np.maximum(np.nan_to_num(ball.magnitude, posinf=0), 1) for ball in (total, first, second)]
        on_the_way = least_step(F32) * sum(factors)  # A product of two of them may underflow.
        term = total.times(first).times(second).rounded(F32, 2).widened(on_the_way)
        may_vanish = np.isinf(total.centre) & (abs(first.centre * second.centre) < least_step(F32))
        scaled.append(term.freed(may_vanish | (factors[0] * factors[1] * factors[2] > F32.largest)))
        sizes = sizes + np.nan_to_num(term.magnitude, posinf=0)
    growth = np.expm1((len(terms) - 1) * F32.unit_roundoff)
    return functools.reduce(Ball.plus, scaled).widened(growth * sizes).freed(sizes * (1 + growth) > F32.largest)


def scaled_matmul(context: Context, shape: tuple[int, ...]) -> Interval:
    context.require_exact(but=("a", "b"))
    if not (sums := _sums(context)):
        return pointwise.unrounded(context)
    args, total = context.ends(0), sums[0]
    if not context.node.op.requests(context.node.op.types_of(args), context.options)[0].scaling:
        rows = without_blocks(by_rows(args["scale_a"], not context.options["transpose_a"]), shape[-2])
        columns = without_blocks(by_rows(args["scale_b"], context.options["transpose_b"]), shape[-1])
        total = _scaled_total(
            [
                (part, rows[..., at % rows.shape[-1], None], columns[..., at % columns.shape[-1], None].mT)
                for at, part in enumerate(sums)
            ]
        )
    if context.result.bits > 8:
        return total.interval(F32).cast(context.result)
    if "scale_out" in args:
        total = total.times(Interval.exactly(converted(args["scale_out"].reshape(()), F32)).ball()).rounded(F32)
    return total.interval(F32).cast(context.result, SATURATING)


def dequant_matmul(context: Context, shape: tuple[int, ...]) -> Interval:
    context.require_exact(but=("x", "bias"))
    if not (sums := _sums(context)):
        return pointwise.unrounded(context)
    total, options = sums[0], context.options
    if options["scale_at"] == "output":
        scale = context.args["scale"].low
        scale = scale.reshape(1, 1) if scale.size == 1 else np.atleast_2d(scale.T if options["transpose_b"] else scale)
        total = _scaled_total([(part, own, np.ones(())) for part, own in zip(sums, scale, strict=True)])
    total = Ball(*(np.broadcast_to(x, total.centre.shape).reshape(shape) for x in total))
    if "bias" in context.args:
        total = total.plus(context.args["bias"].cast(F32).ball()).rounded(F32)
    y = total.interval(F32)
    return (pointwise.activation(options["activation"], y) if options["activation"] else y).cast(context.result)
