"""Running a float32 kernel in a narrower type, behind the same inputs and outputs."""

from typing import Any, ClassVar

import numpy as np

from emu.dtypes.cast import cast as cast_array
from emu.dtypes.formats import BF16, F16, F32, SATURATING, Array, Format
from emu.isa.target import Target
from emu.kernels.graph import Kernel, Node
from emu.kernels.natures import MatrixProduct
from emu.kernels.op import Op, is_number, scalar
from emu.kernels.trace import Symbol
from emu.passes.rewriting import Note, Pass, Rewrite
from emu.passes.wide_values import wide_values


def _stays_wide(op: Op, slot: str) -> bool:
    is_accumulator = isinstance(op.nature, MatrixProduct) and slot == op.nature.start
    return is_accumulator or slot in op.scales or op.reads_bits


class ToNarrow(Pass):
    """Every float32 tensor is held in the narrow type. Scales, and sums that await theirs, stay float32."""

    form: ClassVar[Format]

    def run(self, kernel: Kernel, target: Target) -> tuple[Kernel, list[Note]]:
        rewrite, constants = Rewrite(self.name, kernel), dict[str, Symbol]()
        wide = wide_values(kernel)

        def narrowed(name: str, given: Any) -> Any:
            if isinstance(given, Symbol) and given.format == F32 and (x := rewrite.constant_of(given)) is not None:
                if given.name not in constants:
                    constants[given.name] = rewrite.constant(self._clamped(rewrite, name, x))
                return constants[given.name]
            return rewrite.converted(given, self.form) if isinstance(given, Symbol) and given.format == F32 else given

        def widened(name: Any, given: Any) -> Any:
            if isinstance(given, tuple):
                return tuple(map(widened, name, given))
            return given if is_number(given) else rewrite.converted(given, kernel.types[name].dtype)

        def replace(node: Node) -> tuple[Symbol, ...]:
            args, types = rewrite.args(node), node.argument_types(kernel.types)
            runs_wide = node.names[0] in wide.computed
            for slot, given in args.items():
                if runs_wide:
                    args[slot] = widened(node.args[slot], given)
                elif isinstance(given, tuple):
                    args[slot] = tuple(map(narrowed, node.args[slot], given))
                elif types[slot].dtype != F32:
                    continue
                elif _stays_wide(node.op, slot) or (node.op.quantizes_by and node.args[slot] in wide.held):
                    args[slot] = given if is_number(given) else rewrite.converted(given, F32)
                elif is_number(given):
                    args[slot] = rewrite.constant(
                        self._clamped(rewrite, f"a number in {node.names[0]}", scalar(given, F32))
                    )
                else:
                    args[slot] = narrowed(node.args[slot], given)
            changes = {"input_precision": None} if node.options.get("input_precision") else {}
            results = []
            for name, x in zip(node.names, rewrite.emit(node, args, **changes), strict=True):
                old = kernel.types[name].dtype
                is_narrowed = old == F32 and name not in wide.held
                if is_narrowed:
                    rewrite.changed(name, f"{node.op.name} runs in {self.form}")
                held = rewrite.converted(x, self.form if is_narrowed else old)
                results.append(rewrite.converted(held, old) if name in kernel.outputs else held)
            return tuple(results)

        rewrite.apply(replace)
        routine = f"runs in {self.form}"  # What happened to constants matters more, so it comes first.
        return rewrite.kernel(kernel.outputs), sorted(rewrite.notes, key=lambda note: note.text.endswith(routine))

    def _clamped(self, rewrite: Rewrite, name: str, x: Array) -> Array:
        rounded = cast_array(x, self.form)
        if (overflows := np.isinf(rounded) & np.isfinite(x)).any():
            which = f"{overflows.sum():,} element(s) up to {abs(x[overflows]).max():.6g}"
            rewrite.changed(name, f"{which} would overflow, and are clamped to {self.form.largest:.6g}")
            return np.where(overflows, cast_array(x, self.form, SATURATING), rounded)
        if x.any() and not rounded.any():
            rewrite.changed(name, f"it is at most {abs(x).max():.6g}, and so becomes zero")
        return rounded


class ToF16(ToNarrow):
    name, form = "to-f16", F16


class ToBf16(ToNarrow):
    name, form = "to-bf16", BF16


class ToTf32(Pass):
    name = "to-tf32"

    def replace(self, rewrite: Rewrite, node: Node, target: Target) -> Any:
        requests = node.op.requests(node.argument_types(rewrite.old.types), node.options)
        if not requests or "input_precision" not in node.options:
            return None
        if (requests[0].a, requests[0].b, requests[0].accumulate) != (F32, F32, F32):
            return rewrite.left_alone(node, f"it multiplies {requests[0].a} into {requests[0].accumulate}")
        rewrite.changed(node.names[0], f"{node.op.name} reads its operands as tf32")
        return rewrite.emit(node, rewrite.args(node), input_precision="tf32")
