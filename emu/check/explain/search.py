"""The search for the fewest changes that reproduce a device's bits.

A misreading moves results a long way, so misreadings are ranked first, by how near they come. From each likely one the
search tries no, one and two changes of arithmetic. A candidate is screened on a few elements before it runs whole.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from emu.check.chains import is_plain_product
from emu.check.evidence import values_with_defined_nan
from emu.check.explain.arithmetic import KINDS, MANY_VALUED, arithmetic_changes
from emu.check.explain.candidates import Candidate
from emu.check.explain.k_tiles import lost_tiles
from emu.check.explain.misreadings import MISREADINGS, misreadings
from emu.check.explain.output_tiles import StreamK, swapped
from emu.check.explain.schedules import ScheduleSearch
from emu.check.explain.screens import (
    Axes,
    Evaluator,
    Screen,
    are_same,
    distance,
    screen_through,
    separable_axes,
    spread_over,
)
from emu.check.explain.tails import dropped_tails
from emu.check.pair import Pair
from emu.dtypes.formats import Array
from emu.errors import EmuError, InputError
from emu.isa.catalog import targets
from emu.isa.target import Target
from emu.kernels.graph import Kernel
from emu.kernels.types import type_of

_LEAST_WORK = 6e10  # In products on a tile: some ten seconds.
_MOST_RUNS = 40  # The work may also reach this many whole runs.
_LARGE = 2e8  # A run of more work than this is too dear for unlikely pairs of changes.
_MOST_LISTED = 20
_SEEN_AT_ONCE = 16
_MOST_STARTS = 4
_MOST_CHANGES_OF_ARITHMETIC = 2
_MOST_CHANGES = 4  # Two misreadings, and those.


class Start(NamedTuple):
    """The kernel or a misreading of it, with where the device still differs from that."""

    candidate: Candidate
    positions: list[int]
    screens: list[Screen]


class Search:
    """It screens candidates on one output, `name`: that in which the greatest share of elements differ."""

    def __init__(
        self, kernel: Kernel, inputs: Mapping[str, Array], actual: Mapping[str, Array], target: Target
    ) -> None:
        self.kernel, self.inputs, self.actual = kernel, inputs, actual
        self.evaluator, self.base = Evaluator(), Candidate.of(kernel, inputs, target)
        self.tried, self.is_cut_short = 0, False
        self.untried = [*KINDS, "promotion", "split_k", "swapped", "stream_k", "pairs of changes"]
        self.expected = self._run(self.base)
        self.is_large, self._is_surely_misread = self.evaluator.work > _LARGE, False
        self._budget = max(_LEAST_WORK, _MOST_RUNS * self.evaluator.work)
        for name, y in self.expected.items():
            if y.shape != actual[name].shape:
                raise InputError(f"output {name!r}: it is {type_of(actual[name])}, but the kernel gives {type_of(y)}")
        differing = self.differing = self._differing(self.base, self.expected)
        self.name = max(differing, key=lambda name: differing[name].size / max(actual[name].size, 1))
        self.is_identical = not differing[self.name].size
        self.axes: Axes = {}
        if actual[self.name].size:
            self.axes = separable_axes(self.base, self.name, self.expected[self.name], self.evaluator)
        self.schedules = ScheduleSearch(self.name, self.axes, actual[self.name], self.evaluator)
        self._singles: dict[Candidate, list[Candidate]] = {}

    def explanations(self) -> list[Candidate]:
        """The candidates that give every bit with the fewest changes, the simplest first."""
        starts = [self._start(candidate) for candidate in self._likely_readings()]
        for total in range(1, _MOST_CHANGES + 1):
            confirmed: list[Candidate] = []
            for start in starts if total <= 2 else starts[:1]:  # Only the nearest is worth more than two changes.
                count = total - len(start.candidate.changes)
                if 0 <= count <= _MOST_CHANGES_OF_ARITHMETIC:
                    confirmed += self._confirmed_among(self._with_changes(start, count), start)
            if total == 1 and not self.is_cut_short:
                confirmed = confirmed or [one for one in self._by_tiles() if self.gives_every_bit(one)]
                self.untried = ["some combinations of changes"]
            if confirmed:
                return sorted(_each_kind_first(_without_twins(confirmed))[:_MOST_LISTED], key=_cost)
        return []

    def gives_every_bit(self, candidate: Candidate) -> bool:
        differing = self._differing_in_a_whole_run(candidate)
        return differing is not None and not any(positions.size for positions in differing.values())

    def _differing_in_a_whole_run(self, candidate: Candidate) -> dict[str, Array] | None:
        """Of the kernel that the user would get, or None if that cannot run."""
        try:
            amended = Candidate.of(candidate.amended(self.kernel), self.inputs, candidate.target)
            return self._differing(amended, self._run(amended))
        except EmuError:
            return None

    def _by_tiles(self) -> Iterator[Candidate]:
        expected, actual = self.expected[self.name], self.actual[self.name]
        with suppress(EmuError):
            yield from swapped(self.base, self.name, expected, actual)
            if stream_k := StreamK.of(self.base, self.name, actual, self.evaluator):
                yield from stream_k.candidates(expected)

    def share_that_changes_nothing(self, candidate: Candidate) -> float:
        """The share of the changes to its arithmetic that still fit a sample. If it is high, the inputs are bland."""
        screen = self._screen([*self.differing[self.name][:2], *spread_over(self.actual[self.name].size, 6)])
        results = [screen.result(other, self.evaluator) for other in self._changed_once(candidate)[:100]]
        same = [are_same(result, screen.actual) for result in results if result is not None]
        return sum(same) / len(same) if same else 0

    def _run(self, candidate: Candidate) -> dict[str, Array]:
        values = self.evaluator.values(candidate.kernel, candidate.tensors, candidate.target, self.kernel.outputs)
        return {name: values[name] for name in self.kernel.outputs}

    def _differing(self, candidate: Candidate, outputs: Mapping[str, Array]) -> dict[str, Array]:
        defined = values_with_defined_nan(candidate.kernel, candidate.target)
        return {name: Pair(self.actual[name], y, name in defined).differing for name, y in outputs.items()}

    def _screen(self, positions: Iterable[int]) -> Screen:
        return screen_through(self.name, self.axes, list(positions), self.actual[self.name])

    def _start(self, candidate: Candidate) -> Start:
        """Its positions are where it differs, with a bad one first, and then others to make up the number."""
        size = self.actual[self.name].size
        positions = spread_over(size, _SEEN_AT_ONCE)
        with suppress(EmuError):
            outputs = self.expected if candidate is self.base else self._run(candidate)
            pair = Pair(self.actual[self.name], outputs[self.name], False)
            differing = pair.differing
            if differing.size:
                sample = differing[np.unique(spread_over(differing.size, 4 * _SEEN_AT_ONCE))]
                gaps = Pair(pair.narrowed[0][sample], pair.narrowed[1][sample], False).gaps
                worst = sample[(gaps.endless if gaps.endless.any() else gaps.steps).argmax()]
                positions = np.array([worst, *differing[spread_over(differing.size, _SEEN_AT_ONCE - 1)]])
        chosen = list(dict.fromkeys(positions.tolist()))
        others = spread_over(size, _SEEN_AT_ONCE - len(chosen)).tolist()
        return Start(candidate, chosen + others, [self._screen(chosen[:2]), self._screen(chosen + others)])

    def _likely_readings(self) -> list[Candidate]:
        """The misreadings that come nearest to the device, the nearest first, and always the kernel as written."""
        positions = self._start(self.base).positions[:4]
        screen = self._screen([*positions, *spread_over(self.actual[self.name].size, 7)[3:]])
        own_gap = distance(screen.of_output(self.expected[self.name]), screen.actual)
        singles = self._gaps_of_misreadings(self.base, screen, positions)
        gaps = {self.base: own_gap}
        gaps |= {candidate: gap for candidate, gap in singles.items() if gap < 0.9 * own_gap or gap == 0}

        # If no one misreading comes within rounding of the device, pairs are tried. One must halve the gap.
        best_single = min(gaps.values())
        if best_single > 1e-4:
            for single in singles:
                if single.changes[0].kind not in ("tail", "k_tile") and not self._is_spent():
                    pairs = self._gaps_of_misreadings(single, screen, positions)
                    gaps |= {candidate: gap for candidate, gap in pairs.items() if gap < 0.5 * best_single}

        best = min(gaps.values())
        self._is_surely_misread = best <= 0.02 * own_gap and self.is_large
        # A pair is reached in both orders. The first that was reached stays.
        distinct = {frozenset(map(str, candidate.changes)): candidate for candidate in reversed(gaps)}
        near = [candidate for candidate in distinct.values() if gaps[candidate] <= 3 * best]
        nearest = sorted(near, key=lambda candidate: (gaps[candidate], _cost(candidate)))[:_MOST_STARTS]
        return nearest if self.base in nearest else [*nearest, self.base]

    def _gaps_of_misreadings(self, base: Candidate, screen: Screen, positions: list[int]) -> dict[Candidate, float]:
        """For each further misreading of the base, how far it is from the device on the screen."""
        stand_in = self._on_a_chip_that_runs_it(base, screen) or base
        tails = dropped_tails(stand_in, self.name, self.axes, positions, self.actual[self.name], self.evaluator)
        tiles = lost_tiles(stand_in, self.name, self.axes, positions, self.actual[self.name], self.evaluator)
        losses = [*tails, *(() if base.changes else tiles)]
        gaps = {}
        for candidate in (*misreadings(base), *(replace(loss, target=base.target) for loss in losses)):
            self.tried += 1
            runnable = self._on_a_chip_that_runs_it(candidate, screen)
            result = None if runnable is None else screen.result(runnable, self.evaluator)
            if result is not None:
                gaps[candidate] = distance(result, screen.actual)
        return gaps

    def _on_a_chip_that_runs_it(self, candidate: Candidate, screen: Screen) -> Candidate | None:
        """The target may have no unit for a misread type. Any chip that has one is near enough for ranking."""
        for chip in (candidate.target, *targets().values()):
            moved = replace(candidate, target=chip)
            if screen.result(moved, self.evaluator) is not None:
                return moved
        return None

    def _changed_once(self, candidate: Candidate) -> list[Candidate]:
        if candidate not in self._singles:
            self._singles[candidate] = list(arithmetic_changes(candidate))
        return self._singles[candidate]

    def _with_changes(self, start: Start, count: int) -> Iterator[Candidate]:
        """The start with that many changes of arithmetic, of which promotion and split-K are two."""
        base = start.candidate
        if count == 0:
            yield base
        elif count == 1:
            yield from self._changed_once(base)
            if base is self.base:  # The screens have had them all.
                self.untried = [kind for kind in self.untried if kind not in KINDS]
            yield from self._rescheduled(base, 1, start.positions)
        elif not (base is self.base and self._is_surely_misread):
            singles = self._changed_once(base)
            yield from self._rescheduled(base, 2, start.positions)
            for single in singles:
                yield from arithmetic_changes(single, single.changes[-1], ["rotation"] if self.is_large else ())
            for single in singles:
                if single.changes[-1].kind not in MANY_VALUED:
                    yield from self._rescheduled(single, 1, start.positions)

    def _rescheduled(self, base: Candidate, changes: int, positions: list[int]) -> Iterator[Candidate]:
        for node in filter(is_plain_product, base.kernel.nodes):
            with suppress(EmuError):
                yield from self.schedules.candidates(base, node, changes, positions)

    def _is_spent(self) -> bool:
        self.is_cut_short |= self.evaluator.work > self._budget
        return self.is_cut_short

    def _confirmed_among(self, candidates: Iterable[Candidate], start: Start) -> Iterator[Candidate]:
        """Those that pass the start's screens and then give every bit in a whole run, the simplest first."""
        screened = []
        for candidate in candidates:
            if self._is_spent():
                break
            self.tried += 1
            if all(screen.fits(candidate, self.evaluator) for screen in start.screens):
                screened.append(candidate)

        refuting = deque[Screen](maxlen=2)  # An element that refutes one candidate often refutes the next.
        count = 0
        for position, candidate in enumerate(_each_kind_first(screened)):
            if count >= _MOST_LISTED or (position > 2 and self._is_spent()):
                return
            if not all(screen.fits(candidate, self.evaluator) for screen in refuting):
                continue
            if (differing := self._differing_in_a_whole_run(candidate)) is None:
                continue
            if differing[self.name].size:
                refuting.append(self._screen(differing[self.name][:1]))
            elif not any(positions.size for positions in differing.values()):
                count += 1
                yield candidate


def _cost(candidate: Candidate) -> tuple[int, int]:
    """The order of simplicity: the fewest changes, and then the least far-fetched.

    Of two that fit, a rounding is likelier than a misreading that happens to have the same effect.
    """
    misreading_count = sum(change.kind in MISREADINGS for change in candidate.changes)
    return len(candidate.changes), sum(change.cost for change in candidate.changes) + 2 * misreading_count


def _each_kind_first(candidates: list[Candidate]) -> list[Candidate]:
    """The simplest of each kind, and then the rest, so that no kind with many settings crowds out another."""
    ordered, simplest = sorted(candidates, key=_cost), dict[tuple[str, ...], Candidate]()
    for candidate in ordered:
        simplest.setdefault(tuple(change.kind for change in candidate.changes), candidate)
    return list(dict.fromkeys([*simplest.values(), *ordered]))


def _without_twins(candidates: list[Candidate]) -> list[Candidate]:
    """The first of those with the same settings. A tail that is cut off and one that is read as zeros are one cause."""
    by_settings: dict[frozenset[tuple[str, str, str]], Candidate] = {}
    for candidate in candidates:
        key = frozenset((change.kind, change.at, repr(change.settings)) for change in candidate.changes)
        by_settings.setdefault(key, candidate)
    return list(by_settings.values())
