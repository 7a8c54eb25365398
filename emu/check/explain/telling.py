"""Inputs on which causes that all fit would give different bits."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from emu.check.explain.candidates import Candidate
from emu.check.explain.screens import are_same, screen_through, spread_over
from emu.check.explain.search import Search
from emu.check.pair import as_float64
from emu.dtypes.cast import cast
from emu.dtypes.formats import SATURATING, Array, format_of
from emu.errors import EmuError
from emu.kernels.inputs import complete_inputs, domains

_SPREADS = (0, 8, 24)  # How many binades the values of each try are spread over.
_SAMPLES = 32


class Telling(NamedTuple):
    inputs: dict[str, Array]
    groups: list[list[int]]  # The causes, numbered from 1, that still give the same bits on them.

    def __str__(self) -> str:
        alike = [f"{', '.join(map(str, group[:-1]))} and {group[-1]}" for group in self.groups if len(group) > 1]
        apart = f"them apart, but for {'; and '.join(alike)}" if alike else "them all apart"
        return f"Other inputs, which are offered, tell {apart}: run the device on those, and explain again"


def telling_inputs(search: Search, causes: Sequence[Candidate]) -> Telling | None:
    """The seeded inputs that part the causes into the most groups, if any part them."""
    best = None
    for seed, spread in enumerate(_SPREADS):
        with suppress(EmuError):
            inputs = _drawn(search, seed, spread)
            groups = _groups(search, causes, inputs)
            if len(groups) > (len(best.groups) if best else 1):
                best = Telling(inputs, groups)
        if best and (len(best.groups) == len(causes) or search.is_large):
            break
    return best


def _drawn(search: Search, seed: int, spread: int) -> dict[str, Array]:
    """Integers that have a domain, such as indices, stay as they were given."""
    kernel, given = search.kernel, search.inputs
    limited = domains(kernel, kernel.types_for(given))
    kept = {name: x for name, x in given.items() if name in limited and not format_of(x.dtype).is_float}
    lengths = {
        length: size
        for name, declared in kernel.inputs.items()
        for length, size in zip(declared.shape, given[name].shape, strict=True)
        if isinstance(length, str)
    }
    inputs, rng = complete_inputs(kernel, kept, lengths, 1000 + seed, {}), np.random.default_rng(seed)
    for name, x in inputs.items():
        if spread and name not in limited and format_of(x.dtype).is_float:
            factors = 2.0 ** rng.integers(-spread // 2, spread // 2, x.shape)
            inputs[name] = cast(as_float64(x) * factors, format_of(x.dtype), SATURATING)
    return inputs


def _groups(search: Search, causes: Sequence[Candidate], inputs: Mapping[str, Array]) -> list[list[int]]:
    actual, tensors = search.actual[search.name], {**search.kernel.constants, **inputs}
    screen = screen_through(
        search.name, search.axes if search.is_large else {}, spread_over(actual.size, _SAMPLES), actual
    )
    results: list[Array] = []
    groups: list[list[int]] = []
    for number, cause in enumerate(causes, 1):
        own = dict(tensors)
        for name, reading in cause.readings:
            own[name] = reading(own[name])
        if (result := screen.result(replace(cause, tensors=own), search.evaluator)) is None:
            return []
        if (at := next((at for at, other in enumerate(results) if are_same(result, other)), None)) is None:
            results.append(result)
            groups.append([number])
        else:
            groups[at].append(number)
    return groups
