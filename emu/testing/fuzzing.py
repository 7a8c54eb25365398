"""Searching edge cases for an input on which a backend differs from the model."""

import itertools
import math
import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from emu.backends.base import Backend
from emu.backends.finding import BackendLike, find_backend
from emu.backends.model import EmuBackend
from emu.backends.running import check_support, run_backend, unwritten_faults
from emu.check.cautions import no_elements
from emu.check.expecting import expect
from emu.check.provenance import NOT_HARDWARE, backend_facts, backend_notes
from emu.check.report import Comparison, decimal, hexadecimal
from emu.check.standards import Standard, find_standard
from emu.check.verdict import judge
from emu.check.verifying import verify
from emu.dtypes.formats import Array, format_of
from emu.dtypes.tensors import shape_text
from emu.errors import BackendError, InputError, brief
from emu.host import progress
from emu.isa.target import Target
from emu.isa.target_file import TargetLike, find_target
from emu.kernels.evaluate import products_of
from emu.kernels.graph import Kernel, check_kernel
from emu.kernels.types import type_of
from emu.testing.coverage import Coverage
from emu.testing.generator import Generator
from emu.testing.shrinking import Inputs, Shrinker

_USUAL_EXAMPLES = 1000
_LEAST_SECONDS_TO_SHRINK = 30
_SHOWN_ELEMENTS = 8


@dataclass(frozen=True)
class Finding:
    """The result of `fuzz`. It is true if nothing was found; otherwise `inputs` holds the shrunk example."""

    seed: int
    examples: int
    seconds: float
    reached: Mapping[str, bool]
    notes: list[str]
    inputs: Inputs | None = None
    unshrunk: Inputs | None = None
    comparison: Comparison | None = None
    error: str | None = None  # What the backend raised.
    sizes: Mapping[str, list[int]] = field(default_factory=dict)  # Each named dimension's least and greatest length.

    @property
    def passed(self) -> bool:
        return self.inputs is None

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        run = f"{self.examples:,} example(s) in {self.seconds:.1f} s, from seed {self.seed}"
        status = "FAIL" if self.comparison is None else self.comparison.status
        lines = [f"PASS: no difference in {run}" if self.passed else f"{status} after {run}. Shrunk:"]
        lines += [f"  {line}" for name, x in (self.inputs or {}).items() for line in _described(name, x)]
        if self.comparison is not None:
            lines.append(str(self.comparison))
        elif self.error:
            lines.append(f"It raised: {self.error}")
        if self.sizes:
            spans = (f"{name} {least} to {greatest}" for name, (least, greatest) in self.sizes.items())
            lines.append(f"sizes reached: {', '.join(spans)}")
        for title, wanted in (("edges reached", True), ("edges not reached", False)):
            names = [name for name, is_reached in self.reached.items() if is_reached == wanted]
            if names:
                lines.append(f"{title}: {', '.join(names)}")
        return "\n".join([*lines, *self.notes])

    __repr__ = __str__

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            **{
                key: getattr(self, key) for key in ("seed", "examples", "seconds", "reached", "sizes", "notes", "error")
            },
            "inputs": self.inputs and {name: _described(name, x) for name, x in self.inputs.items()},
            "comparison": None if self.comparison is None else self.comparison.to_json(),
        }


def _described(name: str, x: Array) -> list[str]:
    codes = format_of(x.dtype).codes(x).reshape(-1)
    distinct, counts = np.unique(codes, return_counts=True)
    is_mostly = x.size > 1 and (counts.max() * 2 > x.size or distinct[0] == 0)
    usual = distinct[counts.argmax() if counts.max() * 2 > x.size else 0] if is_mostly else None
    others = np.flatnonzero(codes != usual) if is_mostly else np.arange(x.size)
    rest = (
        f", {decimal(x.reshape(-1)[int(np.argmax(codes == usual)), ...])}{' but for' * bool(others.size)}"
        if is_mostly
        else ""
    )
    lines = [f"{name} {type_of(x)}{rest}"]
    for place in others[:_SHOWN_ELEMENTS].tolist():
        value = x.reshape(-1)[place, ...]
        index = tuple(map(int, np.unravel_index(place, x.shape)))
        lines.append(f"  {shape_text(index)} = {decimal(value)} ({hexadecimal(value)})")
    if others.size > _SHOWN_ELEMENTS:
        lines.append(f"  and {others.size - _SHOWN_ELEMENTS:,} more")
    return lines


def fuzz(
    kernel: Kernel,
    backend: BackendLike,
    *,
    target: TargetLike,
    backend_options: Mapping[str, Any] | None = None,
    standard: str = "bits",
    examples: int | None = None,
    seconds: float | None = None,
    seed: int | None = None,
    without: Collection[str] = (),
) -> Finding:
    """Run a backend or a function against the model on edge cases, and shrink the first on which they differ.

    It stops after `examples` or `seconds`, by default 1,000 examples. Named dimensions vary. `without` may list nan,
    infinity, subnormal and negative_zero. The result has `.passed` and `.inputs`, and prints as a report.
    """
    generator = Generator(
        check_kernel(kernel),
        chip := find_target(target),
        {},
        {},
        {},
        [without] if isinstance(without, str) else without,
    )
    return search(generator, find_backend(backend, backend_options), chip, standard, examples, seconds, seed)


class _Trial:
    """Runs one example on the backend and on the model."""

    def __init__(self, kernel: Kernel, backend: Backend, target: Target, standard: Standard) -> None:
        self.kernel, self.backend, self.target, self.standard = kernel, backend, target, standard
        self.filled: set[str] = set()  # The inputs and outputs that have had an element.
        self.cautions: dict[str, str] = {}  # For each output, the first reason that a pass proved little.

    def failure(self, inputs: Inputs) -> Comparison | BackendError | None:
        """An input that the model refuses raises _RefusedError."""
        kernel = self.kernel.specialised(inputs)
        try:
            expected = EmuBackend().run(kernel, inputs, self.target)
        except InputError as error:
            raise _RefusedError(str(error)) from None
        try:
            with np.errstate(all="ignore"):
                outputs = run_backend(self.backend, kernel, inputs, self.target)
                faults = tuple(unwritten_faults(self.backend, kernel, inputs, self.target, outputs))
        except BackendError as error:
            return error
        self.filled.update(name for name, x in (inputs | expected).items() if x.size)
        if self.standard.name == "bits" and not faults and self._has_the_bits(kernel, inputs, outputs, expected):
            return None  # The usual case, without running the model again.
        comparison = verify(kernel, inputs, outputs, target=self.target, standard=str(self.standard))
        if faults or not comparison.passed:
            return replace(comparison, faults=faults)
        for tensor in comparison.tensors:
            if tensor.cautions and tensor.elements:
                self.cautions.setdefault(tensor.name, f"in some examples, {tensor.cautions[0]}")
        return None

    def _has_the_bits(self, kernel: Kernel, inputs: Inputs, outputs: Inputs, goldens: Inputs) -> bool:
        standards = {
            name: self.standard
            for name, golden in goldens.items()
            if type_of(outputs[name]) != type_of(golden) or outputs[name].tobytes() != golden.tobytes()
        }
        if not standards:
            return True
        return judge(outputs, expect(kernel, inputs, self.target, goldens, standards, source="emu").by_output).passed


class _RefusedError(Exception):
    pass


def search(
    generator: Generator,
    backend: Backend,
    target: Target,
    standard: str,
    examples: int | None,
    seconds: float | None,
    seed: int | None,
) -> Finding:
    if not (examples is None or (type(examples) is int and examples > 0)) or not (
        seconds is None or 0 < seconds < math.inf
    ):
        raise InputError(f"a budget must be above 0, but examples is {brief(examples)} and seconds {brief(seconds)}")
    kernel, seed = generator.kernel, secrets.randbelow(10**6) if seed is None else seed
    products_of(kernel, target)
    check_support(backend, kernel, target)
    trial, coverage = _Trial(kernel, backend, target, find_standard(standard, {})), Coverage(target)
    budget, start = examples or (None if seconds else _USUAL_EXAMPLES), time.monotonic()
    rng, count, refusals, failure = np.random.default_rng(seed % 2**64), 0, list[str](), None
    with progress.listener.working("examples", budget or 0) as advance:
        for count in itertools.islice(itertools.count(1), budget):  # noqa: B007
            inputs = generator.example(rng)
            try:
                failure = trial.failure(inputs)
                coverage.note_sizes(kernel, inputs)
                coverage.run(kernel.specialised(inputs), inputs)
            except _RefusedError as error:
                refusals.append(str(error))
            advance()
            if failure is not None or (seconds and time.monotonic() - start > seconds):
                break
    elapsed = time.monotonic() - start
    if len(refusals) == count:
        raise InputError(f"the model refused every example: {refusals[0]}")
    notes = [f"the model refused {len(refusals):,} example(s), as with: {refusals[0]}"] if refusals else []
    finding = Finding(seed, count, elapsed, coverage.reached, notes, sizes=coverage.sizes)
    if failure is None:
        notes += [*_empty_outputs(generator, trial), *trial.cautions.values()]
        facts = backend_facts(backend, kernel, target)
        notes += backend_notes({**facts, "approximate_because": None})
        if facts["is_model"]:
            notes.append(NOT_HARDWARE)
        return finding
    shrunk, failure = _shrunk(generator, trial, inputs, failure, max(seconds or 0, _LEAST_SECONDS_TO_SHRINK))
    if isinstance(failure, BackendError):
        return replace(finding, inputs=shrunk, unshrunk=inputs, error=str(failure))
    comparison = replace(failure, notes=tuple(note for note in failure.notes if note.startswith("evidence")))
    return replace(finding, inputs=shrunk, unshrunk=inputs, comparison=comparison)


def _empty_outputs(generator: Generator, trial: _Trial) -> list[str]:
    """A warning for each output that is declared empty. Any other lack of elements to check is an error."""
    kernel = generator.kernel
    if not trial.filled:
        raise InputError("every tensor of every example was empty, so nothing was checked. Give lengths above 0")
    unchecked = [name for name in kernel.outputs if name not in trial.filled]
    for name in unchecked:
        if not any(0 in (length, generator.lengths.get(str(length))) for length in kernel.types[name].shape):
            raise InputError(f"{name} was empty in every example, so nothing was checked. Allow more examples")
    return list(map(no_elements, unchecked))


def _shrunk(
    generator: Generator, trial: _Trial, inputs: Inputs, first: Comparison | BackendError, seconds: float
) -> tuple[Inputs, Comparison | BackendError]:
    """A wrong number does not turn into an exception on the way, nor one exception into another."""
    last = first

    def fails_alike(smaller: Inputs) -> bool:
        nonlocal last
        try:
            failure = trial.failure(smaller)
        except _RefusedError:
            return False
        if failure is None or type(failure) is not type(first):
            return False
        if isinstance(failure, Comparison) and isinstance(first, Comparison) and failure.status != first.status:
            return False
        if (
            isinstance(failure, BackendError)
            and isinstance(first, BackendError)
            and type(failure.__cause__) is not type(first.__cause__)
        ):
            return False
        last = failure
        return True

    return Shrinker(generator, inputs, fails_alike, seconds).shrunk(), last
