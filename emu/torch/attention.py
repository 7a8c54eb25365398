"""PyTorch's fused attention, and its gradients. Tensors are [batch, heads, length, width]."""

import math

import numpy as np

from emu.dtypes.cast import converted
from emu.dtypes.formats import Array, format_of
from emu.errors import UnsupportedError
from emu.kernels.registry import ops
from emu.torch.products import Chip, widened


def _shared(x: Array, heads: int) -> Array:
    return np.repeat(x, heads // x.shape[1], 1) if x.shape[1] != heads else x


def _factor(q: Array, scale: float | None) -> float:
    return 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else float(scale)


def _scores(chip: Chip, q: Array, k: Array, causal: bool, mask: Array | None, scale: float | None) -> Array:
    t = ops.mul(widened(chip.run("matmul", q, _shared(k, q.shape[1]), transpose_b=True)), _factor(q, scale))
    t = t if mask is None else ops.add(t, converted(mask, format_of(t.dtype)))
    return np.asarray(ops.where(np.tri(*t.shape[-2:], dtype=bool), t, -math.inf) if causal else t)


def forward(
    chip: Chip,
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Array | None = None,
    scale: float | None = None,
    needs_gradient: bool = False,
) -> tuple[Array, Array]:
    """With each row's log-sum-exp, which only PyTorch's own backward pass reads."""
    if dropout_p:
        raise UnsupportedError("the fused op takes no dropout. Call scaled_dot_product_attention")
    y = chip.run("attention", q, k, v, attn_mask, scale=_factor(q, scale), causal=bool(is_causal))
    totals = widened(np.zeros(y.shape[:-1], y.dtype))
    if needs_gradient:
        with np.errstate(all="ignore"):
            found = np.logaddexp.reduce(_scores(chip, q, k, is_causal, attn_mask, scale), -1)
        totals = np.where(found == -np.inf, totals, found)
    return y, totals


def backward(
    chip: Chip,
    gradient: Array,
    q: Array,
    k: Array,
    v: Array,
    y: Array,
    totals: Array,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> tuple[Array, ...]:
    form, heads, factor = format_of(q.dtype), q.shape[1], _factor(q, scale)

    def product(a: Array, b: Array) -> Array:
        return widened(chip.run("matmul", a, b))

    def per_key(x: Array) -> Array:
        """Heads that share a key add their gradients."""
        return (
            x
            if heads == k.shape[1]
            else np.asarray(ops.sum(x.reshape(len(x), k.shape[1], -1, *x.shape[2:]), 2, order="serial"))
        )

    p = ops.softmax(_scores(chip, q, k, is_causal, attn_mask, scale), masked_row="zero")
    row_terms = ops.sum(ops.mul(widened(gradient), widened(y)), -1, keepdims=True)
    of_scores = converted(ops.mul(p, ops.sub(product(gradient, _shared(v, heads).mT), row_terms)), form)
    found = (
        ops.mul(product(of_scores, _shared(k, heads)), factor),
        per_key(ops.mul(product(of_scores.mT, q), factor)),
        per_key(product(converted(p, form).mT, gradient)),
    )
    return tuple(converted(x, form) for x in found)
