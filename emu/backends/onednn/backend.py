"""The `onednn` backend."""

import platform
from collections.abc import Mapping
from typing import Any

import numpy as np

from emu.backends.base import Backend
from emu.backends.onednn.calls import Call, dequant_call, matmul_call
from emu.backends.onednn.implementations import Arithmetic, arithmetic_of
from emu.backends.onednn.library import ENGINES, TYPES, Library, Primitive, library_path, open_library
from emu.dtypes.formats import F32, INT32, Array, format_of
from emu.errors import BackendError, unknown
from emu.host.compiler import cpu_name
from emu.isa.selection import select
from emu.isa.target import Target
from emu.isa.units import IEEE_CHAINS
from emu.kernels.evaluate import walk
from emu.kernels.graph import Kernel, Node

_CALLS = {"matmul": matmul_call, "dequant_matmul": dequant_call}
_SAFE_MAGNITUDE = 2.0**30


class OneDnnBackend(Backend):
    """Of oneDNN's implementations it takes the first that has the kernel's arithmetic, or else oneDNN's own choice."""

    name = "onednn"

    def __init__(self, engine: str = "cpu", library: str | None = None, implementation: str | None = None) -> None:
        if engine not in ENGINES:
            raise unknown("engine", engine, ENGINES)
        self.engine, self.path, self.implementation = engine, library_path(library and str(library)), implementation
        self._choices: dict[str, dict[str, Any]] = {}
        self._doubts: list[str] = []

    @property
    def library(self) -> Library:
        return open_library(self.path, self.engine)

    def why_unavailable(self) -> str | None:
        try:
            return None if self.library else ""
        except BackendError as error:
            return str(error)

    def why_unsupported(self, kernel: Kernel, node: Node, target: Target) -> str | None:
        if node.op.name not in _CALLS:
            return f"it runs {' and '.join(_CALLS)} only"
        if self.engine == "cpu" and not all(unit.instruction.startswith("vp") for unit in target.units):
            return f"{target} is not this CPU. Give the target ieee, x86-avx2 or x86-vnni"
        if "c" in node.args:
            return "oneDNN cannot start a sum from c"
        forms = [kernel.types[name].dtype for name in (*node.sources(), *node.names)]
        if strays := [form for form in forms if form.name not in TYPES]:
            return f"oneDNN has no type {strays[0]}"
        if node.options["accumulate"] not in (None, F32, INT32) or node.options["input_precision"] == "tf32":
            return "it accumulates in f32 or int32, at full precision"
        return None

    def why_approximate(self, kernel: Kernel, target: Target) -> str | None:
        return "; ".join(self._doubts) or None

    def provenance(self) -> dict[str, Any]:
        device = cpu_name() if self.engine == "cpu" else "oneDNN's first gpu"
        return {"device": device, "system": platform.platform(), "onednn": self.library.version, "ops": self._choices}

    def run(self, kernel: Kernel, inputs: Mapping[str, Array], target: Target) -> dict[str, Array]:
        self._choices, self._doubts = {}, []

        def step(node: Node, args: dict[str, Any]) -> tuple[Array]:
            call, primitive = self.prepare(kernel, node, node.op.with_numbers(args), target)
            if primitive:
                with primitive.bound(call.buffers) as execute:
                    execute()
            return (call.result,)

        return walk(kernel, inputs, step)

    def prepare(
        self, kernel: Kernel, node: Node, args: dict[str, Any], target: Target
    ) -> tuple[Call, Primitive | None]:
        declared = kernel.types[next(node.sources())]
        is_dynamic = declared.rank == 2 and not all(isinstance(length, int) for length in declared.shape[:1])
        call = _CALLS[node.op.name](args, node.options, kernel.types[node.names[0]].dtype, is_dynamic)
        if not call.result.size:
            return call, None
        if not call.depth:
            raise BackendError("oneDNN leaves the result of an empty K unwritten")
        wanted, known, chosen = _wanted(node, args, target, call), dict[str, Arithmetic | None](), None
        for name, descriptor in self.library.implementations(call.problem):
            known[name] = arithmetic_of(name, self.library.instruction_set, call) if self.engine == "cpu" else None
            if name == self.implementation or (self.implementation is None and wanted and known[name] == wanted):
                chosen = Primitive(self.library, name, descriptor)
                break
        if not known:
            reasons = self.library.reasons_for_refusing(call.problem) or ["it gave no reason"]
            raise BackendError("\n  ".join(["oneDNN calls it unimplemented on this device:", *reasons]))
        if chosen is None and self.implementation:
            raise unknown("implementation for this product", self.implementation, known)
        chosen = chosen or next(Primitive(self.library, *pair) for pair in self.library.implementations(call.problem))
        self._choices[node.names[0]] = {"implementation": chosen.name, "first_choice": next(iter(known))}
        if (found := known[chosen.name]) is None or found != wanted:
            hints = [f"{name} gives those of {arithmetic}" for name, arithmetic in known.items() if arithmetic]
            self._doubts.append("; ".join([f"{chosen.name} is not known to give the bits of {node}", *hints]))
        elif doubt := _doubt_about_the_epilogue(args, call):
            self._doubts.append(doubt)
        return call, chosen


def _wanted(node: Node, args: dict[str, Any], target: Target, call: Call) -> Arithmetic | None:
    options = node.options
    unit = select(target, *node.op.requests(node.op.types_of(args), options)[0]).unit
    if unit.accumulate == INT32:  # A wrapping sum is the same in any order.
        family = "int" if unit.family in IEEE_CHAINS else unit.family
        return Arithmetic(family) if options["split_k"].count == 1 and not options["split_k"].partials else None
    if options["split_k"].count > 1 or options["split_k"].partials or options.get("weight_dtype") not in (None, F32):
        return None
    promote_every = options["promote_every"] if (options["promote_every"] or call.depth) < call.depth else None
    return Arithmetic(unit.family, promote_every, options.get("scale_at"))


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
