"""Gathers, scatters and masks."""

import math
from typing import Any

import numpy as np

from emu.dtypes.formats import F64, INT64
from emu.kernels.registry import ops
from emu.onnx.operators.table import OPERATORS, Call, Handler, as_type, lengths, operator

OPERATORS.update(
    Gather=lambda call, x, indices: ops.gather(x, indices, axis=call.get("axis")),
    GatherElements=lambda call, x, indices: ops.gather_elements(x, indices, axis=call.get("axis")),
    NonZero=lambda call, x: ops.nonzero(x),
    ScatterElements=lambda call, x, indices, updates: _reduced(
        call, ops.scatter_elements, x, indices, updates, call.get("axis")
    ),
)


def _reduced(call: Call, scatter: Handler, x: Any, indices: Any, updates: Any, axis: int) -> Any:
    if (reduction := call.get("reduction", "none")) != "mean":
        return scatter(x, indices, updates, axis=axis, reduce=None if reduction == "none" else reduction)
    wide = F64 if x.format.is_float else x.format if x.format.bits == 64 else INT64
    one = call.constant(1, wide.dtype)
    counts = scatter(ops.broadcast_to(one, lengths(x)), indices, one, axis=axis, reduce="add")
    sums = scatter(as_type(x, wide), indices, as_type(updates, wide), axis=axis, reduce="add")
    return as_type(
        sums / counts if wide == F64 else ops.truncate_div(sums - ops.remainder(sums, counts), counts), x.format
    )


def _rows(call: Call, x: Any, indices: Any, batch_rank: int) -> tuple[Any, Any]:
    """x with its indexed axes joined, and each index tuple as a position along that axis."""
    shape, end = lengths(x), batch_rank + lengths(indices)[-1]
    places = np.arange(math.prod(shape[:batch_rank])).reshape(
        shape[:batch_rank] + [1] * (indices.ndim - 1 - batch_rank)
    )
    for column, length in enumerate(shape[batch_rank:end]):
        # Looking an index up checks its range, and counts a negative one from the end.
        places = ops.gather(np.arange(length), ops.gather(indices, np.array(column), axis=-1)) + ops.mul(places, length)
    return ops.reshape(x, [math.prod(shape[:end]), *shape[end:]]), ops.broadcast_to(places, lengths(indices)[:-1])


@operator("GatherND")
def _gather_nd(call: Call, x: Any, indices: Any) -> Any:
    return ops.gather(*_rows(call, x, indices, call.get("batch_dims", 0)))


@operator("ScatterND")
def _scatter_nd(call: Call, x: Any, indices: Any, updates: Any) -> Any:
    return ops.reshape(_reduced(call, ops.scatter, *_rows(call, x, indices, 0), updates, 0), lengths(x))


@operator("TensorScatter")
def _tensor_scatter(call: Call, cache: Any, update: Any, starts: Any = None) -> Any:
    axis = call.get("axis") % cache.ndim
    places = call.constant(np.arange(lengths(update)[axis]).reshape(-1, *[1] * (cache.ndim - 1 - axis)))
    if starts is not None:
        places = places + ops.reshape(starts, [-1] + [1] * (cache.ndim - 1))
    if call.get("mode") == "circular":
        places = ops.remainder(places, lengths(cache)[axis])
    return ops.scatter_elements(cache, ops.broadcast_to(places, lengths(update)), update, axis=axis)


@operator("OneHot")
def _one_hot(call: Call, indices: Any, depth: Any, values: Any) -> Any:
    count, axis = int(call.value(depth).item()), call.get("axis") % (indices.ndim + 1)
    places = ops.expand_dims(as_type(indices, INT64), axis)
    classes = np.arange(count).reshape(-1, *[1] * (indices.ndim - axis))
    return ops.where(
        ops.where(places < 0, places + count, places) == classes,
        ops.gather(values, np.array(1)),
        ops.gather(values, np.array(0)),
    )


@operator("Trilu")
def _trilu(call: Call, x: Any, k: Any = None) -> Any:
    rows, columns = lengths(x, slice(-2, None))
    diagonals = call.constant(np.arange(columns) - np.arange(rows)[:, None])
    limit = 0 if k is None else ops.reshape(k, [])
    return ops.where(diagonals >= limit if call.get("upper") else diagonals <= limit, x, 0)
