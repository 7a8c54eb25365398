"""Constants and layout."""

import itertools
import math
from typing import Any

import numpy as np

from emu.errors import UnsupportedError
from emu.kernels.registry import ops
from emu.onnx.operators.table import OPERATORS, Call, as_type, lengths, operator

OPERATORS.update(
    Shape=lambda call, x: np.array(lengths(x, slice(call.get("start"), call.get("end"))), np.int64),
    Size=lambda call, x: np.array(math.prod(lengths(x)), np.int64),
    Transpose=lambda call, x: ops.transpose(x, call.get("perm")),
    Concat=lambda call, *tensors: ops.concat(tensors, axis=call.get("axis")),
    Unsqueeze=lambda call, x, axes=None: ops.expand_dims(x, call.integers(axes, "axes")),
    Expand=lambda call, x, shape: ops.broadcast_to(x, np.broadcast_shapes(lengths(x), call.integers(shape))),
    ConstantOfShape=lambda call, shape: ops.broadcast_to(
        call.get("value", np.float32(0)).reshape(()), call.integers(shape)
    ),
)


@operator("Constant")
def _constant(call: Call) -> Any:
    [(key, value)] = call.attributes.items()
    if "string" in key or "sparse" in key:
        raise UnsupportedError(f"{key} is not imported")
    return np.asarray(value, np.float32 if "float" in key else np.int64 if "int" in key else None)


@operator("Range")
def _range(call: Call, start: Any, limit: Any, delta: Any) -> Any:
    first, last, step = (
        call.value(x).astype(np.float64 if x.format.is_float else np.int64).item() for x in (start, limit, delta)
    )
    counts = np.arange(max(math.ceil((last - first) / step), 0))
    return as_type(call.constant(counts, type(first)) * step + first, start.format)


@operator("Reshape")
def _reshape(call: Call, x: Any, shape: Any) -> Any:
    copies = not call.get("allowzero")
    return ops.reshape(
        x, [lengths(x, slice(at, at + 1))[0] if copies and not n else n for at, n in enumerate(call.integers(shape))]
    )


@operator("Flatten")
def _flatten(call: Call, x: Any) -> Any:
    axis = call.get("axis")
    if (columns := math.prod(lengths(x, slice(axis, None)))) and not all(isinstance(length, int) for length in x.shape):
        return ops.reshape(x, [-1, columns])
    return ops.reshape(x, [math.prod(lengths(x, slice(axis))), columns])


@operator("Squeeze")
def _squeeze(call: Call, x: Any, axes: Any = None) -> Any:
    chosen = call.integers(axes, "axes")
    return ops.squeeze(x, [at for at, length in enumerate(lengths(x)) if length == 1] if chosen is None else chosen)


@operator("Split")
def _split(call: Call, x: Any, split: Any = None) -> Any:
    axis, sizes = call.get("axis"), call.integers(split, "split")
    if not sizes:
        sizes = [-(lengths(x)[axis] // -call.output_count)] * call.output_count
    return [
        ops.slice(x, start, stop, axis=axis)
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))
    ]


@operator("Slice")
def _slice(call: Call, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    count = len(firsts := call.integers(starts))
    ranges = zip(
        firsts,
        call.integers(ends),
        call.integers(steps) or [1] * count,
        call.integers(axes) or range(count),
        strict=True,
    )
    for start, stop, step, axis in ranges:
        if step < 0:  # ONNX clamps a start that is before the first element, where Python takes nothing.
            start = max(start, -lengths(x)[axis])
        x = ops.slice(x, *(max(edge, 1 - 2**63) for edge in (start, stop, step)), axis=axis)
    return x


@operator("Tile")
def _tile(call: Call, x: Any, repeats: Any) -> Any:
    pairs = list(zip(call.integers(repeats), lengths(x), strict=True))
    spread = ops.broadcast_to(
        ops.expand_dims(x, list(range(0, 2 * x.ndim, 2))), [length for pair in pairs for length in pair]
    )
    return ops.reshape(spread, list(map(math.prod, pairs)))


@operator("Pad")
def _pad(call: Call, x: Any, pads: Any, value: Any = None, axes: Any = None) -> Any:
    amounts, mode = call.integers(pads), call.get("mode")
    chosen = range(x.ndim) if axes is None else call.integers(axes)
    for axis, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        removed = (max(-before, 0), after if after < 0 else None)
        edges = (max(before, 0), max(after, 0))
        if max(edges) and mode == "constant":
            x = ops.pad(
                x, None if value is None else ops.reshape(value, []), before=edges[0], after=edges[1], axis=axis
            )
        if min(before, after) < 0:
            x = ops.slice(x, *removed, axis=axis)
        if max(edges) and mode != "constant":
            x = ops.gather(x, np.pad(np.arange(lengths(x)[axis]), edges, mode), axis=axis)
    return x
