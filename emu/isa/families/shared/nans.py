"""The bits of the NaNs that units return. A general step holds them in a float64, whose payload starts with theirs."""

import math

import numpy as np

from emu.host.jitable import jitable
from emu.isa.gemm.blocks import Block, is_invalid

NEGATIVE_NAN = 0xFFC00000
RDNA_NAN = 0xFFC00A3D


@jitable
def nan_with(code: int) -> float:
    """From a float32 NaN's bits."""
    nan: float = np.int64((code >> 31 << 63) | (0x7FF << 52) | ((code & 0x7FFFFF) << 29)).view(np.float64)
    return nan


@jitable
def rdna_special(block: Block, starts: tuple[int, int], length: int, c: float, invalid: int) -> float:
    """The NaN or infinity that an RDNA step gives, or 0. The step has `length` products from each start."""
    infinities = 0.0
    for start in starts:
        for k in range(start, start + length):
            product = block.products[k]
            if math.isnan(product) and not is_invalid(product):
                return nan_with(RDNA_NAN)
            if not math.isfinite(product):
                infinities += product
    if math.isnan(infinities):
        return nan_with(invalid)
    if math.isnan(c):
        return c
    special = infinities + (c if math.isinf(c) else 0.0)
    return nan_with(invalid) if math.isnan(special) else special
