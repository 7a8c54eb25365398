"""`emu verify --per-op` and `--bisect`."""

import os
import shlex

import typer

from emu.check.locating import by_bisection, per_op
from emu.check.standards import find_standard
from emu.cli import terminal
from emu.cli.job import load_backend, load_job
from emu.cli.options import KernelOptions
from emu.dtypes.files import save_tensors
from emu.errors import InputError
from emu.host.files import as_path
from emu.isa.target_file import find_target


def locate(
    source: KernelOptions,
    target: str,
    backend: str,
    backend_options: list[str] | None,
    standard: str,
    passes: list[str],
    cuts: bool,
    out: str,
    as_json: bool,
) -> None:
    chosen, chip, folder = find_standard(standard, {}), find_target(target), as_path(out)
    job = load_job(source).lowered(chip, passes)
    search = (by_bisection if cuts else per_op)(
        job.kernel, job.inputs, chip, load_backend(backend, backend_options), standard
    )
    document = {"passed": search.failure is None, "runs": search.runs, "skipped": search.skipped}
    lines = [
        f"PASS ({chosen}) on {chip}: " + ("the whole graph matches" if cuts else f"each of {search.runs:,} ops matches")
    ]
    if failure := search.failure:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise InputError(f"{folder}: cannot make the folder: {error.strerror}") from None
        kernel_file, inputs_file = folder / "kernel.toml", folder / "inputs.safetensors"
        failure.kernel.save(kernel_file)
        save_tensors(inputs_file, failure.inputs)
        words = [
            "emu",
            "verify",
            kernel_file,
            "--inputs",
            inputs_file,
            "--target",
            target,
            "--backend",
            backend,
            "--standard",
            standard,
        ]
        command = shlex.join(
            map(str, words + [word for text in backend_options or () for word in ("--backend-option", text)])
        )
        document |= {
            "name": failure.node.names[0],
            "op": failure.node.op.name,
            "verdict": failure.verdict.to_json(),
            "command": command,
        }
        lines = [f"The first to fail is {failure.node}, found in {search.runs:,} runs."]
        lines += ["It passes alone, so the cause is a fusion, or errors that add up."] * (len(failure.kernel.nodes) > 1)
        lines += [str(failure.verdict), f"To reproduce it: {command}"]
    if as_json:
        terminal.show_json(document)
    else:
        terminal.show(*lines, *(f"not run: {reason}" for reason in search.skipped), *job.notes())
    if search.failure:
        raise typer.Exit(1)
