"""`emu verify` and `emu compare`."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import typer

from emu.check import comparing
from emu.check.report import Comparison
from emu.check.standards import find_standard
from emu.cli import terminal
from emu.cli.options import KernelOptions
from emu.cli.tensor_specs import Spec, parse_spec, read_like
from emu.dtypes.files import is_raw, read_provenance
from emu.dtypes.formats import Array
from emu.errors import InputError, located
from emu.isa.target_file import find_target

if TYPE_CHECKING:
    from emu.cli.job import Job


class Criteria(NamedTuple):
    """The keywords of `emu.verify` that say what passes."""

    standard: str
    golden: str | None
    third_party: str | None


def verify(
    source: KernelOptions,
    target: str,
    outputs: list[str] | None,
    backend: str | None,
    backend_options: list[str] | None,
    criteria: Criteria,
    passes: list[str],
    as_json: bool,
) -> None:
    # These load the compiler, which `compare` does without.
    from emu.check import verifying
    from emu.check.provenance import provenance_notes
    from emu.check.reproducing import as_argument, command_line
    from emu.cli.job import load_backend, load_job
    from emu.passes.quantized import fold_hints

    check_one_source(outputs, backend)
    find_standard(criteria.standard, {})
    chip, specs, job = find_target(target), [parse_spec(text) for text in outputs or ()], load_job(source)
    job = job.lowered(chip, passes)
    tensors = read_outputs(job, specs) if specs else None
    runner = load_backend(backend, backend_options) if backend else None
    found = verifying.verify(job.kernel, job.inputs, tensors, target=chip, backend=runner, **criteria._asdict())
    stored = [read_provenance(spec.path) for spec in specs if spec.path]
    doubts = [note for facts in stored for note in provenance_notes(facts, job.kernel, job.inputs, chip)]
    notes = [note for note in (*found.notes, *job.notes(), *dict.fromkeys(doubts)) if note != verifying.HINT]
    notes += fold_hints(job.kernel.specialised(job.inputs), chip)
    if verifying.HINT in found.notes:
        given = {"target": target, "outputs": outputs, "backend": backend, "backend_option": backend_options}
        command = command_line("explain", as_argument(source.kernel), **source.spelt(), **given, **{"pass": passes})
        notes.append(f"To find the cause: {command}")
    _conclude(dataclasses.replace(found, notes=tuple(notes)), as_json)


def check_one_source(outputs: list[str] | None, backend: str | None) -> None:
    if bool(outputs) == bool(backend):
        raise InputError("give either --outputs, with the device's dump, or --backend, and not both")


def read_outputs(job: "Job", specs: list[Spec]) -> dict[str, Array]:
    from emu.cli.job import read_tensors

    if generated := [spec.name for spec in specs if spec.path is None]:
        raise InputError(f"the output {generated[0]!r} must come from a file: only inputs can be generated")
    types = job.kernel.types_for(job.inputs)
    return read_tensors("output", specs, {name: types[name] for name in job.kernel.outputs}, {}, job.inputs)


def compare(
    actual: str, expected: str, standard: str, target: str | None, third_party: str | None, as_json: bool
) -> None:
    find_standard(standard, {})
    chip = None if target is None else find_target(target)
    specs = [parse_spec(text, named=False) for text in (actual, expected)]
    # A raw dump may borrow its type and shape, so the file that says more is read first.
    leader = min((1, 0), key=lambda side: _unknowns(specs[side]))
    sides = {leader: read_like(specs[leader], {})}
    sides[1 - leader] = read_like(specs[1 - leader], sides[leader])
    if len(sides[0]) == len(sides[1]) == 1:
        sides[0] = dict.fromkeys(sides[1], *sides[0].values())
    thirds = None if third_party is None else read_like(parse_spec(third_party, named=False), sides[0])
    if thirds and len(thirds) == len(sides[1]) == 1:
        thirds = dict.fromkeys(sides[1], *thirds.values())
    with located(f"{actual} against {expected}"):
        found = comparing.compare(sides[0], sides[1], standard, target=chip, third_party=thirds)
    _conclude(found, as_json)


def _unknowns(spec: Spec) -> int:
    return [spec.dtype, spec.shape].count(None) if spec.path and is_raw(spec.path) else 0


def _conclude(found: Comparison, as_json: bool) -> None:
    if as_json:
        terminal.show_json(found.to_json())
    else:
        terminal.show(str(found))
    if not found.passed:
        raise typer.Exit(1)
