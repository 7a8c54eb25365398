"""Elements of under 8 bits, packed into bytes."""

import math
from typing import Literal

import numpy as np

from emu.dtypes.formats import Array, Format, format_of

NibbleOrder = Literal["low_first", "high_first"]


def pack_nibbles(x: Array, order: NibbleOrder = "low_first") -> Array:
    """Along the last axis. An odd length is padded with a zero nibble."""
    codes = x.view(np.uint8) & 0xF
    first, second = codes[..., 0::2], np.zeros_like(codes[..., 0::2])
    second[..., : codes.shape[-1] // 2] = codes[..., 1::2]
    return np.asarray(first | second << 4 if order == "low_first" else first << 4 | second)


def unpack_nibbles(packed: Array, form: Format, length: int, order: NibbleOrder = "low_first") -> Array:
    low, high = packed & 0xF, packed >> 4
    pairs = np.stack((low, high) if order == "low_first" else (high, low), axis=-1)
    return np.ascontiguousarray(pairs.reshape(*packed.shape[:-1], 2 * packed.shape[-1])[..., :length]).view(form.dtype)


def is_packed(form: Format) -> bool:
    """Whether files and runtimes give an element less than a byte."""
    return form.bits < 8 and form.kind != "bool"


def packed_size(form: Format, count: int) -> int:
    return (count * form.bits + 7) // 8 if is_packed(form) else count * form.dtype.itemsize


def to_bytes(x: Array) -> Array:
    """The elements in row-major order, as a stream of bits that fills each byte from its lowest bit, as in ONNX."""
    form = format_of(x.dtype)
    codes = np.ascontiguousarray(form.codes(x)).reshape(-1)
    if not is_packed(form):
        return codes.view(np.uint8)
    return _regrouped(codes, form.bits, 8, packed_size(form, codes.size))


def from_bytes(data: Array, form: Format, shape: tuple[int, ...]) -> Array:
    """The inverse of `to_bytes`."""
    codes = _regrouped(data, 8, form.bits, math.prod(shape)) if is_packed(form) else data
    return codes.view(form.dtype).reshape(shape)


def _regrouped(fields: Array, old_bits: int, new_bits: int, count: int) -> Array:
    """The first `count` fields of a new width, from a stream of fields of an old one. Each is held in a uint8."""
    word_bits = math.lcm(old_bits, new_bits)
    old_per_word, new_per_word = word_bits // old_bits, word_bits // new_bits
    words: Array = np.zeros(-(len(fields) // -old_per_word), np.uint8 if word_bits == 8 else np.uint32)
    for place in range(old_per_word):
        column = fields[place::old_per_word]
        words[: len(column)] |= column.astype(words.dtype) << place * old_bits
    result = np.empty((len(words), new_per_word), np.uint8)
    for place in range(new_per_word):
        result[:, place] = words >> place * new_bits & (1 << new_bits) - 1
    return result.reshape(-1)[:count]
