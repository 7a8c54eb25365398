"""Finding the settings under which the model gives a device's bits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from emu.check.evidence import evidence_lines, evidence_of
from emu.check.expecting import expect
from emu.check.explain.candidates import Candidate, Change
from emu.check.explain.clusters import clusters_of, draw
from emu.check.explain.search import Search
from emu.check.explain.tails import with_the_head_dropped
from emu.check.explain.telling import Telling, telling_inputs
from emu.check.goldens import weaknesses
from emu.check.standards import find_standard
from emu.check.verdict import judge
from emu.check.verifying import check_outputs
from emu.dtypes.formats import Array
from emu.errors import InputError, UnsupportedError
from emu.host.files import PathLike, as_path
from emu.host.float_mode import keeping_subnormals
from emu.isa.target import Target
from emu.isa.target_file import TargetLike, find_target
from emu.kernels.evaluate import check_inputs, products_of
from emu.kernels.graph import Kernel, check_kernel
from emu.kernels.types import differ, type_of

Outcome = Literal["identical", "explained", "within_bound", "inconclusive", "wrong"]

_BLAND = 0.85  # Inputs are bland if this share of the changes to the arithmetic gives the same bits on them.
_HEADLINES = {
    "identical": "every bit is the model's",
    "explained": "these settings reproduce every bit",
    "within_bound": "no cause was found, but legal rounding could give these outputs",
    "inconclusive": "no cause was found, and the bound is too wide to tell whether rounding could give these outputs",
    "wrong": "no order of accumulation could give these outputs",
}


@dataclass(frozen=True)
class Cause:
    """`kernel` on `target` gives every bit of the outputs."""

    changes: tuple[Change, ...]
    kernel: Kernel
    target: Target

    def __str__(self) -> str:
        return "; and ".join(map(str, self.changes))

    __repr__ = __str__

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for change in self.changes for key, value in change.settings.items()}

    @property
    def is_bug(self) -> bool:
        """If not, it is legal: an order or an approximation that a compiler or a library may choose."""
        return any(change.is_bug for change in self.changes)

    def to_json(self) -> dict[str, Any]:
        changes = [{key: getattr(change, key) for key in ("kind", "at", "text", "settings")} for change in self.changes]
        evidence = evidence_of(self.kernel, self.target)["evidence"]
        return {
            "text": str(self),
            "settings": self.settings,
            "changes": changes,
            "target": self.target.name,
            "evidence": evidence,
            "is_bug": self.is_bug,
        }


@dataclass(frozen=True)
class Explanation:
    """The result of `explain`. `_differing` and `_outside` hold flat positions in each output."""

    verdict: Outcome
    causes: list[Cause]
    notes: list[str]
    _target: Target = field(repr=False)
    _shapes: Mapping[str, tuple[int, ...]] = field(repr=False)
    _differing: Mapping[str, Array] = field(repr=False)
    _outside: Mapping[str, Array] = field(repr=False)
    telling_inputs: dict[str, Array] | None = field(default=None, repr=False)  # They tell the causes apart.

    def to_json(self) -> dict[str, Any]:
        tensors = {name: self._summary(name) for name in self._shapes}
        causes = [cause.to_json() for cause in self.causes]
        return {
            "verdict": self.verdict,
            "causes": causes,
            "target": self._target.name,
            "tensors": tensors,
            "notes": self.notes,
        }

    def _summary(self, name: str) -> dict[str, Any]:
        shape = self._shapes[name]
        summary: dict[str, Any] = {"elements": math.prod(shape), "differing": self._differing[name].size}
        if name in self._outside:
            outside = self._outside[name]
            summary["outside_bound"] = outside.size if self.verdict == "wrong" else 0
            summary["doubtful"] = outside.size - summary["outside_bound"]
            summary["clusters"] = clusters_of(shape, outside) if outside.size else []
        return summary

    @property
    def _fault(self) -> str:
        return "outside the bound" if self.verdict == "wrong" else "beyond what legal orders were seen to give"

    def _lines_about(self, name: str) -> list[str]:
        summary = self._summary(name)
        if not summary["differing"]:
            return []
        counts = f"{name}: {summary['differing']:,} of {summary['elements']:,} elements differ"
        counts += " from the kernel as written"
        if not (count := np.size(self._outside.get(name, ()))):
            return [counts]
        places = [cluster["text"] for cluster in summary["clusters"]] or ["in no row, column or tile more than another"]
        return [f"{counts}, and {count:,} are {self._fault}", *(f"  {text}" for text in places)]

    def __str__(self) -> str:
        lines = [
            f"{number}. {cause} [{'a bug' if cause.is_bug else 'legal'}]" for number, cause in enumerate(self.causes, 1)
        ]
        for name in self._shapes:
            lines += self._lines_about(name)
        heading = f"{self.verdict} on {self._target}: {_HEADLINES[self.verdict]}"
        return "\n".join([heading, *(f"  {line}" for line in (*lines, *self.notes))])

    __repr__ = __str__

    def save_picture(self, path: PathLike) -> None:
        """A map of the elements that differ, and of those outside the bound. It needs matplotlib."""
        name = max(self._shapes, key=lambda name: (np.size(self._outside.get(name, ())), self._differing[name].size))
        layers = {"differ": self._differing[name]}
        if self._outside:
            layers[self._fault] = self._outside[name]
        if not np.prod(self._shapes[name]):
            raise InputError(f"{name} has no elements to draw")
        draw(as_path(path), f"{name} on {self._target}: {self.verdict}", self._shapes[name], layers)


@keeping_subnormals
def explain(kernel: Kernel, inputs: Mapping[str, Any], outputs: Any, *, target: TargetLike) -> Explanation:
    """Search for settings that reproduce a device's `outputs`. The result has `.verdict` and `.causes`.

    The verdict is identical, explained, within_bound, inconclusive or wrong. Each cause has `.settings`, `.kernel`
    and `.target`.
    """
    chip, arrays = find_target(target), check_inputs(check_kernel(kernel), inputs, any_device=True)
    kernel = kernel.specialised(arrays)
    products_of(kernel, chip)
    actual = _checked(kernel, arrays, check_outputs(kernel, outputs))
    with np.errstate(all="ignore"):
        search = Search(kernel, arrays, actual, chip)
        fitting = [] if search.is_identical else search.explanations()
        causes = [Cause(candidate.changes, candidate.amended(kernel), candidate.target) for candidate in fitting]
        notes = [note for name, y in search.expected.items() for note in weaknesses(name, y)]
        outside: dict[str, Array] = {}
        telling = telling_inputs(search, fitting) if len(fitting) > 1 else None
        if search.is_identical or causes:
            verdict: Outcome = "explained" if causes else "identical"
            notes += _blandness(search, fitting, telling) + _which_products(search, fitting)
        else:
            verdict, outside = _by_the_bound(kernel, arrays, actual, search.expected, chip, notes)
    if search.is_cut_short:
        untried = ", ".join(kind.replace("_", " ") for kind in search.untried)
        notes.append(
            f"the search was cut short, and did not try: {untried}. `emu verify --per-op` finds the op to explain alone"
        )
    if search.schedules.is_partial and not causes:
        notes.append("only the usual split-K schedules could be tried on this kernel")
    evidence = evidence_of(causes[0].kernel, causes[0].target) if causes else evidence_of(kernel, chip)
    notes += evidence_lines(evidence)
    shapes = {name: y.shape for name, y in actual.items()}
    return Explanation(
        verdict, causes, notes, chip, shapes, search.differing, outside, telling.inputs if telling else None
    )


def _checked(kernel: Kernel, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs in C order, once they are known to have the kernel's types and shapes."""
    types = kernel.types_for(inputs)
    for name, y in outputs.items():
        given, wanted = type_of(y), types[name]
        problem = f"output {name!r}: it is {given}, but the kernel gives {wanted}"
        if given.dtype != wanted.dtype:
            raise InputError(f"{problem}. If the device casts it, put that cast in the kernel")
        if given.rank != wanted.rank or any(map(differ, given.shape, wanted.shape)):
            raise InputError(f"{problem}. The shapes must be the same")
    return {name: np.asarray(y, order="C") for name, y in outputs.items()}


def _blandness(search: Search, fitting: list[Candidate], telling: Telling | None) -> list[str]:
    """A note, if these inputs cannot tell the cause from others."""
    if not search.actual[search.name].size:
        return []
    if search.share_that_changes_nothing(fitting[0] if fitting else search.base) >= _BLAND:
        advice = telling or "Give inputs with full significands, or a longer K"
        return [f"these inputs are too bland to tell causes apart: nearly any arithmetic gives these bits. {advice}"]
    if len(fitting) > 1:
        return [f"these inputs cannot tell those causes apart. {telling or 'Nor could the others that were tried'}"]
    return []


def _which_products(search: Search, fitting: list[Candidate]) -> list[str]:
    """A note, if a dropped tail could as well have been any other products."""
    tail = next((one.changes[0] for one in fitting if [change.kind for change in one.changes] == ["tail"]), None)
    if tail and (other := with_the_head_dropped(search.base, tail)) and search.gives_every_bit(other):
        return [
            f"these inputs cannot show which products were dropped: the first {tail.settings['dropped']} fit as well"
        ]
    return []


def _by_the_bound(
    kernel: Kernel,
    inputs: Mapping[str, Array],
    actual: Mapping[str, Array],
    goldens: Mapping[str, Array],
    target: Target,
    notes: list[str],
) -> tuple[Outcome, dict[str, Array]]:
    """With the flat positions in each output that are ruled out, or else in doubt. It may add to `notes`."""
    standards = dict.fromkeys(actual, find_standard("bound", {}))
    try:
        expected = expect(kernel, inputs, target, goldens, standards, source="emu")
    except UnsupportedError as error:
        notes.append(f"nothing could be ruled out: {error}")
        return "inconclusive", {}
    notes += [warning for warning in expected.warnings if warning not in notes]
    verdict = judge(actual, expected.by_output)
    is_wrong = any(tensor.mismatches for tensor in verdict.tensors.values())
    positions = {
        name: np.flatnonzero(verdict.failing(name) & (bool(tensor.mismatches) == is_wrong))
        for name, tensor in verdict.tensors.items()
    }
    return "wrong" if is_wrong else "within_bound" if verdict.passed else "inconclusive", positions
