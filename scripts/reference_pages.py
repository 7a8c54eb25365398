"""Writes the pages of docs/ that list ops and units, and the ops' signatures, from their definitions: `make docs`."""

import inspect
import itertools
import sys
from pathlib import Path

import emu
from emu.kernels.ops import MODULES
from emu.kernels.registry import all_ops
from scripts.op_signatures import signatures

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- `make docs` writes this page. -->"

OPS_INTRODUCTION = """Each op is a function of `emu`. On arrays it computes, and inside `@emu.kernel` it is recorded.
In a [kernel file](kernels.md) its tensors are `args`, and its other parameters are keys.
Editors and type checkers see each op's signature, with the types that its parameters take.

- Operands broadcast as numpy's do, and are never promoted. A Python number is rounded once to the operand's type.
- Every rounding is to nearest even unless it says otherwise.
- A NaN that arithmetic returns has every bit but the sign set. Casts keep the sign and the top of the payload."""

UNITS_INTRODUCTION = """Every matrix unit of every built-in target. [Arithmetic](arithmetic.md) defines the families,
and [evidence](evidence.md) the last two columns. A default instruction is in bold.

Every target also has the IEEE chains `fma` and `mul_add`, and `ieee` has only those. So have gfx950, gfx1030, gfx1100
and gfx1200, whose matrix units are not modelled: there a narrow product must name one."""


def ops_page() -> str:
    parts = ["# Ops", NOTICE, OPS_INTRODUCTION]
    by_module = sorted(all_ops().values(), key=lambda op: MODULES.index(op.compute.__module__.rpartition(".")[2]))
    for module, ops in itertools.groupby(by_module, lambda op: op.compute.__module__):
        parts += [f"## {module.rpartition('.')[2].replace('_', ' ').capitalize()}", inspect.getdoc(sys.modules[module])]
        texts = {f"`{op.name}{inspect.signature(getattr(emu, op.name))}`": inspect.getdoc(op.compute) for op in ops}
        if short := [f"| {call} | {text.replace('|', '&#124;')} |" for call, text in texts.items() if "\n" not in text]:
            parts.append("\n".join(["| Op | Result |", "|---|---|", *short]))
        parts += [
            f"### {call[1:].partition('(')[0]}\n\n{call}\n\n{text}" for call, text in texts.items() if "\n" in text
        ]
    return "\n\n".join(parts) + "\n"


def chip_facts(target: emu.Target) -> list[str]:
    """A paragraph on an NVIDIA chip's limits and approximations."""
    if not (target.compute_capability and target.shared_memory_per_block):
        return []
    tables = ", ".join(f"`{entry.instruction}`" for entry in target.approximations)
    evidence = ", ".join(dict.fromkeys(f"{entry.evidence} ({entry.source})" for entry in target.approximations))
    return [
        f"Architecture `{target.architecture}`, with {target.multiprocessors} multiprocessors. A block has at most "
        f"{target.threads_per_block:,} threads and {target.shared_memory_per_block // 1024} KiB of shared memory.\n"
        f"Evidence for {tables}: {evidence}."
    ]


def units_page() -> str:
    parts = [
        "# Units",
        NOTICE,
        UNITS_INTRODUCTION,
    ]
    for target in (target for target in emu.targets().values() if target.units):
        rows = ["| Instruction | Operands | Into | Arithmetic | Evidence | Source |", "|---|---|---|---|---|---|"]
        for unit in target.units:
            is_default = any(target.default_instructions().get(form) == unit.instruction for form in unit.a)
            evidence = unit.evidence + (f"; {unit.mixed_evidence} for mixed types" if unit.mixed_evidence else "")
            instruction = f"**{unit.instruction}**" if is_default else unit.instruction
            cells = [instruction, unit.operands_text(), unit.accumulate, unit.arithmetic_text(), evidence, unit.source]
            rows.append(f"| {' | '.join(map(str, cells))} |")
        parts += [
            f"## {target.name}",
            f"{target.description}." + (f" Also called {', '.join(target.aliases)}." if target.aliases else ""),
            *chip_facts(target),
            "\n".join(rows),
        ]
    return "\n\n".join(parts) + "\n"


PAGES = {"ops.md": ops_page, "units.md": units_page, "../emu/kernels/signatures.pyi": signatures}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page())
