"""`torch._grouped_mm` and its scaled forms, with which a mixture of experts multiplies. Each group is one product."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from emu.dtypes.cast import converted
from emu.dtypes.formats import BF16, F16, F32, Array, Format, format_of
from emu.kernels.types import type_of
from emu.torch import gpu_rules, scaled
from emu.torch.gpu_rules import require
from emu.torch.products import Chip, check_same_type
from emu.torch.scaled import Scales


class _Group(NamedTuple):
    number: int
    a: Array
    b: Array
    place: Any  # The index of its part of the result.


def _groups(a: Array, b: Array, offsets: Array | None) -> tuple[list[_Group], tuple[int, ...]]:
    """With the result's shape. An operand of rank 3 has a matrix for each group, and the offsets cut one of rank 2."""
    require(
        {a.ndim, b.ndim} <= {2, 3} and a.shape[-1] == b.shape[-2],
        f"it takes matrices or batches of them with one K, not {type_of(a)} and {type_of(b)}",
    )
    gpu_rules.check_grouped_strides("the first operand", a)
    gpu_rules.check_grouped_strides("the second operand", b)
    require((offsets is None) == (a.ndim == b.ndim == 3), "it needs offs if an operand has rank 2, and only then")
    rows, depth, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    if offsets is None:
        require(len(a) == len(b), f"{type_of(a)} and {type_of(b)} differ in their number of groups")
        return [_Group(at, a[at], b[at], at) for at in range(len(a))], (len(a), rows, columns)
    require(offsets.ndim == 1 and offsets.dtype == np.int32, f"offs is {type_of(offsets)}, but must be an int32 vector")
    require(
        all(len(x) == len(offsets) for x in (a, b) if x.ndim == 3),
        f"offs has {len(offsets)} groups, but the operands are {type_of(a)} and {type_of(b)}",
    )
    ends, length = [0, *offsets.tolist()], depth if a.ndim == b.ndim else rows if a.ndim == 2 else columns
    require(ends == sorted(ends) and ends[-1] <= length, f"offs must ascend from 0 to at most {length}")
    spans = list(enumerate(itertools.starmap(slice, itertools.pairwise(ends))))
    if a.ndim == b.ndim:
        return [_Group(at, a[:, span], b[span], at) for at, span in spans], (len(spans), rows, columns)
    if a.ndim == 2:
        return [_Group(at, a[span], b[at], span) for at, span in spans], (rows, columns)
    return [_Group(at, a[at], b[:, span], np.s_[:, span]) for at, span in spans], (rows, columns)


def _assembled(groups: list[_Group], shape: tuple[int, ...], form: Format, product: Callable[[_Group], Array]) -> Array:
    """What lies beyond the last group is zeros here, and unwritten on a GPU."""
    y = np.zeros(shape, form.dtype)
    for group in groups:
        y[group.place] = converted(product(group), form)
    return y


def grouped_mm(
    chip: Chip, a: Array, b: Array, offs: Array | None = None, bias: Array | None = None, out_dtype: Any = None
) -> Array:
    form = check_same_type(a, b)
    require(form in (BF16, F16, F32), f"it takes bf16, f16 or f32, not {form}")
    require(bias is None, "PyTorch supports no bias here")
    require(format_of(out_dtype or form) == form, f"out_dtype must be the operands' type, {form}")
    return _assembled(*_groups(a, b, offs), form, lambda group: chip.run("matmul", group.a, group.b))


def scaled_grouped_mm(
    chip: Chip,
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    offs: Array | None = None,
    bias: Array | None = None,
    scale_result: Array | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
    factors: Array | None = None,
) -> Array:
    """`factors` is ours: NVFP4's tensor scales, multiplied."""
    groups, shape = _groups(a, b, offs)
    gpu_rules.check_narrow_operands(a, b)
    require(bias is None and scale_result is None, "PyTorch supports neither a bias nor scale_result here")
    require(format_of(out_dtype or BF16) == BF16, "out_dtype must be bfloat16")
    require(factors is None or factors.size == len(groups), f"each of the {len(groups)} groups needs a tensor scale")
    split = _swizzled_parts if scaled.is_swizzled(scale_a) else _row_parts
    parts_a = split("scale_a", scale_a, [group.a for group in groups], a, a.ndim == b.ndim)
    parts_b = split("scale_b", scale_b, [group.b.T for group in groups], b.mT, a.ndim == b.ndim)

    def product(group: _Group) -> Array:
        own_a, own_b = parts_a[group.number], parts_b[group.number]
        if scaled.is_swizzled(scale_a):
            factor = None if factors is None else factors.reshape(-1)[group.number, ...]
            scales = scaled.from_swizzled(group.a, group.b, own_a, own_b, factor)
        else:
            scales = Scales(own_a[:, None], own_b[None, :])
        return scaled.product(chip, group.a, group.b, scales, use_fast_accum)

    return _assembled(groups, shape, BF16, product)


def _cut(scale: Array, sizes: list[int]) -> list[Array]:
    """Consecutive parts of the scale's elements."""
    flat = scale.reshape(-1)
    return [flat[start:stop] for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _row_parts(name: str, scale: Array, matrices: list[Array], whole: Array, has_same_rank: bool) -> list[Array]:
    """Each group's scales, one for each row. `matrices` and `whole` have K last."""
    shape = whole.shape[:-1] if whole.ndim == 3 or not has_same_rank else (len(matrices) * len(whole),)
    require(
        scale.shape == shape and scale.dtype == F32.dtype,
        f"{name} is {type_of(scale)}, but row-wise scales must be f32{list(shape)}",
    )
    return _cut(scale, [len(x) for x in matrices])


def _swizzled_parts(name: str, scale: Array, matrices: list[Array], whole: Array, has_same_rank: bool) -> list[Array]:
    """Each group's scales are swizzled on their own. A buffer that is cut by offsets may have room to spare."""
    sizes = [scaled.swizzled_size(len(x), x.shape[1], scaled.group_length(scale)) for x in matrices]
    require(
        scale.size == sum(sizes) or (whole.ndim == 2 and scale.size > sum(sizes)),
        f"{name} is {type_of(scale)}, but the groups need {sum(sizes)} swizzled scales",
    )
    return _cut(scale, sizes)


def scaled_grouped_mm_v2(
    chip: Chip,
    a: Array,
    b: Array,
    scale_a: list[Array],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Array],
    recipe_b: list[int],
    swizzle_b: list[int],
    offs: Array | None = None,
    bias: Array | None = None,
    out_dtype: Any = None,
    contraction_dim: Any = (),
    use_fast_accum: bool = False,
) -> Array:
    factors = scaled.tensor_factor((scale_a, recipe_a, swizzle_a), (scale_b, recipe_b, swizzle_b), contraction_dim)
    require(recipe_a[0] in (scaled.ROW, scaled.BY_16, scaled.BY_32), "it takes row-wise, MX or NVFP4 scales")
    return scaled_grouped_mm(chip, a, b, scale_a[0], scale_b[0], offs, bias, None, out_dtype, use_fast_accum, factors)
