"""How far a sum of products can err on a unit, in any order. docs/bound.md derives it."""

from typing import NamedTuple

import numpy as np

from emu.check.bounds.intervals import Ball, least_step
from emu.dtypes.formats import F32, F64, Array, Format
from emu.isa.catalog import targets
from emu.isa.selection import select
from emu.isa.tuned import TunedMachine
from emu.isa.units import Unit
from emu.kernels.schedule import NO_SPLIT, SplitK

_MOST_DOUBLINGS = 4


class Rates(NamedTuple):
    """Errors, as multiples of 2^E where all terms and partial sums are below 2^(E + 1)."""

    product: float
    block: float
    addition: float  # Of two chains' results.
    length: int
    lowest_exponent: int  # Below it the errors no longer shrink.
    largest: float

    @property
    def per_product(self) -> float:
        return max(self.product + self.block / self.length, self.addition)

    @property
    def whole_block(self) -> float:
        return self.length * self.product + self.block


def rates_of(unit: Unit, result: Format) -> Rates:
    """`result` is the type in which the unit's chains are added."""
    product, block, lowest, _ = unit.error_rate()
    return Rates(product, block, result.unit_roundoff, unit.block_length, lowest, unit.accumulate.largest)


def rates_of_additions(form: Format) -> Rates:
    return Rates(0, form.unit_roundoff, form.unit_roundoff, 1, form.lowest_exponent, form.largest)


def error_of_sum(
    rates: Rates,
    count: Array | int,
    reach: Array,
    aligned_sum: Array,
    aligned_top: Array,
    of_one_sign: Array | None = None,
) -> Array:
    """`reach` bounds every exact partial sum. The next two bound the terms as they are aligned: their sum, and each.

    Where products are cut toward zero, `of_one_sign` is the most of them that can err in one direction.
    """
    later_rate = count * rates.per_product
    if of_one_sign is not None:
        one_sided = of_one_sign * rates.product + count * max(rates.block / rates.length, rates.addition)
        later_rate = np.minimum(later_rate, one_sided)
    first_blocks = rates.whole_block * aligned_sum + count * (rates.product + rates.block) * 2.0**rates.lowest_exponent
    top = np.maximum(np.maximum(reach, aligned_top), 2.0**rates.lowest_exponent)
    exponent_field = np.asarray(top).view(np.uint64) & np.uint64(0x7FF << 52)
    power = np.asarray(exponent_field).view(np.float64)  # The power of two at or below top.
    for _ in range(_MOST_DOUBLINGS):  # The errors themselves may carry a partial sum into the next binade.
        error = first_blocks + later_rate * power
        if (fits := reach + error < 2 * power).all():
            break
        power = np.where(fits, power, 2 * power)
    return np.where(fits & (reach + error <= rates.largest), np.where(aligned_sum > 0, error, 0), np.inf)


class Side(NamedTuple):
    """An operand."""

    values: Ball
    least: Array | float  # A value other than 0 is aligned as if it were at least this.


class Sum(NamedTuple):
    ball: Ball
    typical_term: Array


def dot(unit: Unit, result: Format, a: Side, b: Side, c: Ball | None, split_k: SplitK = NO_SPLIT) -> Sum:
    """All that a @ b + c can be."""
    is_odd = _meets(~np.isfinite(a.values.centre), ~np.isfinite(b.values.centre))
    is_free = _meets(np.isinf(_radii(a.values)), np.isinf(_radii(b.values)))
    (first, first_aligned), (second, second_aligned) = _finite(a, unit), _finite(b, unit)
    depth, has_radius = first.centre.shape[-1], first.radius.any() or second.radius.any()
    centre, magnitudes = first.centre @ second.centre, first.magnitude @ second.magnitude
    spread = np.maximum(magnitudes - abs(first.centre) @ abs(second.centre), 0) if has_radius else np.zeros(())
    is_raised = first_aligned is not None or second_aligned is not None
    first_aligned = first.magnitude if first_aligned is None else first_aligned
    second_aligned = second.magnitude if second_aligned is None else second_aligned
    aligned_sum = first_aligned @ second_aligned if is_raised else magnitudes
    aligned_top = np.minimum(first_aligned.max(-1)[..., None] * second_aligned.max(-2)[..., None, :], aligned_sum)
    typical_term = magnitudes / depth
    odd = _odd_results(a.values.centre, b.values.centre) if is_odd.any() else np.zeros(())
    if c is not None:
        odd, is_odd = odd + np.where(np.isfinite(c.centre), 0, c.centre), is_odd | ~np.isfinite(c.centre)
        is_free = is_free | np.isinf(c.radius)
        start = Ball(*(np.nan_to_num(x, posinf=0, neginf=0) for x in c))
        centre, spread, magnitudes = centre + start.centre, spread + start.radius, magnitudes + start.magnitude
        aligned_sum, depth = aligned_sum + start.magnitude, depth + 1
    spread = spread + (depth + 4) * 2.0**-51 * magnitudes  # numpy's own order of summation is unknown too.
    reach = (magnitudes + abs(centre) + spread) / 2
    narrowing: Array | float = 0.0
    growth, partials = 1.0, split_k.partials
    if partials is not None and partials != result:
        narrowing = partials.unit_roundoff * magnitudes * 1.01 + depth * least_step(partials)
        growth += partials.unit_roundoff
        is_free = is_free | (reach * 1.01 >= partials.largest)
    if (total := split_k.total) is not None and total != result:  # Each split rounds a sum that is within reach.
        compounded = (1 + total.unit_roundoff) ** split_k.count
        narrowing = (narrowing + split_k.count * least_step(total)) * compounded + reach * (compounded - 1)
        growth *= compounded
        is_free = is_free | ((reach + narrowing) * 1.01 >= total.largest)
    rates = rates_of(unit, result)
    gains_by_signs = unit.error_rate().cuts_toward_zero and rates.product > rates.addition
    of_one_sign = _most_of_one_sign(first, second) if gains_by_signs else None
    error = error_of_sum(rates, depth, reach + narrowing, aligned_sum, aligned_top, of_one_sign)
    error = error * growth + narrowing
    # An infinity times a value that may or may not be zero.
    is_free = is_free | ~np.isfinite(error) | (is_odd & has_radius)
    ball = Ball(np.where(is_odd, odd, centre), np.where(is_odd, 0, spread + error))
    return Sum(ball.freed(is_free), typical_term)


def _most_of_one_sign(a: Ball, b: Ball) -> Array:
    """Of each output's products: all that may not be zero, less those that surely have the rarer sign."""
    first, second = (np.sign(x.centre) * (abs(x.centre) > x.radius) for x in (a, b))
    rarer = (abs(first) @ abs(second) - abs(first @ second)) / 2
    return np.asarray(np.sign(a.magnitude) @ np.sign(b.magnitude) - rarer)


def _meets(in_a: Array, in_b: Array) -> Array:
    """Whether an output's row or column has such an element."""
    return np.asarray(in_a.any(-1, keepdims=True) | in_b.any(-2, keepdims=True))


def _radii(ball: Ball) -> Array:
    return np.broadcast_to(ball.radius, ball.centre.shape)


def _finite(side: Side, unit: Unit) -> tuple[Ball, Array | None]:
    """With zeros for what is not finite; and the aligned magnitudes, if any is above its value's."""
    ball = Ball(*(x if np.isfinite(x).all() else np.nan_to_num(x, posinf=0, neginf=0) for x in side.values))
    magnitude, least = ball.magnitude, side.least
    if unit.reading.widens_to:
        least = np.maximum(least, 2.0**unit.reading.widens_to.lowest_exponent)
    if unit.reading.may_flush:
        least_kept = least if unit.reading.flushes_subnormals else 2.0**F32.lowest_exponent
        may_flush = (abs(ball.centre) - ball.radius < least_kept) & (magnitude > 0)
        ball = Ball(ball.centre, np.where(may_flush, magnitude, ball.radius))
    is_raised = (magnitude < least) & (magnitude > 0) & (unit.alignment_bits is not None)
    return ball, np.where(is_raised, least, magnitude) if is_raised.any() else None


def _odd_results(a: Array, b: Array) -> Array:
    """The NaN or infinity of each output that has one, and otherwise 0."""
    first, second = (np.where(np.isfinite(x), np.sign(x), x) for x in (a, b))
    sums = TunedMachine().chain(select(targets()["ieee"], F64, F64, F64, "fma"), first, second, None)
    return np.where(np.isfinite(sums), 0, sums)
