"""aclnn's names for our ops. A name gives the meaning; the order of operations is ours, not Ascend's.

Positional parameters are tensors. Of the others, those annotated as Scalar may come from `scalar_dtypes`.
"""

from collections.abc import Callable
from typing import Annotated, Any, NewType

from emu.dtypes.formats import F32, Format, format_of
from emu.errors import InputError, UnsupportedError, brief
from emu.kernels.op import scalar as as_scalar
from emu.kernels.registry import ops
from emu.kernels.trace import Symbol
from emu.kernels.types import broadcast

Scalar = NewType("Scalar", float)
Known = Annotated[Any, "a tensor whose values the attributes give, since a shape depends on them"]
APIS: dict[str, Callable[..., Any]] = {}

_MOST_PARTS = 4096
_TYPE_CODES = dict(
    zip(
        (0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11, 12, 27),
        ("f32", "f16", "s8", "s32", "u8", "s16", "u16", "u32", "s64", "u64", "f64", "bool", "bf16"),
        strict=True,
    )
)


def _api(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def enrol(function: Callable[..., Any]) -> Callable[..., Any]:
        APIS.update({f"aclnn{name}": function for name in names})
        return function

    return enrol


def dtype_attribute(given: Any) -> Format:
    if isinstance(given, int) and given not in _TYPE_CODES:
        raise UnsupportedError(f"the type with aclnn's code {given} is not modelled")
    return format_of(_TYPE_CODES[given] if isinstance(given, int) else str(given).upper().removeprefix("ACL_"))


def as_type(x: Symbol, form: Format) -> Any:
    return x if x.format == form else ops.cast(x, form)


def _wide(x: Symbol) -> Any:
    return as_type(x, F32) if x.format.is_float and x.format.bits < 32 else x


def _like(scalar: Any, x: Symbol) -> Any:
    if not isinstance(scalar, Symbol):
        return scalar
    if scalar.format.is_float and not x.format.is_float:
        raise UnsupportedError(f"a {scalar.format} scalar would promote {x.format}, and nothing is promoted")
    return as_type(scalar, x.format)


def _is(scalar: Any, number: int) -> bool:
    return not isinstance(scalar, Symbol) and scalar == number


def _with_alpha(self: Symbol, other: Any, alpha: Any, subtracts: bool) -> Any:
    if _is(alpha, 1):
        return (ops.sub if subtracts else ops.add)(self, other)
    x = _wide(self)
    other = _wide(other) if isinstance(other, Symbol) else other
    if not x.format.is_float:
        scaled = ops.mul(other, _like(alpha, x)) if Symbol in (type(other), type(alpha)) else other * alpha
        return (ops.sub if subtracts else ops.add)(x, scaled)
    return ops.fma(other, -_like(alpha, x) if subtracts else _like(alpha, x), x)


def _enrol_elementwise() -> None:
    def unary(op: str, **options: Any) -> Callable[..., Any]:
        return lambda self: getattr(ops, op)(self, **options)

    def binary(op: str) -> Callable[..., Any]:
        return lambda self, other: getattr(ops, op)(self, other)

    def with_scalar(op: str) -> Callable[..., Any]:
        def apply(self: Symbol, *, other: Scalar) -> Any:
            return getattr(ops, op)(x := _wide(self), _like(other, x))

        return apply

    def sums(subtracts: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
        def of_tensors(self: Symbol, other: Symbol, *, alpha: Scalar = _ONE) -> Any:
            return _with_alpha(self, other, alpha, subtracts)

        def of_scalar(self: Symbol, *, other: Scalar, alpha: Scalar = _ONE) -> Any:
            return _with_alpha(x := _wide(self), _like(other, x), alpha, subtracts)

        return of_tensors, of_scalar

    for op in ("abs", "neg", "relu", "sqrt", "rsqrt", "exp", "exp2", "log", "tanh", "erf", "sigmoid", "silu", "gelu"):
        APIS[f"aclnn{op.title()}"] = unary(op)
    APIS.update(aclnnSin=unary("sin"), aclnnCos=unary("cos"), aclnnLogicalNot=unary("logical_not"))
    for name, rounding in {"Floor": "down", "Ceil": "up", "Trunc": "toward_zero", "Round": "nearest_even"}.items():
        APIS[f"aclnn{name}"] = unary("round", rounding=rounding)
    for op in ("mul", "div", "maximum", "minimum", "logical_and", "logical_or"):
        APIS[f"aclnn{op.title().replace('_', '')}"] = binary(op)
    comparisons = {"Eq": "equal", "Ne": "not_equal", "Lt": "less", "Le": "less_equal", "Gt": "greater"}
    for name, op in (comparisons | {"Ge": "greater_equal"}).items():
        APIS[f"aclnn{name}Tensor"], APIS[f"aclnn{name}Scalar"] = binary(op), with_scalar(op)
    APIS.update(aclnnMuls=with_scalar("mul"), aclnnDivs=with_scalar("div"))
    (APIS["aclnnAdd"], APIS["aclnnAdds"]), (APIS["aclnnSub"], APIS["aclnnSubs"]) = sums(False), sums(True)


_ONE = Scalar(1)
_enrol_elementwise()


@_api("Reciprocal")
def _reciprocal(self: Symbol) -> Any:
    return ops.div(1.0, self)


@_api("PowTensorTensor")
def _pow(self: Symbol, exponent: Symbol) -> Any:
    return ops.pow(self, exponent)


@_api("PowTensorScalar")
def _pow_scalar(self: Symbol, *, exponent: Scalar) -> Any:
    return ops.pow(x := _wide(self), _like(exponent, x))


@_api("GeluV2")
def _gelu(x: Symbol, *, approximate: int | str = 0) -> Any:
    return ops.gelu(x, approximate={0: "none", 1: "tanh"}.get(approximate, approximate))  # type: ignore[arg-type]


@_api("Clamp")
def _clamp(self: Symbol, *, clipValueMin: Scalar = None, clipValueMax: Scalar = None) -> Any:  # type: ignore[assignment]
    return ops.clip(x := _wide(self), _like(clipValueMin, x), _like(clipValueMax, x))


@_api("SWhere")
def _where(condition: Symbol, self: Symbol, other: Symbol) -> Any:
    return ops.where(condition, self, other)


@_api("Cast")
def _cast(self: Symbol, *, dtype: Format) -> Any:
    if dtype.kind != "int":
        return ops.cast(self, dtype)
    return ops.wrap(self, dtype) if self.format.kind == "int" else ops.cast(self, dtype, rounding="toward_zero")


@_api("Softmax")
def _softmax(self: Symbol, *, dim: int = -1) -> Any:
    return ops.softmax(self, axis=dim)


def _check_math_type(x: Symbol, math_type: int) -> None:
    if math_type not in (0, 1) and x.format == F32:
        raise UnsupportedError(f"cubeMathType {brief(math_type)} lowers float32 as Ascend does, which is not modelled")


@_api("Matmul", "Mm", "BatchMatMul")
def _matmul(self: Symbol, mat2: Symbol, *, cubeMathType: int = 0, **settings: Any) -> Any:
    _check_math_type(self, cubeMathType)
    return ops.matmul(self, mat2, **settings)


@_api("Addmm")
def _addmm(
    self: Symbol,
    mat1: Symbol,
    mat2: Symbol,
    *,
    beta: Scalar = _ONE,
    alpha: Scalar = _ONE,
    cubeMathType: int = 0,
    **settings: Any,
) -> Any:
    product = _matmul(mat1, mat2, cubeMathType=cubeMathType, **settings)
    product = product if _is(alpha, 1) else ops.mul(product, _like(alpha, product))
    if _is(beta, 0):  # Then a NaN in self does not count.
        return product
    return _with_alpha(product, as_type(self, product.format), beta, False)


@_api("Convolution")
def _convolution(
    input: Symbol,
    weight: Symbol,
    bias: Symbol | None = None,
    *,
    stride: tuple[int, ...] = (1,),
    padding: tuple[int, ...] = (0,),
    dilation: tuple[int, ...] = (1,),
    transposed: bool = False,
    outputPadding: tuple[int, ...] = (),
    groups: int = 1,
    cubeMathType: int = 0,
) -> Any:
    _check_math_type(input, cubeMathType)
    rank = input.ndim - 2
    strides, dilations = (
        _each(given[:1] if len(set(given)) == 1 else given, rank) for given in _tuples(stride, dilation)
    )
    if transposed:
        raise UnsupportedError("transposed convolution is not mapped")
    pads = _each(padding, rank)
    pads = pads[0::2] + pads[1::2] if len(pads) == 2 * rank else pads * 2  # aclnn gives each axis's two sides in turn.
    y = ops.conv(input, weight, strides=strides, pads=pads, dilations=dilations, groups=groups)
    return y if bias is None else ops.add(y, ops.reshape(as_type(bias, y.format), [-1] + [1] * rank))


def _tuples(*given: Any) -> list[tuple[Any, ...]]:
    return [_each(one, 1) for one in given]


def _each(given: Any, rank: int) -> tuple[Any, ...]:
    values = given if isinstance(given, tuple) else (given,)
    return values * rank if len(values) == 1 else values


def _last_axes(x: Symbol, shape: Any) -> list[int]:
    if not (shape := _each(shape, 1)) or x.shape[-len(shape) :] != shape:
        raise InputError(f"the normalised shape {brief(shape)} is not the end of {brief(x.shape)}")
    return list(range(-len(shape), 0))


def _inverse_root(x: Any, axes: list[int], eps: float) -> Any:
    return ops.rsqrt(ops.add(ops.mean(ops.mul(x, x), axes, keepdims=True), eps))


@_api("LayerNorm")
def _layer_norm(
    input: Symbol,
    weight: Symbol | None = None,
    bias: Symbol | None = None,
    *,
    normalizedShape: tuple[int, ...] | None = None,
    eps: float = 1e-5,
) -> Any:
    axes = _last_axes(input, normalizedShape or (input.shape[-1:] if weight is None else weight.shape))
    y, mean = ops.layer_norm(input, weight, bias, axis=axes, eps=eps), ops.mean(input, axes, keepdims=True)
    return y, mean, _inverse_root(ops.sub(_wide(input), mean), axes, eps)


@_api("RmsNorm")
def _rms_norm(x: Symbol, gamma: Symbol, *, epsilon: float = 1e-6) -> Any:
    axes = _last_axes(x, gamma.shape)
    return ops.rms_norm(x, gamma, axis=axes, eps=epsilon), _inverse_root(_wide(x), axes, epsilon)


def _enrol_reductions() -> None:
    def total(op: str) -> Callable[..., Any]:
        def reduce(self: Symbol, *, dim: Any = (), keepDim: bool = False, dtype: Format | None = None) -> Any:
            x = as_type(self, dtype) if dtype else self
            return getattr(ops, op)(x, None if dim == () else dim, keepdims=bool(keepDim))

        return reduce

    def extreme(op: str, default: Any) -> Callable[..., Any]:
        def reduce(self: Symbol, *, dim: Any = default, keepDim: bool = False) -> Any:
            return getattr(ops, op)(self, None if dim == () else dim, keepdims=bool(keepDim))

        return reduce

    APIS.update(aclnnReduceSum=total("sum"), aclnnMean=total("mean"))
    APIS.update(aclnnAmax=extreme("max", ()), aclnnAmin=extreme("min", ()))
    APIS.update(aclnnArgMax=extreme("argmax", -1), aclnnArgMin=extreme("argmin", -1))


_enrol_reductions()


@_api("Cumsum")
def _cumsum(self: Symbol, *, dim: int, dtype: Format | None = None) -> Any:
    return ops.cumsum(as_type(self, dtype) if dtype else self, dim)


@_api("Topk")
def _top_k(self: Symbol, *, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not sorted:
        raise UnsupportedError("an unsorted result has no one golden")
    return ops.top_k(self, k, axis=dim, largest=bool(largest))


@_api("Cat")
def _cat(tensors: list[Symbol], *, dim: int = 0) -> Any:
    return ops.concat(tensors, axis=dim)


@_api("Permute")
def _permute(self: Symbol, *, dim: tuple[int, ...]) -> Any:
    return ops.transpose(self, dim)


@_api("Gather")
def _gather(self: Symbol, index: Symbol, *, dim: int) -> Any:
    return ops.gather_elements(self, index, axis=dim)


@_api("IndexSelect", "GatherV2")
def _index_select(self: Symbol, index: Symbol, *, dim: int) -> Any:
    return ops.gather(self, index, axis=dim)


@_api("Embedding")
def _embedding(weight: Symbol, indices: Symbol) -> Any:
    return ops.gather(weight, indices)


def length_along(x: Symbol, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise InputError(f"axis {axis} is out of range for {brief(x.shape)}")
    length = x.shape[axis]
    assert isinstance(length, int)  # A row gives every shape.
    return length


@_api("SplitTensor")
def _split(self: Symbol, *, splitSections: int, dim: int = 0) -> Any:
    if splitSections < 1 or length_along(self, dim) > _MOST_PARTS * splitSections:
        raise InputError(f"parts of {brief(splitSections)} must be at least 1 long, and at most {_MOST_PARTS:,}")
    starts = range(0, length_along(self, dim), splitSections)
    return tuple(ops.slice(self, start, start + splitSections, axis=dim) for start in starts)


@_api("NonzeroV2")
def _nonzero_by_axis(self: Symbol) -> Any:
    return ops.nonzero(self)


@_api("Nonzero")
def _nonzero(self: Symbol) -> Any:
    return ops.transpose(ops.nonzero(self))


@_api("MaskedSelect")
def _masked_select(self: Symbol, mask: Symbol) -> Any:
    shape = broadcast(self=self.shape, mask=mask.shape)
    x, chosen = (ops.reshape(ops.broadcast_to(given, shape), [-1]) for given in (self, mask))
    return ops.gather(x, ops.squeeze(ops.nonzero(chosen), 0))


@_api("InplaceFillTensor")
def _fill(self: Symbol, value: Symbol) -> Any:
    return ops.broadcast_to(ops.reshape(_cast(value, dtype=self.format), []), self.shape)


@_api("InplaceFillScalar")
def _fill_with_scalar(self: Symbol, *, value: Scalar) -> Any:
    return _fill(self, value if isinstance(value, Symbol) else ops.identity(as_scalar(value, self.format)))
