"""The `onednn` backend."""

import atexit
import platform
from collections.abc import Mapping
from typing import Any

import numpy as np

from emu.backends.base import Backend
from emu.backends.onednn.calls import Call, dequant_call, matmul_call
from emu.backends.onednn.implementations import Arithmetic, arithmetic_of
from emu.backends.onednn.library import ENGINES, Library, library_path
from emu.backends.onednn.measuring import measured_arithmetic
from emu.backends.onednn.worker import Worker, reasons_for_refusing
from emu.dtypes.formats import F32, INT32, Array, format_of
from emu.errors import BackendError, unknown
from emu.host.cpu import cpu_features, cpu_name
from emu.isa.selection import select
from emu.isa.target import Target
from emu.kernels.evaluate import evaluate_with
from emu.kernels.graph import Kernel, Node
from emu.kernels.registry import find_op

_CALLS = {find_op("matmul"): matmul_call, find_op("dequant_matmul"): dequant_call}
_SAFE_MAGNITUDE = 2.0**30

_libraries: dict[tuple[str, str], Library | Worker] = {}


class OneDnnBackend(Backend):
    """Of oneDNN's implementations it takes the first that has the kernel's arithmetic, or else oneDNN's own choice."""

    name = "onednn"

    def __init__(self, engine: str = "cpu", library: str | None = None, implementation: str | None = None) -> None:
        if engine not in ENGINES:
            raise unknown("engine", engine, ENGINES)
        self.engine, self.path, self.implementation = engine, library_path(library and str(library)), implementation
        self._choices: dict[str, dict[str, Any]] = {}
        self._doubts: list[str] = []
        self._seconds = 0.0

    @property
    def library(self) -> Library | Worker:
        key = self.path, self.engine
        if key not in _libraries or not _libraries[key].is_usable:
            try:
                _libraries[key] = Library(*key)
            except BackendError as error:
                if "libstdc++" not in str(error):
                    raise
                worker = _libraries[key] = Worker(*key)
                atexit.register(worker.close)
        return _libraries[key]

    def why_unavailable(self) -> str | None:
        try:
            return None if self.library else ""
        except BackendError as error:
            return str(error)

    def why_unsupported(self, kernel: Kernel, node: Node, target: Target) -> str | None:
        if node.op not in _CALLS:
            return f"it runs {' and '.join(op.name for op in _CALLS)} only"
        if self.engine == "cpu" and not all(unit.instruction.startswith(("vp", "vdp")) for unit in target.units):
            return f"{target} is not this CPU. Give the target ieee, x86-avx2, x86-vnni or x86-bf16"
        if "c" in node.args:
            return "oneDNN cannot start a sum from c"
        forms = [kernel.types[name].dtype for name in (*node.sources(), *node.names)]
        if strays := [form for form in forms if form.onednn is None]:
            return f"oneDNN has no type {strays[0]}"
        if node.options["accumulate"] not in (None, F32, INT32) or node.options["input_precision"] == "tf32":
            return "it accumulates in f32 or int32, at full precision"
        return None

    def why_approximate(self, kernel: Kernel, target: Target) -> str | None:
        return "; ".join(self._doubts) or None

    def device_seconds(self) -> float:
        return self._seconds

    def provenance(self) -> dict[str, Any]:
        device = cpu_name() if self.engine == "cpu" else "oneDNN's first gpu"
        return {"device": device, "system": platform.platform(), "onednn": self.library.version, "ops": self._choices}

    def run(self, kernel: Kernel, inputs: Mapping[str, Array], target: Target) -> dict[str, Array]:
        self._choices, self._doubts, self._seconds = {}, [], 0.0

        def step(node: Node, args: dict[str, Any]) -> tuple[Array]:
            args, declared = node.op.with_numbers(args), kernel.types[next(node.sources())]
            is_dynamic = declared.rank == 2 and not isinstance(declared.shape[0], int)
            call = _CALLS[node.op](args, node.options, kernel.types[node.names[0]].dtype, is_dynamic)
            if call.result.size:
                implementation = self._choose(node, args, target, call)
                self._seconds += self.library.execute(call.problem, implementation, call.buffers)
            return (call.result,)

        return evaluate_with(kernel, inputs, step)

    def _choose(self, node: Node, args: dict[str, Any], target: Target, call: Call) -> str:
        if not call.depth:
            raise BackendError("K is 0, which this backend does not run")
        if not (names := self.library.implementations(call.problem)):
            reasons = reasons_for_refusing(self.path, self.engine, call.problem) or ["it gave no reason"]
            raise BackendError("\n  ".join(["oneDNN calls it unimplemented on this device:", *reasons]))
        if self.implementation not in (None, *names):
            raise unknown("implementation for this product", self.implementation, names)
        known = {
            name: found
            for name in names
            if self.engine == "cpu" and (found := arithmetic_of(name, self.library.instruction_set, call))
        }
        wanted = _wanted(node, args, target, call)
        if wanted and wanted.instruction == "vdpbf16ps" and "a" in args and "avx512bf16" in cpu_features():
            for name in (name for name in names if name.endswith("avx512_core_bf16")):
                if found := measured_arithmetic(self.library, name, call, target, wanted.instruction):
                    known[name] = found
        fitting = [name for name, found in known.items() if found == wanted]
        chosen = self.implementation or (fitting or names)[0]
        self._choices[node.names[0]] = {"implementation": chosen, "first_choice": names[0]}
        if chosen not in fitting:
            hints = [f"{name} gives those of {arithmetic}" for name, arithmetic in known.items()]
            self._doubts.append("; ".join([f"{chosen} is not known to give the bits of {node}", *hints]))
        elif doubt := _doubt_about_the_epilogue(args, call):
            self._doubts.append(doubt)
        return chosen


def _wanted(node: Node, args: dict[str, Any], target: Target, call: Call) -> Arithmetic | None:
    options = node.options
    unit = select(target, *node.op.requests(node.op.types_of(args), options)[0]).unit
    instruction = unit.cpu_instruction()
    if instruction is None:
        return None
    if options["split_k"].count > 1 or options["split_k"].narrow_types or options["remainder_first"]:
        return None
    if unit.accumulate == INT32:  # A wrapping sum is the same in any order.
        return Arithmetic(instruction)
    if options.get("weight_dtype") not in (None, F32):
        return None
    promote_every = options["promote_every"] if (options["promote_every"] or call.depth) < call.depth else None
    return Arithmetic(instruction, promote_every, options.get("scale_at"))


def _doubt_about_the_epilogue(args: dict[str, Any], call: Call) -> str | None:
    activation = call.problem.activation
    if activation not in (None, "relu"):
        return f"oneDNN has its own {activation}"
    if call.problem.result.dtype not in ("f32", "int32"):
        return f"oneDNN's rounding to {call.problem.result.dtype} has not been measured"
    floats = [x for x in args.values() if activation and format_of(x.dtype).is_float]
    if not all(float(np.max(abs(x.astype(np.float32)), initial=0)) < _SAFE_MAGNITUDE for x in floats):
        return "oneDNN's ReLU may turn a NaN into 0, and these inputs could give one"
    return None
