"""What Triton's compiler makes of a `tl.dot` on each chip. Tests hold these rules to the compiler itself."""

import importlib.util
import re
from typing import NamedTuple

from emu.dtypes.formats import F16, F32, F64, TF32, Format
from emu.errors import BackendError, install_hint
from emu.isa.target import FNUZ_FP8, Target

OLDEST, NEWEST = (3, 6), (3, 9)

# The architectures whose choice of matrix instruction is stated here.
_KNOWN_NVIDIA = (80, 86, 89, 90, 100, 120)
_KNOWN_AMD = ("gfx908", "gfx90a", "gfx942")


class Dot(NamedTuple):
    """The instruction that a `tl.dot` compiles to."""

    instruction: str
    widened_to: Format | None = None  # The type that the operands are first cast to.
    is_known: bool = True  # False where the compiler may choose otherwise.


def why_unusable() -> str | None:
    if not all(map(importlib.util.find_spec, ("triton", "torch"))):
        return f"it needs Triton and PyTorch. {install_hint('triton')}"
    import triton

    if not OLDEST <= tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) <= NEWEST:
        versions = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
        return f"Triton {triton.__version__} is not supported; {versions} are. {install_hint('triton')}"
    return None


def require_triton() -> None:
    if reason := why_unusable():
        raise BackendError(f"emu.triton: {reason}")


def has_rules(target: Target) -> bool:
    """Whether we know what Triton compiles a `tl.dot` to for this chip."""
    return target.compute_capability is not None or target.architecture in _KNOWN_AMD


def dot_for(target: Target, form: Format, shape: tuple[int, ...], depth: int, warps: int) -> Dot:
    """`form` is the first operand's precision, and `shape` the result's."""
    if target.compute_capability:
        return _on_nvidia(target.compute_capability, form, shape, warps)
    if target.architecture in _KNOWN_AMD:
        return _on_amd(target.architecture, form, min(shape[-2:]), depth)
    if str(target.architecture).startswith(("gfx11", "gfx12")):
        return _on_rdna(target, form)
    # With no architecture there is no compiler to differ from. With another one, we do not know what it picks.
    instruction = "fma" if form in (F32, F64) else target.default_instructions().get(form, "fma")
    return Dot(instruction, is_known=target.architecture is None)


def _on_nvidia(capability: int, form: Format, shape: tuple[int, ...], warps: int) -> Dot:
    # A matrix instruction on f64 is a chain of fused multiply-adds too. Triton has none for Volta and Turing.
    if form in (F32, F64) or capability < 80:
        return Dot("fma")
    fills_a_warp_group = len(shape) == 2 and shape[0] % 64 == 0 and shape[1] % 8 == 0 and warps % 4 == 0
    if fills_a_warp_group and capability == 90:
        return Dot("wgmma")
    if fills_a_warp_group and capability in (100, 103) and warps <= 8:
        return Dot("tcgen05")
    is_known = capability in _KNOWN_NVIDIA
    if not form.is_float:
        return Dot("mma.satfinite", is_known=is_known)
    multiplies_fp8 = capability in (89, 120, 121)
    return Dot("mma", F16 if form.bits == 8 and not multiplies_fp8 else None, is_known)


def _on_amd(architecture: str, form: Format, side: int, depth: int) -> Dot:
    """`side` is the shorter side of the result."""
    is_cdna3 = architecture == "gfx942"
    if form in (F32, F64) or (form == TF32 and not is_cdna3):
        # A matrix instruction on these is a chain of fused multiply-adds too, but only MMA-Sim says so.
        return Dot("fma", is_known=False)
    is_fp8 = form.is_float and form.bits == 8
    widened_to = F16 if is_fp8 and not (is_cdna3 and form in FNUZ_FP8) else None
    operand = widened_to or form

    # The instruction's shape is 32 x 32 x K, or 16 x 16 x 2K.
    instruction_depth = 4 if operand == TF32 else 8
    if operand.bits == 8 and is_cdna3:
        instruction_depth = 16
    size = 32 if side >= 32 else 16
    if size == 16:
        instruction_depth *= 2
    instruction = "mfma"
    if architecture == "gfx90a" and operand.is_float:
        instruction = f"{'mfma' if operand == F16 else 'mfma_1k'}.{size}x{size}x{instruction_depth}"
    return Dot(instruction, widened_to, is_known=side >= 16 and depth >= instruction_depth)


def _on_rdna(target: Target, form: Format) -> Dot:
    """The likely instruction. The bits also depend on which k each register holds, which we do not check."""
    if form in (F32, F64, TF32):
        return Dot("fma", is_known=False)
    takes = {unit.instruction for unit in target.units if form in unit.a}
    if not takes:
        return _on_rdna(target, F16)._replace(widened_to=F16)
    return Dot("wmma.wave32" if "wmma.wave32" in takes else "wmma", is_known=False)


def order_of_widened(depth: int) -> list[int]:
    """A thread holds four neighbouring fp8 elements, and the first two of each go to the first of two f16 `mma`."""
    return sorted(range(depth), key=lambda k: (k // 32, k % 4 // 2))
