"""The names of ops-test-kit's kernels, and of PyTorch's and TensorFlow's functions. They are written as aclnn's are.

A name is only ever looked up here. Nothing that a table names is imported.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from emu.dtypes.formats import Format
from emu.errors import InputError, UnsupportedError, brief
from emu.kernels.registry import ops
from emu.kernels.trace import Symbol
from emu.suite.tables import aclnn
from emu.suite.tables.aclnn import Known, as_type

Function = Callable[..., Any]


def _known(name: str, given: Any) -> tuple[int, ...]:
    if isinstance(given, Symbol):
        raise UnsupportedError(f"the shape of the result depends on {name}, so the attributes must give its values")
    return given if isinstance(given, tuple) else (given,)


def _mat_mul(
    x1: Symbol,
    x2: Symbol,
    bias: Symbol | None = None,
    offset_w: Symbol | None = None,
    *,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    adj_x1: bool = False,
    adj_x2: bool = False,
    offset_x: int = 0,
    **settings: Any,
) -> Any:
    if offset_x or offset_w is not None:
        raise UnsupportedError("the offsets of a quantised product are not mapped")
    turned = {"transpose_a": bool(transpose_x1 or adj_x1), "transpose_b": bool(transpose_x2 or adj_x2)}
    y = ops.matmul(x1, x2, **turned | settings)
    return y if bias is None else ops.add(y, as_type(bias, y.format))


def _concat(tensors: list[Symbol], *, concat_dim: int, N: int | None = None) -> Any:
    return ops.concat(tensors, axis=concat_dim)


def _split(split_dim: Known, x: Symbol, *, num_split: int) -> Any:
    [axis] = _known("split_dim", split_dim)
    if num_split < 1 or aclnn.length_along(x, axis) % num_split:
        raise InputError(f"{brief(num_split)} equal parts do not fill axis {axis} of {brief(x.shape)}")
    return aclnn.APIS["aclnnSplitTensor"](x, splitSections=aclnn.length_along(x, axis) // num_split, dim=axis)


def _reduction(op: str) -> Function:
    def reduce(x: Symbol, axes: Known = (), *, keep_dims: bool = False) -> Any:
        return getattr(ops, op)(x, _known("axes", axes) or None, keepdims=bool(keep_dims))

    return reduce


def _non_zero(x: Symbol, *, transpose: bool = True, dtype: Format | None = None) -> Any:
    """Without `transpose` it is our own `nonzero`, which tables may also spell like this."""
    places = ops.nonzero(x) if transpose else ops.transpose(ops.nonzero(x))
    return as_type(places, dtype) if dtype else places


def _filled(value: int) -> Function:
    return lambda x: ops.broadcast_to(np.array(value, x.dtype), x.shape)


def _softmax(x: Symbol, *, axes: Any = -1) -> Any:
    return ops.softmax(x, axis=axes)


def _linear(input: Symbol, weight: Symbol, bias: Symbol | None = None, **settings: Any) -> Any:
    return _mat_mul(input, weight, bias, transpose_x2=True, **settings)


def _activation(op: str) -> Function:
    return lambda input, *, inplace=False: getattr(ops, op)(input)


def _position(op: str) -> Function:
    def find(input: Symbol, *, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return getattr(ops, op)(ops.reshape(input, [-1]), 0)
        return getattr(ops, op)(input, dim, keepdims=bool(keepdim))

    return find


def _as_aclnn(prefixes: tuple[str, ...], names: str) -> dict[str, Function]:
    """Each of `names` is theirs=aclnn's, or one word that both use."""
    pairs = [word.partition("=") for word in names.split()]
    return {
        prefix + theirs: aclnn.APIS[f"aclnn{own or theirs.title()}"] for theirs, _, own in pairs for prefix in prefixes
    }


_UNARY = "abs ceil cos erf exp floor log reciprocal round rsqrt sigmoid sin sqrt tanh"
_TORCH, _FUNCTIONAL = ("torch.", "torch.Tensor."), "torch.nn.functional."

APIS: dict[str, Function] = {
    **dict.fromkeys(("mat_mul_v2", "mat_mul_v3", "batch_mat_mul", "batch_mat_mul_v2", "batch_mat_mul_v3"), _mat_mul),
    **{f"reduce_{op}": _reduction(op) for op in ("min", "max", "sum", "mean", "prod")},
    **_as_aclnn(("",), "real_div=Div reciprocal floor ceil select=SWhere select_v2=SWhere"),
    "concat_d": _concat,
    "non_zero": _non_zero,
    "softmax_v2": _softmax,
    "split": _split,
    **{prefix + "zeros_like": _filled(0) for prefix in ("", "torch.", "tf.")},
    **{prefix + "ones_like": _filled(1) for prefix in ("", "torch.", "tf.")},
    # PyTorch
    **_as_aclnn(_TORCH, f"{_UNARY} add sub mul div neg relu exp2 trunc maximum minimum clamp matmul mm addmm"),
    **_as_aclnn(_TORCH, "bmm=BatchMatMul pow=PowTensorTensor sum=ReduceSum mean amax amin"),
    **_as_aclnn(_TORCH, "softmax cumsum topk permute gather index_select=IndexSelect masked_select=MaskedSelect"),
    **_as_aclnn(_TORCH, "nonzero eq=EqTensor ne=NeTensor lt=LtTensor le=LeTensor gt=GtTensor ge=GeTensor"),
    **{prefix + op: _position(op) for op in ("argmax", "argmin") for prefix in _TORCH},
    **_as_aclnn(("torch.",), "cat where=SWhere"),
    **_as_aclnn((_FUNCTIONAL,), "softmax sigmoid tanh gelu=GeluV2 layer_norm=LayerNorm"),
    **_as_aclnn((_FUNCTIONAL,), "conv1d=Convolution conv2d=Convolution conv3d=Convolution"),
    **_as_aclnn(("torch_npu.",), "npu_conv2d=Convolution npu_rms_norm=RmsNorm"),
    **{_FUNCTIONAL + op: _activation(op) for op in ("relu", "silu")},
    _FUNCTIONAL + "linear": _linear,
    # TensorFlow
    **_as_aclnn(("tf.", "tf.math."), f"{_UNARY} add subtract=Sub multiply=Mul divide=Div negative=Neg maximum minimum"),
    **_as_aclnn(("tf.", "tf.math."), "reduce_sum=ReduceSum reduce_mean=Mean reduce_max=Amax reduce_min=Amin"),
    **_as_aclnn(("tf.", "tf.linalg."), "matmul"),
    **_as_aclnn(("tf.nn.",), "relu sigmoid silu softmax tanh"),
    **_as_aclnn(("tf.raw_ops.",), f"{_UNARY.title()} Add AddV2=Add Sub Mul RealDiv=Div Neg Relu MatMul=Matmul"),
}
