"""Finding a unit that gives a black box's answers."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from emu.check.pair import Pair
from emu.check.probe.trials import DEPTH, FRESH, LADDERS, Subject, Trials
from emu.dtypes.formats import F32, Array
from emu.isa.gemm.driver import chain
from emu.isa.selection import Product
from emu.isa.units import IEEE_CHAINS, MAX_BLOCK_LENGTH, SMALL_FLOATS, Unit

Parameters = dict[str, Any]

_ALIGNMENTS = range(40, 0, -1)
_LOWEST_FLOOR = -300
_MOST_REFUTING = 48


class Evidence:
    """Some of the trials, with their answers. Only the first `live` of their K are not zero."""

    def __init__(self, subject: Subject, trials: Trials, answers: Array, chosen: Array, live: int = DEPTH) -> None:
        self.subject, self.answers = subject, answers[chosen]
        self.inputs = {name: x[chosen] for name, x in trials.inputs.items()}
        # All blocks that hold those give the same bits, and after one block of zeros more change nothing.
        self._longest = min(max(4, 1 << (live - 1).bit_length()), MAX_BLOCK_LENGTH)
        self.inputs["a"], self.inputs["b"] = (
            self.inputs["a"][..., : 2 * self._longest],
            self.inputs["b"][:, : 2 * self._longest],
        )
        self._refuting: list[tuple[Array, ...]] = []
        self._stacked: list[Any] = []
        types = {"a": (subject.dtype,), "b": (subject.dtype,), "accumulate": subject.accumulate}
        self._blank = Unit.parse({"instruction": "mma", "family": "fma", "block_length": 1} | types)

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
        low, high = (self._results(guess | {"exponent_floor": floor}, *inputs) for floor in (_LOWEST_FLOOR, 0))
        return bool(np.setdiff1d(Pair(low, answers, False).differing, Pair(low, high, False).differing).size)

    def _mismatches(self, parameters: Parameters, answers: Array, *inputs: Array) -> Array:
        return Pair(self._results(parameters, *inputs), answers, False).differing

    def _results(self, parameters: Parameters, a: Array, b: Array, c: Array | None = None) -> Array:
        form = self.subject.dtype
        lengths = {key: min(value, self._longest) for key, value in parameters.items() if key.endswith("_length")}
        return chain(Product(self._blank.model_copy(update=parameters | lengths), form, form), a, b, c, use_tiles=False)


def _first_guesses(subject: Subject) -> Iterator[Parameters]:
    """The plainest families first. A block length of the maximum stands for any that no trial has yet filled."""
    yield from ({"family": family, "block_length": 1} for family in IEEE_CHAINS)
    common, is_single = dict[str, Any](block_length=MAX_BLOCK_LENGTH), subject.accumulate == F32
    yield from [
        {"family": "E", **common},
        {"family": "P", **common, "instruction_length": MAX_BLOCK_LENGTH},
    ] * is_single
    for family in ("T", *["R", "R2"] * is_single, *["H"] * (subject.dtype in SMALL_FLOATS)):
        for bits in _ALIGNMENTS:
            aligned = {"family": family, **common, "alignment_bits": bits}
            if family in ("R", "R2"):
                yield aligned
                continue
            for result_bits, rounding in itertools.product(
                range(subject.accumulate.fraction_bits, 0, -1), ("toward_zero", "nearest_even")
            ):
                yield aligned | {"exponent_floor": _LOWEST_FLOOR, "result_bits": result_bits, "rounding": rounding}


def _with_length(guess: Parameters, length: int) -> list[Parameters]:
    family = guess["family"]
    if length % {"H": 4, "R2": 2}.get(family, 1) or (family == "P" and length & (length - 1)):
        return []
    return [guess | {"block_length": length} | ({"instruction_length": length} if family == "P" else {})]


def _completions(guess: Parameters) -> list[Parameters]:
    """With each value of the parameter that the ladders cannot show."""
    if "exponent_floor" in guess:
        return [guess | {"exponent_floor": floor} for floor in range(_LOWEST_FLOOR, 1)]
    length = guess["block_length"]
    lengths = range(length, MAX_BLOCK_LENGTH + 1, length)
    return [guess | {"instruction_length": n} for n in lengths] if guess["family"] == "P" else [guess]


def fit(subject: Subject, trials: Trials, answers: Array) -> tuple[Parameters | None, Parameters | None]:
    """A unit that gives every answer but the fresh ones, which it does not see; and one that got as far as any."""
    groups, guesses, filled = np.array(trials.groups), list(_first_guesses(subject)), 1
    nearest = None
    for live in LADDERS:
        evidence, lengths = (
            Evidence(subject, trials, answers, groups == live, live),
            range(filled, min(live, MAX_BLOCK_LENGTH)),
        )
        widened = (
            [*(one for length in lengths for one in _with_length(guess, length)), guess]
            if guess["block_length"] == MAX_BLOCK_LENGTH
            else [guess]
            for guess in guesses
        )
        guesses, filled = list(filter(evidence.fits, itertools.chain.from_iterable(widened))), live
        nearest = guesses[0] if guesses and live == DEPTH else None
    evidence = Evidence(subject, trials, answers, groups != FRESH)
    hopeful = (guess for guess in guesses if not evidence.is_beyond_a_floor(guess))
    return next(filter(evidence.fits, itertools.chain.from_iterable(map(_completions, hopeful))), None), nearest


def loose_parameters(found: Mapping[str, Any], evidence: Evidence) -> list[str]:
    """Those of which a neighbouring value gives the same answers."""
    limits = {"block_length": MAX_BLOCK_LENGTH, "alignment_bits": 40, "exponent_floor": 0}
    limits |= {"result_bits": evidence.subject.accumulate.fraction_bits}

    def neighbours(key: str) -> list[Parameters]:
        values = [
            found[key] + step
            for step in (1, -1)
            if _LOWEST_FLOOR * (key == "exponent_floor") < found[key] + step <= limits[key]
        ]
        if key == "block_length":
            return [
                one
                for value in values
                for one in _with_length(dict(found), value)
                if found["family"] not in IEEE_CHAINS
            ]
        return [{**found, key: value} for value in values]

    return [key for key in limits if key in found and any(map(evidence.fits, neighbours(key)))]
