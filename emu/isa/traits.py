"""What a family of matrix unit says about itself, to the loops that run it and the checks that reason about it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from emu.dtypes.formats import Format

# With operands' exponents within this range, no product, sum or scale factor leaves float32's normal numbers.
OPERAND_RANGE = 48

Parameters = dict[str, Any]  # A unit's `family`, `block_length` and its family's own keys, as in a target file.


class Reading(NamedTuple):
    """How a unit reads its operands. The defaults are the plain way."""

    widens_to: Format | None = None  # Operands are first converted to this, so their subnormals become normal.
    flushes_subnormals: bool = False  # To +0.
    flushes_as_float32: bool = False  # A value below 2^-126 becomes a zero of its sign.
    aligns_by_scale_alone: bool = False  # A term's exponent is that of its scales, whatever its elements are.

    @property
    def may_flush(self) -> bool:
        return self.flushes_subnormals or self.flushes_as_float32

    def lowest_exponent(self, form: Format) -> int:
        """The least exponent that the unit gives an operand of this type, other than zero."""
        return (self.widens_to or form).lowest_exponent


class Packing(NamedTuple):
    """How operands are decoded for a tile.

    exact: every value, as it is. The tile's every result is then the true one, NaN included.
    ranged: a value beyond the tiles' range becomes NaN, which leaves its outputs to the general loop.
    aligned: values, and beside them the exponents by which they are aligned.
    wide: as aligned, but every value as it is, in float64. The tile's every result is the true one.
    """

    kind: Literal["exact", "ranged", "aligned", "wide"]
    type: str = "f32"  # Of the packed values.
    window: int = 0  # For aligned: how far below its block's greatest exponent a term's can lie, and the term count.
    reach: int = OPERAND_RANGE  # For aligned: how far from 0 an operand's exponent may lie.


class Geometry(NamedTuple):
    """The shape of a tile. It decides speed, and never a bit."""

    rows: int
    vectors: int  # Across the columns.
    lanes: int  # In each vector.
    pitch: int  # The elements between one packed row of a and the next. A packed row of b has `columns`.
    is_paired: bool = False  # There is one row, and a is packed as b is: each output has operands of its own.

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


class Tiling(NamedTuple):
    """A unit's SIMD loop."""

    build: Callable[[Any, Any, Geometry], None]  # build(routine, unit, geometry) emits it.
    packing: Packing
    wide: Callable[[Any, Any, Geometry], None] | None = None  # The same on `wide` operands, for what `build` gives up.
    quicker: "Tiling | None" = None  # It takes this one's place in whole products, whose tiles have pairs of vectors.
    step: int = 1  # It covers a multiple of this much of K, padded with zeros.


class GeneralStep(NamedTuple):
    """One block of one output, on any values. `gemm/blocks.py` has what it is written with."""

    function: Callable[..., Any]  # A jitable function(block, c, accumulator, parameters) that returns the next c.
    parameters: tuple[int, ...] = ()


class ErrorRate(NamedTuple):
    """The most that a unit can lose, as multiples of 2^E where all terms and partial sums are below 2^(E + 1)."""

    product: float  # For each product.
    block: float  # Besides, for each block.
    lowest_exponent: int  # Below this E, the errors no longer shrink.
    cuts_toward_zero: bool = False  # Then a product's error never has the product's sign.
