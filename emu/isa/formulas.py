"""Formulas, and the steps that many of them share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from emu.dtypes.formats import Format
from emu.host.values import V, absolute
from emu.host.values import Value as Value

Formula = Callable[..., Value]  # A module-level function of values, which a machine applies to each element.

# For a costly formula of one float32, a quick one in float64 that lies within ESTIMATE_ERROR of it, or is NaN. Where
# all that near to the estimate rounds to one float32, a machine may skip the formula itself.
ESTIMATES: dict[Formula, Formula] = {}
ESTIMATE_ERROR = 2.0**-35  # Relative.


@functools.cache
def specialise(formula: Formula, *settings: Format | Formula | str | bool) -> Formula:
    """The formula with its first parameters fixed. It is compiled for each choice, so numbers should be operands."""
    bound: Any = functools.partial(formula, *settings)
    names = [f"{item.__module__}.{item.__qualname__}" if callable(item) else str(item) for item in settings]
    bound.__module__, bound.__name__ = formula.__module__, formula.__name__
    bound.__qualname__ = f"{formula.__qualname__}({', '.join(names)})"
    return bound  # type: ignore[no-any-return]


def plus(a: V, b: V) -> V:
    return a + b


def times(a: V, b: V) -> V:
    return a * b


def two_sum(a: V, b: V) -> tuple[V, V]:
    """The rounded sum, and exactly what it lacks."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def plus_to_odd(a: V, b: V) -> V:
    """The sum if the type holds it, and otherwise that neighbour whose last bit is set."""
    total, lost = two_sum(a, b)
    code = signed_bits(total)
    toward_zero = code + ((code ^ signed_bits(lost)) >> (code.width - 1))
    return (absolute(lost) > 0).select((toward_zero | 1).view(total.type), total)


def two_product(a: V, b: V | float) -> tuple[V, V]:
    product = a * b
    return product, a.fma(b, -product)


def polynomial(x: V, coefficients: Sequence[float]) -> V:
    """By Horner's rule with fused steps. The constant term is first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fma(x, coefficient)
    return total


def signed_bits(x: V) -> V:
    return x.view(f"i{x.width}")


def with_sign_of(source: V, magnitude: V) -> V:
    return (signed_bits(source) < 0).select(-magnitude, magnitude)


def power_of_two(exponent: V) -> V:
    """Of i32 or i64 exponents that a normal float of that width has."""
    bias, fraction_bits = (127, 23) if exponent.width == 32 else (1023, 52)
    return ((exponent + bias) << fraction_bits).view(f"f{exponent.width}")


def nearest_whole(x: V) -> tuple[V, V]:
    """As a float and as an integer, for x far below the type's precision. Adding a large number does the rounding."""
    shifter = x.like(1.5 * 2.0 ** (23 if x.width == 32 else 52))
    shifted = x + shifter
    return shifted - shifter, signed_bits(shifted) - signed_bits(shifter)
