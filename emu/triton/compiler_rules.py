"""What Triton's compiler makes of a `tl.dot` on each chip. Tests hold these rules to the compiler itself."""

import importlib.util
import re
from typing import NamedTuple

from emu.dtypes.formats import F16, F32, F64, TF32, Format
from emu.errors import BackendError
from emu.isa.target import Target

OLDEST, NEWEST = (3, 6), (3, 9)
INSTALL = "pip install 'accel-emu[triton]'"

# Triton has no matrix instruction for Volta and Turing.
ARCHITECTURES: dict[str, int | str] = {"v100": 70, "t4": 75, "a100": 80, "l40s": 89, "h100": 90, "b200": 100}
ARCHITECTURES |= {"rtx5090": 120, "mi100": "gfx908", "mi250": "gfx90a", "mi300x": "gfx942"}


class Dot(NamedTuple):
    """`widened_to` is the type that operands are first cast to."""

    instruction: str
    widened_to: Format | None = None
    is_known: bool = True


def why_unusable() -> str | None:
    if not all(map(importlib.util.find_spec, ("triton", "torch"))):
        return f"it needs Triton and PyTorch. Install them with `{INSTALL}`"
    import triton

    if not OLDEST <= tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) <= NEWEST:
        versions = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
        return f"Triton {triton.__version__} is not supported; {versions} are. Install one with `{INSTALL}`"
    return None


def require_triton() -> None:
    if reason := why_unusable():
        raise BackendError(f"emu.triton: {reason}")


def is_nvidia(target: Target) -> bool:
    return isinstance(ARCHITECTURES.get(target.name), int)


def dot_for(target: Target, form: Format, shape: tuple[int, ...], depth: int, warps: int) -> Dot:
    """`form` is the first operand's precision, and `shape` the result's."""
    architecture = ARCHITECTURES.get(target.name)
    if form in (F32, F64):
        # A matrix instruction on these is a chain of fused multiply-adds too, but only MMA-Sim says so.
        return Dot("fma", is_known=not isinstance(architecture, str))
    if architecture is None:
        return Dot(target.default_instructions().get(form, "fma"))
    if isinstance(architecture, str):
        return _on_amd(architecture, form, min(shape[-2:]), depth)
    if architecture < 80:
        return Dot("fma")
    fills_a_warp_group = len(shape) == 2 and shape[0] % 64 == 0 and shape[1] % 8 == 0 and warps % 4 == 0
    if fills_a_warp_group and (architecture == 90 or (architecture == 100 and warps <= 8)):
        return Dot("wgmma" if architecture == 90 else "tcgen05")
    if not form.is_float:
        return Dot("mma.satfinite")
    return Dot("mma", F16 if form.bits == 8 and architecture not in (89, 120) else None)


def _on_amd(architecture: str, form: Format, side: int, depth: int) -> Dot:
    has_own_unit = architecture == "gfx942" and form.name.endswith("fnuz")
    widened_to = F16 if form.is_float and form.bits == 8 and not has_own_unit else None
    operand, size = widened_to or form, 32 if side >= 32 else 16
    if operand == TF32 and architecture != "gfx942":
        return Dot("fma", is_known=False)
    needed = (4 if operand == TF32 else 16 if operand.bits == 8 and architecture == "gfx942" else 8) * 32 // size
    instruction = "mfma"
    if architecture == "gfx90a" and operand.is_float:
        instruction = f"{'mfma' if operand == F16 else 'mfma_1k'}.{size}x{size}x{needed}"
    return Dot(instruction, widened_to, side >= 16 and depth >= needed)


def order_of_widened(depth: int) -> list[int]:
    """A thread holds four neighbouring fp8 elements, and the first two of each go to the first of two f16 `mma`."""
    return sorted(range(depth), key=lambda k: (k // 32, k % 4 // 2))
