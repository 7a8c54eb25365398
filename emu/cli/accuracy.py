"""`emu accuracy`."""

from emu.check import accuracy as measuring
from emu.check.accuracy.precisions import precision_name
from emu.check.accuracy.report import SUFFIXES
from emu.cli import terminal
from emu.cli.job import load_job
from emu.cli.options import KernelOptions
from emu.cli.running import find_targets
from emu.errors import UnsupportedError
from emu.host.files import check_outputs, checked_destination


def accuracy(source: KernelOptions, target_texts: list[str], texts: list[str], out: str | None, as_json: bool) -> None:
    precisions = [precision_name(part) for text in texts for part in text.split(",") if part.strip()]
    targets, job = find_targets(target_texts), load_job(source)
    paths = [] if out is None else [checked_destination(out, SUFFIXES)]
    check_outputs("--out", paths)
    report = measuring.accuracy(job.kernel, job.inputs, targets=targets, precisions=precisions)
    document = report.to_json()
    if all(run["unsupported"] for run in document["runs"]):
        raise UnsupportedError(
            "\n  ".join(["nothing was measured:", *(run["unsupported"] for run in document["runs"])])
        )
    for path in paths:
        report.save(path)
    if as_json:
        terminal.show_json(document | {"generated": job.generated, "seed": job.seed, "files": paths})
    else:
        warning = ["Generated inputs have none of real data's outliers. Give your own with --inputs."]
        terminal.show(
            str(report), *job.notes(), *(warning if job.generated else []), *(f"wrote {path}" for path in paths)
        )
