"""Attention and rotary embeddings. Heads are [batch, heads, length, width], and a mask is added to the scores."""

import itertools
import math
from typing import Any

import numpy as np

from emu.dtypes.formats import F32, INT64
from emu.errors import InputError, UnsupportedError
from emu.kernels.registry import ops
from emu.onnx.operators.quantization import matmul_integer
from emu.onnx.operators.table import Call, as_type, lengths, microsoft, refuse


def _heads(x: Any, count: int) -> Any:
    batch, length, hidden = lengths(x)
    return ops.transpose(ops.reshape(x, [batch, length, count, hidden // count]), [0, 2, 1, 3])


def _joined(x: Any) -> Any:
    batch, count, length, width = lengths(x)
    return ops.reshape(ops.transpose(x, [0, 2, 1, 3]), [batch, length, count * width])


def _parts(x: Any, sizes: list[int]) -> list[Any]:
    """Along the last axis."""
    return [ops.slice(x, *edges, axis=-1) for edges in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _per_batch(vector: Any) -> Any:
    return ops.reshape(as_type(vector, INT64), [-1, 1, 1, 1])


def _kept_keys(mask: Any, batch: int, keys: int) -> Any:
    """From a count of keys for each sequence, from their ends and then their starts, or from ones and zeros."""
    if mask.ndim in (2, 3):
        return ops.expand_dims(mask > 0, [1, 2] if mask.ndim == 2 else [1])
    if lengths(mask) not in ([batch], [2 * batch]):
        raise UnsupportedError(f"a mask of shape {lengths(mask)} is not imported")
    kept = ops.less(np.arange(keys), _per_batch(ops.slice(mask, 0, batch)))
    if lengths(mask) == [batch]:
        return kept
    return ops.logical_and(kept, ops.greater_equal(np.arange(keys), _per_batch(ops.slice(mask, batch))))


def _attend(call: Call, q: Any, k: Any, v: Any, mask: Any, bias: Any) -> Any:
    """As Attention and MultiHeadAttention do. A padded key's score is lowered, and not removed."""
    (batch, _, queries, _), keys = lengths(q), lengths(k)[2]
    added = None if bias is None else as_type(bias, F32)
    if mask is not None:
        lowered = ops.where(_kept_keys(mask, batch, keys), np.float32(0), call.get("mask_filter_value", -10000.0))
        added = lowered if added is None else lowered + added
    if call.get("unidirectional"):
        is_seen = np.tri(queries, keys, keys - queries, bool)
        added = is_seen if added is None else ops.where(is_seen, added, -math.inf)
    return _joined(ops.attention(q, k, v, added, scale=call.get("scale") or None))


def _self_attention(call: Call, projected: Any, mask: Any, past: Any, bias: Any) -> Any:
    refuse(do_rotary=call.get("do_rotary"), past_present_share_buffer=call.get("past_present_share_buffer"))
    sizes = call.get("qkv_hidden_sizes") or [lengths(projected)[-1] // 3] * 3
    q, k, v = (_heads(x, call.get("num_heads")) for x in _parts(projected, sizes))
    if past is not None:
        k, v = (ops.concat([ops.gather(past, np.array(at)), x], axis=2) for at, x in enumerate((k, v)))
    present = ops.concat([ops.expand_dims(x, 0) for x in (k, v)]) if call.output_count > 1 else None
    return _attend(call, q, k, v, mask, bias), present


@microsoft("Attention")
def _attention(
    call: Call, x: Any, w: Any, bias: Any = None, mask: Any = None, past: Any = None, added: Any = None, *rest: Any
) -> Any:
    total = ops.matmul(x, w)
    projected = as_type(total if bias is None else total + as_type(bias, total.format), x.format)
    return _self_attention(call, projected, mask, past, added)


@microsoft("QAttention")
def _quantized_attention(
    call: Call,
    x: Any,
    w: Any,
    bias: Any,
    x_scale: Any,
    w_scale: Any,
    mask: Any = None,
    x_zero: Any = None,
    w_zero: Any = None,
    past: Any = None,
) -> Any:
    total = as_type(matmul_integer(call, x, w, x_zero, w_zero), F32)
    projected = total * (as_type(x_scale, F32) * as_type(w_scale, F32)) + as_type(bias, F32)
    return _self_attention(call, as_type(projected, bias.format), mask, past, None)


def _unpacked(x: Any) -> list[Any]:
    """From [batch, length, heads, tensors, width]."""
    return [_joined(ops.transpose(ops.gather(x, np.array(at), axis=3), [0, 2, 1, 3])) for at in range(lengths(x)[3])]


@microsoft("MultiHeadAttention")
def _multi_head_attention(
    call: Call,
    q: Any,
    k: Any = None,
    v: Any = None,
    bias: Any = None,
    mask: Any = None,
    added: Any = None,
    past_k: Any = None,
    past_v: Any = None,
    past_length: Any = None,
    beams: Any = None,
) -> Any:
    refuse(past_sequence_length=past_length, cache_indirection=beams)
    if q.ndim == 5:
        q, k, v = _unpacked(q)
    elif k.ndim == 5:
        k, v = _unpacked(k)
    hidden = lengths(q)[-1]
    biases = [None] * 3 if bias is None else _parts(bias, [hidden, hidden, lengths(bias)[0] - 2 * hidden])
    q, k, v = (
        x if x.ndim == 4 else _heads(x if own is None else x + own, call.get("num_heads"))
        for x, own in zip((q, k, v), biases, strict=True)
    )
    if past_k is not None:
        k, v = ops.concat([past_k, k], axis=2), ops.concat([past_v, v], axis=2)
    return _attend(call, q, k, v, mask, added), k, v


def _rotated(x: Any, positions: Any, cosines: Any, sines: Any, is_interleaved: bool) -> Any:
    """x is in heads, and positions is [batch or 1, length]. The tables' width says how much of a head turns."""
    half, (*leading, width) = lengths(cosines)[-1], lengths(x)
    if 2 * half > width:
        raise InputError(f"its tables turn {2 * half} elements, but a head has {width}")
    cosine, sine = (ops.expand_dims(ops.gather(table, positions), 1) for table in (cosines, sines))
    if is_interleaved:
        first, second = (ops.slice(x, start, 2 * half, 2, axis=-1) for start in (0, 1))
    else:
        first, second = _parts(x, [half, half])
    turned = [first * cosine - second * sine, second * cosine + first * sine]
    if is_interleaved:
        turned = [ops.reshape(ops.concat([ops.expand_dims(y, -1) for y in turned], axis=-1), [*leading, 2 * half])]
    return ops.concat([*turned, ops.slice(x, 2 * half, axis=-1)], axis=-1)


@microsoft("RotaryEmbedding")
def _rotary_embedding(call: Call, x: Any, positions: Any, cosines: Any, sines: Any) -> Any:
    refuse(is_packed_batching=call.get("is_packed_batching"))
    if turned := call.get("rotary_embedding_dim"):
        cosines, sines = (ops.slice(table, 0, turned // 2, axis=-1) for table in (cosines, sines))
    heads = x if x.ndim == 4 else _heads(x, call.get("num_heads") or lengths(x)[-1] // (2 * lengths(cosines)[-1]))
    if positions.ndim < 2:  # It is the first position.
        positions = ops.reshape(positions, [1, 1]) + np.arange(lengths(heads)[2])
    y = _rotated(heads, positions, cosines, sines, bool(call.get("interleaved")))
    return y if x.ndim == 4 else _joined(y)


def _cached(past: Any, new: Any, places: Any, length: int) -> Any:
    """A cache of that length: the past before `places`, the new elements at them, and zeros after."""
    if past is None:
        return ops.pad(new, after=length - lengths(new)[2], axis=2)
    room = ops.pad(past, after=length - lengths(past)[2], axis=2)
    kept = ops.where(ops.less(np.arange(length)[:, None], ops.slice(places, 0, 1, axis=2)), room, 0)
    return ops.scatter_elements(kept, ops.broadcast_to(places, lengths(new)), new, axis=2)


def _attend_step_by_step(call: Call, q: Any, k: Any, v: Any, added: Any, sinks: Any) -> Any:
    """For what `attention` lacks: a cap on the scores, and a sink, which is a key that has no value."""
    (batch, count, queries, width), keys = lengths(q), lengths(k)[2]
    k, v = (ops.gather(x, np.arange(count) // (count // lengths(k)[1]), axis=1) for x in (k, v))
    scores = ops.matmul(q, k, transpose_b=True) * (call.get("scale") or 1 / math.sqrt(width))
    if cap := call.get("softcap"):
        scores = ops.tanh(scores / cap) * cap
    scores = scores + added
    if sinks is not None:
        column = ops.broadcast_to(ops.reshape(as_type(sinks, F32), [-1, 1, 1]), [batch, count, queries, 1])
        scores = ops.concat([scores, column], axis=-1)
    weights = ops.slice(ops.softmax(scores, masked_row="zero", out_dtype=v.format), 0, keys, axis=-1)
    return as_type(ops.matmul(weights, v), v.format)


@microsoft("GroupQueryAttention")
def _group_query_attention(
    call: Call,
    q: Any,
    k: Any,
    v: Any,
    past_k: Any,
    past_v: Any,
    last_places: Any,
    total_length: Any,
    cosines: Any = None,
    sines: Any = None,
    positions: Any = None,
    bias: Any = None,
    sinks: Any = None,
    *others: Any,
) -> Any:
    refuse(qk_output=call.get("qk_output"), **{f"input {at}": x for at, x in enumerate(others, 12)})
    count, shared = call.get("num_heads"), call.get("kv_num_heads")
    if k is None:
        width = lengths(q)[-1] // (count + 2 * shared)
        q, k, v = _parts(q, [count * width, shared * width, shared * width])
    q, k, v = _heads(q, count), _heads(k, shared), _heads(v, shared)
    queries, [total], last = lengths(q)[2], call.integers(total_length), _per_batch(last_places)
    # A first prompt starts at 0, and may be padded. Any later tokens end at their sequence's last place.
    places = (last * 0 if queries == total else last - (queries - 1)) + np.arange(queries)[:, None]
    if call.get("do_rotary"):
        positions = ops.squeeze(places, [1, 3]) if positions is None else positions
        q, k = (_rotated(x, positions, cosines, sines, bool(call.get("rotary_interleaved"))) for x in (q, k))
    length = max(total, 0 if past_k is None else lengths(past_k)[2])
    k, v = _cached(past_k, k, places, length), _cached(past_v, v, places, length)
    is_seen = ops.less_equal(np.arange(length), ops.minimum(places, last))
    if (window := call.get("local_window_size", -1)) >= 0:
        is_seen = ops.logical_and(is_seen, ops.greater(np.arange(length), places - window))
    if bias is not None:
        bias = ops.pad(as_type(bias, F32), after=length - lengths(bias)[-1], axis=-1)
    added = ops.where(is_seen, np.float32(0) if bias is None else bias, -math.inf)
    if sinks is None and call.get("smooth_softmax") == 1:
        sinks = call.constant([0], np.float32)
    if sinks is not None or call.get("softcap"):
        return _joined(_attend_step_by_step(call, q, k, v, added, sinks)), k, v
    return _joined(ops.attention(q, k, v, added, scale=call.get("scale") or None)), k, v
