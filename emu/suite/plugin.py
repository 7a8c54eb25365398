"""A user's Python file that supplies goldens, inputs or tolerances."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from emu.backends.finding import Script, blaming_the_backend
from emu.backends.function import FunctionBackend
from emu.check.standards import find_standard
from emu.dtypes.formats import Array, format_of
from emu.errors import BackendError, InputError, brief, located
from emu.isa.target import Target
from emu.suite.tables.plans import Plan


class Hooks(NamedTuple):
    """What a plugin offers, by the op's name in lower case. It holds no code, so any process can have it."""

    goldens: frozenset[str] = frozenset()
    inputs: frozenset[str] = frozenset()
    tolerances: Mapping[str, Mapping[str | None, str]] = {}  # By the output's type; None stands for any.


class Plugin:
    def __init__(self, script: Script) -> None:
        with located(script.path):
            try:
                module = script.module()
            except BackendError as error:
                raise InputError(str(error)) from None
            self.goldens, self.inputs, tolerances = (
                _table(module, name) for name in ("GOLDENS", "INPUTS", "TOLERANCES")
            )
            if not (self.goldens or self.inputs or tolerances):
                raise InputError("a plugin defines GOLDENS, INPUTS or TOLERANCES, each a dict by the op's name")
            if strays := [value for value in (*self.goldens.values(), *self.inputs.values()) if not callable(value)]:
                raise InputError(f"GOLDENS and INPUTS hold functions, not {brief(strays[0])}")
            with located("TOLERANCES"):
                by_type = {key: _by_type(given) for key, given in tolerances.items()}
        self.hooks = Hooks(frozenset(self.goldens), frozenset(self.inputs), by_type)


def call_hook(function: Callable[..., Any], plan: Plan, inputs: Mapping[str, Array], target: Target) -> Any:
    """It gets what a backend's function would, and any attributes that it names."""
    parameters = inspect.signature(function).parameters
    takes_any = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
    options = {key: value for key, value in plan.attributes.items() if key in parameters or takes_any}
    with located("the plugin"), blaming_the_backend():
        return FunctionBackend(function, "plugin", options).call(plan.kernel, inputs, target, {})


def _table(module: Any, name: str) -> dict[str, Any]:
    if not isinstance(table := getattr(module, name, {}), Mapping):
        raise InputError(f"{name} must be a dict by the op's name, not {brief(table)}")
    return {str(key).lower(): value for key, value in table.items()}


def _by_type(given: Any) -> dict[str | None, str]:
    found = {format_of(key).name: spec for key, spec in given.items()} if isinstance(given, Mapping) else {None: given}
    for spec in found.values():
        find_standard(spec, {})
    return dict(found)  # type: ignore[arg-type]
