"""`exec:PROGRAM`: any program as a backend. docs/backends.md describes the folder that it is handed."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from emu.backends.base import Backend
from emu.dtypes.files import load_tensors, raw
from emu.dtypes.formats import Array
from emu.errors import BackendError, InputError, brief
from emu.host.files import read_document
from emu.isa.target import Target
from emu.kernels.graph import Kernel

VERSION = 1
_SHOWN_OUTPUT = 2000


class ProgramBackend(Backend):
    def __init__(self, command: str, options: dict[str, Any]) -> None:
        self.name, self.options, self.facts = f"exec:{command}", options, dict[str, Any]()
        self.timeout = options.pop("timeout", None)
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and 0 < self.timeout < 1e6):
            raise InputError(f"the option timeout must be a number of seconds, not {brief(self.timeout)}")
        try:
            self.words = [command] if os.path.isfile(command) else shlex.split(command)
        except ValueError as error:
            raise InputError(f"cannot read the command {command!r}: {error}") from None
        if not self.words:
            raise InputError("exec: needs a program, as in exec:./harness")

    def why_unavailable(self) -> str | None:
        if shutil.which(self.words[0]):
            return None
        hint = f" For a file in this folder, write ./{self.words[0]}" if "/" not in self.words[0] else ""
        return f"{self.words[0]} is not an executable file.{hint}"

    def device_seconds(self) -> float | None:
        seconds = self.facts.get("device_seconds")
        return seconds if isinstance(seconds, int | float) else None

    def provenance(self) -> dict[str, Any]:
        return {key: value for key, value in self.facts.items() if key != "device_seconds"}

    def run(self, kernel: Kernel, inputs: Mapping[str, Array], target: Target) -> dict[str, Array]:
        types = kernel.types_for(inputs)
        with tempfile.TemporaryDirectory(prefix="emu-") as name:
            folder, lines, files = Path(name), [f"version {VERSION}", f"target {quote(target.name, safe='')}"], {}
            kernel.save(folder / "kernel.json")
            for role, names in (("input", inputs), ("output", kernel.outputs)):
                for position, tensor in enumerate(names):
                    file = files[role, tensor] = folder / f"{role}_{position}.bin"
                    fields = [role, quote(tensor, safe=""), file.name, types[tensor].dtype, types[tensor].rank]
                    lines.append(" ".join(map(str, [*fields, *types[tensor].shape])))
                    if role == "input":
                        raw.write(file, inputs[tensor])
            (folder / "job.txt").write_text("\n".join(lines) + "\n")
            self._launch([*self.words, name, *(f"{key}={value}" for key, value in self.options.items())])
            try:
                self.facts = read_document(facts) if (facts := folder / "provenance.json").exists() else {}
                return {
                    tensor: load_tensors(file, dtype=types[tensor].dtype, shape=types[tensor].lengths)[file.stem]
                    for (role, tensor), file in files.items()
                    if role == "output"
                }
            except InputError as error:
                raise BackendError(f"what it wrote is wrong: {str(error).replace(name + os.sep, '')}") from None

    def _launch(self, command: list[str]) -> None:
        with tempfile.TemporaryFile() as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            with subprocess.Popen(command, start_new_session=True, **streams) as process:
                try:
                    status = process.wait(self.timeout)
                except BaseException as error:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # Its children too.
                    if isinstance(error, subprocess.TimeoutExpired):
                        raise BackendError(f"it did not finish in {self.timeout} s") from None
                    raise
            if status:
                log.seek(max(log.seek(0, os.SEEK_END) - _SHOWN_OUTPUT, 0))
                end = f"exited with status {status}" if status > 0 else f"was killed: {signal.strsignal(-status)}"
                raise BackendError(f"it {end}\n{log.read().decode(errors='replace')}".rstrip())
