"""Activations times compressed weights, which oneDNN calls weights decompression."""

from typing import Literal

import numpy as np

from emu.dtypes.formats import F32, Array, DType, Format, format_of
from emu.dtypes.tensors import shape_text
from emu.errors import InputError
from emu.isa.formulas import Value, plus, specialise
from emu.isa.machine import Machine
from emu.kernels import schedule
from emu.kernels.defining import op
from emu.kernels.example import Example
from emu.kernels.natures import DecodedMatrixProduct
from emu.kernels.op import Count, Flag, Request, scalar
from emu.kernels.ops import quantization
from emu.kernels.ops.functions import ACTIVATIONS, Activation
from emu.kernels.ops.products import InputPrecision, Instruction, as_matrices, product_shape, request
from emu.kernels.ops.quantization import Scale, ZeroPoint, fits
from emu.kernels.schedule import SplitK
from emu.kernels.types import TensorType, check_broadcasts_to, check_kind, element_count


def _check_parameter(name: str, given: TensorType, w: TensorType, group: int | None, transpose_b: bool) -> None:
    along = int(transpose_b)
    whole = w.with_length(along, 1 if group is None else quantization.group_count("w", w, along, group)).shape
    if element_count(given.shape) == 1 or fits(given.shape, whole) or fits(given.shape, (w.shape[1 - along],)):
        return
    choices = f"one value, {shape_text((w.shape[1 - along],))} for each column"
    if group is not None:
        raise InputError(
            f"{name} is {given}, but w, {w}, takes {choices}, or {shape_text(whole)} for groups of {group}"
        )
    depth, count = w.shape[along], given.shape[along] if given.rank == 2 else None
    hint = f"group={depth // count}" if isinstance(depth, int) and isinstance(count, int) and count else "`group`"
    raise InputError(f"{name} is {given}, but w, {w}, takes {choices}, or with {hint} one for each group too")


def _dequant_type(
    x: TensorType,
    w: TensorType,
    scale: TensorType,
    zero_point: TensorType | None,
    bias: TensorType | None,
    group: int | None,
    weight_dtype: Format | None,
    out_dtype: Format | None,
    accumulate: Format | None,
    input_precision: str | None,
    promote_every: int | None,
    split_k: SplitK,
    transpose_b: bool,
) -> TensorType:
    if not x.dtype.is_float or x.dtype.bits not in (16, 32):
        raise InputError(f"x is {x}, but must be f16, bf16 or f32")
    if w.rank != 2 or w.dtype.bits > 8 or w.dtype.kind == "bool":
        raise InputError(f"w is {w}, but must be a matrix of at most 8 bits an element, such as int8 or uint4")
    if weight_dtype is not None and not (weight_dtype.is_float and weight_dtype.bits in (16, 32)):
        raise InputError(f"weight_dtype is {weight_dtype}, but must be f16, bf16 or f32")
    if input_precision == "tf32" and F32 not in (x.dtype, weight_dtype):
        raise InputError(f"input_precision='tf32' is for f32 operands, but x is {x}")
    if schedule.result_format(accumulate or F32, promote_every, split_k).native != "f32":
        raise InputError(f"accumulate is {accumulate}, but must be f32 or narrower")
    shape = product_shape(x, w, False, transpose_b)
    quantization.check_scale("scale", scale)
    quantization.check_zero_point(w.dtype, zero_point)
    for name, given in {"scale": scale, "zero_point": zero_point}.items():
        if given is not None:
            _check_parameter(name, given, w, group, transpose_b)
    if bias is not None:
        check_kind("bias", bias, "float")
        check_broadcasts_to("bias", bias, shape)
    return TensorType(out_dtype or x.dtype, shape)


def _dequant_products(
    x: TensorType | Array,
    weight_dtype: Format | None,
    instruction: str | None,
    accumulate: Format | None,
    input_precision: str | None,
) -> list[Request]:
    forms = format_of(x.dtype), weight_dtype or format_of(x.dtype)
    return [request(*((F32, F32) if F32 in forms else forms), instruction, accumulate, input_precision)]


def _scaled_sum(total: Value, scale: Value) -> Value:
    return total * scale.to(total.type)


def _next_group(so_far: Value, total: Value, scale: Value) -> Value:
    return so_far + _scaled_sum(total, scale)


@op(
    _dequant_type,
    DecodedMatrixProduct(("x", "w")),
    products=_dequant_products,
    domain=lambda: {"scale": quantization.SCALES, "zero_point": (0, 7)},
    example=Example("x:T:M,K w:int8:K,N scale:f32:N", "bf16"),
    alternatives={"scale_at": ("weights", "output"), "weight_dtype": ("f32", "f16", "bf16")},
)
def dequant_matmul(
    machine: Machine,
    x: Array,
    w: Array,
    scale: Scale,
    zero_point: ZeroPoint | None = None,
    *,
    group: Count | None = None,
    scale_at: Literal["weights", "output"] = "weights",
    weight_dtype: DType | None = None,
    bias: Array | None = None,
    activation: Activation | None = None,
    out_dtype: DType | None = None,
    instruction: Instruction | None = None,
    accumulate: DType | None = None,
    input_precision: InputPrecision | None = None,
    promote_every: Count | None = None,
    split_k: SplitK = 1,  # type: ignore[assignment]
    transpose_b: Flag = False,
    remainder_first: Count | None = None,
) -> Array:
    """activation(x @ ((w - zero_point) * scale) + bias), for x [..., K] and w [K, N].

    A scale or zero point is one value, [N], or with `group` [K / group, N]. `transpose_b` turns w and those round.

    1. w - zero_point is taken in float32, and with `scale_at="weights"` multiplied by the scale.
    2. That is rounded to `weight_dtype`: by default x's type on a matrix unit, and float32 on an IEEE chain. If either
       side is float32, the other is widened to it.
    3. The product is `matmul`'s. With `scale_at="output"` each group of scales is a product of its own, whose result is
       multiplied by its scale, and these are added in order, in float32 and not fused.
    4. In float32 the bias is added, and `activation` (relu, gelu, gelu_tanh, silu, sigmoid or tanh) applied.
    5. The result is rounded to `out_dtype`, by default x's.
    """
    form, result = machine.precision(F32), out_dtype or format_of(x.dtype)
    [wanted] = _dequant_products(x, weight_dtype, instruction, accumulate, input_precision)
    product = machine.select(*wanted)
    if product.unit.is_ieee_chain and weight_dtype is None:
        product = machine.select(*request(F32, F32, product.unit.instruction, accumulate, input_precision))
    zero_point = np.zeros((), np.int8) if zero_point is None else zero_point
    w, scale, zero_point = (given.T if transpose_b else given for given in (w, scale, zero_point))
    scale, zero_point = (
        given.reshape(1, 1) if given.size == 1 else np.atleast_2d(given) for given in (scale, zero_point)
    )
    groups = w[None] if group is None else quantization.in_groups(w, 0, group)
    early_scale = scale[:, None] if scale_at == "weights" else scalar(1, F32)
    operand_forms = [format_of(side.dtype) for side in (product.a, product.b)]
    dequantize = specialise(quantization.dequantized, form)
    weights = machine.apply(dequantize, weight_dtype or operand_forms[1], groups, early_scale, zero_point[:, None])
    a, b = map(machine.convert, (x, weights.reshape(w.shape)), operand_forms)
    a, b, shape = as_matrices(a, b, False, False)

    def sum_over(run: slice) -> Array:
        return schedule.multiply(
            machine, product, a[..., run], b[..., run, :], None, promote_every, split_k, remainder_first=remainder_first
        )

    if scale_at == "weights" or not len(scale) or 0 in shape:
        y = sum_over(slice(None))
    else:
        length = len(w) // len(scale)
        y = machine.apply(_scaled_sum, form, sum_over(slice(length)), scale[0], reuse=True)
        for index in range(1, len(scale)):
            run = slice(index * length, (index + 1) * length)
            y = machine.apply(_next_group, form, y, sum_over(run), scale[index], reuse=True)
    y = y.reshape(shape)
    if bias is not None:
        y = machine.apply(plus, form, y, machine.convert(bias, form), reuse=True)
    if activation is not None:
        y = machine.apply(ACTIVATIONS[activation], form, y, reuse=True)
    return machine.convert(y, result)
