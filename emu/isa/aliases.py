"""Other names for the built-in chips. An alias keeps its chip's name, arithmetic and goldens.

A product also has its own architecture, device properties and evidence.
"""

import re
from typing import Any, NamedTuple

from emu.isa.target import Target
from emu.isa.units import EVIDENCE_ORDER, Evidence


class Card(NamedTuple):
    name: str  # As its driver gives it.
    architecture: str
    multiprocessors: int  # As its driver counts them: on RDNA, pairs of compute units.
    memory_gib: int
    l2_mib: int


def _geforce(architecture: str, models: dict[str, tuple[int, int, int]]) -> dict[str, Card]:
    return {
        f"rtx{letters(model)}": Card(f"NVIDIA GeForce RTX {model}", architecture, *sizes)
        for model, sizes in models.items()
    }


def letters(name: str) -> str:
    """What is compared of a name."""
    return re.sub(r"[-_ ]", "", name.strip().lower())


CARDS: dict[str, dict[str, Card]] = {
    "a100": {
        "a30": Card("NVIDIA A30", "sm_80", 56, 24, 24),
        "a800": Card("NVIDIA A800-SXM4-80GB", "sm_80", 108, 80, 40),
        "a2": Card("NVIDIA A2", "sm_86", 10, 16, 2),
        "a10": Card("NVIDIA A10", "sm_86", 72, 24, 6),
        "a10g": Card("NVIDIA A10G", "sm_86", 80, 24, 6),
        "a40": Card("NVIDIA A40", "sm_86", 84, 48, 6),
        "rtxa4000": Card("NVIDIA RTX A4000", "sm_86", 48, 16, 4),
        "rtxa5000": Card("NVIDIA RTX A5000", "sm_86", 64, 24, 6),
        "rtxa6000": Card("NVIDIA RTX A6000", "sm_86", 84, 48, 6),
        **_geforce("sm_86", {"3050": (20, 8, 2), "3060": (28, 12, 3), "3060 Ti": (38, 8, 4), "3070": (46, 8, 4)}),
        **_geforce("sm_86", {"3070 Ti": (48, 8, 4), "3080": (68, 10, 5), "3080 Ti": (80, 12, 6)}),
        **_geforce("sm_86", {"3090": (82, 24, 6), "3090 Ti": (84, 24, 6)}),
    },
    "l40s": {
        "l4": Card("NVIDIA L4", "sm_89", 58, 24, 48),
        "l20": Card("NVIDIA L20", "sm_89", 92, 48, 96),
        "l40": Card("NVIDIA L40", "sm_89", 142, 48, 96),
        "rtx6000ada": Card("NVIDIA RTX 6000 Ada Generation", "sm_89", 142, 48, 96),
        **_geforce("sm_89", {"4060": (24, 8, 24), "4060 Ti": (34, 8, 32), "4070": (46, 12, 36)}),
        **_geforce("sm_89", {"4070 SUPER": (56, 12, 48), "4070 Ti": (60, 12, 48), "4070 Ti SUPER": (66, 16, 48)}),
        **_geforce("sm_89", {"4080": (76, 16, 64), "4080 SUPER": (80, 16, 64), "4090": (128, 24, 72)}),
    },
    "h100": {
        "h100pcie": Card("NVIDIA H100 PCIe", "sm_90", 114, 80, 50),
        "h200": Card("NVIDIA H200", "sm_90", 132, 141, 50),
        "h800": Card("NVIDIA H800", "sm_90", 132, 80, 50),
        "h20": Card("NVIDIA H20", "sm_90", 78, 96, 60),
        "gh200": Card("NVIDIA GH200", "sm_90", 132, 96, 60),
    },
    "rtx5090": {
        "rtxpro6000": Card("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "sm_120", 188, 96, 128),
        "gb10": Card("NVIDIA GB10", "sm_121", 48, 128, 24),
        **_geforce("sm_120", {"5050": (20, 8, 24), "5060": (30, 8, 32), "5060 Ti": (36, 16, 32)}),
        **_geforce("sm_120", {"5070": (48, 12, 48), "5070 Ti": (70, 16, 48), "5080": (84, 16, 64)}),
    },
    "mi250": {"mi210": Card("AMD Instinct MI210", "gfx90a", 104, 64, 8)},
    "mi300x": {
        "mi300a": Card("AMD Instinct MI300A", "gfx942", 228, 128, 4),
        "mi308x": Card("AMD Instinct MI308X", "gfx942", 80, 192, 4),
        "mi325x": Card("AMD Instinct MI325X", "gfx942", 304, 256, 4),
    },
    "gfx950": {
        "mi350x": Card("AMD Instinct MI350X", "gfx950", 256, 288, 4),
        "mi355x": Card("AMD Instinct MI355X", "gfx950", 256, 288, 4),
    },
    "gfx1100": {
        "w7800": Card("AMD Radeon PRO W7800", "gfx1100", 35, 32, 6),
        "w7900": Card("AMD Radeon PRO W7900", "gfx1100", 48, 48, 6),
        "rx7600": Card("AMD Radeon RX 7600", "gfx1102", 16, 8, 2),
        "rx7700xt": Card("AMD Radeon RX 7700 XT", "gfx1101", 27, 12, 4),
        "rx7800xt": Card("AMD Radeon RX 7800 XT", "gfx1101", 30, 16, 4),
        "rx7900gre": Card("AMD Radeon RX 7900 GRE", "gfx1100", 40, 16, 6),
        "rx7900xt": Card("AMD Radeon RX 7900 XT", "gfx1100", 42, 20, 6),
        "rx7900xtx": Card("AMD Radeon RX 7900 XTX", "gfx1100", 48, 24, 6),
    },
    "gfx1200": {
        "r9700": Card("AMD Radeon AI PRO R9700", "gfx1201", 32, 32, 8),
        "rx9060xt": Card("AMD Radeon RX 9060 XT", "gfx1200", 16, 16, 4),
        "rx9070": Card("AMD Radeon RX 9070", "gfx1201", 28, 16, 8),
        "rx9070xt": Card("AMD Radeon RX 9070 XT", "gfx1201", 32, 16, 8),
    },
}

# Names that give another architecture, and keep the chip's board.
ARCHITECTURES: dict[str, dict[str, str]] = {
    "a100": {"sm_86": "sm_86"},
    "b200": dict.fromkeys(("sm_103", "sm_103a", "b300", "gb300"), "sm_103"),
    "rtx5090": dict.fromkeys(("sm_121", "sm_121a"), "sm_121"),
    "gfx1100": {name: name for name in ("gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151")}
    | {"rdna3.5": "gfx1151"},
    "gfx1200": {"gfx1201": "gfx1201"},
}

# The most that is known of an architecture on which its chip's units were not recorded.
_BEST_EVIDENCE: dict[str, Evidence] = {
    "sm_86": "published",
    "sm_103": "assumed",
    "sm_121": "assumed",
    "gfx1150": "assumed",
    "gfx1151": "assumed",
}

# Chips whose matrix units nobody has described to the bit, by the names that they go by.
_NOT_MODELLED = {
    r"(intel)?(xmx|pvc|pontevecchio|(gpu)?max1\d{3}|arc\w*|[ab][357]\d0|xe[23]?|xpu)": "Intel's XMX",
    r"(huawei)?ascend\w*|npu|(310|910|950)[a-d]?\d?|310p\d?": "Huawei's Ascend",
}
PROBE_ADVICE = "`emu probe` can measure one on a device, and write a target file"


def names_of(chip: str) -> list[str]:
    return [*ARCHITECTURES.get(chip, ()), *CARDS.get(chip, ())]


def unmodelled_chip(name: str) -> str | None:
    return next((chip for pattern, chip in _NOT_MODELLED.items() if re.fullmatch(pattern, letters(name))), None)


def as_alias(chip: Target, name: str) -> Target:
    """The chip itself, unless the name is of another product or architecture."""
    card = CARDS.get(chip.name, {}).get(name)
    architecture = card.architecture if card else ARCHITECTURES.get(chip.name, {}).get(name)
    if architecture is None:
        return chip
    fields: dict[str, Any] = chip.model_dump(exclude_none=True) | {"architecture": architecture}
    board = fields.get("board", {})
    if card:
        board |= {"name": card.name, "memory_mib": card.memory_gib * 1024, "l2_cache": card.l2_mib << 20}
        fields |= {"board": board, "multiprocessors": card.multiprocessors}
    if architecture == "sm_86":
        board |= {"shared_memory_per_multiprocessor": 100 * 1024, "threads_per_multiprocessor": 1536}
        fields["shared_memory_per_block"] = 99 * 1024
    if best := _BEST_EVIDENCE.get(architecture):
        for entry in (*fields["units"], *fields["approximations"]):
            if EVIDENCE_ORDER.index(entry["evidence"]) > EVIDENCE_ORDER.index(best):
                entry.pop("mixed_evidence", None)
                entry |= {"evidence": best, "source": f"as on {chip.architecture}; no recording of {architecture}"}
    return Target.parse(fields)
