"""Compiling with numba, through a disk cache that cannot go stale.

numba's own cache misses an edit to a callee in another file, and two processes that save different specialisations of
one function at once can swap their code. Here the folder is named by a hash of all of emu's source, the toolchain and
the CPU, and each specialisation has a file of its own.
"""

import contextlib
import functools
import hashlib
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler_lock
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from emu.errors import InputError
from emu.host import progress
from emu.host.files import replacing

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "boundscheck": False}
_callbacks: list[CFunc] = []  # Their addresses must stay valid.

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit the lock, held for ever.
    _lock = compiler_lock.global_compiler_lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=lambda: _lock.__init__())


def jitable(function: Function) -> Function:
    """Let compiled functions call `function`."""
    register_jitable(**_OPTIONS)(function)
    return function


def compile_function(function: Callable[..., Any], signature: Any, *, allocates: bool = True) -> Callable[..., Any]:
    """Compile `function` to be called from Python, without the GIL. One that allocates pays for counting references."""
    dispatcher = numba.njit(nogil=True, _nrt=allocates, **_OPTIONS)(function)
    dispatcher._cache = _DiskCache(function, function.__qualname__)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher  # type: ignore[no-any-return]


def compile_callback(function: Callable[..., Any], key: str) -> int:
    """Compile `int64 function(int64 *arguments)` and return its address. `key` tells specialisations apart."""
    name = f"{function.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    function.__name__ = function.__qualname__ = name  # numba derives the symbol from it.
    callback: Any = CFunc(function, ((numba.types.CPointer(numba.int64),), numba.int64), {}, _OPTIONS)
    callback._cache = _DiskCache(function, name)
    callback.compile()
    _callbacks.append(callback)
    return int(callback.address)


@functools.cache
def cpu_features() -> frozenset[str]:
    """The instruction set extensions that numba compiles for."""
    _, name, features = cpu_target.target_context.codegen().magic_tuple()
    return frozenset(feature[1:] for feature in features.split(",") if feature.startswith("+") and name != "generic")


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def cache_root() -> Path:
    if chosen := os.environ.get("EMU_CACHE_DIR"):
        return Path(chosen)
    if chosen := os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME"):
        return Path(chosen) / "emu"
    return Path(os.path.expanduser("~/.cache/emu"))


def _source_stamp() -> bytes:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


_SOURCE_STAMP = _source_stamp()  # Taken at import: a later edit must not label the code that is already loaded.


@functools.cache
def _cache_folder() -> Path:
    toolchain = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
    cpu = cpu_target.target_context.codegen().magic_tuple()
    return cache_root() / hashlib.sha256(_SOURCE_STAMP + repr((toolchain, cpu)).encode()).hexdigest()[:20]


class _DiskCache(caching.NullCache):  # type: ignore[misc]
    """One compiled function in one file: a checksum, then numba's serialised result."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.path = _cache_folder() / f"{function.__module__}.{name}.bin"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with contextlib.suppress(OSError):
            data = self.path.read_bytes()
            if hashlib.sha256(data[32:]).digest() == data[:32]:
                return numba.core.compiler.CompileResult._rebuild(context, *numba.core.serialize.loads(data[32:]))
        progress.listener.compiling()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        progress.listener.compiled()
        data = numba.core.serialize.dumps(result._reduce())
        with contextlib.suppress(OSError, InputError):  # Without a cache we only compile again.
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self.path) as temporary:
                temporary.write_bytes(hashlib.sha256(data).digest() + data)
