"""Two 4-bit elements to a byte."""

from typing import Literal

import numpy as np

from emu.dtypes.formats import Array, Format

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
