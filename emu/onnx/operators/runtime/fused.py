"""Fused norms, activations and float products. Each is the standard operators that it was made of."""

from typing import Any

import numpy as np

from emu.dtypes.formats import INT32
from emu.errors import UnsupportedError
from emu.kernels.registry import ops
from emu.onnx.operators.table import OPERATORS, RUNTIME_OPERATORS, Call, as_type, lengths, microsoft

_EPSILON = 1e-12


def _plus(x: Any, *others: Any) -> Any:
    """In order, without those that are absent."""
    for other in others:
        x = x if other is None else x + other
    return x


@microsoft("Gelu", "BiasGelu")
def _gelu(call: Call, x: Any, bias: Any = None) -> Any:
    return ops.gelu(_plus(x, bias))


@microsoft("FastGelu")
def _fast_gelu(call: Call, x: Any, bias: Any = None) -> Any:
    return ops.gelu(_plus(x, bias), approximate="tanh")


@microsoft("QuickGelu")
def _quick_gelu(call: Call, x: Any) -> Any:
    return x * ops.sigmoid(x * call.get("alpha", 1.702))


@microsoft("SkipLayerNormalization")
def _skip_layer_norm(call: Call, x: Any, skip: Any, weight: Any, norm_bias: Any = None, bias: Any = None) -> Any:
    total = _plus(x, skip, bias)
    return ops.layer_norm(total, weight, norm_bias, eps=call.get("epsilon", _EPSILON)), None, None, total


@microsoft("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(call: Call, x: Any, skip: Any, weight: Any, bias: Any = None) -> Any:
    total = _plus(x, skip, bias)
    return ops.rms_norm(total, weight, eps=call.get("epsilon", _EPSILON)), None, None, total


@microsoft("SimplifiedLayerNormalization")
def _rms_norm(call: Call, x: Any, weight: Any) -> Any:
    return OPERATORS["RMSNormalization"](call.with_defaults(axis=-1, epsilon=1e-5, stash_type=1), x, weight)


def _layer_norm(call: Call, *operands: Any) -> Any:
    return OPERATORS["LayerNormalization"](call.with_defaults(axis=-1, epsilon=1e-5, stash_type=1), *operands)


# ONNX Runtime puts these in the standard domain, the second before ONNX had it.
RUNTIME_OPERATORS.update(SimplifiedLayerNormalization=_rms_norm, LayerNormalization=_layer_norm)


@microsoft("EmbedLayerNormalization")
def embed_layer_norm(
    call: Call,
    tokens: Any,
    segments: Any,
    word_table: Any,
    position_table: Any,
    segment_table: Any,
    weight: Any,
    bias: Any,
    mask: Any = None,
    positions: Any = None,
) -> Any:
    batch, length = lengths(tokens)
    total = _plus(
        ops.gather(word_table, tokens),
        ops.gather(position_table, np.arange(length) if positions is None else positions),
        None if segments is None else ops.gather(segment_table, segments),
    )
    counts = np.zeros(batch, np.int32) if mask is None else ops.sum(mask == 1, 1, accumulate=INT32)
    return ops.layer_norm(total, weight, bias, eps=call.get("epsilon", _EPSILON)), counts, total


@microsoft("FusedMatMul", "TransposeMatMul")
def _fused_matmul(call: Call, a: Any, b: Any) -> Any:
    def with_batch_first(x: Any, side: str) -> Any:
        """With `transBatch`, the first axis belongs to the matrix."""
        return ops.transpose(x, [*range(1, x.ndim - 1), 0, -1]) if call.get(f"transBatch{side}") else x

    turned = {"transpose_a": bool(call.get("transA")), "transpose_b": bool(call.get("transB"))}
    total, alpha = ops.matmul(with_batch_first(a, "A"), with_batch_first(b, "B"), **turned), call.get("alpha", 1)
    return as_type(total if alpha == 1 else total * alpha, a.format)


def _activated(call: Call, x: Any, parameters: list[float]) -> Any:
    name = call.get("activation")
    if not name:
        return x
    if name == "Clip":
        return ops.clip(x, *parameters)
    if name not in ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Softplus"):
        raise UnsupportedError(f"its activation {name} is not imported")
    return OPERATORS[name](call._replace(attributes=dict(zip(("alpha", "beta"), parameters, strict=False))), x)


@microsoft("FusedGemm")
def _fused_gemm(call: Call, *operands: Any) -> Any:
    y = OPERATORS["Gemm"](call.with_defaults(alpha=1.0, beta=1.0), *operands)
    return _activated(call, y, [call.get("activation_alpha", 0.0), call.get("activation_beta", 0.0)])


@microsoft("FusedConv")
def _fused_conv(call: Call, x: Any, w: Any, bias: Any = None, addend: Any = None) -> Any:
    y = OPERATORS["Conv"](call.with_defaults(group=1), x, w, bias)
    return _activated(call, _plus(y, addend), call.get("activation_params", []))
