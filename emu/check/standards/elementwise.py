"""Our own standards, and those of torch and MIGraphX."""

import math
import sys
from typing import Annotated

import numpy as np
import pydantic

from emu.check.pair import NAN_DISTANCE, Pair, as_float64
from emu.check.standards.base import Judgement, Standard, Tolerance, absolute_errors
from emu.errors import InputError


class Bits(Standard):
    name = "bits"
    allows_other_type = False

    def judge(self, pair: Pair) -> Judgement:
        return Judgement(not pair.differing.size, pair.differing)


class Ulp(Standard):
    name = "ulp"
    max_ulp: Annotated[int, pydantic.Field(ge=0, lt=NAN_DISTANCE)] = 1

    def judge(self, pair: Pair) -> Judgement:
        failing = pair.differing[pair.distances > np.uint64(self.max_ulp)]
        return Judgement(not failing.size, failing)


class Allclose(Standard):
    name = "allclose"
    rtol: Tolerance = 1e-5
    atol: Tolerance = 1e-8

    def judge(self, pair: Pair) -> Judgement:
        errors = absolute_errors(pair)
        with np.errstate(all="ignore"):
            allowed = self.atol + self.rtol * np.nan_to_num(abs(pair.values[1]), posinf=0)
            failing = np.flatnonzero((errors > allowed) | np.isinf(errors))
            badness = errors[failing] / allowed[failing]
        return Judgement(not failing.size, failing, badness, {"max_abs_error": float(errors.max(initial=0))})


class Bound(Standard):
    name = "bound"
    allows_other_type = False
    needs_bounds = True

    def judge(self, pair: Pair) -> Judgement:
        if pair.bounds is None:
            raise InputError("the standard bound is derived from the inputs, so only verify and suite offer it")
        form, (actual, low, high) = pair.form, (x.reshape(-1) for x in (pair.actual, *pair.bounds))
        values, lows, highs = (as_float64(x) if form.is_float else x for x in (actual, low, high))
        with np.errstate(all="ignore"):
            inside = (lows <= values) & (values <= highs)
            if form.is_float:
                inside |= np.isnan(lows) & (np.isnan(values) | ~np.isnan(highs))
            values, lows, highs = map(as_float64, (actual, low, high))
            used = abs(values - (lows / 2 + highs / 2)) / (highs / 2 - lows / 2)
        metrics = {"most_of_bound_used": float(used[np.isfinite(used)].max(initial=0))}
        return Judgement(bool(inside.all()), np.flatnonzero(~inside), np.nan_to_num(used[~inside], nan=np.inf), metrics)


class Rms(Standard):
    """MIGraphX's."""

    name = "rms"
    rms_tol: Tolerance | None = None

    def judge(self, pair: Pair) -> Judgement:
        errors, bits = absolute_errors(pair), pair.form.bits if pair.form.is_float else 32
        limit = {4: 0.8, 16: 8e-2}.get(bits, 1e-3) if self.rms_tol is None else self.rms_tol
        largest = max(float(abs(x[np.isfinite(x)]).max(initial=sys.float_info.min)) for x in pair.values)
        with np.errstate(all="ignore"):
            shares = errors / largest
            rms = math.sqrt(float(np.square(shares).sum()) / max(errors.size, 1))
        failing = np.flatnonzero((shares > limit) & (rms > limit))
        return Judgement(rms <= limit, failing, errors[failing], {"rms": rms, "rms_tol": limit})
