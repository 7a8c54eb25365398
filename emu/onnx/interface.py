"""ONNX's own backend interface."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from emu.backends.running import run
from emu.errors import InputError
from emu.isa.target_file import TargetLike, find_target
from emu.kernels.graph import Kernel
from emu.kernels.types import type_of
from emu.onnx.importer import import_model, type_proto


class PreparedModel(base.BackendRep):  # type: ignore[misc]
    def __init__(self, kernel: Kernel, target: TargetLike) -> None:
        self.kernel, self.target = kernel, find_target(target)

    def run(self, inputs: Any, **keywords: Any) -> Any:
        """The inputs come in order or by name. The outputs are a tuple that also takes names."""
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(self.kernel.inputs):
                raise InputError(f"the model has the inputs {list(self.kernel.inputs)}, but {len(inputs)} were given")
            inputs = dict(zip(self.kernel.inputs, inputs, strict=True))
        outputs = run(self.kernel, inputs, target=self.target)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


class Backend(base.Backend):  # type: ignore[misc]
    """It runs on the model, with the bits of `target`."""

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", *, target: TargetLike = "ieee", **keywords: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise InputError(f"the device is {device!r}, but emu runs on the CPU. Name a chip with target=")
        return PreparedModel(import_model(model), target)

    @classmethod
    def run_node(
        cls, node: Any, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **keywords: Any
    ) -> Any:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [onnx.helper.make_value_info(name, type_proto(type_of(x))) for name, x in arrays.items()]
        graph = onnx.helper.make_graph(
            [node], "node", declared, [onnx.ValueInfoProto(name=name) for name in node.output if name]
        )
        opset = onnx.helper.make_opsetid("", keywords.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device, **keywords).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.upper().partition(":")[0] == "CPU"
