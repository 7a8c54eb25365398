"""Finding a unit that gives a black box's answers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from emu.check.pair import Pair
from emu.check.probe.trials import DEPTH, FRESH, LADDERS, Subject, Trials
from emu.dtypes.formats import Array
from emu.errors import InputError
from emu.isa.families import all_families, find_family, parse_unit
from emu.isa.families.truncating import LOWEST_FLOOR
from emu.isa.gemm.driver import chain
from emu.isa.selection import Product
from emu.isa.traits import Parameters
from emu.isa.units import MAX_BLOCK_LENGTH, Unit

_MOST_REFUTING = 48


class Evidence:
    """Some of the trials, with their answers. Only the first `live` of their K are not zero."""

    def __init__(self, subject: Subject, trials: Trials, answers: Array, chosen: Array, live: int = DEPTH) -> None:
        self.subject, self.answers = subject, answers[chosen]
        self.inputs = {name: x[chosen] for name, x in trials.inputs.items()}
        # Every block that is long enough for the live products gives the same bits, so guesses are cut to the
        # shortest such power of two. One block of zeros follows, since further ones would change nothing.
        self._longest = min(max(4, 1 << (live - 1).bit_length()), MAX_BLOCK_LENGTH)
        self.inputs["a"], self.inputs["b"] = (
            self.inputs["a"][..., : 2 * self._longest],
            self.inputs["b"][:, : 2 * self._longest],
        )
        self._refuting: list[tuple[Array, ...]] = []
        self._stacked: list[Any] = []
        # Thousands of guesses are tried, so their units are copied from these, and not validated.
        self._blanks = {
            family.letter: family.model_construct(**unit_fields(subject)) for family in probed_families(subject)
        }

    def mismatches(self, parameters: Parameters, batch: slice = np.s_[:]) -> Array:
        inputs = [x[batch] for x in self.inputs.values()]
        return self._mismatches(parameters, self.answers[batch], *inputs)

    def fits(self, parameters: Parameters) -> bool:
        """The outputs that have refuted other guesses are tried first."""
        if self._stacked and self._mismatches(parameters, *self._stacked).size:
            return False
        start, count = 0, 1
        while start < len(self.answers):
            if (wrong := self.mismatches(parameters, np.s_[start : start + count])).size:
                matrix, row, column = np.unravel_index(wrong[len(wrong) // 2], (count, *self.answers.shape[1:]))
                rows, columns = np.s_[row : row + 1], np.s_[column : column + 1]
                places = [(rows, columns), (rows, np.s_[:]), (np.s_[:], columns), (rows, columns)]
                sides = zip((self.answers, *self.inputs.values()), places, strict=False)
                self._refuting = [*self._refuting[-_MOST_REFUTING:], tuple(x[start + matrix][at] for x, at in sides)]
                self._stacked = list(map(np.stack, zip(*self._refuting, strict=True)))
                return False
            start, count = start + count, 2 * count
        return True

    def is_beyond_a_floor(self, guess: Parameters) -> bool:
        """Whether it has a wrong output that is the same under the lowest floor and the highest."""
        if not self._stacked or "exponent_floor" not in guess:
            return False
        answers, *inputs = self._stacked
        low, high = (self._results(guess | {"exponent_floor": floor}, *inputs) for floor in (LOWEST_FLOOR, 0))
        return bool(np.setdiff1d(Pair(low, answers, False).differing, Pair(low, high, False).differing).size)

    def _mismatches(self, parameters: Parameters, answers: Array, *inputs: Array) -> Array:
        return Pair(self._results(parameters, *inputs), answers, False).differing

    def _results(self, parameters: Parameters, a: Array, b: Array, c: Array | None = None) -> Array:
        form = self.subject.dtype
        is_open = parameters["block_length"] == MAX_BLOCK_LENGTH
        lengths = {key: self._longest for key in parameters if key.endswith("_length") and is_open}
        unit = self._blanks[parameters["family"]].model_copy(update=parameters | lengths)
        return chain(Product(unit, form, form), a, b, c, use_tiles=False)


def probed_families(subject: Subject) -> list[type[Unit]]:
    """Those that can be measured and take the subject's types, the plainest first."""
    able = [
        family
        for family in all_families().values()
        if family.probe_order is not None
        and subject.dtype in family.operand_types
        and subject.accumulate in family.accumulator_types
    ]
    return sorted(able, key=lambda family: family.probe_order or 0)


def _first_guesses(subject: Subject) -> Iterator[Parameters]:
    """A block length of the maximum stands for any that no trial has yet filled."""
    for family in probed_families(subject):
        common = {"family": family.letter, "block_length": 1 if family.is_ieee_chain else MAX_BLOCK_LENGTH}
        for own in family.guesses(subject.dtype, subject.accumulate):
            yield common | own


def _with_lengths(guess: Parameters, lengths: Iterable[int]) -> list[Parameters]:
    """With each of these block lengths that its family can have."""
    family = find_family(guess["family"])
    return [other for length in lengths if (other := family.with_block_length(guess, length))]


def fit(subject: Subject, trials: Trials, answers: Array) -> tuple[Parameters | None, Parameters | None]:
    """A unit that gives every answer but the fresh ones, which it does not see; and one that got as far as any."""
    groups, guesses = np.array(trials.groups), list(_first_guesses(subject))
    filled, nearest = 1, None  # Blocks shorter than `filled` have been told apart from longer ones.
    for live in LADDERS:
        candidates = []
        for guess in guesses:
            if guess["block_length"] == MAX_BLOCK_LENGTH:
                candidates += _with_lengths(guess, range(filled, min(live, MAX_BLOCK_LENGTH)))
            candidates.append(guess)
        evidence = Evidence(subject, trials, answers, groups == live, live)
        guesses, filled = list(filter(evidence.fits, candidates)), live
        nearest = guesses[0] if guesses and live == DEPTH else None
    evidence = Evidence(subject, trials, answers, groups != FRESH)
    for guess in guesses:
        if not evidence.is_beyond_a_floor(guess):
            for complete in find_family(guess["family"]).completions(guess):
                if evidence.fits(complete):
                    return complete, nearest
    return None, nearest


def loose_parameters(fitted: Parameters, evidence: Evidence) -> list[str]:
    """Those of which a neighbouring value gives the same answers."""

    def neighbours(key: str) -> list[Parameters]:
        values = fitted[key] + 1, fitted[key] - 1
        others = _with_lengths(fitted, values) if key == "block_length" else [fitted | {key: n} for n in values]
        return [other for other in others if _is_a_unit(evidence.subject, other)]

    numbers = [key for key, value in fitted.items() if isinstance(value, int)]
    return [key for key in numbers if any(map(evidence.fits, neighbours(key)))]


def unit_fields(subject: Subject) -> Parameters:
    """The keys of a probed unit that are not measured."""
    return {"instruction": "mma", "a": (subject.dtype,), "b": (subject.dtype,), "accumulate": subject.accumulate}


def _is_a_unit(subject: Subject, parameters: Parameters) -> bool:
    try:
        parse_unit(unit_fields(subject) | parameters)
    except InputError:
        return False
    return True
