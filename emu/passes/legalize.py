"""Running each op in a type that the chip has for it. For AMD, the table is that of MIGraphX's type elimination."""

from typing import Any

import pydantic

from emu.dtypes.cast import converted
from emu.dtypes.formats import BF16, F16, F32, F64, FORMATS, INT32, INT64, UINT8, Format
from emu.errors import UnsupportedError
from emu.isa.selection import holds, select
from emu.isa.target import FNUZ_FP8, OCP_FP8, Target, TypeSupport
from emu.isa.units import IEEE_CHAINS
from emu.kernels.graph import Node
from emu.kernels.natures import Multiplies
from emu.kernels.op import Op, is_number
from emu.kernels.trace import Symbol
from emu.kernels.types import TensorType
from emu.passes.rewriting import Pass, Rewrite


def _formats(names: str) -> set[Format]:
    return {FORMATS[name] for name in names.split()}


_FEW_TYPES = _formats("f32 f16 bf16 bool int8 uint8 int32")
_NOT_MULTIPLIED = _formats("bool uint8 int16 uint16 int64 uint64 f64")
_NARROWED = {F64: F32, INT64: INT32, FORMATS["uint64"]: FORMATS["uint32"]}


class Legalize(Pass):
    name = "legalize"
    narrow_64_bit: pydantic.StrictBool = False

    def replace(self, rewrite: Rewrite, node: Node, target: Target) -> tuple[Symbol, ...] | None:
        if node.op.type_class == "conversion":
            return None
        types, reasons = node.argument_types(rewrite.old.types), list[str]()
        wanted = node.op.map_tensors(types, lambda given: given.dtype)
        for slot, forms in wanted.items():
            legal = [
                self._legal(node.op, slot, form, target, reasons)
                for form in (forms if isinstance(forms, tuple) else [forms])
            ]
            wanted[slot] = legal[0]
        changes = _for_the_unit(node, types, wanted, target, reasons) if node.op.products else {}
        if not reasons:
            return None
        numbers = node.op.with_numbers(node.arguments(rewrite.old.types))
        args = {}
        for slot, given in rewrite.args(node).items():
            if is_number(given):  # It keeps the value that it had in the old type.
                given = rewrite.constant(converted(numbers[slot], wanted[slot]))
            items = [rewrite.converted(item, wanted[slot]) for item in (given if isinstance(given, tuple) else [given])]
            args[slot] = tuple(items) if isinstance(given, tuple) else items[0]
        if target.types and node.options.get("intermediate") in target.types.missing:
            changes["intermediate"] = None
        results = rewrite.emit(node, args, **changes)
        forms = ", ".join(dict.fromkeys(str(form) for slot, form in wanted.items() if slot != "indices"))
        rewrite.changed(node.names[0], f"{node.op.name} runs on {forms}: {'; '.join(dict.fromkeys(reasons))}")
        return tuple(
            rewrite.converted(x, rewrite.old.types[name].dtype) for x, name in zip(results, node.names, strict=True)
        )

    def _legal(self, op: Op, slot: str, form: Format, target: Target, reasons: list[str]) -> Format:
        """The type that this operand must have on the target. The reason for a change is added to `reasons`."""
        if self.narrow_64_bit and form in _NARROWED:
            reasons.append(f"{form} is narrowed")
            form = _NARROWED[form]
        if target.types is None:
            return form
        if form in target.types.missing:
            reasons.append(f"{target.gfx or target} has no {form}")
        elif _is_lacking(op, slot, form, target.types):
            reasons.append(f"{target.gfx or target} has no {form} {op.name}")
        else:
            return form
        return F32


def _unit_operands(op: Op) -> tuple[str, ...]:
    return op.nature.unit_operands if isinstance(op.nature, Multiplies) else ()


def _is_lacking(op: Op, slot: str, form: Format, support: TypeSupport) -> bool:
    """Whether a chip that has the type lacks it for this operand of this class of op."""
    is_fp8 = form in FNUZ_FP8 + OCP_FP8
    if slot in _unit_operands(op):
        return form in _NOT_MULTIPLIED or (is_fp8 and form not in support.fp8)
    if op.type_class == "searching":
        return slot != "indices" and form not in _FEW_TYPES
    return op.type_class == "pooling" and (is_fp8 or form == UINT8)


def _for_the_unit(
    node: Node, types: dict[str, Any], wanted: dict[str, Format], target: Target, reasons: list[str]
) -> dict[str, Any]:
    """Settles the types of a product's operands in `wanted`, and returns the options that must change with them."""
    operands = _unit_operands(node.op)
    changes: dict[str, Any] = {}

    def has_unit(forms: dict[str, Format], **more: Any) -> bool:
        retyped = {slot: TensorType(forms[slot], given.shape) for slot, given in types.items()}
        try:
            return all(
                select(target, *request) for request in node.op.requests(retyped, {**node.options, **changes, **more})
            )
        except UnsupportedError:
            return False

    def use(form: Format) -> None:
        wanted.update(dict.fromkeys(operands, form))
        changes.update(plain_settings)

    instruction = node.options["instruction"] if node.options["instruction"] in IEEE_CHAINS else None
    plain_settings = {key: None for key in ("accumulate", "weight_dtype") if key in node.options} | {
        "instruction": instruction
    }
    if (split_k := node.options.get("split_k")) and not all(form.is_float for form in split_k.narrow_types):
        plain_settings["split_k"] = split_k.model_copy(update={"partials": None, "total": None})
    if widened := [wanted[slot] for slot in operands if wanted[slot] != types[slot].dtype]:
        use(F32 if F32 in widened else widened[0])
    lacks_units = target.types is not None and not target.units
    [request] = node.op.requests(types, node.options)
    if request.scaling and (widened or not (lacks_units or has_unit(wanted))):
        reasons.append(f"{target} has no unit for {request.scaling}")
        wanted.update(scale_a=F32, scale_b=F32)
        changes.update(group=request.scaling.group, instruction=instruction)
    if not (lacks_units or has_unit(wanted)):
        reasons.append(f"{target} has no unit for {request.a} x {request.b} into {request.accumulate}")
        choices = [FORMATS["int8"]] if not request.a.is_float else [F32] if target.types else [F16, BF16, F32]
        exact = [form for form in choices if all(holds(form, wanted[slot]) for slot in operands)]
        if usable := [form for form in exact if has_unit(wanted | dict.fromkeys(operands, form), **plain_settings)]:
            use(usable[0])
        elif request.a.is_float:
            use(F32)
        else:
            changes["instruction"] = "fma"
            if not has_unit(wanted):
                use(INT64 if request.accumulate == INT64 else INT32)
                changes["instruction"] = "fma"
    if "c" in wanted and "accumulate" in changes:
        first = wanted[operands[0]]
        wanted["c"] = F32 if first.is_float else INT64 if first.bits == 64 else INT32
    return changes
