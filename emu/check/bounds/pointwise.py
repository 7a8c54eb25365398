"""Ops that have no sum: they carry their operands' intervals along."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emu.check.bounds.context import Context
from emu.check.bounds.intervals import Ball, Interval, choose
from emu.check.pair import as_float64
from emu.dtypes.cast import cast, converted
from emu.dtypes.formats import F32, F64, Array, CastMode, Format, format_of
from emu.isa.tuned import TunedMachine
from emu.kernels.natures import Approximated, Layout, Monotonic
from emu.kernels.ops.functions import ACTIVATION_NATURES, ACTIVATIONS

FUNCTION_ULPS = 2  # What a device's exp and its kin may err by.
_ULPS_OF_SCALING = 1.173  # For each unit of |x|, as CUDA documents for `__expf`.
_MOST_ULPS = 1000  # exp overflows or vanishes before |x| reaches this.


def unrounded(context: Context) -> Interval:
    """The model's own result: for an op with one right result, a sum of integers, or a sum of nothing."""
    context.require_exact()
    return Interval.exactly(context.model(context.ends(0))[0])


def _on_each_end(context: Context, operands: tuple[str, ...]) -> Interval:
    """For an op whose result never falls as these operands rise."""
    context.require_exact(but=operands)
    [low], [high] = context.model(context.ends(0)), context.model(context.ends(1))
    return Interval(low, high)


def moved(context: Context) -> Interval:
    return _on_each_end(context, context.nature_as(Layout).moved)


def extreme(context: Context) -> Interval:
    return _on_each_end(context, ("x",))


def rounded(context: Context) -> Interval:
    options = context.options
    if options["rounding"] == "stochastic" or context.result.kind == "bool":
        return _of_uncertain_corners(context)
    mode = CastMode(options["rounding"], options["saturate"], options["flush_subnormals"])
    return Interval.cast(context.args["x"], options["dtype"], mode)


def monotonic(context: Context) -> Interval:
    nature = context.nature_as(Monotonic)
    if nature.only_in:
        context.require_exact(but=nature.only_in)
    if nature.wraps and not context.result.is_float:
        context.require_exact()
    results = _of_uncertain_corners(context)
    if nature.divisor and nature.divisor in context.uncertain():
        low, high = map(as_float64, context.args[nature.divisor])
        results = results.freed(np.broadcast_to((low <= 0) & (high >= 0), results.low.shape))
    return results


def _of_uncertain_corners(context: Context) -> Interval:
    uncertain = context.uncertain()

    def evaluate(*corner: Array) -> Array:
        return context.model(context.ends(0) | dict(zip(uncertain, corner, strict=True)))[0]

    return _over_corners(evaluate, [context.args[key] for key in uncertain], 0.0)


def function(context: Context, shape: tuple[int, ...]) -> Interval:
    nature = context.nature_as(Approximated)
    first, *others = context.args
    is_carried = nature.turning_point is not None or nature.steepest is not None
    context.require_exact(but=(first,) if is_carried else ())
    exact = {key: converted(context.args[key].low, F64) for key in others}
    y = _approximated(nature, lambda x: context.model({first: x} | exact)[0], context.args[first], context.result)
    if nature.steepest is None:
        return y
    is_vague = np.broadcast_to(context.args[first].ball().radius * nature.steepest > 1, shape)
    if is_vague.any():
        context.note_width("result")
    return y.freed(is_vague) if context.is_narrow else y


def activation(name: str, x: Interval) -> Interval:
    def evaluate(values: Array) -> Array:
        return TunedMachine().apply(ACTIVATIONS[name], format_of(values.dtype), values)

    nature = ACTIVATION_NATURES[name]
    if isinstance(nature, Approximated):
        return _approximated(nature, evaluate, x, x.form)
    return _over_corners(evaluate, [x], 0.0)


def _approximated(nature: Approximated, evaluate: Callable[[Array], Array], x: Interval, result: Format) -> Interval:
    """The true values, which `evaluate` gives in float64, widened by what a device may err by in its working type."""
    working = F64 if result == F64 else F32
    wide = Interval(converted(x.low, F64), converted(x.high, F64))
    argument = wide.ball()
    if nature.turning_point is not None:
        true = _over_corners(evaluate, [wide], nature.turning_point).ball()
    elif nature.steepest is not None:
        true = Ball(evaluate(argument.centre), argument.radius * nature.steepest)
    else:
        true = Ball(evaluate(wide.low), np.zeros(()))

    size_of_x = np.nan_to_num(argument.magnitude, posinf=0)
    ulps: Array | int = 2 * FUNCTION_ULPS if working == F64 else FUNCTION_ULPS  # In float64 our own value errs too.
    if nature.scales_argument:
        ulps = np.minimum(ulps + _ULPS_OF_SCALING * size_of_x, _MOST_ULPS)
    ulp = 2 * working.unit_roundoff * np.maximum(true.magnitude, nature.cancellation * size_of_x)
    flushed = 2.0**working.lowest_exponent  # A device may flush a subnormal result.
    allowed = true.widened(ulps * ulp + flushed)

    radius = np.nan_to_num(allowed.radius, posinf=0)
    low, high = (converted(np.asarray(end), working) for end in (allowed.centre - radius, allowed.centre + radius))
    return Interval(low, high).freed(~np.isfinite(allowed.radius)).cast(result)


def _over_corners(evaluate: Callable[..., Array], operands: Sequence[Interval], turning_point: float) -> Interval:
    """The range of a function that is monotonic in each operand on either side of the turning point."""
    corners = itertools.product(*(_points(x, turning_point) for x in operands))
    return hull([evaluate(*corner) for corner in corners], operands)


def hull(results: Sequence[Array], sources: Sequence[Interval]) -> Interval:
    """The least interval that holds all these results. It is free wherever one of their sources is."""
    form = format_of(results[0].dtype)
    low = high = results[0]
    for result in results[1:]:
        low = choose(form.ordinals(low) < form.ordinals(result), low, result)
        high = choose(form.ordinals(high) > form.ordinals(result), high, result)
    free: Any = functools.reduce(operator.or_, [x.is_free for x in sources], np.False_)
    if form.is_float:  # NaN at some corners and numbers at others could be anything.
        nans = sum(form.is_nan(result).astype(int) for result in results)
        free = free | ((nans > 0) & (nans < len(results)))
    return Interval(low, high).freed(np.broadcast_to(free, results[0].shape))


def _points(x: Interval, turning_point: float) -> list[Array]:
    """Its ends, and the turning point for the elements that span it."""
    low = choose(x.is_free, x.high, x.low)
    spans = (as_float64(low) < turning_point) & (turning_point < as_float64(x.high))
    if not spans.any():
        return [low, x.high]
    return [low, x.high, choose(spans, cast(np.array(turning_point), x.form), low)]
