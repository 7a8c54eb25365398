"""What the families' general steps are written with: compiled scalar arithmetic on one block of one output.

Values are float64, in which every product of two operands is exact.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from emu.host.jitable import jitable

EXPONENT_OF_ZERO = -10_000  # So low that a zero never sets its block's greatest exponent.
_INVALID = 0x7FF8 << 48 | 1  # No operand's NaN has so low a bit.


class Block(NamedTuple):
    """A step may overwrite its products and exponents."""

    products: Any  # A pointer to float64.
    exponents: Any  # A pointer to int64: the exponent by which each product is aligned.
    length: int
    first_k: int  # Where the block starts in its chain.
    scratch: Any  # A pointer to room for 2 x MAX_BLOCK_LENGTH float64.


class Accumulator(NamedTuple):
    """The float format that a sum is rounded to."""

    fraction_bits: int
    lowest_exponent: int
    highest_exponent: int


class Selection(NamedTuple):
    """Some of a block's products: those whose index has the bits `wanted` under `mask`."""

    mask: int
    wanted: int


EVERY_PRODUCT = Selection(mask=0, wanted=0)


@jitable
def product_of(a: float, b: float) -> float:
    """A NaN operand comes back as it is, a's first. Infinity times zero gives a NaN that `is_invalid` knows."""
    product = a * b
    if not math.isnan(product):
        return product
    invalid: float = np.int64(_INVALID).view(np.float64)
    return a if math.isnan(a) else b if math.isnan(b) else invalid


@jitable
def is_invalid(product: float) -> bool:
    return bool(np.float64(product).view(np.int64) == _INVALID)


@jitable
def is_selected(index: int, selection: Selection) -> bool:
    return (index & selection.mask) == selection.wanted


@jitable
def two_to(exponent: int) -> float:
    """Built from its exponent field, so it must be a normal float64."""
    power: float = np.int64(np.int64(exponent + 1023) << 52).view(np.float64)
    return power


@jitable
def leading_exponent(x: float) -> int:
    """The exponent field, unbiased: -1023 for a zero, and 1024 for an infinity or NaN."""
    field = int(np.float64(x).view(np.int64) >> 52) & 0x7FF
    return field - 1023


@jitable
def rounded(x: float, accumulator: Accumulator, fraction_bits: int, toward_zero: int) -> float:
    """Toward zero or to nearest even, within the accumulator's range of exponents. A zero keeps its sign."""
    if not math.isfinite(x):
        return x
    last_place = max(leading_exponent(x), accumulator.lowest_exponent) - fraction_bits
    steps = x * two_to(-last_place)
    whole_steps: float = np.trunc(steps) if toward_zero else np.rint(steps)
    x = whole_steps * two_to(last_place)
    return x * math.inf if leading_exponent(x) > accumulator.highest_exponent else x


@jitable
def nearest(x: float, accumulator: Accumulator) -> float:
    return rounded(x, accumulator, accumulator.fraction_bits, 0)


@jitable
def without_subnormals(x: float, accumulator: Accumulator) -> float:
    """A zero of its sign, if it is below the accumulator's normal numbers."""
    return x * 0.0 if leading_exponent(x) < accumulator.lowest_exponent else x


@jitable
def flushed(x: float, accumulator: Accumulator) -> float:
    """Rounded to nearest as if exponents had no lower end, and then without subnormals."""
    unbounded = Accumulator(accumulator.fraction_bits, -900, accumulator.highest_exponent)
    return without_subnormals(nearest(x, unbounded), accumulator)


@jitable
def rounded_down(x: float, last_place: int) -> float:
    """To a multiple of 2^last_place."""
    steps: float = np.floor(x * two_to(-last_place))
    return steps * two_to(last_place)


@jitable
def cut_sum(block: Block, selection: Selection, floor: int, bits: int) -> tuple[float, int]:
    """The sum of the selected products, each cut toward zero at 2^(top - bits), and top.

    top is their greatest exponent, but at least `floor`.
    """
    top = floor
    for index in range(block.length):
        if is_selected(index, selection):
            top = max(top, block.exponents[index])
    total, scale = 0.0, two_to(bits - top)
    for index in range(block.length):
        if is_selected(index, selection):
            total += np.trunc(block.products[index] * scale)
    return total * two_to(top - bits), top


@jitable
def exact_sum(block: Block, c: float) -> float:
    """The sum of the products and c, rounded to odd, so that rounding it again gives the correctly rounded sum."""
    parts, count = block.scratch, 1  # The exact sum so far, as floats whose bits do not overlap, the smallest first.
    parts[0] = rough = c
    for index in range(block.length):
        carry, kept = block.products[index], 0
        rough += carry
        for part in range(count):
            carry, lost = _two_sum(carry, parts[part])
            if lost != 0:
                parts[kept] = lost
                kept += 1
        parts[kept], count = carry, kept + 1
    if not math.isfinite(rough):
        return rough
    total: float = parts[count - 1]
    for part in range(count - 2, -1, -1):
        total, lost = _two_sum(total, parts[part])
        if lost != 0:
            return _to_odd(total, lost)
    return total


@jitable
def sum_to_odd(x: float, y: float) -> float:
    """As `exact_sum`, for two terms."""
    total, lost = _two_sum(x, y)
    return _to_odd(total, lost) if lost != 0 and math.isfinite(total) else total


@jitable
def _two_sum(x: float, y: float) -> tuple[float, float]:
    """The rounded sum, and exactly what it lacks."""
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


@jitable
def _to_odd(total: float, lost: float) -> float:
    """Of the two float64 around total + lost, the one whose last bit is set."""
    code = np.float64(total).view(np.int64)
    if (lost < 0) != (total < 0):  # The total was rounded away from zero, so step back to the one nearer zero.
        code -= 1
    odd: float = np.int64(code | 1).view(np.float64)
    return odd
