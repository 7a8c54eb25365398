"""Products of narrow operands that come with scales."""

from collections.abc import Callable

import numpy as np

from emu.dtypes.formats import E2M1, E4M3, E8M0, F32, SATURATING, Array, DType, Format
from emu.dtypes.tensors import shape_text
from emu.errors import InputError
from emu.isa.formulas import Value, specialise, times
from emu.isa.machine import Machine
from emu.isa.units import Scales, Scaling
from emu.kernels import schedule
from emu.kernels.defining import op
from emu.kernels.example import Example
from emu.kernels.natures import ScaledMatrixProduct
from emu.kernels.op import Count, Flag, Request, scalar
from emu.kernels.ops.products import Instruction, as_matrices, product_shape, request
from emu.kernels.ops.quantization import Scale, check_scale, fits
from emu.kernels.ops.softmax import float_result
from emu.kernels.schedule import SplitK
from emu.kernels.types import Dimension, TensorType, differ, element_count, type_of

BLOCK = 128


def _blocks(length: Dimension, size: int) -> Dimension:
    return -(length // -size) if isinstance(length, int) else None


def _depth(a: TensorType, transpose_a: bool) -> Dimension:
    return a.shape[-2 if transpose_a else -1]


def _group(a: TensorType, scale_a: TensorType, group: int | None, transpose_a: bool) -> int:
    """How much of K one scale covers, if it does not cover all."""
    if group is not None or scale_a.dtype not in (E8M0, E4M3):
        return group or BLOCK
    count, depth = _depth(scale_a, transpose_a) if scale_a.rank > 1 else None, _depth(a, transpose_a)
    is_halved = a.dtype == E2M1 and count is not None and count == _blocks(depth, 16) != _blocks(depth, 32)
    return 16 if scale_a.dtype == E4M3 or is_halved else 32


def _check_scale_shape(name: str, given: TensorType, operand: TensorType, k_is_last: bool, group: int) -> None:
    outer, depth = operand.shape[-2:][:: 1 if k_is_last else -1]
    by_hardware = given.dtype in (E8M0, E4M3)
    choices = [(outer, _blocks(depth, group))]
    if not by_hardware:
        if element_count(given.shape) == 1 or fits(given.shape, (outer,)):
            return
        choices = [(outer, 1), *choices, (_blocks(outer, BLOCK), _blocks(depth, group))]
    shapes = [choice[:: 1 if k_is_last else -1] for choice in choices]
    batch = (1,) * (operand.rank - given.rank) + given.shape[:-2]
    if given.rank > 1 and fits(batch, operand.shape[:-2]):
        for shape in shapes:
            if not any(map(differ, given.shape[-2:], shape)) or (fits(given.shape[-2:], shape) and not by_hardware):
                return
    listed = " or ".join(dict.fromkeys(map(shape_text, shapes)))
    reason = f"{given.dtype} scales, one to each {group} of K, need" if by_hardware else "it takes one value, or"
    raise InputError(f"{name} is {given}, but its operand is {operand}: {reason} {listed}")


def _scaled_type(
    a: TensorType,
    b: TensorType,
    scale_a: TensorType,
    scale_b: TensorType,
    scale_out: TensorType | None,
    out_dtype: Format,
    group: int | None,
    accumulate: Format | None,
    promote_every: int | None,
    split_k: SplitK,
    transpose_a: bool,
    transpose_b: bool,
    remainder_first: int | None,
) -> TensorType:
    if min(a.rank, b.rank) < 2 or max(a.dtype.bits, b.dtype.bits) > 32:
        raise InputError(f"a is {a} and b is {b}, but each must be a matrix of a narrow type such as e4m3, or a batch")
    shape, length = product_shape(a, b, transpose_a, transpose_b), _group(a, scale_a, group, transpose_a)
    schedule.result_format(request(a.dtype, b.dtype, None, accumulate, None).accumulate, promote_every, split_k)
    scales = {"scale_a": scale_a, "scale_b": scale_b} | ({} if scale_out is None else {"scale_out": scale_out})
    for name, scale in scales.items():
        check_scale(name, scale)
    if scale_a.dtype != scale_b.dtype and {scale_a.dtype, scale_b.dtype} & {E8M0, E4M3}:
        raise InputError(f"scale_a is {scale_a} but scale_b is {scale_b}. Block scales must have one type")
    if scale_out is not None and differ(element_count(scale_out.shape), 1):
        raise InputError(f"scale_out is {scale_out}, but must be one value")
    _check_scale_shape("scale_a", scale_a, a, not transpose_a, length)
    _check_scale_shape("scale_b", scale_b, b, transpose_b, length)
    if scale_a.dtype in (E8M0, E4M3):
        if scale_out is not None and out_dtype.bits > 8:
            raise InputError("scale_out acts on 8-bit results only. For a tensor scale, multiply the f32 result by it")
        if remainder_first:
            raise InputError("remainder_first does not suit scales that the unit applies. Give float32 scales")
        if cuts := [size for size in (promote_every, split_k.tile) if size and size % length]:
            raise InputError(f"K cannot be cut every {cuts[0]}, inside a group of {length}. Give a multiple of that")
    return float_result(TensorType(F32, shape), out_dtype)


def _scaled_products(
    a: TensorType,
    b: TensorType,
    scale_a: TensorType,
    group: int | None,
    instruction: str | None,
    accumulate: Format | None,
    transpose_a: bool,
) -> list[Request]:
    by_hardware = scale_a.dtype in (E8M0, E4M3)
    scaling = Scaling(scale_a.dtype, _group(a, scale_a, group, transpose_a)) if by_hardware else None
    return [request(a.dtype, b.dtype, instruction, accumulate, None)._replace(scaling=scaling)]


def _scaled_onto(order: str, total: Value, so_far: Value, scale_a: Value, scale_b: Value) -> Value:
    total, scale_a, scale_b = (x.to(so_far.type) for x in (total, scale_a, scale_b))
    if order == "b_first":
        return total * scale_b * scale_a
    return (total * scale_a).fma(scale_b, so_far) if order == "a_first" else total.fma(scale_a * scale_b, so_far)


def by_rows(scale: Array, k_is_last: bool) -> Array:
    """As [..., rows, groups]."""
    if scale.ndim < 2 or scale.size == 1:
        return scale.reshape(scale.size, 1)
    return scale if k_is_last else scale.mT


def without_blocks(scale: Array, rows: int) -> Array:
    return scale if scale.shape[-2] in (1, rows) else np.repeat(scale, BLOCK, -2)[..., :rows, :]


@op(
    _scaled_type,
    ScaledMatrixProduct(("a", "b"), scales=("scale_a", "scale_b")),
    products=_scaled_products,
    nan="own",
    domain=lambda: dict.fromkeys(("scale_a", "scale_b", "scale_out"), (0.25, 2.0)),
    example=Example("a:T:M,K b:T:K,N scale_a:f32: scale_b:f32:", "e4m3"),
)
def scaled_matmul(
    machine: Machine,
    a: Array,
    b: Array,
    scale_a: Scale,
    scale_b: Scale,
    *,
    scale_out: Scale | None = None,
    out_dtype: DType = "f32",  # type: ignore[assignment]
    group: Count | None = None,
    instruction: Instruction | None = None,
    accumulate: DType | None = None,
    promote_every: Count | None = None,
    split_k: SplitK = 1,  # type: ignore[assignment]
    transpose_a: Flag = False,
    transpose_b: Flag = False,
    remainder_first: Count | None = None,
) -> Array:
    """(a * scale_a) @ (b * scale_b), for a [..., M, K] and b [..., K, N]. A transposed operand's scale is transposed too.

    | Scales | `scale_a`, `scale_b` | Order of operations |
    |---|---|---|
    | per tensor | one value | `matmul`'s sum, then fma(sum, scale_a * scale_b, +0) in float32 |
    | per row and column | [M, 1] or [M]; [1, N] or [N] | (sum * scale_b) * scale_a; or as above, if scale_b is one value |
    | per block | [M or M / 128, K / 128]; [K / 128, N or N / 128] | from y = +0, for each 128 of K in order, y = fma(its own sum, scale_a * scale_b, y) |
    | per group | [M, K / 128] and [K / 128, N] | likewise, but y = fma(its own sum * scale_a, scale_b, y) |
    | MX, of type e8m0 | [M, K / 32]; [K / 32, N] | inside Blackwell's unit: [family S, or G](arithmetic.md) for e2m1 x e2m1 |
    | NVFP4, of type e4m3 | [M, K / 16]; [K / 16, N] | family G |

    A last block may be short, and `group` replaces the 128, 32 or 16 along K. The first four are the orders of
    `torch._scaled_mm` on an H100. The float32 result is rounded to `out_dtype`. For a type of 8 bits or fewer it is first multiplied
    by `scale_out`, and saturates. On a wider type `scale_out` has no effect, as in cuBLASLt. Without `promote_every`,
    this is PyTorch's `use_fast_accum=True`.
    """  # noqa: E501
    [wanted] = _scaled_products(type_of(a), type_of(b), type_of(scale_a), group, instruction, accumulate, transpose_a)
    product, form = machine.select(*wanted), machine.precision(F32)
    a, b, _ = as_matrices(a, b, transpose_a, transpose_b)
    rows, columns = by_rows(scale_a, not transpose_a), by_rows(scale_b, transpose_b)

    def multiply(ks: slice, scales: Scales | None = None) -> Array:
        return schedule.multiply(
            machine,
            product,
            a[..., ks],
            b[..., ks, :],
            None,
            promote_every,
            split_k,
            scales,
            remainder_first=remainder_first,
        )

    if scaling := product.unit.scaling:
        groups = schedule.ceiling(a.shape[-1], scaling.group)
        a_scales = np.broadcast_to(rows, (*a.shape[:-1], groups))
        b_scales = np.broadcast_to(columns.mT, (*b.shape[:-2], groups, b.shape[-1]))
        y = multiply(slice(None), Scales(a_scales, b_scales))
    else:
        y = _scaled_afterwards(machine, multiply, (*a.shape[:-1], b.shape[-1]), a.shape[-1], rows, columns, group)
    if out_dtype.bits > 8:
        return machine.convert(y, out_dtype)
    if scale_out is not None:
        y = machine.apply(times, form, y, machine.convert(scale_out.reshape(()), form))
    return machine.cast(y, out_dtype, SATURATING)


def _scaled_afterwards(
    machine: Machine,
    multiply: Callable[[slice], Array],
    shape: tuple[int, ...],
    depth: int,
    rows: Array,
    columns: Array,
    group: int | None,
) -> Array:
    """Each group of K is summed alone, and then scaled onto the result in float32. The scales are `by_rows`."""
    counts = rows.shape[-1], columns.shape[-1]
    count = max(counts) if all(counts) else 0  # Of groups. One side may have a single scale for all of them.
    length = depth if count <= 1 else group or _group_that_gives(count, depth)
    has_each_row, has_each_column = rows.shape[-2] == shape[-2], 1 < columns.shape[-2] == shape[-1]
    if has_each_column and count == 1:
        order = "b_first"
    else:
        order = "a_first" if has_each_column and has_each_row else "together"
    rows, columns = without_blocks(rows, shape[-2]), without_blocks(columns, shape[-1])
    form = machine.precision(F32)
    y = np.broadcast_to(scalar(0, form), shape)
    for index in range(count if y.size else 0):
        total = multiply(slice(index * length, (index + 1) * length))
        own_a, own_b = (scale[..., index % scale.shape[-1], None] for scale in (rows, columns))
        y = machine.apply(specialise(_scaled_onto, order), form, total, y, own_a, own_b.mT, reuse=True)
    return y


def _group_that_gives(count: int, depth: int) -> int:
    """The float64 backend has widened the scales, so only their number tells."""
    return next(size for size in (BLOCK, 32, 16) if _blocks(depth, size) == count)
