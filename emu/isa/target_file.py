"""Finding a target by name, and reading and writing target files."""

import functools
import os
import re
from pathlib import Path
from typing import Any

from emu.errors import InputError, brief, located, unknown
from emu.host.files import PathLike, as_path, check_version, read_document, toml_lines
from emu.isa.catalog import targets
from emu.isa.target import Target
from emu.isa.units import Unit

TargetLike = Target | PathLike

VERSION = 1
MAX_BASES = 16


def find_target(spec: TargetLike) -> Target:
    if isinstance(spec, Target):
        return spec
    if isinstance(spec, str) and not _is_path(spec):
        return _by_name(spec)
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f"expected a target such as 'h100', or the path of a .toml file, got {brief(spec)}")
    return _load(as_path(spec), MAX_BASES)


def to_toml(target: Target) -> str:
    """A file to start a new chip from. Evidence is about one chip, so the copy's is `assumed`."""
    defaults = {str(form): instruction for form, instruction in target.default_instructions().items()}
    head = {"version": VERSION, "name": f"my-{target.name}", "description": target.description}
    units = [_borrowed(unit, target).model_dump(exclude_none=True) for unit in target.units]
    sections = [
        toml_lines(head | {"defines_nan": target.defines_nan} | ({"gfx": target.gfx} if target.gfx else {})),
        f"[defaults]\n{toml_lines(defaults)}",
    ]
    return "\n".join(sections + [f"[[units]]\n{toml_lines(unit)}" for unit in units])


def _is_path(spec: str) -> bool:
    return spec.lower().endswith(".toml") or "/" in spec or os.sep in spec


@functools.cache
def _by_name(name: str) -> Target:
    known = {alias: target for target in targets().values() for alias in (target.name, *target.aliases)}
    by_letters = {_letters(alias): target for alias, target in known.items()}
    if found := by_letters.get(_letters(name.partition(":")[0])):  # ROCm appends features: gfx942:xnack-
        return found
    raise unknown("target", name, known)


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.strip().lower())


def _load(path: Path, bases_left: int) -> Target:
    with located(path):
        document = read_document(path)
        check_version(document, VERSION)
        if strays := document.keys() - (keys := {"version", "base", *Target.model_fields} - {"aliases"}):
            raise unknown("key", min(strays), sorted(keys))
        del document["version"]
        fields = {"name": path.stem} | document
        if "base" in fields:
            with located("base"):
                base = _load_base(fields.pop("base"), path, bases_left)
            fields = _inherit(base, fields)
        return Target.parse(fields)


def _load_base(name: object, path: Path, bases_left: int) -> Target:
    if not isinstance(name, str):
        raise InputError(f"expected the name of a target, got {brief(name)}")
    if not _is_path(name):
        return _by_name(name)
    if bases_left == 0 or os.path.realpath(path.parent / as_path(name)) == os.path.realpath(path):
        raise InputError(f"the bases form a cycle, or a line of more than {MAX_BASES}")
    return _load(path.parent / as_path(name), bases_left - 1)


def _inherit(base: Target, fields: dict[str, Any]) -> dict[str, Any]:
    """The file's units come first, take over their types from the base's, and become their default."""
    own = Target.parse({key: value for key, value in fields.items() if key != "defaults"})
    units = list(own.units)
    for unit in base.units:
        place = unit.instruction, unit.accumulate, unit.scaling
        rivals = [new for new in own.units if (new.instruction, new.accumulate, new.scaling) == place]
        left = {a: tuple(b for b in unit.b if not any(new.takes(a, b) for new in rivals)) for a in unit.a}
        for b in filter(None, dict.fromkeys(left.values())):
            a = tuple(form for form in left if left[form] == b)
            units.append(_borrowed(unit, base).model_copy(update={"a": a, "b": b}))
    own_types = {form for unit in own.units for form in unit.a if not unit.scaling}
    inherited = {form: name for form, name in base.default_instructions().items() if form not in own_types}
    chosen = Target.parse({"name": own.name, "units": units, "defaults": fields.get("defaults", {})}).defaults
    return (
        {"defines_nan": base.defines_nan, "gfx": base.gfx}
        | fields
        | {"units": units, "defaults": inherited | dict(chosen)}
    )


def _borrowed(unit: Unit, owner: Target) -> Unit:
    return unit.model_copy(update={"evidence": "assumed", "mixed_evidence": None, "source": f"copied from {owner}"})
