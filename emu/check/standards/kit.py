"""The standards of Huawei's ops-test-kit, with its limits."""

import math
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pydantic

from emu.check.pair import Pair, as_float64
from emu.check.standards.base import Judgement, Standard, Tolerance, absolute_errors
from emu.dtypes.formats import E2M1, E8M0, Array, Format
from emu.dtypes.tensors import shape_text
from emu.errors import InputError

Share = Annotated[Tolerance, pydantic.Field(le=1)]


class _Limits(NamedTuple):
    rtol: float
    atol: float
    cap: float
    threshold: float


_LIMITS = {
    "f32": _Limits(2**-10, 2**-16, 0.01, 2**-13),
    "f16": _Limits(2**-9, 2**-9, 0.1, 2**-10),
    "bf16": _Limits(2**-6, 2**-6, 1, 2**-7),
    "e4m3": _Limits(2**-2, 2**-4, 4, 2**-3),
    "e5m2": _Limits(2**-1, 2**-3, 8, 2**-2),
}
_SMALL_VALUE_AND_ATOL = {"f32": (2**-14, 2**-30), "f16": (2**-11, 2**-16), "bf16": (2**-8, 2**-16)}
_RATIO_LIMITS = {"L0": (10, 2, 2), "L1": (5, 1.5, 1.5), "L2": (2, 1.2, 1.2)}


def _limits(form: Format) -> _Limits:
    return _LIMITS.get(form.name, _LIMITS["f32"])


def _given_or(given: float | None, default: float) -> float:
    return default if given is None else given


def _magnitudes(pair: Pair) -> Array:
    return np.asarray(np.nan_to_num(abs(pair.values[1]), posinf=0))


def _relative(errors: Array, magnitudes: Array) -> Array:
    return np.asarray(errors / (magnitudes + 1e-7))


def _mean(values: Array) -> float:
    return float(values.sum()) / max(values.size, 1)


def _within_share(outside: Array, ptol: float, badness: Array, fatal: Array | None = None) -> Judgement:
    share, failing = _mean(outside), np.flatnonzero(outside if fatal is None else outside | fatal)
    passed = share <= ptol and (fatal is None or not fatal.any())
    return Judgement(passed, failing, badness[failing], {"share_outside": share})


class _ForFloats(Standard):
    """Integers, bool, e2m1 and e8m0 must be equal."""

    def judge(self, pair: Pair) -> Judgement:
        if not pair.form.is_float or pair.form in (E2M1, E8M0):
            return Judgement(not pair.differing.size, pair.differing)
        with np.errstate(all="ignore"):
            return self.judge_floats(pair, absolute_errors(pair))

    def judge_floats(self, pair: Pair, errors: Array) -> Judgement:
        raise NotImplementedError


class MixTolerance(_ForFloats):
    name = "mix_tolerance"
    rtol: Tolerance | None = None
    atol: Tolerance | None = None
    cap: Tolerance | None = None
    ptol: Share | None = None

    def judge_floats(self, pair: Pair, errors: Array) -> Judgement:
        usual = _limits(pair.form)
        allowed = _given_or(self.atol, usual.atol) + _given_or(self.rtol, usual.rtol) * _magnitudes(pair)
        over_the_cap = np.zeros(errors.size, bool)  # A wider golden, correctly rounded, is never over it.
        over_the_cap[pair.differing] = errors[pair.differing] > _given_or(self.cap, usual.cap)
        found = _within_share(errors > allowed, _given_or(self.ptol, 0.01), errors, over_the_cap)
        return found._replace(metrics={**found.metrics, "max_abs_error": float(errors.max(initial=0))})


class StatRelErr(_ForFloats):
    name = "stat_rel_err"
    threshold: Tolerance | None = None

    def judge_floats(self, pair: Pair, errors: Array) -> Judgement:
        limit = _given_or(self.threshold, _limits(pair.form).threshold)
        relative = _relative(errors, _magnitudes(pair))
        mean, greatest = _mean(relative), float(relative.max(initial=0))
        failing = np.flatnonzero(relative >= (10 * limit if greatest >= 10 * limit or mean < limit else limit))
        metrics = {"mean_rel_error": mean, "max_rel_error": greatest}
        return Judgement(mean < limit and greatest < 10 * limit, failing, relative[failing], metrics)


class Close(_ForFloats):
    name = "close"
    rtol: Tolerance | None = None
    atol: Tolerance | None = None
    ptol: Share | None = None

    def judge_floats(self, pair: Pair, errors: Array) -> Judgement:
        usual = 1e-3 if pair.form.bits == 16 else 1e-4
        allowed = _given_or(self.atol, 1e-8) + _given_or(self.rtol, usual) * _magnitudes(pair)
        return _within_share(errors > allowed, _given_or(self.ptol, usual), errors / allowed)


class Cosine(_ForFloats):
    name = "cosine"
    rtol: Tolerance = 0.01

    def judge_floats(self, pair: Pair, errors: Array) -> Judgement:
        finite = np.isfinite(pair.values[0]) & np.isfinite(pair.values[1])
        first, second = (x[finite] / (abs(x[finite]).max(initial=0) or 1) for x in pair.values)
        lengths = math.sqrt(float((first * first).sum()) * float((second * second).sum()))
        cosine = float((first * second).sum()) / lengths if lengths else float(not errors[finite].any())
        is_near = 1 - cosine <= self.rtol
        failing = np.flatnonzero(errors > 0 if not is_near else ~finite & (errors > 0))
        return Judgement(is_near and not failing.size, failing, errors[failing], {"cosine": cosine})


class Requant(Standard):
    name = "requant"
    ptol: Share = 0.001

    def judge(self, pair: Pair) -> Judgement:
        if pair.form.bits != 8:
            raise InputError(f"requant compares 8-bit codes, but these are {pair.form}. Use the standard ulp")
        first, second = (x[pair.differing].view(np.int8).astype(np.int16) for x in pair.narrowed)
        steps = np.zeros(pair.actual.size, np.int16)
        steps[pair.differing] = abs(first - second)
        return _within_share(steps > 1, self.ptol, steps)


class Quant(Standard):
    name = "quant"
    ptol: Share = 0.0

    def judge(self, pair: Pair) -> Judgement:
        if pair.form.kind != "int":
            raise InputError(f"quant compares integers, but these are {pair.form}. Use the standard ulp or requant")
        errors = absolute_errors(pair)
        return _within_share(errors > 1, self.ptol, errors)


class CrossCheck(_ForFloats):
    """The errors may be only a few times those of a third party."""

    name = "cross_check"
    needs_third_party = True
    level: Annotated[
        Literal["L0", "L1", "L2"], pydantic.BeforeValidator(lambda given: "L" + str(given).upper().removeprefix("L"))
    ] = "L1"

    def judge_floats(self, pair: Pair, errors: Array) -> Judgement:
        actual, golden, third = *pair.values, self._third_party(pair)
        small_value, atol = _SMALL_VALUE_AND_ATOL[pair.form.name]
        finite = np.isfinite(actual) & np.isfinite(golden) & np.isfinite(third)
        agrees = _same(actual, third) | (_same(actual, golden) & ~np.isfinite(golden))
        large, small = finite & (abs(golden) >= small_value), finite & (abs(golden) < small_value)
        their_errors = abs(third - golden)

        def figures(found: Array) -> tuple[float, ...]:
            relative = _relative(found[large], abs(golden[large]))
            return float(relative.max(initial=0)), _mean(relative), math.sqrt(_mean(np.square(found[large])))

        ratios = [
            ours / max(theirs, small_value) for ours, theirs in zip(figures(errors), figures(their_errors), strict=True)
        ]
        ratios.append(int((errors[small] > atol).sum()) / max(int((their_errors[small] > atol).sum()), 1))
        limits = (*_RATIO_LIMITS[self.level], 2)
        within = all(ratio <= limit for ratio, limit in zip(ratios, limits, strict=True))
        failing = np.flatnonzero((~finite & ~agrees) | (finite & (errors > their_errors) & (not within)))
        names = ("max_rel_ratio", "mean_rel_ratio", "rmse_ratio", "small_value_ratio")
        return Judgement(within and not failing.size, failing, errors[failing], dict(zip(names, ratios, strict=True)))

    def _third_party(self, pair: Pair) -> Array:
        if pair.form.name not in _SMALL_VALUE_AND_ATOL:
            raise InputError(f"cross_check is for f32, f16 and bf16, not {pair.form}. Use the standard mix_tolerance")
        if pair.third_party is None:
            raise InputError("cross_check needs another implementation's results: give third_party=, or --third-party")
        if pair.third_party.shape != pair.actual.shape:
            shapes = shape_text(pair.third_party.shape), shape_text(pair.actual.shape)
            raise InputError("the third party's shape is {}, but must be {}".format(*shapes))
        return as_float64(pair.third_party).reshape(-1)


def _same(first: Array, second: Array) -> Array:
    return np.asarray((first == second) | (np.isnan(first) & np.isnan(second)))
