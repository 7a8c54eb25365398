"""sin and cos of any float, as formulas of IEEE operations in float64."""

import functools
import math

from emu.isa.formulas import Value, polynomial, signed_bits, two_product, two_sum

_HALF_PI = (float.fromhex("0x1.921fb54442d18p+0"), float.fromhex("0x1.1a62633145c07p-54"))
_SIN_TAIL = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 9)]
_COS_TAIL = [(-1) ** k / math.factorial(2 * k) for k in range(2, 10)]
_PIECE_BITS, _PIECES_USED, _PIECES = 50, 5, 24


@functools.cache
def _two_over_pi() -> list[float]:
    """Its binary digits in pieces, each as a fraction. Pi is 16 atan(1/5) - 4 atan(1/239)."""
    one = 1 << (_PIECE_BITS * _PIECES + 64)

    def arctangent(inverse: int) -> int:
        return sum((-1 if k % 4 == 3 else 1) * (one // inverse**k // k) for k in range(1, 600, 2))

    digits = (2 * one << _PIECE_BITS * _PIECES) // (16 * arctangent(5) - 4 * arctangent(239))
    return [(digits >> _PIECE_BITS * place) % (1 << _PIECE_BITS) / (1 << _PIECE_BITS) for place in range(_PIECES)][::-1]


def _quarter_turns(x: Value, highest_exponent: int) -> tuple[Value, Value, Value]:
    """x 2/pi for x from 0: the nearest whole number less some multiple of 4, and the rest as a sum of two.

    For a large x, the leading digits of 2/pi only add multiples of 4, so they are skipped.
    """
    scale, pieces = x.like(1), [x.like(piece) for piece in _two_over_pi()[:_PIECES_USED]]
    for skipped in range(1, (highest_exponent - 54) // _PIECE_BITS + 1):
        is_large = x >= 2.0 ** (54 + _PIECE_BITS * skipped)
        scale = is_large.select(2.0 ** (-_PIECE_BITS * skipped), scale)
        pieces = [is_large.select(new, old) for new, old in zip(_two_over_pi()[skipped:], pieces, strict=False)]
    turns = high = low = x.like(0)
    for place, piece in enumerate(pieces):
        for term in two_product(x * scale, piece * 2.0 ** (-_PIECE_BITS * place)):
            high, lost = two_sum(high, term - (term * 0.25 + 0.5).floor() * 4)
            whole = (high + 0.5).floor()
            turns = turns + whole
            high, low = two_sum(high - whole, low + lost)
    return turns, high, low


def _sine(x: Value, extra_turns: int) -> Value:
    """sin(|x| + extra_turns pi/2)"""
    size = abs(x.to("f64"))
    is_finite, is_small = size < math.inf, size < 0.78
    turns, high, low = _quarter_turns(is_finite.select(size, 0), 127 if x.width == 32 else 1023)
    r, r_low = two_product(high, _HALF_PI[0])
    r, r_low = is_small.select(size, r), is_small.select(0, low.fma(_HALF_PI[0], high.fma(_HALF_PI[1], r_low)))
    square = r * r
    sine = r + polynomial(square, _SIN_TAIL).fma(square * r, r_low * square.fma(-0.5, 1))
    cosine = square.fma(-0.5, polynomial(square, _COS_TAIL).fma(square * square, -r * r_low)) + 1
    quadrant = (turns + extra_turns).to("i32")
    result = (quadrant & 1).equals(0).select(sine, cosine)
    return is_finite.select((quadrant & 2).equals(0).select(result, -result), math.nan)


def sin(x: Value) -> Value:
    result = _sine(x, 0)
    return (signed_bits(x) < 0).select(-result, result)


def cos(x: Value) -> Value:
    return _sine(x, 1)
