"""The `triton` backend."""

import contextlib
import functools
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from emu.backends.base import Backend
from emu.dtypes.formats import TF32, Array
from emu.errors import EmuError, InputError, brief, install_hint
from emu.isa.selection import select
from emu.isa.target import Target
from emu.isa.target_file import find_target
from emu.kernels.evaluate import evaluate
from emu.kernels.graph import Kernel, Node
from emu.triton import assembly
from emu.triton.compiler_rules import has_rules, why_unusable
from emu.triton.machine import TritonMachine, tiling
from emu.triton.programs import Program
from emu.triton.sessions import emulated_target

_HAS_RUN_ON = ("sm_90",)
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


class TritonBackend(Backend):
    """Each primitive is one launch, on the attached GPU or inside `emulate`. It is for checking, and is not fast."""

    name = "triton"
    remark = "it has run on an H100, and on no other GPU"

    def __init__(self, device: int = 0) -> None:
        if type(device) is not int or device < 0:
            raise InputError(f"the option device is a GPU's number, such as 0, not {brief(device)}")
        self.device = device
        self.programs: set[Program] = set()  # Those of the last run.
        self._seconds = 0.0

    def why_unavailable(self) -> str | None:
        if emulated_target():
            return None
        if not any(map(os.path.exists, _DRIVER_FILES)):  # Quicker than asking torch.
            return f"there is no NVIDIA or AMD GPU. Record on a machine with one. {install_hint('triton')}"
        if reason := why_unusable():
            return reason
        import torch

        if self.device >= (count := torch.cuda.device_count()):
            return f"torch {torch.__version__} sees {count} GPU(s). If it is a CPU build, `pip install -U torch`"
        return None

    def _architecture(self) -> str:
        import torch

        properties = torch.cuda.get_device_properties(self.device)
        if torch.version.hip:
            return str(properties.gcnArchName).partition(":")[0]
        return f"sm_{properties.major}{properties.minor}"

    def _attached_chip(self) -> Target | None:
        if emulated := emulated_target():
            return emulated
        with contextlib.suppress(EmuError):
            return find_target(self._architecture())
        return None

    def attached_target(self) -> str:
        """The name of the attached device's target, or its architecture if it has none."""
        chip = self._attached_chip()
        return chip.name if chip else self._architecture()

    def why_unsupported(self, kernel: Kernel, node: Node, target: Target) -> str | None:
        attached = self._attached_chip()
        if attached is None or attached.architecture != target.architecture:
            return f"the target is {target}, but the attached device is {self.attached_target()}"
        if not has_rules(target):
            return f"what Triton compiles for {target} is not known"
        if node.op.on_host or node.op.library_followed(node.options):
            return "it has no Triton form"
        for request in node.op.requests(node.argument_types(kernel.types), node.options):
            product = select(target, *request)
            if product.unit.is_ieee_chain:
                if product.a == TF32 or product.unit.accumulate.bits < 32:
                    return "its IEEE chains take no tf32, and accumulate in 32 or 64 bits"
            elif isinstance(reason := tiling(target, product), str):
                return reason
        return None

    def why_approximate(self, kernel: Kernel, target: Target) -> str | None:
        return None

    def device_seconds(self) -> float | None:
        return None if emulated_target() else self._seconds

    def provenance(self) -> dict[str, Any]:
        import torch
        import triton

        versions = {"triton": triton.__version__, "torch": str(torch.__version__)}
        if emulated_target():
            return {"device": "emu.triton.emulate", "is_model": True, **versions}
        facts = {"device": torch.cuda.get_device_name(self.device), "driver": driver_version(), **versions}
        return facts | ({} if self._architecture() in _HAS_RUN_ON else {"caution": self.remark})

    def run(self, kernel: Kernel, inputs: Mapping[str, Array], target: Target) -> dict[str, Array]:
        self.programs, self._seconds = set(), 0.0
        return evaluate(kernel, inputs, TritonMachine(target, self._launch))

    def _launch(self, program: Program, grid: int, arrays: Sequence[Array]) -> Array:
        import torch

        self.programs.add(program)
        tensors = [torch.from_numpy(np.array(x).reshape(-1).view(f"i{x.itemsize}")) for x in arrays]
        if emulated := emulated_target():
            assembly.assemble(program, emulated.architecture)[(grid, 1, 1)](*tensors)
        else:
            compiled = assembly.assemble(program, self._architecture())
            with torch.cuda.device(self.device):
                tensors = [x.cuda() for x in tensors]
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                launch = compiled[(grid, 1, 1)]
                start.record()
                launch(*tensors)
                end.record()
                end.synchronize()
                self._seconds += start.elapsed_time(end) / 1000
        return np.asarray(tensors[0].cpu().numpy().view(arrays[0].dtype).reshape(arrays[0].shape))


@functools.cache
def driver_version() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
    return f"amdgpu in Linux {os.uname().release}" if os.path.exists("/dev/kfd") else "unknown"
