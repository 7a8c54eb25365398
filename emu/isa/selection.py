"""Choosing the unit that computes a product, or explaining why there is none."""

import functools
from typing import NamedTuple

from emu.dtypes.formats import F32, F64, INT32, INT64, TF32, Format
from emu.errors import UnsupportedError, unknown
from emu.isa.aliases import PROBE_ADVICE
from emu.isa.catalog import targets
from emu.isa.target import Target
from emu.isa.units import Evidence, Scaling, Unit


class Product(NamedTuple):
    """A unit, and the precisions at which it reads its two operands."""

    unit: Unit
    a: Format
    b: Format

    @property
    def evidence(self) -> Evidence:
        return self.unit.evidence_for(self.a, self.b)


def default_accumulator(a: Format) -> Format:
    if a.is_float:
        return F64 if a == F64 else F32
    return INT64 if a.bits == 64 else INT32


@functools.lru_cache(maxsize=4096)
def select(
    target: Target, a: Format, b: Format, accumulate: Format, instruction: str | None, scaling: Scaling | None = None
) -> Product:
    if scaling:
        return _select_scaled(target, a, b, accumulate, instruction, scaling)
    if unit := _find(target, a, b, accumulate, instruction):
        return Product(unit, a, b)
    if instruction is not None:
        known = {unit.instruction: None for chip in (target, *targets().values()) for unit in chip.all_units}
        if instruction not in known:
            raise unknown("instruction", instruction, known)
    raise UnsupportedError(_refusal(target, a, b, accumulate, instruction))


@functools.lru_cache(maxsize=4096)
def unit_for(
    target: Target, a: Format, b: Format, accumulate: Format, instruction: str | None, scaling: Scaling | None = None
) -> Product | None:
    """As `select`, without the cost of saying why there is none."""
    if scaling is None:
        return Product(unit, a, b) if (unit := _find(target, a, b, accumulate, instruction)) else None
    try:
        return select(target, a, b, accumulate, instruction, scaling)
    except UnsupportedError:
        return None


def _select_scaled(
    target: Target, a: Format, b: Format, accumulate: Format, instruction: str | None, scaling: Scaling
) -> Product:
    def able(chip: Target) -> list[Unit]:
        return [
            unit for unit in chip.units if unit.takes(a, b) and (unit.accumulate, unit.scaling) == (accumulate, scaling)
        ]

    for unit in able(target):
        if instruction in (None, unit.instruction, unit.instruction.partition(".")[0]):
            return Product(unit, a, b)
    wanted = f"instruction {instruction}" if instruction else "instruction"
    lines = [f"{target} has no {wanted} for {a} x {b} with {scaling} into {accumulate}."]
    lines += [
        f"  {unit.instruction}: takes {unit.operands_text()}, into {unit.accumulate}"
        for unit in target.units
        if unit.scaling
    ]
    fixes = [f"cast the scales to f32 and give group={scaling.group}, to apply them after each group's sum"]
    if others := [chip.name for chip in targets().values() if chip.name != target.name and able(chip)]:
        fixes.append(f"another target: {', '.join(others)}")
    raise UnsupportedError("\n".join([*lines, f"What would work: {'; or '.join(fixes)}."]))


def _find(target: Target, a: Format, b: Format, accumulate: Format, instruction: str | None) -> Unit | None:
    name = instruction or target.default_instructions().get(a)
    able = (
        unit for unit in target.all_units if unit.takes(a, b) and unit.accumulate == accumulate and not unit.scaling
    )
    return next((unit for unit in able if unit.instruction == name), None)


def _refusal(target: Target, a: Format, b: Format, accumulate: Format, instruction: str | None) -> str:
    wanted = f"instruction {instruction}" if instruction else "default instruction"
    lines = [f"{target} has no {wanted} for {a} x {b} into {accumulate}."]
    if target.architecture and not target.units:
        lines.append(f"We have no model of its own units. {PROBE_ADVICE}.")
    fixes = []
    for name in dict.fromkeys(unit.instruction for unit in target.all_units):
        units = [unit for unit in target.all_units if unit.instruction == name]
        results = [unit.accumulate for unit in units if unit.takes(a, b)]
        if all(unit.scaling for unit in units):
            reason = "needs block scales, which scaled_matmul takes"
        elif accumulate in results:
            reason = "takes these types, but " + ("was not asked for" if instruction else "only when it is named")
            fixes.append(f"instruction={name!r}")
        elif results:
            reason = f"accumulates these types in {' or '.join(map(str, results))}, not {accumulate}"
            if name == (instruction or target.default_instructions().get(a)):
                fixes.append(f"accumulate={str(results[0])!r}")
        elif partners := [form for unit in units if a in unit.a for form in unit.b]:
            reason = f"multiplies {a} by {_listed(partners)}, not {b}"
        else:
            reason = f"takes {_listed([form for unit in units for form in unit.a])} as its first operand, not {a}"
        lines.append(f"  {name}: {reason}")
    return "\n".join([*lines, f"What would work: {'; or '.join(fixes + _other_fixes(target, a, b, accumulate))}."])


def _other_fixes(target: Target, a: Format, b: Format, accumulate: Format) -> list[str]:
    fixes = []
    if a.is_float and b.kind == "int":
        fixes.append("dequant_matmul, which takes integer weights")
    if a == F32 and _find(target, TF32, TF32, accumulate, None) and b == F32:
        fixes.append("input_precision='tf32'")
    holders = [form for form in target.default_instructions() if form != TF32 and holds(form, a) and holds(form, b)]
    usable = [form for form in holders if _find(target, form, form, accumulate, None)]
    narrowest = min(usable, key=lambda form: form.bits, default=None)
    if narrowest and not a == b == narrowest:
        fixes.append(f"cast both operands to {narrowest}, which is exact")
    others = [name for name, chip in targets().items() if name != target.name and _find(chip, a, b, accumulate, None)]
    if others:
        fixes.append(f"another target: {', '.join(others)}")
    return fixes or ["cast both operands to f32, and leave out accumulate"]


def holds(wide: Format, narrow: Format) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if not wide.is_float or wide.bits < 16:
        return wide == narrow
    if not narrow.is_float:
        return narrow.bits <= wide.fraction_bits + 1
    finest = narrow.lowest_exponent - narrow.fraction_bits >= wide.lowest_exponent - wide.fraction_bits
    return finest and narrow.fraction_bits <= wide.fraction_bits and narrow.largest <= wide.largest


def _listed(forms: list[Format]) -> str:
    return ", ".join(dict.fromkeys(map(str, forms)))
