"""What PyTorch's GPU code refuses in a scaled or a grouped product. The rules were read in its source, and not run."""

from emu.dtypes.formats import BF16, E2M1, F16, F32, FORMATS, Array, Format, format_of
from emu.errors import InputError
from emu.isa.target import Target
from emu.kernels.schedule import ceiling
from emu.kernels.types import type_of

BLOCK = 128
_ALIGNMENT = 16  # In bytes.


class RefusedOnGpu(InputError, RuntimeError):
    """A test that expects PyTorch's own error, a RuntimeError or a ValueError, catches it too."""


def require(holds: object, problem: str) -> None:
    if not holds:
        raise RefusedOnGpu(problem)


def check_matrices(a: Array, b: Array) -> None:
    require(
        a.ndim == b.ndim == 2 and a.shape[1] == len(b),
        f"it takes matrices [M, K] and [K, N], not {type_of(a)} and {type_of(b)}",
    )


def _is_row_major(x: Array) -> bool:
    return bool(x.strides[-1] == x.itemsize or x.shape[-1] == 1 or not x.size)


def check_narrow_operands(a: Array, b: Array) -> None:
    for x in (a, b):
        form = format_of(x.dtype)
        require(form == E2M1 or (form.is_float and form.bits == 8), f"it takes fp8 or fp4 operands, not {form}")
    require(
        _is_row_major(a) and _is_row_major(b.mT),
        "on a GPU the first operand must be row-major and the second column-major, as `weight.t()` is",
    )


def check_scaled_product(
    target: Target, a: Array, b: Array, bias: Array | None, result: Format, use_fast_accum: bool
) -> None:
    check_narrow_operands(a, b)
    multiple = _ALIGNMENT * 8 // format_of(a.dtype).bits
    require(
        len(b) % multiple == 0 and b.shape[1] % 16 == 0,
        f"on a GPU K must be divisible by {multiple} and N by 16, but they are {len(b)} and {b.shape[1]}",
    )
    is_all_e5m2 = a.dtype == b.dtype == FORMATS["e5m2"].dtype
    require(not (is_all_e5m2 and target.compute_capability), "cuBLASLt does not multiply two e5m2 matrices")
    require(not (use_fast_accum and a.dtype == E2M1.dtype), "use_fast_accum is not supported for fp4")
    if bias is not None:
        allowed = [result] if result.bits == 16 else [BF16, F16]
        require(result != F32, "on a GPU a bias is not supported when out_dtype is float32")
        require(
            bias.size == b.shape[1] and format_of(bias.dtype) in allowed,
            f"the bias is {type_of(bias)}, but must be {' or '.join(map(str, allowed))}[{b.shape[1]}]",
        )


def check_has_block_scales(target: Target) -> None:
    require(
        (target.compute_capability or 0) // 10 == 9,
        f"PyTorch has scales of 1 x 128 and 128 x 128 on Hopper alone, and not on {target}",
    )


def check_float_scales(target: Target, a: Array, b: Array, scale_a: Array, scale_b: Array, result: Format) -> None:
    """`torch._scaled_mm` tells the kind of scaling from the scales' shapes and strides."""
    kinds_a, kinds_b = _kinds(a, scale_a), _kinds(b.T, scale_b.T)
    if "tensor" in kinds_a & kinds_b:
        return
    if "row" in kinds_a & kinds_b:
        allowed = (BF16, F16, F32) if target.compute_capability else (BF16,)
        require(result in allowed, f"with row-wise scales the result must be {' or '.join(map(str, allowed))}")
        return
    (rows, depth), columns = a.shape, b.shape[1]
    require(
        ("group" in kinds_a and kinds_b & {"group", "block"}) or ("block" in kinds_a and "group" in kinds_b),
        f"the scales are {type_of(scale_a)} and {type_of(scale_b)}, which is no scaling of a GPU. It takes float32 "
        f"scales: one value each; contiguous [{rows}, 1] and [1, {columns}]; or for each 128 of K, column-major "
        f"[{rows}, {ceiling(depth, BLOCK)}] with row-major [{ceiling(depth, BLOCK)}, {columns}], of which one may "
        "have a scale for 128 rows or columns, with K innermost",
    )
    check_has_block_scales(target)


def _kinds(x: Array, scale: Array) -> set[str]:
    """The kinds of scaling that a scale could be for a matrix with K last."""
    rows, groups = len(x), ceiling(x.shape[1], BLOCK)
    fits = {
        "tensor": scale.size == 1,
        "row": scale.shape == (rows, 1) and scale.flags.c_contiguous,
        "group": scale.shape == (rows, groups) and scale.flags.f_contiguous,
        "block": scale.shape == (ceiling(rows, BLOCK), groups) and scale.flags.c_contiguous,
    }
    return {kind for kind, is_so in fits.items() if is_so and scale.dtype == F32.dtype and x.dtype != E2M1.dtype}


def check_grouped_strides(name: str, x: Array) -> None:
    """PyTorch's CPU code asks this too."""
    bits = format_of(x.dtype).bits
    is_aligned = any(
        _is_row_major(turned) and turned.strides[-2] // x.itemsize * bits % (_ALIGNMENT * 8) == 0
        for turned in (x, x.mT)
    )
    require(
        is_aligned or not x.size,
        f"{name} is {type_of(x)}, but its rows or its columns must be contiguous, and a multiple of 16 bytes apart",
    )
