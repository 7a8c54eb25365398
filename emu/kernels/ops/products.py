"""The matrix product."""

from typing import Annotated, Literal

import numpy as np
import pydantic

from emu.dtypes.formats import F32, TF32, Array, DType, Format, format_of
from emu.errors import InputError
from emu.isa.machine import Machine
from emu.isa.selection import default_accumulator
from emu.kernels import schedule
from emu.kernels.defining import op
from emu.kernels.example import Example
from emu.kernels.natures import MatrixProduct
from emu.kernels.op import Count, Flag, Request
from emu.kernels.schedule import SplitK
from emu.kernels.types import Shape, TensorType, broadcast, check_broadcasts_to, differ

Instruction = Annotated[
    str, pydantic.StringConstraints(strict=True, to_lower=True, strip_whitespace=True, min_length=1)
]
InputPrecision = Annotated[
    Literal["tf32", "ieee"],
    pydantic.BeforeValidator(
        lambda given: {"xf32": "tf32"}.get(given.lower(), given.lower()) if isinstance(given, str) else given
    ),
]


def request(
    a: Format, b: Format, instruction: str | None, accumulate: Format | None, input_precision: str | None
) -> Request:
    if input_precision == "tf32":
        a, b = (TF32 if form == F32 else form for form in (a, b))
    return Request(a, b, accumulate or default_accumulator(a), instruction)


def check_precision(a: TensorType, b: TensorType, input_precision: str | None) -> None:
    if input_precision == "tf32" and not a.dtype == b.dtype == F32:
        raise InputError(f"input_precision='tf32' is for f32 operands, but these are {a} and {b}")


def product_shape(a: TensorType, b: TensorType, transpose_a: bool = False, transpose_b: bool = False) -> Shape:
    if not a.rank or not b.rank:
        raise InputError(f"a is {a} and b is {b}, but each needs at least one dimension. For a scalar, use mul")
    *rows, a_depth = a.shape[-2:][:: -1 if transpose_a else 1]
    b_depth, *columns = b.shape[-2:][:: -1 if transpose_b else 1]
    if differ(a_depth, b_depth):
        hint = f". Did you mean transpose_b={not transpose_b}?" if columns == [a_depth] else ""
        raise InputError(f"a is {a} and b is {b}: a gives K = {a_depth}, but b gives K = {b_depth}{hint}")
    return (*broadcast(**{"a's batch": a.shape[:-2], "b's batch": b.shape[:-2]}), *rows, *columns)


def as_matrices(a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> tuple[Array, Array, tuple[int, ...]]:
    """The operands as [..., M, K] and [..., K, N] with one batch shape, and the shape of their product."""
    has_rows, has_columns = a.ndim > 1, b.ndim > 1
    a = (a.mT if transpose_a else a) if has_rows else a[None, :]
    b = (b.mT if transpose_b else b) if has_columns else b[:, None]
    if a.shape[:-2] != b.shape[:-2]:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return a, b, a.shape[:-2] + a.shape[-2:-1] * has_rows + b.shape[-1:] * has_columns


def _matmul_type(
    a: TensorType,
    b: TensorType,
    c: TensorType | None,
    accumulate: Format | None,
    input_precision: str | None,
    promote_every: int | None,
    split_k: SplitK,
    transpose_a: bool,
    transpose_b: bool,
) -> TensorType:
    check_precision(a, b, input_precision)
    if a.dtype.is_float and b.dtype.kind == "int":
        raise InputError(f"a is {a} and b is {b}. For floats times integer weights, use dequant_matmul")
    form = schedule.result_format(accumulate or default_accumulator(a.dtype), promote_every, split_k)
    result = TensorType(form, product_shape(a, b, transpose_a, transpose_b))
    if c is not None:
        if c.dtype != form:
            raise InputError(f"c is {c}, but must have the type of the result, {result}. Cast it first")
        check_broadcasts_to("c", c, result.shape)
    return result


def _matmul_products(
    a: TensorType, b: TensorType, instruction: str | None, accumulate: Format | None, input_precision: str | None
) -> list[Request]:
    return [request(a.dtype, b.dtype, instruction, accumulate, input_precision)]


@op(
    _matmul_type,
    MatrixProduct(("a", "b"), start="c"),
    products=_matmul_products,
    nan="own",
    example=Example("a:T:M,K b:T:K,N", "bf16"),
)
def matmul(
    machine: Machine,
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    instruction: Instruction | None = None,
    accumulate: DType | None = None,
    input_precision: InputPrecision | None = None,
    promote_every: Count | None = None,
    split_k: SplitK = 1,  # type: ignore[assignment]
    transpose_a: Flag = False,
    transpose_b: Flag = False,
    remainder_first: Count | None = None,
) -> Array:
    """a @ b + c on the target's matrix unit, with numpy's broadcasting. The result is the accumulator.

    Each output is one chain in ascending k, which starts from c or +0. `promote_every` starts a new chain after that
    many elements, and adds the chains in float32. `split_k` is a count, or a dict of count, tile, assign, reduce,
    partials and total. With `remainder_first=TILE`, K mod TILE products go first, in blocks of their own.
    `input_precision="tf32"` ignores the low 13 bits of float32 operands.
    """
    product = machine.select(*request(format_of(a.dtype), format_of(b.dtype), instruction, accumulate, input_precision))
    a, b, shape = as_matrices(a, b, transpose_a, transpose_b)
    if c is not None:
        c = np.broadcast_to(c, shape).reshape(*a.shape[:-1], b.shape[-1])
    return schedule.multiply(
        machine, product, a, b, c, promote_every, split_k, remainder_first=remainder_first
    ).reshape(shape)
