"""The backend protocol."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from emu.dtypes.formats import Array
from emu.isa.target import Target
from emu.kernels.graph import Kernel, Node


class Backend(ABC):
    """Something that runs kernels. Only `run` must be written. Its options are its constructor's keywords."""

    name = "custom"

    @abstractmethod
    def run(self, kernel: Kernel, inputs: Mapping[str, Array], target: Target) -> Mapping[str, Any]:
        """The kernel's outputs by name. The inputs have been checked against the kernel, and must not be changed."""

    def run_into(
        self, kernel: Kernel, inputs: Mapping[str, Array], target: Target, outputs: Mapping[str, Array]
    ) -> None:
        """Fill the caller's arrays, which may be strided views. By default they get copies of what `run` returns."""
        from emu.backends.running import checked_outputs

        for name, x in checked_outputs(self, kernel, inputs, self.run(kernel, inputs, target)).items():
            outputs[name][...] = x

    def why_unavailable(self) -> str | None:
        """None if it can run on this machine. Otherwise what is missing, and how to get it."""
        return None

    def why_unsupported(self, kernel: Kernel, node: Node, target: Target) -> str | None:
        """None if it can run this op: `node.op.name`, with `node.args` and `node.options`."""
        return None

    def why_approximate(self, kernel: Kernel, target: Target) -> str | None:
        """None if it promises the model's bits. It is asked after `run`."""
        return "it makes no such promise"

    def device_seconds(self) -> float | None:
        """The device's own time for the last run, without copies or compiling, if it can tell."""
        return None

    def provenance(self) -> dict[str, Any]:
        """The device, driver and library versions of the last run, as JSON values. They are stored with its outputs."""
        return {}
