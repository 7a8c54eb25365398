"""What a result on a target rests on."""

from typing import Any

from emu.dtypes.formats import F64, Format
from emu.isa.target import Approximation, Target
from emu.isa.units import EVIDENCE_ORDER
from emu.kernels.evaluate import products_of
from emu.kernels.graph import Kernel

_TABLES_SOURCE = "recorded on H100"


def evidence_of(kernel: Kernel, target: Target) -> dict[str, Any]:
    """Each unit that the kernel uses, and the weakest evidence among them."""
    units: dict[tuple[str, ...], dict[str, Any]] = {}
    for node, product in products_of(kernel, target):
        unit = product.unit
        source = unit.source if product.evidence == unit.evidence else f"mixed operands; unmixed: {unit.source}"
        fields = {
            "instruction": unit.instruction,
            "a": product.a.name,
            "b": product.b.name,
            "accumulate": unit.accumulate.name,
            "evidence": product.evidence,
            "source": source,
        }
        units.setdefault(tuple(fields.values()), fields | {"ops": []})["ops"].append(node.names[0])
    for node in kernel.nodes:
        if node.op.chip_approximation:
            instruction = node.options["instruction"]
            entry = target.approximation(instruction) or Approximation(instruction=instruction, source=_TABLES_SOURCE)
            name, form = f"{node.op.name} {instruction}", kernel.types[node.names[0]].dtype
            fields = {"instruction": name, "a": form.name, "evidence": entry.evidence, "source": entry.source}
            units.setdefault((name,), fields | {"ops": []})["ops"].append(node.names[0])
        if library := node.op.library_followed(node.options):
            fields = {"instruction": node.op.name, "a": kernel.types[node.names[0]].dtype.name}
            fields |= {"evidence": "published", "source": library}
            units.setdefault((node.op.name, library), fields | {"ops": []})["ops"].append(node.names[0])
    weakest = min((unit["evidence"] for unit in units.values()), key=EVIDENCE_ORDER.index, default="published")
    return {"target": target.name, "evidence": weakest, "units": list(units.values())}


def evidence_lines(evidence: dict[str, Any]) -> list[str]:
    lines = []
    for unit in evidence["units"]:
        types = "{a} x {b} into {accumulate}".format(**unit) if "b" in unit else unit["a"]
        lines.append(
            f"{unit['instruction']}, {types}: {unit['evidence']}" + (f" ({unit['source']})" if unit["source"] else "")
        )
    return [f"evidence for {line}" for line in lines] or ["evidence: published (IEEE 754; no matrix unit is used)"]


def values_with_defined_nan(kernel: Kernel, target: Target) -> set[str]:
    """The values whose NaNs come from the target's arithmetic, and have been at most moved or narrowed since."""

    def keeps(source: Format, result: Format) -> bool:
        return not source.is_float or result.fraction_bits <= source.fraction_bits

    defined: set[str] = set()
    for node in kernel.nodes if target.defines_nan else ():
        result = kernel.types[node.names[0]].dtype
        floats = [name for name in node.sources() if kernel.types[name].dtype.is_float]
        moved = node.op.nan == "moved" and all(
            name in defined and keeps(kernel.types[name].dtype, result) for name in floats
        )
        if (node.op.nan == "own" or moved) and result != F64:
            defined.add(node.names[0])
    return defined
