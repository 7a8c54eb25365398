"""The entry of one target and precision in a report, and its parts as text."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from emu.host.text import table
from emu.isa.units import EVIDENCE_ORDER

Run = dict[str, Any]

_FIGURES = tuple(f"{name}{tail}" for name in ("relative_error", "cosine", "top1_agreement") for tail in ("", "_spread"))
_SHOWN_LAYERS = 5
_STANDARD_ERRORS = 2  # Figures that are closer than this many are not ranked.


def run_entry(
    target: str,
    precision: str,
    outputs: dict[str, dict[str, Any]] | None = None,
    layers: Sequence[dict[str, Any]] = (),
    units: dict[str, str] | None = None,
    notes: Sequence[str] = (),
    unsupported: str | None = None,
) -> Run:
    """A run's own figures are those of its worst output. A single number, such as a loss, counts only if all are."""
    outputs, units = outputs or {}, units or {}
    candidates = [name for name, figures in outputs.items() if "value" not in figures] or list(outputs)
    worst = max(candidates, key=lambda name: outputs[name]["relative_error"], default=None)
    return {
        "target": target,
        "precision": precision,
        "unsupported": unsupported,
        "output": worst,
        **{key: None if worst is None else outputs[worst][key] for key in _FIGURES},
        "evidence": min(units.values(), key=EVIDENCE_ORDER.index, default=None if unsupported else "published"),
        "units": units,
        "outputs": outputs,
        "layers": sorted(layers, key=lambda layer: -math.hypot(layer["quantization_error"], layer["arithmetic_error"])),
        "notes": list(notes),
    }


def _with_spread(run: Run, key: str, style: str, spread_style: str) -> str:
    if run[key] is None:
        return "-"
    error = run[f"{key}_spread"]["standard_error"]
    return format(run[key], style) + ("" if error is None else f" ± {error:{spread_style}}")


def cells(run: Run) -> list[str]:
    """Its row in the table of runs."""
    return [
        run["precision"],
        run["target"],
        _with_spread(run, "relative_error", ".2e", ".0e"),
        _with_spread(run, "cosine", ".6f", ".0e"),
        _with_spread(run, "top1_agreement", ".1%", ".1%"),
        run["evidence"] or "-",
        run["unsupported"] or _aside(run),
    ]


def _aside(run: Run) -> str:
    parts = [f"of {run['output']}"] if len(run["outputs"]) > 1 else []
    parts += [
        f"{name} {figures['value']:.5g} (float64: {figures['reference_value']:.5g})"
        for name, figures in run["outputs"].items()
        if "value" in figures
    ]
    if count := sum(layer["left_alone"] is not None for layer in run["layers"]):
        parts.append(f"{count:,} of {len(run['layers']):,} layers NOT quantised")
    return "; ".join(parts)


def remarks(runs: list[Run]) -> list[str]:
    """Which targets cannot be told from the best at each precision, and the runs' notes."""
    lines = []
    for precision in dict.fromkeys(run["precision"] for run in runs):
        measured = [run for run in runs if run["precision"] == precision and not run["unsupported"]]
        best = min(measured, key=lambda run: run["relative_error"], default=None)
        close = [run["target"] for run in measured if best and _is_within_noise(run, best)]
        if len(close) > 1:
            lines.append(f"In {precision}, these inputs do not rank {', '.join(close[:-1])} and {close[-1]}.")
    return lines + list(dict.fromkeys(note for run in runs for note in run["notes"]))


def _is_within_noise(run: Run, other: Run) -> bool:
    """With one row there is no spread, and so no ranking."""
    errors = [entry["relative_error_spread"]["standard_error"] for entry in (run, other)]
    distance = abs(run["relative_error"] - other["relative_error"])
    if None in errors:
        return bool(math.isfinite(distance))
    return bool(distance <= _STANDARD_ERRORS * math.hypot(*errors))


def alike(runs: list[Run]) -> list[list[Run]]:
    """The runs that quantise alike, and so share a table."""
    groups: dict[Any, list[Run]] = {}
    for run in runs:
        errors = frozenset((layer["name"], layer["quantization_error"]) for layer in run["layers"])
        groups.setdefault((run["precision"], errors), []).append(run)
    return list(groups.values())


def share(value: float) -> str:
    return "0" if not value else f"{value:.2%}" if value >= 1e-4 else "<0.01%"


def worst_layers(group: list[Run]) -> list[str]:
    layers, targets = group[0]["layers"], [run["target"] for run in group]
    arithmetic = [{layer["name"]: layer["arithmetic_error"] for layer in run["layers"]} for run in group]
    rows = [
        [
            layer["name"] or "(the model)",
            f"{layer['quantization_error']:.2e}",
            *(f"{errors[layer['name']]:.2e}" for errors in arithmetic),
            *(
                f"{share(layer[f'activations_{what}'])} / {share(layer[f'weights_{what}'])}"
                for what in ("clipped", "flushed")
            ),
        ]
        for layer in layers[:_SHOWN_LAYERS]
    ]
    header = [
        "layer",
        "quantising",
        *(f"{target}'s arithmetic" for target in targets),
        "clipped x / w",
        "flushed x / w",
    ]
    title = f"The worst of {len(layers):,} layer(s) in {group[0]['precision']} on {', '.join(targets)}:"
    return [title, *table(header, rows), *left_alone(layers)]


def left_alone(layers: list[dict[str, Any]]) -> list[str]:
    """A line for each reason, with the first layer that it applies to."""
    in_order = sorted((layer for layer in layers if layer["left_alone"]), key=lambda layer: layer["position"])
    counts, firsts = Counter(layer["left_alone"] for layer in in_order), dict[str, str]()
    for layer in in_order:
        firsts.setdefault(layer["left_alone"], layer["name"] or "(the model)")
    return [
        f"left alone: {firsts[reason]}{f' and {count - 1:,} more' if count > 1 else ''}, as {reason}"
        for reason, count in counts.items()
    ]
