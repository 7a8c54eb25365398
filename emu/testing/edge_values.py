"""The values of one type at which bugs live, also on the way to another type."""

import functools
import math

import numpy as np

from emu.check.edge_products import Random, pick, significands, stored
from emu.check.pair import as_float64
from emu.dtypes.formats import TF32, Array, Format
from emu.kernels.inputs import random_words

_SAMPLED_CODES = 200


def from_codes(codes: object, form: Format) -> Array:
    return np.array(codes, np.uint64).astype(form.code_dtype).view(form.dtype)


def values_of(codes: Array, form: Format) -> Array:
    return as_float64(from_codes(codes << np.uint64(form.padding_bits), form))


def neighbours(x: Array, form: Format) -> Array:
    """The finite values on each side of each."""
    codes = form.codes(x).astype(np.uint64)
    if not form.is_float:
        return from_codes(
            np.concatenate([codes - np.uint64(1), codes + np.uint64(1)]) & np.uint64(2**form.bits - 1), form
        )
    magnitudes = codes & np.uint64(form.magnitude_mask)
    return from_codes(
        np.concatenate([codes[magnitudes > 1] - np.uint64(1), codes[magnitudes < form.max_code] + np.uint64(1)]), form
    )


@functools.cache
def midpoints(form: Format) -> Array:
    """In float64 and not negative: halfway between some of its values, at its ends and all over. The last overflows."""
    spread = random_words(form.name, 0, _SAMPLED_CODES)
    if not form.is_float:
        wholes = [
            *range(min(4, int(form.largest))),
            *(spread % np.uint64(min(form.largest, 2**20))).tolist(),
            form.largest,
        ]
        return np.array(wholes, np.float64) + 0.5
    one, step = form.bias << form.fraction_bits, 1 << form.fraction_bits
    near_one = (spread[:60] % np.uint64(8 * step)).astype(np.int64) + one - 4 * step
    ends = [one, one + 1, one + step - 1, one - 1, 0, 1, 2, step - 1, step, form.max_code - 1]
    codes = np.array([*ends, *near_one.tolist(), *(spread % np.uint64(form.max_code)).tolist()], np.int64)
    codes = np.array(list(dict.fromkeys(codes.clip(0, form.max_code - 1).tolist())), np.uint64)
    inner = values_of(codes, form) / 2 + values_of(codes + np.uint64(1), form) / 2
    return np.append(inner, form.largest + 2.0 ** (form.highest_exponent - form.fraction_bits - 1))


def narrows(source: Format, result: Format) -> bool:
    if result.kind == "bool" or source.kind == "bool" or result == source:
        return False
    if not result.is_float:
        return source.is_float or source.least < result.least or source.largest > result.largest
    digits = source.fraction_bits if source.is_float else source.bits - 1
    return digits > result.fraction_bits or source.largest > result.largest


@functools.cache
def edge_classes(form: Format, destinations: tuple[Format, ...] = ()) -> dict[str, Array]:
    """By class, with the plainest first."""

    def signed(values: Array) -> Array:
        values = values[values <= form.largest]
        return stored(np.stack([values, -values], -1).reshape(-1) if form.signed else values, form)

    classes = {"small": signed(np.array([1, 2, 3, 0.5, 1.5] if form.is_float else [1, 0, 2, 3], np.float64))}
    signs = [0, form.sign_bit][: 1 + form.signed]
    if not form.is_float:
        classes["extreme"] = from_codes([form.magnitude_mask, form.sign_bit, form.magnitude_mask - 1], form)
    else:
        step = 1 << form.fraction_bits
        classes["zero"] = from_codes([0, form.sign_bit * form.has_negative_zero], form)
        subnormals = [code for code in (1, step - 1, step // 2, 2, 3, step, step + 1) if 0 < code <= step + 1]
        classes["subnormal"] = from_codes([code | sign for code in subnormals for sign in signs], form)
        classes["extreme"] = from_codes(
            [code | sign for code in (form.max_code, form.max_code - 1) for sign in signs], form
        )
        if infinity := form.infinity_code:
            classes["infinity"] = from_codes([infinity | sign for sign in signs], form)
        if (nan := form.nan_code) is not None:
            payloads = [infinity + step // 2, nan, infinity + 1] if infinity else [nan]
            classes["NaN"] = from_codes([code | sign for code in payloads for sign in signs], form)
    for result in [result for result in destinations if narrows(form, result)]:
        middles = midpoints(result)
        found = {
            "tie": signed(middles),
            "overflow": signed(np.array([result.largest, middles[-1], result.largest + 1, 2 * middles[-1]])),
        }
        if result.is_float and form.is_float:
            least = 2.0 ** (result.lowest_exponent - result.fraction_bits)
            found["underflow"] = signed(least * np.array([1, 0.5, 0.75, 0.25, 1.5, 3, 2**result.fraction_bits - 0.5]))
        found["near a tie"] = neighbours(found["tie"], form)
        for name, x in found.items():
            around = [neighbours(x, form)] * (name in ("overflow", "underflow"))
            if x.size:
                classes[name] = np.concatenate([classes.get(name, x[:0]), x, *around])
    return classes


def background(rng: Random, form: Format, shape: tuple[int, ...], destinations: tuple[Format, ...]) -> Array:
    """Values of one kind, such as short significands, which make ties of sums, or pairs that cancel."""
    style = pick(rng, ("normal", "normal", "short", "short", "scaled", "wide", "cancelling", "constant", "codes"))
    if style == "codes" or (not form.is_float and (form.bits <= 8 or style == "wide")):
        x = from_codes(rng.integers(0, 2**form.bits, shape, np.uint64), form)
        return (
            x
            if not form.is_float or rng.random() < 0.3
            else stored(np.nan_to_num(as_float64(x), posinf=0, neginf=0), form)
        )
    aim = pick(rng, [form, *(result for result in destinations if result.is_float)]) if form.is_float else TF32
    least, values = aim.lowest_exponent - aim.fraction_bits, np.asarray(rng.standard_normal(shape))
    top = pick(
        rng,
        (0, 0, 0, int(rng.integers(-4, 9)), aim.highest_exponent - 1, aim.lowest_exponent, aim.highest_exponent // 2),
    )
    if not form.is_float:
        values = np.rint(values * pick(rng, (3, 100, 2.0 ** (form.bits - 3))))
    elif style == "short":
        below = rng.integers(0, pick(rng, (3, aim.fraction_bits + 4, 2 * aim.fraction_bits + 4)), shape)
        values = np.ldexp(np.sign(values) * significands(rng, shape, form, int(rng.integers(2))), top - below)
    elif style == "wide":
        values = np.ldexp(values / 4, rng.integers(least, aim.highest_exponent, shape, endpoint=True))
    elif style == "constant" and values.size:
        values = np.full(shape, math.ldexp(values.flat[0] / 4, top))
    elif style in ("scaled", "cancelling"):
        values = np.ldexp(
            values / 4, max(top, 0) + 2 if style == "cancelling" else top + 2 * (top == 0) * int(rng.integers(5))
        )
    if style == "cancelling" and shape and (half := shape[-1] // 2):
        values[..., 1 : 2 * half : 2] = -values[..., : 2 * half : 2]
        values = np.where(rng.random(shape) < 0.1, values * 2.0 ** -int(rng.integers(30)), values)
    return stored(values, form)


def plant(rng: Random, x: Array, values: Array, share: float) -> None:
    """In that share of the elements, and in at least one."""
    if x.size:
        count = max(int(x.size * share), 1)
        x.reshape(-1)[rng.integers(x.size, size=count)] = values[rng.integers(len(values), size=count)]
