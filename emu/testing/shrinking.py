"""Making a failing input short and plain: shorter dimensions, then zeros, then rounder values."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from emu.check.edge_products import stored
from emu.check.pair import as_float64
from emu.dtypes.formats import Array, format_of
from emu.testing.edge_values import from_codes
from emu.testing.generator import Generator

Inputs = dict[str, Array]

_MOST_RUNS = 3000
_MOST_VALUES = 64  # With more left than this, making each one rounder helps no reader.


class _SpentError(Exception):
    pass


class Shrinker:
    def __init__(self, generator: Generator, inputs: Inputs, fails: Callable[[Inputs], bool], seconds: float) -> None:
        self.generator, self.best, self.fails = generator, inputs, fails
        self.runs, self._deadline = 0, time.monotonic() + seconds
        self._names = [name for name in inputs if name not in generator.given]

    def shrunk(self) -> Inputs:
        try:
            before = None
            while before is not self.best:
                before = self.best
                self._shorten()
                for name in self._names:
                    self._blank(name)
                if before is self.best:
                    for name in self._names:
                        self._round(name)
        except _SpentError:
            pass
        return self.best

    def _accepts(self, changed: Inputs) -> bool:
        """It keeps the change if the failure stays, and the inputs are still ones that could be generated."""
        trial = self.best | changed
        if (found := self.generator.types(self._lengths(trial))) is None:
            return False
        for name, x in trial.items():
            if name in found[1] and name in self._names and x.size:
                values = as_float64(x)
                if not found[1][name][0] <= values.min() <= values.max() <= found[1][name][1]:
                    return False
        if any(self.generator.allowed(x.copy()).tobytes() != x.tobytes() for x in changed.values()):
            return False
        if self.runs >= _MOST_RUNS or time.monotonic() > self._deadline:
            raise _SpentError
        self.runs += 1
        if is_failing := self.fails(trial):
            self.best = trial
        return is_failing

    def _axes(self, dimension: str) -> list[tuple[str, int]]:
        declared = self.generator.kernel.inputs
        return [
            (name, axis) for name in declared for axis, length in enumerate(declared[name].shape) if length == dimension
        ]

    def _lengths(self, inputs: Inputs) -> dict[str, int]:
        return {
            dimension: inputs[name].shape[axis]
            for dimension in self.generator.free
            for name, axis in self._axes(dimension)[:1]
        }

    def _shorten(self) -> None:
        for dimension in self.generator.free:
            size = 1 << self._lengths(self.best)[dimension].bit_length()
            while size := size // 2:
                start = 0
                while start < (length := self._lengths(self.best)[dimension]):
                    kept, changed = np.r_[:start, min(start + size, length) : length], dict[str, Array]()
                    for name, axis in self._axes(dimension):
                        changed[name] = changed.get(name, self.best[name]).take(kept, axis)
                    start += 0 if kept.size and self._accepts(changed) else size

    def _plainest(self, name: str) -> Array:
        found, form = self.generator.types(self._lengths(self.best)), format_of(self.best[name].dtype)
        low, high = found[1].get(name, (0, 0)) if found else (0, 0)
        return stored(np.array(0.0 if low <= 0 <= high and form.has_zero else min(max(1.0, low), high or 1)), form)

    def _others(self, name: str) -> Array:
        form = format_of(self.best[name].dtype)
        return np.flatnonzero(form.codes(self.best[name]) != form.codes(self._plainest(name)))

    def _with(self, name: str, places: Array | int, value: Array) -> Inputs:
        x = self.best[name].copy()
        x.reshape(-1)[places] = value
        return {name: x}

    def _blank(self, name: str) -> None:
        """By halves. Columns are tried as well as rows, since a failing output needs one of each."""
        plain, shape = self._plainest(name), self.best[name].shape

        def halve(places: Array) -> None:
            if places.size and not self._accepts(self._with(name, places, plain)) and places.size > 1:
                halve(places[places.size // 2 :])
                halve(places[: places.size // 2])

        for axis in range(len(shape)) if len(shape) > 1 else ():
            indices = np.unravel_index(places := self._others(name), shape)[axis]
            lines = np.unique(indices)
            while lines.size > 1:
                sides = lines[: lines.size // 2], lines[lines.size // 2 :]
                gone = next(
                    (
                        side
                        for side in (1, 0)
                        if self._accepts(self._with(name, places[np.isin(indices, sides[side])], plain))
                    ),
                    None,
                )
                lines = lines[:0] if gone is None else sides[1 - gone]
        halve(self._others(name))

    def _round(self, name: str) -> None:
        places = self._others(name)
        if places.size > 1 and len(np.unique(as_float64(self.best[name]).reshape(-1)[places])) > 1:
            self._accepts(self._with(name, places, stored(np.array(1.0), format_of(self.best[name].dtype))))
        for place in self._others(name).tolist() if places.size <= _MOST_VALUES else ():
            while any(
                self._accepts(self._with(name, place, value))
                for value in _plainer(self.best[name].reshape(-1)[place, ...])
            ):
                pass


def _plainer(x: Array) -> Iterator[Array]:
    """Each is nearer to 1, or has fewer bits set, so the search ends."""
    form, value = format_of(x.dtype), float(as_float64(x))
    if value == 1:
        return
    code = int(form.codes(x))
    options = [stored(np.array(1.0), form)]
    if not form.is_float:
        whole = int(x.astype(np.int64 if form.signed else np.uint64))
        options += [stored(np.array(float(int(whole / 2))), form)] * (abs(whole) > 1)
        options += [from_codes(code & code - 1, form)] * (whole > 0)
    elif np.isfinite(value) and value:
        step = 1 << form.fraction_bits
        options += [from_codes(code & form.magnitude_mask, form)]
        options += [from_codes(code >> cut << cut, form) for cut in range(form.fraction_bits, 0, -1) if code % step]
        options += [from_codes(code & ~(1 << bit), form) for bit in range(form.fraction_bits) if code >> bit & 1]
        field = (code & form.magnitude_mask) >> form.fraction_bits
        gaps = [gap for gap in (form.bias - field, int((form.bias - field) / 2)) if gap]
        options += [from_codes(code + gap * step, form) for gap in gaps]
    elif np.isnan(value):
        options += [from_codes(form.nan_code, form)]
    yield from {int(form.codes(option)): option for option in options if int(form.codes(option)) != code}.values()
