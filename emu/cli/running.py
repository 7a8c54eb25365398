"""`emu run`."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from emu.backends.running import check_support, run_backend
from emu.check.accuracy.outputs import relative_error
from emu.check.comparing import compare
from emu.check.evidence import evidence_lines
from emu.check.pair import as_float64
from emu.check.provenance import backend_notes, provenance_of
from emu.check.report import decimal
from emu.check.tracing import findings, trace_ops
from emu.cli import terminal
from emu.cli.job import load_backend, load_job
from emu.cli.options import KernelOptions
from emu.dtypes.files import check_destination, write_tensors
from emu.dtypes.formats import Array
from emu.errors import InputError, located
from emu.host.files import all_or_none, as_path, check_outputs
from emu.isa.target import Target
from emu.isa.target_file import each_chip_once, find_target
from emu.kernels.evaluate import products_of
from emu.kernels.types import TensorType, type_of
from emu.kernels.writing import hash_of_tensors
from emu.passes.quantized import fold_hints

_PREVIEW = 6


def target_texts(texts: list[str]) -> list[str]:
    """`h100,a100` names two."""
    return [part for text in texts for part in ([text] if Path(text).suffix else text.split(",")) if part.strip()]


def find_targets(texts: list[str]) -> list[Target]:
    targets = each_chip_once(map(find_target, target_texts(texts) or [""]))
    names = [file_label(target).lower() for target in targets]
    if len(set(names)) < len(names):
        raise InputError(f"two different targets share a name: {', '.join(map(str, targets))}. Rename one in its file")
    return targets


def file_label(target: Target) -> str:
    return re.sub(r"[^\w-]", "_", target.name)[:64]


def paths_for(out: str | None, targets: list[Target]) -> list[Path | None]:
    if out is None:
        return [None] * len(targets)
    path = as_path(out)
    if len(targets) == 1 or not path.name:
        return [path] * len(targets)
    return [path.with_name(f"{path.stem}.{file_label(target)}{path.suffix}") for target in targets]


def run(
    source: KernelOptions,
    texts: list[str],
    backend_spec: str,
    backend_options: list[str] | None,
    out: str | None,
    save_inputs: str | None,
    passes: list[str],
    trace: bool,
    as_json: bool,
) -> None:
    targets, backend, job = find_targets(texts), load_backend(backend_spec, backend_options), load_job(source)
    if trace and backend.name != "emu":
        raise InputError("--trace follows the model. To find the op at which a backend differs, use verify --per-op")
    kernels = {target: job.lowered(target, passes).kernel for target in targets}
    for target, kernel in kernels.items():
        products_of(kernel, target)
        check_support(backend, kernel, target)
    paths = paths_for(out, targets)
    input_files = {} if save_inputs is None else _files_for(as_path(save_inputs), list(job.inputs))
    output_files = [{} if path is None else _files_for(path, list(job.kernel.outputs)) for path in paths]
    if any(path.resolve() in map(Path.resolve, input_files) for files in output_files for path in files):
        raise InputError("--out and --save-inputs name the same file")
    check_outputs("--save-inputs", input_files)
    check_outputs("--out", [path for files in output_files for path in files])
    results, facts = [], []
    for target, kernel in kernels.items():
        results.append(run_backend(backend, kernel, job.inputs, target))
        facts.append(provenance_of(kernel, job.inputs, target, backend))
    written = [(input_files, job.inputs, None), *zip(output_files, results, facts, strict=True)]
    with all_or_none():
        for files, tensors, provenance in written:
            for path, names in files.items():
                write_tensors(path, {name: tensors[name] for name in names}, provenance)
    runs = [
        provenance | {"outputs": {name: _summary(x, results[0][name]) for name, x in outputs.items()}}
        for provenance, outputs in zip(facts, results, strict=True)
    ]
    traces = [trace_ops(kernel, job.inputs, target) for target, kernel in kernels.items() if trace]
    for found, steps in zip(runs, traces, strict=False):
        found["trace"] = {"ops": [step._asdict() for step in steps], "findings": findings(steps)}
    hints = [hint for target, kernel in kernels.items() for hint in fold_hints(kernel, target)]
    file_names = [str(path) for files, _, _ in written for path in files]
    if as_json:
        terminal.show_json(
            {"runs": runs, "generated": job.generated, "seed": job.seed, "files": file_names, "hints": hints}
        )
    else:
        lines = _one_target(runs[0]) if len(runs) == 1 else _several_targets(runs)
        traced = [line for found in runs if trace for line in _trace(found)]
        terminal.show(*traced, *lines, *hints, *job.notes(), *(f"wrote {name}" for name in file_names))


def _files_for(path: Path, names: list[str]) -> dict[Path, list[str]]:
    """A format that holds one tensor gets a file for each."""
    files = {path: names}
    if len(names) > 1 and path.suffix.lower() in (".npy", ".bin", ".raw"):
        labels = [re.sub(r"[^\w-]", "_", name)[:100] for name in names]
        if len({label.lower() for label in labels}) == len(names):
            files = {
                path.with_name(f"{path.stem}.{label}{path.suffix}"): [name]
                for label, name in zip(labels, names, strict=True)
            }
    for file, held in files.items():
        with located(file):
            check_destination(file, held)
    return files


def _summary(x: Array, first: Array) -> dict[str, Any]:
    values = as_float64(x)
    finite = values[np.isfinite(values)]
    [difference] = compare(x, first).tensors
    return {
        "dtype": type_of(x).dtype.name,
        "shape": x.shape,
        "sha256": hash_of_tensors({"": x}),
        "first_values": [decimal(np.asarray(value)) for value in x.reshape(-1)[:_PREVIEW]],
        "min": float(finite.min()) if finite.size else None,
        "max": float(finite.max()) if finite.size else None,
        "nans": int(np.isnan(values).sum()),
        "infinities": int(np.isinf(values).sum()),
        "differing_from_first": difference.differing,
        "max_ulp_from_first": difference.max_ulp,
        "relative_error_from_first": relative_error(values, as_float64(first)) if difference.differing else 0.0,
    }


def _trace(found: dict[str, Any]) -> list[str]:
    rows = [
        [
            step["name"],
            step["op"],
            step["type"],
            *(f"{step[key]:.4g}" for key in ("least", "greatest", "error")),
            step["event"] or (f"clips {step['clipped']:.2%}" if step["clipped"] else ""),
        ]
        for step in found["trace"]["ops"]
    ]
    header = [f"value on {found['target']}", "op", "type", "least", "greatest", "error against float64", ""]
    return [*found["trace"]["findings"], "", *terminal.table(header, rows), ""]


def _title(name: str, summary: dict[str, Any]) -> str:
    return f"{name} {TensorType(summary['dtype'], summary['shape'])}"


def _one_target(found: dict[str, Any]) -> list[str]:
    lines = []
    for name, summary in found["outputs"].items():
        facts = [f"from {summary['min']:.6g} to {summary['max']:.6g}"] if summary["min"] is not None else []
        facts += [
            f"{summary[key]:,} {word}" for key, word in (("nans", "NaN"), ("infinities", "infinite")) if summary[key]
        ]
        more = ["..."] if np.prod(summary["shape"]) > _PREVIEW else []
        lines.append(f"{_title(name, summary)}: {', '.join([*facts, 'hash ' + summary['sha256'][:12]])}")
        lines.append(f"  [{', '.join(summary['first_values'] + more)}]")
    if found["backend"] == "float64":
        return [*lines, "computed in float64, with no device rounding"]
    return [
        *lines,
        f"computed by {found['backend']} for {found['target']}",
        *evidence_lines(found),
        *backend_notes(found),
    ]


def _several_targets(runs: list[dict[str, Any]]) -> list[str]:
    lines, first = [], runs[0]["target"]
    for name, summary in runs[0]["outputs"].items():
        rows, owners = [], dict[str, str]()
        for found in runs:
            own = found["outputs"][name]
            twin = owners.setdefault(own["sha256"], found["target"])
            instructions = ", ".join(dict.fromkeys(unit["instruction"] for unit in found["units"])) or "-"
            row = [
                found["target"],
                instructions,
                found["evidence"],
                own["differing_from_first"],
                own["max_ulp_from_first"],
                f"{own['relative_error_from_first']:.2g}",
            ]
            rows.append([*row, own["sha256"][:12], "" if twin == found["target"] else twin])
        header = [
            "target",
            "instruction",
            "evidence",
            f"differ from {first}",
            "max ulp",
            "relative error",
            "hash",
            "same bits as",
        ]
        lines += [
            f"{_title(name, summary)}, {int(np.prod(summary['shape'])):,} elements",
            *terminal.table(header, rows),
            "",
        ]
    return lines[:-1]
