"""Finding the settings under which the model gives a device's bits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from emu.check.bounds import bounds_of
from emu.check.evidence import evidence_lines, evidence_of
from emu.check.explain.candidates import Candidate, Change
from emu.check.explain.clusters import clusters_of, draw
from emu.check.explain.search import Search
from emu.check.goldens import weaknesses
from emu.check.pair import Pair
from emu.check.standards import find_standard
from emu.check.verifying import check_outputs
from emu.dtypes.formats import Array
from emu.dtypes.tensors import as_array
from emu.errors import InputError, UnsupportedError, located
from emu.host.files import PathLike, as_path
from emu.isa.target import Target
from emu.isa.target_file import TargetLike, find_target
from emu.kernels.evaluate import check_inputs, products_of
from emu.kernels.graph import Kernel, check_kernel
from emu.kernels.types import differ, type_of

Verdict = Literal["identical", "explained", "within_bound", "wrong"]

_BLAND = 0.85
_HEADLINES = {
    "identical": "every bit is the model's",
    "explained": "these settings reproduce every bit",
    "within_bound": "no cause was found, but legal rounding could give these outputs",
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

    def to_json(self) -> dict[str, Any]:
        changes = [{key: getattr(change, key) for key in ("kind", "at", "text", "settings")} for change in self.changes]
        evidence = evidence_of(self.kernel, self.target)["evidence"]
        return {
            "text": str(self),
            "settings": self.settings,
            "changes": changes,
            "target": self.target.name,
            "evidence": evidence,
        }


@dataclass(frozen=True)
class Explanation:
    verdict: Verdict
    causes: list[Cause]
    notes: list[str]
    _target: Target = field(repr=False)
    _shapes: Mapping[str, tuple[int, ...]] = field(repr=False)
    _differing: Mapping[str, Array] = field(repr=False)
    _outside: Mapping[str, Array] = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        tensors = {
            name: {"elements": int(np.prod(shape)), "differing": self._differing[name].size}
            | (
                {"outside_bound": at.size, "clusters": clusters_of(shape, at) if at.size else []}
                if (at := self._outside.get(name)) is not None
                else {}
            )
            for name, shape in self._shapes.items()
        }
        causes = [cause.to_json() for cause in self.causes]
        return {
            "verdict": self.verdict,
            "causes": causes,
            "target": self._target.name,
            "tensors": tensors,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        lines = [f"{number}. {cause}" for number, cause in enumerate(self.causes, 1)]
        for name, found in self.to_json()["tensors"].items():
            if found["differing"]:
                counts = f"{name}: {found['differing']:,} of {found['elements']:,} elements differ"
                outside = f", and {count:,} are outside the bound" if (count := found.get("outside_bound")) else ""
                lines.append(f"{counts} from the kernel as written{outside}")
                if found.get("outside_bound"):
                    lines += [f"  {cluster['text']}" for cluster in found["clusters"]] or [
                        "  in no row, column or tile more than another"
                    ]
        heading = f"{self.verdict} on {self._target}: {_HEADLINES[self.verdict]}"
        return "\n".join([heading, *(f"  {line}" for line in (*lines, *self.notes))])

    __repr__ = __str__

    def save_picture(self, path: PathLike) -> None:
        """A map of the elements that differ, and of those outside the bound. It needs matplotlib."""
        name = max(self._shapes, key=lambda name: (np.size(self._outside.get(name, ())), self._differing[name].size))
        layers = {"differ": self._differing[name]} | (
            {"outside the bound": self._outside[name]} if self._outside else {}
        )
        if not np.prod(self._shapes[name]):
            raise InputError(f"{name} has no elements to draw")
        draw(as_path(path), f"{name} on {self._target}: {self.verdict}", self._shapes[name], layers)


def explain(kernel: Kernel, inputs: Mapping[str, Any], outputs: Any, *, target: TargetLike) -> Explanation:
    """Search for settings that reproduce a device's `outputs`. The result has `.verdict` and `.causes`.

    The verdict is identical, explained, within_bound or wrong. Each cause has `.settings`, `.kernel` and `.target`.
    """
    chip, arrays = find_target(target), check_inputs(check_kernel(kernel), inputs, any_device=True)
    kernel = kernel.specialised(arrays)
    products_of(kernel, chip)
    actual = _checked(kernel, arrays, check_outputs(kernel, outputs))
    with np.errstate(all="ignore"):
        search = Search(kernel, arrays, actual, chip)
        found = [] if search.is_identical else search.explanations()
        causes = [Cause(one.changes, one.amended(kernel), one.target) for one in found]
        notes = [note for name, y in search.expected.items() for note in weaknesses(name, y)]
        outside: dict[str, Array] = {}
        if search.is_identical or causes:
            verdict: Verdict = "explained" if causes else "identical"
            notes += _blandness(search, found)
        else:
            outside = _outside_the_bound(kernel, arrays, actual, chip, notes)
            verdict = "wrong" if any(at.size for at in outside.values()) else "within_bound"
    notes += ["the search was cut short. `emu verify --per-op` finds the op to explain alone"] * search.is_cut_short
    notes += ["only the usual split-K schedules could be tried on this kernel"] * (
        search.schedules.is_partial and not causes
    )
    notes += evidence_lines(evidence_of(*((causes[0].kernel, causes[0].target) if causes else (kernel, chip))))
    shapes = {name: y.shape for name, y in actual.items()}
    return Explanation(verdict, causes, notes, chip, shapes, search.differing, outside)


def _checked(kernel: Kernel, inputs: Mapping[str, Array], outputs: Mapping[str, Any]) -> dict[str, Array]:
    types, arrays = kernel.types_for(inputs), {}
    for name in kernel.outputs:
        with located(f"output {name!r}"):
            x = arrays[name] = np.asarray(
                as_array(outputs[name], untyped_as=types[name].dtype, any_device=True), order="C"
            )
            found, wanted = type_of(x), types[name]
            if found.dtype != wanted.dtype:
                raise InputError(
                    f"it is {found}, but the kernel gives {wanted}. If the device casts it, put that cast in the kernel"
                )
            if found.rank != wanted.rank or any(map(differ, found.shape, wanted.shape)):
                raise InputError(f"it is {found}, but the kernel gives {wanted}. The shapes must be the same")
    return arrays


def _blandness(search: Search, found: list[Candidate]) -> list[str]:
    advice = "Give inputs with full significands, or a longer K"
    if not search.actual[search.name].size:
        return []
    if search.share_that_changes_nothing(found[0] if found else search.base) >= _BLAND:
        return [f"these inputs are too bland to tell causes apart: nearly any arithmetic gives these bits. {advice}"]
    return ["these inputs cannot tell those causes apart. Others may"] * (len(found) > 1)


def _outside_the_bound(
    kernel: Kernel, inputs: Mapping[str, Array], actual: Mapping[str, Array], target: Target, notes: list[str]
) -> dict[str, Array]:
    try:
        bounds = bounds_of(kernel, inputs, target)
    except UnsupportedError as error:
        notes.append(f"nothing could be ruled out, so this proves little: {error}")
        return {}
    notes += bounds.notes
    standard = find_standard("bound", {})
    return {name: standard.judge(Pair(y, y, False, None, bounds.intervals[name])).failing for name, y in actual.items()}
