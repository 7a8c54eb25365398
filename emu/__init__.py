"""A bit-exact CPU model of ML accelerators. What `__all__` lists is public; everything else is private."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

# These three register their backends and file types with the layers below them.
from emu import onnx as onnx
from emu import torch as torch
from emu import triton as triton
from emu.version import __version__ as __version__

if TYPE_CHECKING:
    from emu import ptx as ptx
    from emu import testing as testing
    from emu.backends.base import Backend as Backend
    from emu.backends.running import run as run
    from emu.check.accuracy import accuracy as accuracy
    from emu.check.comparing import assert_matches as assert_matches
    from emu.check.comparing import compare as compare
    from emu.check.explain import explain as explain
    from emu.check.verifying import verify as verify
    from emu.dtypes.files import load_tensors as load_tensors
    from emu.dtypes.files import save_tensors as save_tensors
    from emu.errors import EmuError as EmuError
    from emu.isa.catalog import targets as targets
    from emu.isa.target import Target as Target
    from emu.kernels.files import load as load
    from emu.kernels.graph import Kernel as Kernel
    from emu.kernels.signatures import *  # noqa: F403
    from emu.kernels.trace import kernel as kernel
    from emu.passes.lowering import lower as lower
    from emu.standin.device import device as device

# The other public names are the ops. Nothing is imported until it is used, because numba takes a second to load.
_HOMES = {
    "Backend": "backends.base",
    "EmuError": "errors",
    "Kernel": "kernels.graph",
    "Target": "isa.target",
    "accuracy": "check.accuracy",
    "assert_matches": "check.comparing",
    "compare": "check.comparing",
    "device": "standin.device",
    "explain": "check.explain",
    "kernel": "kernels.trace",
    "load": "kernels.files",
    "load_tensors": "dtypes.files",
    "lower": "passes.lowering",
    "run": "backends.running",
    "save_tensors": "dtypes.files",
    "targets": "isa.catalog",
    "verify": "check.verifying",
}


def _ops() -> dict[str, Any]:
    return dict(importlib.import_module("emu.kernels.registry").op_functions())


def _load(name: str) -> Any:
    if name == "__all__":
        return sorted([*_HOMES, *_ops()])
    if name in _HOMES:
        return getattr(importlib.import_module(f"emu.{_HOMES[name]}"), name)
    if name.isidentifier() and not name.startswith("_"):
        if importlib.util.find_spec(f"emu.{name}"):
            return importlib.import_module(f"emu.{name}")
        if name in _ops():
            return _ops()[name]
    raise AttributeError(f"module 'emu' has no attribute {name!r}")


if not TYPE_CHECKING:  # A type checker that saw this would let any misspelt name pass.

    def __getattr__(name: str) -> Any:
        globals()[name] = _load(name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*_load("__all__"), "__version__"]
