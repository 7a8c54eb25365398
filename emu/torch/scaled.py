"""`torch._scaled_mm` and `scaled_mm`: each layout of scales that they take, as `scaled_matmul`."""

from typing import Any, NamedTuple

import numpy as np

from emu.dtypes.cast import converted
from emu.dtypes.formats import E2M1, E4M3, E8M0, Array, format_of
from emu.kernels.registry import ops
from emu.kernels.schedule import ceiling
from emu.kernels.types import type_of
from emu.torch import gpu_rules
from emu.torch.gpu_rules import BLOCK, require
from emu.torch.products import Chip, with_addend

PROMOTION = 128  # PyTorch's, for fp8.

# The values of torch.nn.functional.ScalingType and SwizzleType.
TENSOR, ROW, BY_16, BY_32, BY_128, BY_BLOCK = range(6)
SWIZZLED = 1

_TILE_ROWS, _TILE_GROUPS = 128, 4


class Scales(NamedTuple):
    """As `scaled_matmul` takes them."""

    a: Array
    b: Array
    factor: Array | None = None  # The product of NVFP4's two tensor scales.


def is_swizzled(scale: Array) -> bool:
    return format_of(scale.dtype) in (E8M0, E4M3)


def group_length(scale: Array) -> int:
    return 16 if format_of(scale.dtype) == E4M3 else 32


def swizzled_size(rows: int, depth: int, group: int) -> int:
    return ceiling(rows, _TILE_ROWS) * ceiling(depth, group * _TILE_GROUPS) * _TILE_ROWS * _TILE_GROUPS


def unswizzled(name: str, scale: Array, rows: int, depth: int) -> Array:
    """[rows, groups], from cuBLAS's tiles of 128 rows and 4 groups. In a tile, row r + 32 follows row r."""
    group = group_length(scale)
    size = swizzled_size(rows, depth, group)
    require(
        scale.size == size,
        f"{name} is {type_of(scale)}, but {rows} rows of {depth} need {size} swizzled scales, "
        "in whole tiles of 128 rows and 4 groups",
    )
    down, across = ceiling(rows, _TILE_ROWS), ceiling(depth, group * _TILE_GROUPS)
    tiles = scale.reshape(down, across, 32, 4, _TILE_GROUPS).transpose(0, 3, 2, 1, 4)
    return tiles.reshape(down * _TILE_ROWS, across * _TILE_GROUPS)[:rows, : ceiling(depth, group)]


def from_swizzled(a: Array, b: Array, scale_a: Array, scale_b: Array, factor: Array | None = None) -> Scales:
    form = format_of(a.dtype)
    require(
        scale_a.dtype == scale_b.dtype and (form == E2M1 or format_of(scale_a.dtype) == E8M0),
        f"{form} operands cannot have {type_of(scale_a)} and {type_of(scale_b)} as scales. MX has e8m0 scales, and "
        "NVFP4 has e4m3 scales on fp4 operands",
    )
    rows, columns = unswizzled("scale_a", scale_a, *a.shape), unswizzled("scale_b", scale_b, *b.T.shape)
    return Scales(rows, columns.T, factor)


def product(chip: Chip, a: Array, b: Array, scales: Scales, use_fast_accum: bool, bias: Array | None = None) -> Array:
    """In float32."""
    if is_swizzled(scales.a):
        y = chip.run("scaled_matmul", a, b, scales.a, scales.b, group=group_length(scales.a))
    else:
        y = chip.run("scaled_matmul", a, b, scales.a, scales.b, promote_every=None if use_fast_accum else PROMOTION)
    if scales.factor is not None:
        y = ops.mul(y, scales.factor.reshape(()))
    return y if bias is None else with_addend(y, bias, 1, 1)


def _rounded(y: Array, out_dtype: Any, scale_result: Array | None = None) -> Array:
    form = format_of(out_dtype)
    if form.bits > 8:
        return converted(y, form)
    return np.asarray(
        ops.cast(y if scale_result is None else ops.mul(y, scale_result.reshape(())), form, saturate=True)
    )


def scaled_mm(
    chip: Chip,
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None = None,
    scale_result: Array | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Array:
    gpu_rules.check_matrices(a, b)
    if chip.is_gpu or is_swizzled(scale_a):
        gpu_rules.check_scaled_product(chip.target, a, b, bias, format_of(out_dtype or a.dtype), use_fast_accum)
    if chip.is_gpu and not is_swizzled(scale_a):
        gpu_rules.check_float_scales(chip.target, a, b, scale_a, scale_b, format_of(out_dtype or a.dtype))
    scales = from_swizzled(a, b, scale_a, scale_b) if is_swizzled(scale_a) else Scales(scale_a, scale_b)
    return _rounded(product(chip, a, b, scales, use_fast_accum, bias), out_dtype or a.dtype, scale_result)


def scaled_mm_v2(
    chip: Chip,
    a: Array,
    b: Array,
    scale_a: list[Array],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Array],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Array | None,
    out_dtype: Any,
    contraction_dim: Any = (),
    use_fast_accum: bool = False,
) -> Array:
    gpu_rules.check_matrices(a, b)
    factor = tensor_factor((scale_a, recipe_a, swizzle_a), (scale_b, recipe_b, swizzle_b), contraction_dim)
    recipes, form = (recipe_a[0], recipe_b[0]), format_of(out_dtype or a.dtype)
    if recipes in ((TENSOR, TENSOR), (ROW, ROW)):
        return scaled_mm(chip, a, b, scale_a[0], scale_b[0], bias, None, out_dtype, use_fast_accum)
    gpu_rules.check_scaled_product(chip.target, a, b, bias, form, use_fast_accum)
    if is_swizzled(scale_a[0]):
        scales = from_swizzled(a, b, scale_a[0], scale_b[0], factor)
    else:
        if chip.is_gpu:
            gpu_rules.check_has_block_scales(chip.target)
        rows = _by_128("scale_a", scale_a[0], recipes[0], *a.shape)
        scales = Scales(rows, _by_128("scale_b", scale_b[0], recipes[1], *b.T.shape).T)
    return _rounded(product(chip, a, b, scales, use_fast_accum, bias), form)


Side = tuple[list[Array], list[int], list[int]]  # An operand's scales, their recipes and their swizzles.

_PAIRS = (
    *(([recipe], [recipe]) for recipe in (TENSOR, ROW, BY_16, BY_32, BY_128)),
    ([BY_128], [BY_BLOCK]),
    ([BY_BLOCK], [BY_128]),
    ([BY_16, TENSOR], [BY_16, TENSOR]),
)


def tensor_factor(a: Side, b: Side, contraction_dim: Any) -> Array | None:
    """Checks the recipes that `scaled_mm` is given, and returns the product of NVFP4's tensor scales, if it has any."""
    require(not contraction_dim or list(contraction_dim) in ([1, 0], [-1, -2]), "contraction_dim must be the default")
    require(
        (list(a[1]), list(b[1])) in _PAIRS and all(len(scales) == len(recipes) for scales, recipes, _ in (a, b)),
        "no kernel has this pair of scaling recipes, or a recipe lacks its scale",
    )
    for scales, recipes, swizzles in (a, b):
        wanted = {BY_16: E4M3, BY_32: E8M0}.get(recipes[0], format_of("f32"))
        require(scales[0].dtype == wanted.dtype, f"a scale is {type_of(scales[0])}, but its recipe has {wanted} scales")
        require(
            (list(swizzles[:1]) == [SWIZZLED]) == is_swizzled(scales[0]),
            "the scales of MX and NVFP4, and no others, must have the swizzle SWIZZLE_32_4_4",
        )
    return ops.mul(a[0][1], b[0][1]) if len(a[0]) == 2 else None


def _by_128(name: str, scale: Array, recipe: int, rows: int, depth: int) -> Array:
    """[rows or blocks of them, groups]. Scales of blocks come transposed, and with their groups padded to 4."""
    groups = ceiling(depth, BLOCK)
    shape = (rows, groups) if recipe == BY_128 else (ceiling(groups, 4) * 4, ceiling(rows, BLOCK))
    require(
        scale.shape == shape and scale.flags.f_contiguous,
        f"{name} is {type_of(scale)}, but its recipe needs {list(shape)}, with a stride of 1 along the first axis",
    )
    return scale if recipe == BY_128 else scale[:groups].T
