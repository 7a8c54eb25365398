"""`emu explain`."""

import itertools
import os
from pathlib import Path

import typer

from emu.backends.running import run_backend
from emu.check import explain as explaining
from emu.check.explain.clusters import check_picture
from emu.cli import terminal
from emu.cli.checking import check_one_source, read_outputs
from emu.cli.job import load_backend, load_job
from emu.cli.options import EXPLAINED_KERNEL, KernelOptions
from emu.cli.tensor_specs import parse_spec
from emu.dtypes.files import save_tensors
from emu.host.files import DOCUMENT_SUFFIXES, all_or_none, as_path, check_outputs, checked_destination, inputs_so_far
from emu.isa.target_file import find_target

_SECOND_OUT = "emu-explained-again.toml"


def _telling_path(kernel: Path) -> str:
    """Beside the kernel. The last run's may be this one's input, and is then kept."""
    paths = (str(kernel.with_suffix(f".inputs{'-again' * count}.safetensors")) for count in itertools.count())
    return next(path for path in paths if os.path.realpath(path) not in inputs_so_far())


def explain(
    source: KernelOptions,
    target: str,
    outputs: list[str] | None,
    backend: str | None,
    backend_options: list[str] | None,
    passes: list[str],
    out: str,
    picture: str | None,
    as_json: bool,
) -> None:
    check_one_source(outputs, backend)
    path = checked_destination(out, DOCUMENT_SUFFIXES)
    if picture:
        check_picture(as_path(picture))
    chip = find_target(target)
    job = load_job(source).lowered(chip, passes)
    runner = load_backend(backend, backend_options) if backend else None
    tensors = {} if runner else read_outputs(job, [parse_spec(text) for text in outputs or ()])
    if out == EXPLAINED_KERNEL and os.path.realpath(path) in inputs_so_far():  # The last run wrote this input.
        path = checked_destination(out := _SECOND_OUT, DOCUMENT_SUFFIXES)
    check_outputs("--out", [path])
    if runner:
        tensors = run_backend(runner, job.kernel, job.inputs, chip)
    found = explaining.explain(job.kernel, job.inputs, tensors, target=chip)
    written = {}
    with all_or_none():
        if found.causes:
            found.causes[0].kernel.save(path)
            written["kernel"] = out
        if found.telling_inputs:
            written["telling_inputs"] = _telling_path(path)
            save_tensors(written["telling_inputs"], found.telling_inputs)
        if picture:
            found.save_picture(picture)
            written["picture"] = picture
    if as_json:
        terminal.show_json(found.to_json() | written)
    else:
        remarks = {
            "kernel": f", the kernel of cause 1, for the target {found.causes[0].target}" if found.causes else "",
            "telling_inputs": ", the inputs that tell the causes apart",
        }
        lines = [f"wrote {name}{remarks.get(kind, '')}" for kind, name in written.items()]
        terminal.show(str(found), *(f"  {note}" for note in job.notes()), *lines)
    raise typer.Exit(found.verdict != "identical")
