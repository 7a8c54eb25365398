"""The standards by which a result passes or fails. Each is a record of its limits."""

import math
import sys
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import pydantic

from emu.check.pair import NAN_DISTANCE, Pair
from emu.dtypes.formats import Array
from emu.errors import InputError, brief, located, unknown
from emu.host.records import Record, parse_settings

Tolerance = Annotated[pydantic.StrictFloat, pydantic.Field(ge=0, allow_inf_nan=False)]


class Judgement(NamedTuple):
    passed: bool
    failing: Array  # Flat indices, in order.
    badness: Array | None = None  # One for each of them, if the worst is not simply the most ULPs away.
    metrics: Mapping[str, float] = {}


class Standard(Record):
    name: ClassVar[str]
    allows_other_type: ClassVar[bool] = True

    def judge(self, pair: Pair) -> Judgement:
        raise NotImplementedError

    def __str__(self) -> str:
        limits = ",".join(f"{key}={value}" for key, value in self if value is not None)
        return f"{self.name}:{limits}" if limits else self.name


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


def absolute_errors(pair: Pair) -> Array:
    """0 where NaNs or infinities coincide, and infinity where they do not."""
    actual, expected = pair.values
    if not pair.form.is_float:  # float64 cannot tell all 64-bit integers apart.
        return pair.distances_at(np.arange(actual.size)).astype(np.float64)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(abs(actual - expected), nan=np.inf, posinf=np.inf)
    return np.where((actual == expected) | (np.isnan(actual) & np.isnan(expected)), 0, errors)


STANDARDS: dict[str, type[Standard]] = {kind.name: kind for kind in (Bits, Ulp, Allclose, Rms)}


def find_standard(spec: str | Standard, limits: Mapping[str, Any]) -> Standard:
    """`spec` is a name, or a name and limits: `ulp:max_ulp=2`."""
    if isinstance(spec, Standard):
        return spec
    if not isinstance(spec, str):
        raise InputError(f"expected the name of a standard, such as 'bits', got {brief(spec)}")
    name, _, text = spec.partition(":")
    if (name := name.strip().lower()) not in STANDARDS:
        raise unknown("standard", name, STANDARDS)
    with located(f"standard {name}"):
        given = parse_settings(text, "ulp:max_ulp=2")
        given |= {key: value.item() if isinstance(value, np.generic) else value for key, value in limits.items()}
        for key in given.keys() - STANDARDS[name].model_fields.keys():
            if owners := [other for other, kind in STANDARDS.items() if key in kind.model_fields]:
                raise InputError(f"{key} is not one of its limits. It belongs to the standard {owners[0]!r}")
        return STANDARDS[name].parse(given)
