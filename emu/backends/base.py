"""The backend protocol."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from emu.dtypes.formats import Array
from emu.isa.target import Target
from emu.kernels.graph import Kernel


class Backend(ABC):
    """Something that runs kernels."""

    name = "custom"

    @abstractmethod
    def run(self, kernel: Kernel, inputs: Mapping[str, Array], target: Target) -> Mapping[str, Any]:
        """The kernel's outputs, by name. The inputs have been checked against the kernel."""
