"""Finding a backend, and running a kernel on it."""

from collections.abc import Mapping
from typing import Any

from emu.backends.base import Backend
from emu.backends.model import EmuBackend, Float64Backend, ReferenceBackend
from emu.dtypes.formats import Array
from emu.dtypes.tensors import is_torch, to_torch
from emu.errors import InputError, brief, unknown
from emu.isa.target import Target
from emu.isa.target_file import TargetLike, find_target
from emu.kernels.evaluate import check_inputs
from emu.kernels.graph import Kernel

MODELS: dict[str, type[Backend]] = {kind.name: kind for kind in (EmuBackend, ReferenceBackend, Float64Backend)}


def find_backend(spec: str | Backend) -> Backend:
    if isinstance(spec, Backend):
        return spec
    if not isinstance(spec, str) or spec not in MODELS:
        raise unknown("backend", spec, MODELS)
    return MODELS[spec]()


def check_kernel(kernel: object) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise InputError(f"expected a Kernel, from @emu.kernel or emu.load(path), got {brief(kernel)}")
    return kernel


def run(
    kernel: Kernel, inputs: Mapping[str, Any], *, target: TargetLike, backend: str | Backend = "emu"
) -> dict[str, Any]:
    """The kernel's outputs by name, with the target's bits. Torch tensors in give torch tensors out."""
    arrays = check_inputs(check_kernel(kernel), inputs)
    outputs = run_backend(find_backend(backend), kernel, arrays, find_target(target))
    return {name: to_torch(x) for name, x in outputs.items()} if any(map(is_torch, inputs.values())) else outputs


def run_backend(backend: Backend, kernel: Kernel, inputs: Mapping[str, Array], target: Target) -> dict[str, Array]:
    return dict(backend.run(kernel, inputs, target))
