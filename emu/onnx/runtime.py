"""The `onnxruntime` backend."""

import ctypes
import importlib.util
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from emu.backends.base import Backend
from emu.dtypes.formats import Array
from emu.dtypes.packing import from_bytes, packed_size, to_bytes
from emu.errors import UnsupportedError, install_hint
from emu.host.cpu import cpu_name
from emu.host.threads import thread_count
from emu.isa.target import Target
from emu.kernels.graph import Kernel, Node
from emu.onnx.exporter import export, write_node
from emu.onnx.files import format_of_code

_CPU, _SUFFIX = "CPUExecutionProvider", "ExecutionProvider"
_PACKAGES = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "migraphx": "onnxruntime-migraphx",
    "qnn": "onnxruntime-qnn",
}


def load_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read as the library loads.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


class OnnxRuntimeBackend(Backend):
    """Options other than `provider` go to the provider."""

    name = "onnxruntime"
    remark = "approximate; it has run on its CPU provider only"

    def __init__(self, provider: str = "CPU", **options: Any) -> None:
        self.provider, self.options = str(provider).lower().removesuffix(_SUFFIX.lower()), options
        self._graph, self._seconds = "", 0.0

    def _full_name(self) -> str | None:
        installed = load_runtime().get_available_providers()
        return next((name for name in installed if name.lower() == self.provider + _SUFFIX.lower()), None)

    def why_unavailable(self) -> str | None:
        if importlib.util.find_spec("onnxruntime") is None:
            return f"it needs ONNX Runtime. {install_hint('onnxruntime')}"
        if self._full_name() is None and not self._register_plugin():
            package = _PACKAGES.get(self.provider)
            fix = (
                f"`pip install {package}` has it"
                if package
                else f"There are: {', '.join(load_runtime().get_available_providers())}"
            )
            return f"this ONNX Runtime has no provider {self.provider!r}. {fix}"
        return None

    def _register_plugin(self) -> bool:
        """QNN comes as a library beside ONNX Runtime."""
        if self.provider != "qnn" or importlib.util.find_spec("onnxruntime_qnn") is None:
            return False
        plugin = importlib.import_module("onnxruntime_qnn")
        load_runtime().register_execution_provider_library("QNN" + _SUFFIX, plugin.get_library_path())
        return self._full_name() is not None

    def why_unsupported(self, kernel: Kernel, node: Node, target: Target) -> str | None:
        if kernel.origin is not None:
            return None
        try:
            write_node(onnx.GraphProto(), node, kernel.types, node.args)
        except UnsupportedError as error:
            return str(error)
        return None

    def why_approximate(self, kernel: Kernel, target: Target) -> str:
        return "it picks its own fusions and orders of summation"

    def device_seconds(self) -> float:
        return self._seconds

    def provenance(self) -> dict[str, Any]:
        facts = {"onnxruntime": load_runtime().__version__, "provider": self._full_name(), "graph": self._graph}
        return ({"device": cpu_name()} if self._full_name() == _CPU else {}) | facts

    def run(self, kernel: Kernel, inputs: Mapping[str, Array], target: Target) -> dict[str, Array]:
        runtime = load_runtime()
        if model := _as_imported(kernel):
            self._graph, feeds = "the model's own", dict(inputs)
        else:
            self._graph, model = "exported from the kernel", export(kernel, kernel.types_for(inputs))
            feeds = {entry.name: inputs[name] for entry, name in zip(model.graph.input, kernel.inputs, strict=True)}
        values = {name: _to_runtime(runtime, x) for name, x in feeds.items()}
        session, start = self.session(model), time.perf_counter()
        results = session.run_with_ort_values([entry.name for entry in model.graph.output], values)
        self._seconds = time.perf_counter() - start
        return dict(zip(kernel.outputs, map(_from_runtime, results), strict=True))

    def session(self, model: Any) -> Any:
        runtime, provider = load_runtime(), self._full_name()
        settings, options = runtime.SessionOptions(), {key: str(value) for key, value in self.options.items()}
        settings.intra_op_num_threads, settings.log_severity_level = thread_count(), 4
        choice: dict[str, Any] = {"providers": [(provider, options)]}
        if provider != _CPU:
            settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        if self.provider == "qnn" and (
            devices := [item for item in runtime.get_ep_devices() if item.ep_name == provider]
        ):
            settings.add_provider_for_devices(devices, options)
            choice = {}
        session = runtime.InferenceSession(model.SerializeToString(), settings, enable_fallback=False, **choice)
        if session.get_providers()[0] != provider:
            raise RuntimeError(f"{provider} did not start, and the CPU may not stand in for it")
        return session


def _as_imported(kernel: Kernel) -> Any:
    """The original graph, up to the kernel's outputs, if it has values of those names."""
    if (original := kernel.origin) is None:
        return None
    if [entry.name for entry in original.graph.output] == list(kernel.outputs):
        return original
    model, needed, nodes = onnx.ModelProto(), set(kernel.outputs), []
    for node in reversed(original.graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    if not set(kernel.outputs) <= {name for node in nodes for name in node.output}:
        return None
    model.CopyFrom(original)
    for field in ("node", "output", "value_info"):
        model.graph.ClearField(field)
    model.graph.node.extend(nodes[::-1])
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in kernel.outputs)
    return model


def _to_runtime(runtime: Any, x: Array) -> Any:
    """Its own conversion knows no narrow types, so the bytes are copied in."""
    value = runtime.OrtValue.ortvalue_from_shape_and_type(x.shape, onnx.helper.np_dtype_to_tensor_dtype(x.dtype))
    stored = to_bytes(x)
    if stored.size:
        ctypes.memmove(value.data_ptr(), stored.ctypes.data, stored.nbytes)
    return value


def _from_runtime(value: Any) -> Array:
    form, shape = format_of_code(value.element_type()), tuple(value.shape())
    size = packed_size(form, int(np.prod(shape)))
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return from_bytes(np.frombuffer(data, np.uint8).copy(), form, shape)
