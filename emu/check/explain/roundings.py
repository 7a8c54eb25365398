"""Other ways in which a device may have rounded an op's result: another mode, twice, saturating or flushing."""

from collections.abc import Iterator
from typing import Any

from emu.check.explain.candidates import Arguments, Change, Proposal, again, origin, rewritten, source_format
from emu.dtypes.formats import BF16, F16, F32, INT64, TF32, Format
from emu.isa.selection import holds
from emu.kernels.graph import Kernel, Node
from emu.kernels.natures import Attention, Cast, ScaledMatrixProduct
from emu.kernels.registry import ops

# Each mode, with how far-fetched it is.
_ROUNDINGS = {"nearest_even": 0, "toward_zero": 0, "nearest_away": 0, "down": 1, "up": 1, "odd": 1}


class _LastStep:
    """The cast that ends an op, from `source` to `result` in `mode`. If it loses nothing, `is_rounded` is false."""

    def __init__(self, kernel: Kernel, node: Node) -> None:
        self.kernel, self.node = kernel, node
        self.is_cast = isinstance(node.op.nature, Cast)
        self.mode: dict[str, Any]
        if self.is_cast:
            self.source, self.result = source_format(kernel, node) or F32, node.options["dtype"]
            self.mode = {key: node.options[key] for key in ("rounding", "saturate", "flush_subnormals", "seed")}
            self.is_rounded = self.source != self.result and not holds(self.result, self.source)
        else:
            self.source, self.result = F32, kernel.types[node.names[0]].dtype
            saturates = isinstance(node.op.nature, ScaledMatrixProduct | Attention) and self.result.bits <= 8
            self.mode = {"rounding": "nearest_even", "saturate": saturates, "flush_subnormals": False}
            self.is_rounded = "out_dtype" in node.options and self.result.bits < 32

    def value_before(self, args: Arguments) -> Any:
        """Record the op up to this cast."""
        given = args(self.node)
        if self.is_cast:
            return given["x"]
        if not self.is_rounded:
            return again(self.node, given)
        factor = given.pop("scale_out", None)
        y = again(self.node, given, out_dtype="f32")
        if factor is None or self.result.bits > 8:
            return y
        return ops.mul(y, factor if isinstance(factor, int | float) else ops.reshape(ops.cast(factor, F32), []))

    def with_mode(self, kind: str, text: str, cost: int = 0, **settings: Any) -> Proposal:
        mode = self.mode | settings
        if "rounding" in settings:
            mode["seed"] = None

        def build(args: Arguments) -> Any:
            return ops.cast(self.value_before(args), self.result, **mode)

        return Change(kind, origin(self.node), text, settings, cost), lambda: rewritten(self.kernel, self.node, build)

    def through(self, form: Format) -> Proposal:
        def build(args: Arguments) -> Any:
            return ops.cast(ops.cast(self.value_before(args), form), self.result, **self.mode)

        text = f"double rounding, through {form}" if self.is_rounded else f"the result rounded to {form} on its way"
        loses_bits = self.result.is_float and form.fraction_bits < self.result.fraction_bits
        cost = int(form is TF32) + 3 * (loses_bits and self.is_rounded)
        change = Change("double_rounding", origin(self.node), text, {"through": str(form)}, cost, loses_bits)
        return change, lambda: rewritten(self.kernel, self.node, build)

    def wrapping(self) -> Proposal:
        def build(args: Arguments) -> Any:
            return ops.wrap(ops.cast(self.value_before(args), INT64, **self.mode), self.result)

        change = Change("saturation", origin(self.node), "no saturation: integers wrap", {"saturate": False})
        return change, lambda: rewritten(self.kernel, self.node, build)


def final_roundings(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    """The changes for an op that ends in a rounding, or that gives one of the kernel's float outputs."""
    step = _LastStep(kernel, node)
    result = step.result
    is_float_output = node.names[0] in kernel.outputs and len(node.names) == 1 and result.is_float
    if not (step.is_rounded or is_float_output):
        return
    if step.source.is_float:
        for rounding, cost in _ROUNDINGS.items():
            if step.is_rounded and rounding != step.mode["rounding"]:
                yield step.with_mode("rounding", f"rounding {rounding} to {result}", cost, rounding=rounding)
        precision = (step.source if step.is_rounded else result).fraction_bits
        for form in (F32, F16, BF16, TF32):
            if form != result and form.fraction_bits < precision:
                yield step.through(form)
    if result.is_float:
        saturate, flush = not step.mode["saturate"], not step.mode["flush_subnormals"]
        text = f"{'saturation' if saturate else 'no saturation'} (saturate={saturate})"
        yield step.with_mode("saturation", text, saturate=saturate)
        text = f"subnormal results {'flushed to zero' if flush else 'not flushed'} (flush_subnormals={flush})"
        yield step.with_mode("flushing", text, flush_subnormals=flush)
    elif result.kind == "int" and result.bits < 64:
        yield step.wrapping()
