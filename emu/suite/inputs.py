"""A case's inputs. They depend on the seed, its name and its row, and not on the host or numpy's version."""

import functools
import math

import numpy as np

from emu.dtypes.cast import cast
from emu.dtypes.formats import F64, SATURATING, Array, CastMode, Format
from emu.host import memory
from emu.kernels.inputs import generate, random_words
from emu.kernels.op import scalar
from emu.kernels.types import TensorType
from emu.suite.tables.plans import Operand
from emu.suite.views import View

_MOST_PLANTED = 10_000_000
_PIECE = 1 << 18


def storage_of(operand: Operand, case_name: str, seed: int) -> Array:
    assert operand.range
    form, view, (low, high, *extras) = operand.dtype, operand.view, operand.range
    key = f"{case_name}:{operand.role}:{operand.index}"
    memory.require(view.size * form.dtype.itemsize, f"{operand.name}, {TensorType(form, view.storage)},")
    ends = _ends(form, low, high, (math.copysign(1, low), math.copysign(1, high)))
    if form.codes(ends[0]) == form.codes(ends[1]):
        storage = np.full(view.size, ends[0], form.dtype)
    elif form.is_float and low < 0 < high and max(-low, high) >= 0.99 * form.largest:
        storage = _of_every_size(f"{seed}:{key}", view.size, form, *(float(cast(end, F64)) for end in ends))
    else:
        bounds = max(low, form.least), min(high, form.largest)
        storage = generate(key, TensorType(form, (view.size,)), seed, bounds)
    infinities = [end for end in (low, high) if math.isinf(end)]
    special = [*ends, *(scalar(value, form) for value in (*infinities, *extras) if _holds(form, value))]
    if operand.role == "input":
        _plant(f"{seed}:{key}", storage, view, np.array(special, form.dtype))
    if operand.fixed is not None:
        view.of(storage)[...] = operand.fixed
    return storage.reshape(view.storage)


def _holds(form: Format, value: float) -> bool:
    if not form.is_float:
        return form.least <= value <= form.largest and value == int(value)
    return form.nan_code is not None if math.isnan(value) else bool(form.infinity_code) or not math.isinf(value)


@functools.lru_cache(maxsize=256)
def _ends(form: Format, low: float, high: float, zero_signs: tuple[float, float]) -> list[Array]:
    """The least and the greatest finite value in the range. One that holds none gives its nearest."""
    if not form.is_float:
        first, last = math.ceil(max(low, form.least)), math.floor(min(high, form.largest))
        return [scalar(min(first, last), form), scalar(last, form)]
    if low == high or math.isnan(low):
        return [scalar(float(low), form)] * 2
    within = [np.array(float(min(max(end, form.least), form.largest))) for end in (low, high)]
    ends = [cast(within[0], form, CastMode("up")), cast(within[1], form, CastMode("down"))]
    return ends if cast(ends[0], F64) <= cast(ends[1], F64) else [cast(within[0], form)] * 2


def _of_every_size(key: str, count: int, form: Format, low: float, high: float) -> Array:
    """A uniform number in so wide a range would always be huge."""
    storage, lowest = np.empty(count, form.dtype), form.lowest_exponent - form.fraction_bits
    for start in range(0, count, _PIECE):
        fractions, exponents = random_words(key, 2 * start, 2 * min(_PIECE, count - start)).reshape(-1, 2).T
        powers = (exponents % np.uint64(form.highest_exponent + 2 - lowest)).astype(np.int32) + lowest
        with np.errstate(all="ignore"):
            values = np.ldexp((fractions >> 11) * 2.0**-52 - 1, powers)
        storage[start : start + _PIECE] = cast(np.clip(values, low, high), form, SATURATING)
    return storage


def _plant(key: str, storage: Array, view: View, special: Array) -> None:
    """In a quarter of the elements, and each at least once inside the view if there is room."""
    for start in range(0, storage.size if storage.size <= _MOST_PLANTED else 0, _PIECE):
        words = random_words(f"{key}:planted", start, min(_PIECE, storage.size - start))
        chosen = np.flatnonzero(words & np.uint64(3) == 0)
        storage[start + chosen] = special[(words[chosen] >> 2) % np.uint64(special.size)]
    if (count := math.prod(view.shape)) >= special.size:
        span = count // special.size
        offsets = random_words(f"{key}:places", 0, special.size) % np.uint64(span)
        view.of(storage)[np.unravel_index(np.arange(special.size) * span + offsets.astype(int), view.shape)] = special
