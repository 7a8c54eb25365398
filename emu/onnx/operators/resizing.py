"""Resize. Each axis in turn is a weighted sum of a few elements, in float64. Floats are rounded once at the end."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from emu.dtypes.formats import F64, Array
from emu.errors import InputError
from emu.host import memory
from emu.kernels.registry import ops
from emu.onnx.operators.table import Call, as_type, lengths, operator

_NEAREST: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _numbers(call: Call, given: Any) -> list[float]:
    """Before opset 13, an input that is not wanted is given as an empty tensor."""
    return [] if given is None else list(call.value(given).astype(np.float64).reshape(-1).tolist())


def _scales_and_lengths(
    call: Call, old: list[int], scales: list[float], sizes: list[float]
) -> tuple[list[float], list[int]]:
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(old) or not min(scales or sizes) > 0:
        raise InputError(f"it needs either scales or sizes, with {len(old)} positive numbers")
    if scales:
        return scales, [math.floor(length * scale) for length, scale in zip(old, scales, strict=True)]
    scales = [size / length for size, length in zip(sizes, old, strict=True)]
    if (policy := call.get("keep_aspect_ratio_policy", "stretch")) == "stretch":
        return scales, list(map(int, sizes))
    scale = {"not_larger": min, "not_smaller": max}[policy](scales)
    return [scale] * len(old), [math.floor(length * scale + 0.5) for length in old]


def _places(mode: str, old: int, new: int, scale: float, region: tuple[float, float]) -> Array:
    """Where each element of the result lies in x."""
    steps, exact_length = np.arange(new, dtype=np.float64), scale * old
    centred = (steps + 0.5) / scale - 0.5
    if mode == "tf_crop_and_resize":
        start, end = region
        if new == 1:
            return np.full(new, (start + end) * (old - 1) / 2)
        return steps * (end - start) * (old - 1) / (new - 1) + start * (old - 1)
    return {
        "align_corners": steps * (old - 1) / max(new - 1, 1),
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / exact_length),
        "pytorch_half_pixel": centred if new > 1 else np.zeros(new),
        "asymmetric": steps / scale,
        "tf_half_pixel_for_nn": (steps + 0.5) / scale,
    }[mode]


def _cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _taps(call: Call, places: Array, old: int, scale: float) -> tuple[Array, Array]:
    """For each element of the result, the indices of those that it is made of, and their weights."""
    stretch = min(scale, 1) if call.get("antialias") else 1
    reach = math.ceil({"linear": 1, "cubic": 2}[call.get("mode")] / stretch)
    indices = np.floor(places).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    distances = abs(indices - places[:, None]) * stretch
    is_cubic = call.get("mode") == "cubic"
    weights = _cubic(distances, call.get("cubic_coeff_a")) if is_cubic else np.maximum(1 - distances, 0)
    if call.get("exclude_outside"):
        weights = np.where((indices < 0) | (indices >= old), 0, weights)
    totals = weights.cumsum(1)[:, -1:]
    return np.clip(indices, 0, old - 1), weights / np.where(totals == 0, 1, totals)


@operator("Resize")
def _resize(call: Call, x: Any, roi: Any = None, scales: Any = None, sizes: Any = None) -> Any:
    axes = [axis % x.ndim for axis in call.get("axes") or range(x.ndim)]
    old = [lengths(x)[axis] for axis in axes]
    factors, new = _scales_and_lengths(call, old, _numbers(call, scales), _numbers(call, sizes))
    memory.require(64 * sum(new), "the places of the result's elements")
    mode, is_nearest = call.get("coordinate_transformation_mode"), call.get("mode") == "nearest"
    crops = mode == "tf_crop_and_resize"
    edges = (_numbers(call, roi) if crops else []) or [0.0] * len(axes) + [1.0] * len(axes)
    y, is_outside = x if is_nearest else as_type(x, F64), np.zeros([1] * x.ndim, bool)
    for at, axis in enumerate(axes):
        places = _places(mode, old[at], new[at], factors[at], (edges[at], edges[len(axes) + at]))
        trailing = [1] * (x.ndim - 1 - axis)
        if crops:
            is_outside = is_outside | ((places < 0) | (places > old[at] - 1)).reshape(-1, *trailing)
        if new[at] == old[at] and (factors[at] == 1 and not crops):
            continue
        if is_nearest:
            indices = np.clip(_NEAREST[call.get("nearest_mode")](places), 0, old[at] - 1)
            y = ops.gather(y, indices.astype(np.int64), axis=axis)
        else:
            indices, weights = _taps(call, places, old[at], factors[at])
            terms = ops.gather(y, indices, axis=axis) * weights.reshape(*weights.shape, *trailing)
            y = ops.sum(terms, axis + 1, order="serial")
    y = y if y.format == x.format else ops.cast(y, x.format)
    if is_outside.any():
        y = ops.where(is_outside, ops.cast(call.constant(call.get("extrapolation_value"), np.float32), x.format), y)
    return y
