"""What every standard is made of."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
import pydantic

from emu.check.pair import Pair
from emu.dtypes.formats import Array
from emu.errors import InputError
from emu.host.records import Record

Tolerance = Annotated[pydantic.StrictFloat, pydantic.Field(ge=0, allow_inf_nan=False)]


class Judgement(NamedTuple):
    passed: bool
    failing: Array  # Flat indices, in order.
    badness: Array | None = None  # One for each of them, if the worst is not simply the most ULPs away.
    metrics: Mapping[str, float] = {}


class Standard(Record):
    name: ClassVar[str]
    allows_other_type: ClassVar[bool] = True
    needs_third_party: ClassVar[bool] = False
    needs_bounds: ClassVar[bool] = False

    def judge(self, pair: Pair) -> Judgement:
        raise NotImplementedError

    def check_third_party(self, given: object) -> None:
        if given is not None and not self.needs_third_party:
            raise InputError(f"a third party is for the standard cross_check, not {self.name}")

    def __str__(self) -> str:
        limits = ",".join(f"{key}={value}" for key, value in self if value is not None)
        return f"{self.name}:{limits}" if limits else self.name


def absolute_errors(pair: Pair) -> Array:
    """0 where NaNs or infinities coincide, and infinity where they do not."""
    actual, expected = pair.values
    if not pair.form.is_float:  # float64 cannot tell all 64-bit integers apart.
        return pair.distances_at(np.arange(actual.size)).astype(np.float64)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(abs(actual - expected), nan=np.inf, posinf=np.inf)
    return np.where((actual == expected) | (np.isnan(actual) & np.isnan(expected)), 0, errors)
