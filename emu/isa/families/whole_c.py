"""Family C (Gaudi 2): the products are cut far below the greatest, added to the whole of c, and rounded once."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import pydantic

from emu.dtypes.formats import BF16, F32, Format
from emu.host.jitable import jitable
from emu.host.routine import Routine
from emu.isa.families.shared.floats import FloatUnit
from emu.isa.formulas import plus_to_odd, power_of_two
from emu.isa.gemm.blocks import Accumulator, Block, leading_exponent, nearest, sum_to_odd, two_to, without_subnormals
from emu.isa.gemm.tile import RangedTile, exponent_of
from emu.isa.traits import ErrorRate, GeneralStep, Geometry, Packing, Parameters, Reading, Tiling

# Within these, float64 holds the sum of a block's cut products.
_MOST_BITS, _LONGEST_BLOCK = 47, 32
_BELOW_EVERY_PRODUCT = -400


class WholeC(FloatUnit):
    letter = "C"
    operand_types = (BF16,)
    accumulator_types = (F32,)
    block_multiple = 1
    reading = Reading(flushes_as_float32=True)
    zero_block_changes_c = True  # A sum that was flushed to -0 becomes +0.
    probe_order = 12

    block_length: Annotated[pydantic.StrictInt, pydantic.Field(ge=1, le=_LONGEST_BLOCK)]
    alignment_bits: Annotated[pydantic.StrictInt, pydantic.Field(ge=1, le=_MOST_BITS)]

    def tiling(self, a: Format, b: Format) -> Tiling:
        return Tiling(_tile, Packing("ranged"))

    def general_step(self) -> GeneralStep:
        return GeneralStep(_step, (self.alignment_bits,))

    def error_rate(self) -> ErrorRate:
        # A flush costs as much as a rounding 26 binades higher.
        return ErrorRate(2.0**-self.alignment_bits, F32.unit_roundoff, F32.lowest_exponent + 26)

    @classmethod
    def guesses(cls, operand: Format, accumulate: Format) -> Iterator[Parameters]:
        for length in (2, 4, 8, 16, 32):
            yield from ({"block_length": length, "alignment_bits": bits} for bits in range(_MOST_BITS, 20, -1))

    @classmethod
    def with_block_length(cls, guess: Parameters, length: int) -> Parameters | None:
        return guess | {"block_length": length} if length <= _LONGEST_BLOCK else None


@jitable
def _step(block: Block, c: float, accumulator: Accumulator, parameters: Any) -> float:
    top, total = _BELOW_EVERY_PRODUCT, 0.0
    for k in range(block.length):
        top = max(top, leading_exponent(block.products[k]))
    last_place = min(top, 400) - parameters[0]  # An infinity's exponent would be out of range.
    for k in range(block.length):
        total += np.trunc(block.products[k] * two_to(-last_place))
    total = sum_to_odd(total * two_to(last_place), without_subnormals(c, accumulator))
    return without_subnormals(nearest(total, accumulator), accumulator)


def _tile(routine: Routine, unit: WholeC, geometry: Geometry) -> None:
    tile = RangedTile(routine, geometry)
    with tile.blocks(unit.block_length) as k:
        greatest, totals = tile.variables(0, "i32"), tile.variables(0, "f64")
        with routine.loop(unit.block_length) as offset:
            for top, product in zip(greatest, tile.products(k + offset), strict=True):
                top.set(top.get().at_least(abs(product).view("i32")))
        # No product in the tiles' range has a bit below 2^-126, so a finer cut would change nothing.
        last_places = [(exponent_of(top.get()) - unit.alignment_bits).at_least(-126) for top in greatest]
        scales = [power_of_two(-last_place) for last_place in last_places]
        with routine.loop(unit.block_length) as offset:
            for total, product, scale in zip(totals, tile.products(k + offset), scales, strict=True):
                total.set(total.get() + (product * scale).trunc().to("f64"))
        for c, total, last_place in zip(tile.sums, totals, last_places, strict=True):
            products = total.get() * power_of_two(last_place).to("f64")
            c.set(plus_to_odd(products, c.get().to("f64")).to("f32"))
    tile.store()
