"""What a file of outputs says about where they came from."""

from collections.abc import Mapping
from typing import Any

from emu.backends.base import Backend
from emu.backends.running import MODELS
from emu.check.evidence import evidence_of
from emu.dtypes.formats import Array
from emu.isa.target import Target
from emu.kernels.files import hash_of_tensors
from emu.kernels.graph import Kernel
from emu.version import __version__

NOT_HARDWARE = "these outputs are the model's own, so this says nothing about hardware"


def provenance_of(kernel: Kernel, inputs: Mapping[str, Array], target: Target, backend: Backend) -> dict[str, Any]:
    return {
        "emu": __version__,
        "backend": backend.name,
        "is_model": type(backend) in MODELS.values(),
        "kernel_sha256": kernel.digest(),
        "inputs_sha256": hash_of_tensors(inputs),
        **evidence_of(kernel, target),
    }


def provenance_notes(
    stored: Mapping[str, Any], kernel: Kernel, inputs: Mapping[str, Array], target: Target
) -> list[str]:
    """What one should know before trusting a verdict on outputs with this provenance."""
    if not stored:
        return []
    doubts = {
        NOT_HARDWARE: stored.get("is_model"),
        "the outputs were made from another kernel": stored.get("kernel_sha256") != kernel.digest(),
        "the outputs were made from other inputs": stored.get("inputs_sha256") != hash_of_tensors(inputs),
        f"the outputs were made for the target {stored.get('target')}": stored.get("target") != target.name,
    }
    return [note for note, holds in doubts.items() if holds]
