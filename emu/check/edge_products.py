"""Operands that take a sum of products to its edges: cancellation, ties, and gaps at the edge of a unit's window."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from emu.dtypes.cast import cast
from emu.dtypes.formats import SATURATING, Array, Format

Random = np.random.Generator


def pick(rng: Random, choices: Sequence[Any]) -> Any:
    return choices[int(rng.integers(len(choices)))]


def stored(values: Array, form: Format) -> Array:
    return cast(
        np.asarray(values, np.float64) if form.signed else np.asarray(abs(values), np.float64), form, SATURATING
    )


def significands(rng: Random, shape: tuple[int, ...], form: Format, style: int) -> Array:
    """From 1 to 2. Style 0 gives powers of two, 1 short ones and those just below 2, and 2 any."""
    if style == 0:
        return np.ones(shape)
    if style == 1:
        return np.array([1, 1.5, 1.25, 2 - 2.0**-form.fraction_bits])[rng.integers(4, size=shape)]
    return np.asarray(1 + rng.integers(1 << form.fraction_bits, size=shape) * 2.0**-form.fraction_bits)


def edge_operands(
    rng: Random,
    shapes: Sequence[tuple[int, ...]],
    forms: Sequence[Format],
    top: int,
    gaps: Sequence[int],
    live: int | None = None,
) -> list[Array]:
    """Two operands in float64, with K last. Some products are near 2^top, and the others about `gaps` below.

    Only the first `live` of K are used, and the first of all is a large one.
    """
    depth = shapes[0][-1]
    live, style = live or depth, int(rng.integers(3))
    is_large = rng.random(depth) < pick(rng, (0, 1.5 / live, 0.3))
    is_used = (rng.random(depth) < pick(rng, (2.5 / live, 0.4, 1, 1))) & (np.arange(depth) < live)
    first = int(rng.integers(live)) if live == depth and rng.random() < 0.5 else 0
    is_large[first] = is_used[first] = True
    is_used[live - 1] |= rng.random() < 0.5
    below = np.where(is_large, 0, np.asarray(gaps)[rng.integers(len(gaps), size=pick(rng, (1, depth)))])
    room = [(form.lowest_exponent - form.fraction_bits, form.highest_exponent) for form in forms]
    own = int(np.clip(top // 2 + pick(rng, (0, 0, -7, 7)), top - room[1][1], top - room[1][0]).clip(*room[0]))
    exponents = [np.maximum(own - below // 2, room[0][0])]
    exponents.append(top - below - exponents[0])
    has_signs, jitter, operands = rng.random() < 0.7, pick(rng, (1, 2, 3, 6)), []
    for shape, form, exponent, (lowest, highest) in zip(shapes, forms, exponents, room, strict=True):
        shifts = rng.integers(-(jitter // 2), (jitter + 1) // 2, shape) * ~is_large
        values = np.ldexp(significands(rng, shape, form, style), (exponent + shifts).clip(lowest - 2, highest))
        signs = rng.integers(2, size=shape if has_signs else (*shape[:-1], 1)) * 2 - 1
        operands.append(np.where(is_used, values * signs, 0))
    large = np.flatnonzero(is_large & is_used)
    if rng.random() < 0.5 and live > 1:  # The large ones cancel in pairs, and lay the small ones bare.
        partners = (large + pick(rng, (1, 1, 2, int(rng.integers(1, live))))) % live
        free = ~np.isin(partners, large)
        operands[0][..., partners[free]] = -operands[0][..., large[free]]
        operands[1][..., partners[free]] = operands[1][..., large[free]]
    return operands


def edge_starts(rng: Random, sums: Array, form: Format, top: int, widest_gap: int) -> Array:
    """A c in float64 for these sums: zero, their opposite, or a value far above or below them."""
    kind = pick(rng, ("zero", "opposite", "far", "far"))
    if kind == "zero":
        return np.zeros(sums.shape)
    exponents = top + rng.integers(-widest_gap, widest_gap // 2, sums.shape, endpoint=True)
    sizes = significands(rng, sums.shape, form, int(rng.integers(3))) * (rng.integers(2, size=sums.shape) * 2 - 1)
    far = np.ldexp(sizes, exponents.clip(form.lowest_exponent - form.fraction_bits, form.highest_exponent))
    return np.where(rng.random(sums.shape) < 0.7, -sums, far) if kind == "opposite" else far
