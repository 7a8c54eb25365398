"""Changes to a kernel's arithmetic, which move its results a little. Promotion and split-K are in `schedules`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from emu.check.chains import operands_of
from emu.check.explain.candidates import Candidate, Change, again, origin, rewritten, with_options
from emu.check.explain.scaling import scale_placements
from emu.dtypes.formats import BF16, F16, F32, F64, INT64, TF32, Array, Format, format_of
from emu.errors import EmuError
from emu.isa.catalog import targets
from emu.isa.selection import holds, unit_for
from emu.isa.target import Target
from emu.kernels.graph import Kernel, Node
from emu.kernels.registry import ops

# A pair is built in this order, so each is tried once, and a later change sees what an earlier one made.
KINDS = (
    *("input_flushing", "scale", "precision", "accumulator", "chip", "instruction", "option"),
    *("double_rounding", "rounding", "saturation", "flushing"),
)

_ROUNDINGS = ("nearest_even", "toward_zero", "nearest_away", "down", "up", "odd")
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "order": ("lanes", "serial", "pairwise"),
    "lanes": (4, 8, 16, 32, 64, 128, 256),
    "block": (None, 16, 32, 64, 128, 256),
    "intermediate": (None, "f16", "bf16"),
    "masked_row": ("zero", "nan"),
    "scale_rule": ("floor", "ceil", "rceil", "even"),
    "approximate": ("none", "tanh"),
    "ties": ("first", "last"),
}

Proposal = tuple[Change, Callable[[], Kernel]]


def arithmetic_changes(base: Candidate, after: Change | None = None) -> Iterator[Candidate]:
    """Those that may follow `after` in a pair."""

    def may_follow(change: Change) -> bool:
        return after is None or (KINDS.index(change.kind), change.at) > (KINDS.index(after.kind), after.at)

    kernel = base.kernel
    proposals = [found for node in reversed(kernel.nodes) for find in _FINDERS for found in find(kernel, node)]
    if after is None or KINDS.index(after.kind) < KINDS.index("chip"):
        yield from _other_units(base)
    for change, build in (*_tf32_everywhere(kernel), *proposals):
        if may_follow(change):
            with suppress(EmuError):  # The op does not take that setting.
                yield base.changed(change, kernel=build())
    yield from _flushed_inputs(base) if after is None else ()


def _option(kernel: Kernel, node: Node, kind: str, text: str, cost: int = 0, **settings: Any) -> Proposal:
    spelt = ", ".join(f"{key}={value}" for key, value in settings.items())
    change = Change(kind, origin(node), f"{text} ({spelt})" if text else spelt, settings, cost)
    return change, lambda: with_options(kernel, node, **settings)


def _other_units(base: Candidate) -> Iterator[Candidate]:
    """One for each distinct arithmetic, under the name nearest to the target."""
    nodes = [node for node in base.kernel.nodes if node.op.products]
    requests = [node.op.requests(node.argument_types(base.kernel.types), node.options)[0] for node in nodes]
    found: dict[str, list[tuple[Target, str | None]]] = {}

    def named(chip: Target) -> list[tuple[Target, str | None]]:
        units = chip.all_units if chip is base.target else chip.units
        return [
            (chip, name) for name in dict.fromkeys(unit.instruction for unit in units if unit.takes(*requests[0][:2]))
        ]

    if not nodes:
        return
    others = [chip for chip in targets().values() if chip.name != base.target.name]
    choices = [(base.target, None), *named(base.target), *((chip, None) for chip in others)]
    choices += [choice for chip in others for choice in named(chip)]
    for chip, instruction in choices:
        products = [unit_for(chip, *one._replace(instruction=instruction or one.instruction)) for one in requests]
        if all(products):
            arithmetic = repr([product.unit.arithmetic() for product in products if product])
            found.setdefault(arithmetic, []).append((chip, instruction))
    for (chip, instruction), *twins in found.values():
        if chip is not base.target or instruction:
            yield _on_unit(
                base,
                nodes,
                chip,
                instruction,
                [twin.name for twin, _ in twins if chip is not base.target and twin is not chip],
            )


def _on_unit(base: Candidate, nodes: list[Node], chip: Target, instruction: str | None, twins: list[str]) -> Candidate:
    kernel, is_own, others = base.kernel, chip is base.target, list(dict.fromkeys(twins))
    for node in nodes if instruction else ():
        kernel = with_options(kernel, node, instruction=instruction)
    text = ", ".join([f"the chip {chip}"] * (not is_own) + [f"the instruction {instruction}"] * bool(instruction))
    text += f" (the same arithmetic as {', '.join(others)})" * bool(others)
    settings = ({} if is_own else {"target": chip.name}) | ({"instruction": instruction} if instruction else {})
    change = Change("instruction" if is_own else "chip", "", text, settings, len(settings) - 1)
    return base.changed(change, kernel=kernel, target=chip)


def _tf32_everywhere(kernel: Kernel) -> Iterator[Proposal]:
    nodes = [
        node for node in kernel.nodes if _takes_float32(kernel, node) and node.options["input_precision"] != "tf32"
    ]
    if len(nodes) > 1:
        change = Change("precision", "", "tf32 in every product (input_precision=tf32)", {"input_precision": "tf32"})
        yield change, lambda: functools.reduce(functools.partial(with_options, input_precision="tf32"), nodes, kernel)


def _takes_float32(kernel: Kernel, node: Node) -> bool:
    return "input_precision" in node.options and kernel.types[next(node.sources())].dtype == F32


def _precisions(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    def through(form: Format, rounding: str, cost: int, text: str) -> Proposal:
        def build(args: Any) -> Any:
            operands = {key: ops.cast(args(node)[key], form, rounding=rounding) for key in operands_of(node)}
            return again(node, args(node) | operands, **({"input_precision": "tf32"} if form is TF32 else {}))

        change = Change("precision", origin(node), text, {"operands": form.name, "rounding": rounding}, cost)
        return change, lambda: rewritten(kernel, node, build)

    if is_float32 := _takes_float32(kernel, node):
        is_tf32 = node.options["input_precision"] == "tf32"
        text = "full float32 operands" if is_tf32 else "tf32, which ignores the low 13 bits"
        yield _option(kernel, node, "precision", text, input_precision="ieee" if is_tf32 else "tf32")
    if node.op.name in ("matmul", "conv", "scaled_matmul"):
        own = kernel.types[next(node.sources())].dtype
        for rounding in ("nearest_away", "nearest_even") * is_float32:
            yield through(TF32, rounding, 1, f"operands rounded to tf32 by {rounding}")
        for form in (F16, BF16) if own.is_float and own.bits != 64 else ():
            if form != own and not (node.op.name == "scaled_matmul" and own.bits > 8):
                yield through(
                    form, "nearest_even", 2, f"operands {'widened' if holds(form, own) else 'rounded'} to {form}"
                )
    if node.op.name == "dequant_matmul":
        for form in (F32, F16, BF16):
            yield _option(kernel, node, "precision", f"weights in {form}", 1, weight_dtype=form.name)


def _accumulators(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    if "accumulate" in node.options and kernel.types[next(node.sources())].dtype.is_float:
        for form in (F16, BF16, F32, F64):
            if form != (node.options["accumulate"] or (F64 if kernel.types[node.names[0]].dtype == F64 else F32)):
                yield _option(kernel, node, "accumulator", f"an accumulator of {form}", accumulate=form.name)


def _options(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    for key in [key for key in _OPTIONS if key in node.options and node.op.name not in ("pack", "unpack")]:
        for value in _OPTIONS[key]:
            if str(value) != str(node.options[key]):
                yield _option(kernel, node, "option", "", **{key: value})
    if node.op.name == "attention":
        for interval in (None, 16, 32, 64, 128):
            if interval != node.options["promote_every"]:
                yield _option(kernel, node, "option", "promotion", promote_every=interval)


def _output_casts(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    """For an op that ends in a rounding, or that gives an output."""
    result, name = kernel.types[node.names[0]].dtype, node.op.name
    source = kernel.types[next(node.sources())].dtype if name == "cast" and list(node.sources()) else F32
    own: dict[str, Any] = {"rounding": "nearest_even", "saturate": False, "flush_subnormals": False}
    if name == "cast":
        result, own = node.options["dtype"], {key: node.options[key] for key in (*own, "seed")}
    elif name in ("scaled_matmul", "attention"):
        own["saturate"] = result.bits <= 8
    is_rounded = (name == "cast" and not holds(result, source) and source != result) or (
        "out_dtype" in node.options and result.bits < 32
    )

    def wide(args: Any) -> Any:
        given = args(node)
        if name == "cast":
            return given["x"]
        if not is_rounded:
            return again(node, given)
        factor = given.pop("scale_out", None)
        y = again(node, given, out_dtype="f32")
        return y if factor is None or result.bits > 8 else ops.mul(y, _as_float32(factor))

    def proposal(kind: str, text: str, cost: int = 0, via: Format | None = None, **settings: Any) -> Proposal:
        def build(args: Any) -> Any:
            mode = own | settings | ({"seed": None} if "rounding" in settings else {})
            return ops.cast(ops.cast(wide(args), via) if via else wide(args), result, **mode)

        spelt = settings or {"through": str(via)}
        change = Change(kind, origin(node), text, spelt, cost)
        return change, lambda: rewritten(kernel, node, build)

    is_last = node.names[0] in kernel.outputs and len(node.names) == 1 and result.is_float
    if is_rounded and source.is_float:
        for cost, rounding in enumerate(_ROUNDINGS):
            if rounding != own["rounding"]:
                yield proposal("rounding", f"rounding {rounding} to {result}", cost // 3, rounding=rounding)
    for via in (F32, F16, BF16, TF32) if (is_rounded or is_last) and source.is_float else ():
        if via != result and via.fraction_bits < (source if is_rounded else result).fraction_bits:
            text = f"double rounding, through {via}" if is_rounded else f"the result rounded to {via} on its way"
            yield proposal("double_rounding", text, via is TF32, via)
    if (is_rounded or is_last) and result.is_float:
        saturate, flush = not own["saturate"], not own["flush_subnormals"]
        yield proposal(
            "saturation", f"{'saturation' if saturate else 'no saturation'} (saturate={saturate})", saturate=saturate
        )
        text = f"subnormal results {'flushed to zero' if flush else 'not flushed'} (flush_subnormals={flush})"
        yield proposal("flushing", text, flush_subnormals=flush)
    if is_rounded and result.kind == "int" and result.bits < 64:
        change = Change("saturation", origin(node), "no saturation: integers wrap", {"saturate": False})
        yield change, lambda: rewritten(kernel, node, lambda args: ops.wrap(ops.cast(wide(args), INT64, **own), result))


def _as_float32(factor: Any) -> Any:
    return factor if isinstance(factor, int | float) else ops.reshape(ops.cast(factor, F32), [])


def _quantizers(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    if node.op.name in ("quantize", "round"):
        for rounding in _ROUNDINGS[:-1]:
            if rounding != node.options["rounding"]:
                yield _option(kernel, node, "rounding", "another rounding", rounding=rounding)
    if node.op.name == "quantize":
        saturate = not node.options["saturate"]
        yield _option(kernel, node, "saturation", "saturation" if saturate else "no saturation", saturate=saturate)
    if "method" in node.options:
        method = "divide" if node.options["method"] == "reciprocal" else "reciprocal"
        yield _option(kernel, node, "scale", "the scale applied the other way", method=method)


def _flushed_inputs(base: Candidate) -> Iterator[Candidate]:
    def has_subnormals(x: Array) -> bool:
        form = format_of(x.dtype)
        magnitudes = form.codes(x) & form.magnitude_mask
        return (
            form.is_float and form.has_zero and bool(((magnitudes > 0) & (magnitudes >> form.fraction_bits == 0)).any())
        )

    if names := [name for name, x in base.tensors.items() if has_subnormals(x)]:
        change = Change("input_flushing", ", ".join(names), "subnormal inputs flushed to zero", {"flush_inputs": names})
        yield base.reading(change, dict.fromkeys(names, _flushed))


def _flushed(x: Any) -> Any:
    return ops.cast(x, x.dtype, flush_subnormals=True)


_FINDERS = (scale_placements, _precisions, _accumulators, _options, _output_casts, _quantizers)
