"""Hypothesis strategies that aim where numerical bugs live, and a fuzzer. pytest loads this, so it is lazy."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from emu.testing.fuzzing import fuzz
    from emu.testing.strategies import cases, inputs, tensors

__all__ = ["cases", "fuzz", "inputs", "tensors"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'emu.testing' has no attribute {name!r}")
    return getattr(importlib.import_module(f"emu.testing.{'fuzzing' if name == 'fuzz' else 'strategies'}"), name)
