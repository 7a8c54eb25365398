"""`emu targets`."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from emu.cli import terminal
from emu.errors import EmuError, InputError
from emu.isa.catalog import targets
from emu.isa.target import Target
from emu.isa.target_file import find_target, to_toml
from emu.isa.units import EVIDENCE_ORDER

_LEGEND = (
    "recorded: reproduces a device's outputs. published: agrees with a published model. assumed: neither.",
    "Every target also has the IEEE chains fma and mul_add.",
)


def list_targets(name: str | None, as_toml: bool, as_json: bool) -> None:
    if as_toml and (name is None or as_json):
        raise InputError("--toml prints one target, as in `emu targets h100 --toml`, and does not go with --json")
    if name is None and as_json:
        terminal.show_json({"targets": [_described(target) for target in targets().values()], "backends": _backends()})
    elif name is None:
        terminal.show(*_overview(), "", *_LEGEND, "`emu targets NAME` lists a target's units.", "")
        rows = [[name, "yes" if found["usable"] else "no", found["note"]] for name, found in _backends().items()]
        terminal.show(*terminal.table(["backend", "usable here", "note"], rows))
    elif as_json:
        terminal.show_json(_described(find_target(name)))
    else:
        terminal.show(*(to_toml(find_target(name)).splitlines() if as_toml else _details(find_target(name))))


def _backends() -> dict[str, dict[str, Any]]:
    from emu.backends.finding import blaming_the_backend, find_backend, named_backends

    found = {}
    for name in named_backends():
        try:
            backend = find_backend(name)
            with blaming_the_backend():
                notes = [backend.why_unavailable(), getattr(backend, "remark", None)]
        except EmuError as error:
            notes = [str(error)]
        found[name] = {"usable": notes[0] is None, "note": "; ".join(filter(None, notes[::-1]))}
    return found


def _described(target: Target) -> dict[str, Any]:
    defaults = {str(form): instruction for form, instruction in target.default_instructions().items()}
    return target.model_dump(exclude_none=True) | {"defaults": defaults}


def _listed(items: Iterable[object]) -> str:
    return " ".join(dict.fromkeys(map(str, items)))


def _overview() -> list[str]:
    rows = []
    for target in targets().values():
        counts = Counter(unit.evidence for unit in target.units)
        types = _listed(form for unit in target.units for form in unit.a)
        rows.append([target.name, target.description, *(counts[level] for level in EVIDENCE_ORDER[::-1]), types or "-"])
    return terminal.table(["target", "chip", *EVIDENCE_ORDER[::-1], "matrix unit types"], rows)


def _details(target: Target) -> list[str]:
    defaults, rows = target.default_instructions(), []
    for unit in target.units:
        mark = "*" if any(defaults.get(form) == unit.instruction for form in unit.a) else ""
        source = unit.source + (f"; mixed types: {unit.mixed_evidence}" if unit.mixed_evidence else "")
        rows.append(
            [
                unit.instruction + mark,
                unit.operands_text(),
                unit.accumulate,
                unit.arithmetic_text(),
                unit.evidence,
                source,
            ]
        )
    lines = [f"{target.name}: {target.description}".rstrip(": ")]
    lines += [f"also called {', '.join(target.aliases)}"] if target.aliases else []
    if rows:
        header = ["instruction", "operands", "into", "arithmetic", "evidence", "source"]
        lines += [
            "",
            *terminal.table(header, rows),
            "",
            "* is the default. L: block length. F: alignment bits.",
            _LEGEND[0],
        ]
    by_chain = _listed(form for form, instruction in defaults.items() if instruction == "fma")
    return [*lines, f"{_LEGEND[1]} fma is the default for {by_chain}."]
