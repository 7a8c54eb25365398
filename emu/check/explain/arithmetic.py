"""Changes to a kernel's arithmetic, which move its results a little. Promotion and split-K are in `schedules`."""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from emu.check.explain.candidates import (
    Arguments,
    Candidate,
    Change,
    Proposal,
    again,
    origin,
    rewritten,
    source_format,
    with_options,
)
from emu.check.explain.fast_math import fast_math, fast_math_everywhere
from emu.check.explain.k_tiles import other_starts
from emu.check.explain.roundings import final_roundings
from emu.check.explain.scaling import scale_placements
from emu.check.explain.slips import slips
from emu.dtypes.formats import BF16, F16, F32, F64, TF32, Array, Format, format_of
from emu.errors import EmuError
from emu.isa.catalog import targets
from emu.isa.selection import holds, unit_for
from emu.isa.target import Target
from emu.isa.units import Unit
from emu.kernels.graph import Kernel, Node
from emu.kernels.natures import MatrixProduct, ScaledMatrixProduct
from emu.kernels.op import Request
from emu.kernels.registry import ops

# A pair is built in this order, so each is tried once, and a later change sees what an earlier one made.
KINDS = (
    *("input_flushing", "ignored_scale", "unclamped_scale", "mask", "quantising", "variance", "approximation"),
    *("contraction", "scale", "precision", "accumulator", "chip", "instruction", "start", "rotation", "option"),
    *("double_rounding", "rounding", "saturation", "flushing"),
)
# These have so many values that they are paired only with another unit.
MANY_VALUED, _UNITS = {"rotation", "quantising"}, {"chip", "instruction"}


class _Wording(NamedTuple):
    """How a change of one option is reported. `text` may hold the new {value}."""

    kind: str = "option"
    text: str = ""
    cost: int = 0


# The options that are more than a plain `option=value` to a reader.
_WORDINGS = {
    "method": _Wording("scale", "the scale applied the other way"),
    "promote_every": _Wording("option", "promotion"),
    "rounding": _Wording("rounding", "another rounding"),
    "saturate": _Wording("saturation", "saturation"),
    "style": _Wording("option", "FlashAttention's steps"),
    "scale_at": _Wording("scale", "the scale applied at the {value}"),
    "weight_dtype": _Wording("precision", "weights in {value}", cost=1),
}

Choice = tuple[Target, str | None]  # A chip, and an instruction to use in place of the kernel's.


def arithmetic_changes(
    base: Candidate, after: Change | None = None, without: Container[str] = ()
) -> Iterator[Candidate]:
    """The base with one more change each. With `after`, only the changes that come after that one in a pair."""

    def may_follow(change: Change) -> bool:
        if after is None:
            return True
        kinds = {after.kind, change.kind}
        is_worth_it = not kinds & MANY_VALUED or bool(kinds & _UNITS)
        return is_worth_it and (KINDS.index(change.kind), change.at) > (KINDS.index(after.kind), after.at)

    kernel = base.kernel
    if after is not None and after.kind in MANY_VALUED:
        yield from _other_units(base) if after.kind == "quantising" else ()
        return
    proposals = [*_tf32_everywhere(kernel), *fast_math_everywhere(kernel)]
    for node in reversed(kernel.nodes):
        for propose in (
            slips,
            fast_math,
            other_starts,
            scale_placements,
            _precisions,
            _accumulators,
            _alternatives,
            final_roundings,
        ):
            proposals += propose(kernel, node)
    if after is None or KINDS.index(after.kind) < KINDS.index("chip"):
        yield from _other_units(base)
    for change, build in proposals:
        if may_follow(change) and change.kind not in without:
            with suppress(EmuError):  # The op does not take that setting.
                yield base.changed(change, kernel=build())
    if after is None:
        yield from _flushed_inputs(base)


def _option(kernel: Kernel, node: Node, kind: str, text: str, cost: int = 0, **settings: Any) -> Proposal:
    spelt = ", ".join(f"{key}={value}" for key, value in settings.items())
    change = Change(kind, origin(node), f"{text} ({spelt})" if text else spelt, settings, cost)
    return change, lambda: with_options(kernel, node, **settings)


def _other_units(base: Candidate) -> Iterator[Candidate]:
    """A candidate for each other arithmetic that some chip has. It is named after the choice nearest to the target."""
    nodes = [node for node in base.kernel.nodes if node.op.products]
    if not nodes:
        return
    requests = [node.op.requests(node.argument_types(base.kernel.types), node.options)[0] for node in nodes]
    by_arithmetic: dict[str, list[Choice]] = {}
    for chip, instruction in _choices(base.target, requests[0]):
        products = [unit_for(chip, *one._replace(instruction=instruction or one.instruction)) for one in requests]
        if all(products):
            arithmetic = repr([product.unit.arithmetic() for product in products if product])
            by_arithmetic.setdefault(arithmetic, []).append((chip, instruction))
    for (chip, instruction), *alike in by_arithmetic.values():
        if chip is not base.target:
            twins = [twin.name for twin, _ in alike if twin is not chip]
            yield _on_unit(base, nodes, chip, instruction, twins)
        elif instruction:
            yield _on_unit(base, nodes, chip, instruction, [])


def _choices(target: Target, request: Request) -> Iterator[Choice]:
    """The nearest first: the target, its instructions, the other chips, and their instructions."""

    def instructions(units: Iterable[Unit]) -> list[str]:
        return list(dict.fromkeys(unit.instruction for unit in units if unit.takes(request.a, request.b)))

    others = [chip for chip in targets().values() if chip.name != target.name]
    yield target, None
    yield from ((target, name) for name in instructions(target.all_units))
    yield from ((chip, None) for chip in others)
    yield from ((chip, name) for chip in others for name in instructions(chip.units))


def _on_unit(base: Candidate, nodes: list[Node], chip: Target, instruction: str | None, twins: list[str]) -> Candidate:
    """The base on this chip and instruction. `twins` are the chips that would give the same bits."""
    kernel, settings, words = base.kernel, {}, []
    if chip is not base.target:
        settings["target"] = chip.name
        words.append(f"the chip {chip}")
    if instruction:
        settings["instruction"] = instruction
        words.append(f"the instruction {instruction}")
        for node in nodes:
            kernel = with_options(kernel, node, instruction=instruction)
    text = ", ".join(words)
    if twins:
        text += f" (the same arithmetic as {', '.join(dict.fromkeys(twins))})"
    kind = "instruction" if chip is base.target else "chip"
    return base.changed(Change(kind, "", text, settings, cost=len(settings) - 1), kernel=kernel, target=chip)


def _tf32_everywhere(kernel: Kernel) -> Iterator[Proposal]:
    """A library's switch for tf32 is global, so it is one change however many products it reaches."""
    nodes = [node for node in kernel.nodes if _may_take_tf32(kernel, node)]
    nodes = [node for node in nodes if node.options["input_precision"] != "tf32"]

    def build() -> Kernel:
        changed = kernel
        for node in nodes:
            changed = with_options(changed, node, input_precision="tf32")
        return changed

    if len(nodes) > 1:
        text = "tf32 in every product (input_precision=tf32)"
        yield Change("precision", "", text, {"input_precision": "tf32"}), build


def _may_take_tf32(kernel: Kernel, node: Node) -> bool:
    return "input_precision" in node.options and source_format(kernel, node) == F32


def _precisions(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    """A product's operands in other types."""
    may_take_tf32 = _may_take_tf32(kernel, node)
    if may_take_tf32 and node.options["input_precision"] == "tf32":
        yield _option(kernel, node, "precision", "full float32 operands", input_precision="ieee")
    elif may_take_tf32:
        yield _option(kernel, node, "precision", "tf32, which ignores the low 13 bits", input_precision="tf32")
    own = source_format(kernel, node)
    if not isinstance(node.op.nature, MatrixProduct | ScaledMatrixProduct) or own is None:
        return
    if may_take_tf32:
        for rounding in ("nearest_away", "nearest_even"):
            yield _with_operands_in(kernel, node, TF32, rounding, f"operands rounded to tf32 by {rounding}", cost=1)
    widest = 8 if isinstance(node.op.nature, ScaledMatrixProduct) else 32
    for form in (F16, BF16):
        if own.is_float and own.bits <= widest and form != own:
            text = f"operands {'widened' if holds(form, own) else 'rounded'} to {form}"
            yield _with_operands_in(kernel, node, form, "nearest_even", text, cost=2)


def _with_operands_in(kernel: Kernel, node: Node, form: Format, rounding: str, text: str, cost: int) -> Proposal:
    def build(args: Arguments) -> Any:
        operands = {key: ops.cast(args(node)[key], form, rounding=rounding) for key in node.op.multiplied}
        options = {"input_precision": "tf32"} if form is TF32 else {}
        return again(node, args(node) | operands, **options)

    change = Change("precision", origin(node), text, {"operands": form.name, "rounding": rounding}, cost)
    return change, lambda: rewritten(kernel, node, build)


def _accumulators(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    source = source_format(kernel, node)
    if "accumulate" not in node.options or source is None or not source.is_float:
        return
    own = node.options["accumulate"] or (F64 if kernel.types[node.names[0]].dtype == F64 else F32)
    for form in (F16, BF16, F32, F64):
        if form != own:
            yield _option(kernel, node, "accumulator", f"an accumulator of {form}", accumulate=form.name)


def _alternatives(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    """The other values that the op declares for its options."""
    for key, values in node.op.alternatives.items():
        wording = _WORDINGS.get(key, _Wording())
        for value in values:
            if str(value) == str(node.options[key]):  # As text, so that a format equals its name.
                continue
            text = wording.text.format(value=value)
            if text and value is False:
                text = f"no {text}"
            yield _option(kernel, node, wording.kind, text, wording.cost, **{key: value})


def _has_subnormals(x: Array) -> bool:
    form = format_of(x.dtype)
    if not (form.is_float and form.has_zero):
        return False
    magnitudes = form.codes(x) & form.magnitude_mask
    exponent_fields = magnitudes >> form.fraction_bits
    return bool(((magnitudes > 0) & (exponent_fields == 0)).any())


def _flushed_inputs(base: Candidate) -> Iterator[Candidate]:
    names = [name for name, x in base.tensors.items() if _has_subnormals(x)]
    if names:
        change = Change("input_flushing", ", ".join(names), "subnormal inputs flushed to zero", {"flush_inputs": names})
        yield base.reading(change, dict.fromkeys(names, _flushed))


def _flushed(x: Any) -> Any:
    return ops.cast(x, x.dtype, flush_subnormals=True)
