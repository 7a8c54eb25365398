"""Finding a target by name, and reading and writing target files."""

import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from emu.dtypes.formats import Format
from emu.errors import InputError, UnsupportedError, brief, located, unknown
from emu.host.files import PathLike, as_path, check_version, read_document, toml_text
from emu.isa import aliases
from emu.isa.catalog import targets
from emu.isa.target import Target
from emu.isa.units import Unit

TargetLike = Target | PathLike

VERSION = 1
MAX_BASES = 16
_IDENTITY = ("name", "description", "aliases")  # All that a file does not inherit from its base.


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
    fields = _as_copy(target).model_dump(exclude_none=True, exclude={"aliases", "defaults"})
    tables = {key: fields.pop(key) for key in ("approximations", "units")}
    defaults = {str(form): instruction for form, instruction in target.default_instructions().items()}
    head = {"version": VERSION} | fields | {"name": f"my-{target.name}", "defaults": defaults}
    return toml_text(head | {key: rows for key, rows in tables.items() if rows})


def _is_path(spec: str) -> bool:
    return spec.lower().endswith(".toml") or "/" in spec or os.sep in spec


@functools.cache
def _by_name(name: str) -> Target:
    known = {alias: target for target in targets().values() for alias in (target.name, *target.aliases)}
    by_letters = {aliases.letters(alias): alias for alias in known}
    typed = aliases.letters(name.partition(":")[0])  # ROCm appends features: gfx942:xnack-
    if alias := by_letters.get(re.sub(r"^(nvidia|amd|intel)?(geforce|radeon(pro|aipro)?|instinct|tesla)?", "", typed)):
        return _alias(known[alias], alias)
    if chip := aliases.unmodelled_chip(name):
        raise UnsupportedError(f"we have no model of {chip} units. {aliases.PROBE_ADVICE}")
    raise unknown("target", name, known)


_alias = functools.cache(aliases.as_alias)


def each_chip_once(chips: Iterable[Target]) -> list[Target]:
    """Without repeats. Of a built-in chip and its aliases, which give the same bits, the first stands for all."""

    def key(chip: Target) -> object:
        own = targets().get(chip.name)
        return chip.name if own and chip.aliases and chip.aliases == own.aliases else chip  # A file can give none.

    firsts: dict[object, Target] = {}
    for chip in chips:
        firsts.setdefault(key(chip), chip)
    return list(firsts.values())


def _load(path: Path, bases_left: int) -> Target:
    with located(path):
        document = read_document(path)
        check_version(document, VERSION)
        keys = {"version", "base", *Target.model_fields} - {"aliases"}
        if strays := document.keys() - keys:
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
    """Every field of the base that the file does not give. Units and their defaults are merged, type by type."""
    base = _as_copy(base)
    own = Target.parse({key: value for key, value in fields.items() if key != "defaults"})
    inherited = {key: value for key, value in base if key not in _IDENTITY}
    given = {key: value for key, value in own if key in own.model_fields_set}

    # The file's units come first, so they become the default for their types.
    units = [*own.units, *(part for unit in base.units for part in _not_replaced(unit, own.units))]
    own_types = {form for unit in own.units for form in unit.a if not unit.scaling}
    defaults = {form: name for form, name in base.default_instructions().items() if form not in own_types}
    chosen = Target.parse({"name": own.name, "units": units, "defaults": fields.get("defaults", {})}).defaults
    return inherited | given | {"units": units, "defaults": defaults | dict(chosen)}


def _not_replaced(unit: Unit, replacements: tuple[Unit, ...]) -> list[Unit]:
    """What is left of a base's unit: the pairs of types that no new unit of the same instruction takes."""
    place = unit.instruction, unit.accumulate, unit.scaling
    rivals = [new for new in replacements if (new.instruction, new.accumulate, new.scaling) == place]
    firsts_by_seconds: dict[tuple[Format, ...], list[Format]] = {}
    for a in unit.a:
        if seconds := tuple(b for b in unit.b if not any(new.takes(a, b) for new in rivals)):
            firsts_by_seconds.setdefault(seconds, []).append(a)
    return [unit.model_copy(update={"a": tuple(a), "b": b}) for b, a in firsts_by_seconds.items()]


def _as_copy(target: Target) -> Target:
    """The same chip with all its evidence `assumed`, since what is known of one chip says nothing of another."""
    borrowed = {"evidence": "assumed", "source": f"copied from {target}"}
    units = tuple(unit.model_copy(update=borrowed | {"mixed_evidence": None}) for unit in target.units)
    approximations = tuple(entry.model_copy(update=borrowed) for entry in target.approximations)
    return target.model_copy(update={"units": units, "approximations": approximations})
