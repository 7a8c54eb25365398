"""Family W3 (RDNA3): two products at a time, of which one that opposes c is added as a ones' complement."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from emu.dtypes.formats import BF16, F16, F32, Format
from emu.host.jitable import jitable
from emu.host.lanes import Lanes
from emu.host.routine import Routine
from emu.isa.families.shared.floats import FloatUnit
from emu.isa.families.shared.nans import NEGATIVE_NAN, rdna_special
from emu.isa.formulas import power_of_two
from emu.isa.gemm.aligned import EVERY_TERM_COUNTS, AlignedTile
from emu.isa.gemm.blocks import Accumulator, Block, flushed, leading_exponent, two_to
from emu.isa.gemm.packing import FLAG_BITS
from emu.isa.gemm.tile import exponent_of
from emu.isa.traits import ErrorRate, GeneralStep, Geometry, Packing, Parameters, Reading, Tiling
from emu.isa.units import AlignmentBits

C_GUARD_BITS = 2  # c keeps this many more bits than a product.
_TOP_OF_ZEROS = -127 - C_GUARD_BITS
_LOWEST_TOP = -100  # Of a tile. Below it, a result could be subnormal.


class Complementing(FloatUnit):
    letter = "W3"
    operand_types = (F16, BF16)
    accumulator_types = (F32,)
    block_multiple = 1
    reading = Reading(flushes_as_float32=True)
    zero_block_changes_c = False
    probe_order = 8
    nan_code = None

    block_length: Literal[2]
    alignment_bits: AlignmentBits

    def tiling(self, a: Format, b: Format) -> Tiling | None:
        return Tiling(_tile, Packing("aligned", window=EVERY_TERM_COUNTS)) if self.alignment_bits <= 26 else None

    def general_step(self) -> GeneralStep:
        return GeneralStep(_step, (self.alignment_bits,))

    def error_rate(self) -> ErrorRate:
        cut = 2.0**-self.alignment_bits
        # A product is cut, and may lose one more unit. A flush costs as much as a rounding 26 binades higher.
        return ErrorRate(2 * cut, 2 * cut + F32.unit_roundoff, F32.lowest_exponent + 26)

    @classmethod
    def guesses(cls, operand: Format, accumulate: Format) -> Iterator[Parameters]:
        return ({"block_length": 2, "alignment_bits": bits} for bits in range(32, 12, -1))

    @classmethod
    def with_block_length(cls, guess: Parameters, length: int) -> Parameters | None:
        return guess if length == 2 else None


@jitable
def _step(block: Block, c: float, accumulator: Accumulator, parameters: Any) -> float:
    special = rdna_special(block, (0, 1), 1, c, NEGATIVE_NAN)
    if special != 0:
        return special
    if leading_exponent(c) < accumulator.lowest_exponent:
        c *= 0.0
    if c == 0 and block.products[0] == 0 and block.products[1] == 0:
        return 0.0
    last_place = max(block.exponents[0], block.exponents[1], leading_exponent(c) - C_GUARD_BITS) - parameters[0]
    sign = math.copysign(1.0, c)
    scale = sign * two_to(-last_place)
    total: float = np.trunc(c * scale)
    for k in range(2):
        term = block.products[k] * scale
        total += np.trunc(term) - (math.copysign(1.0, term) < 0)
    return flushed(total * sign * two_to(last_place), accumulator) + 0.0


def _tile(routine: Routine, unit: Complementing, geometry: Geometry) -> None:
    tile = AlignedTile(routine, unit, geometry)

    def block(k: Lanes, sums: list[Lanes]) -> list[Lanes]:
        greatest = tile.greatest_exponents(k, range(1), (0, 1), _TOP_OF_ZEROS << FLAG_BITS)
        of_c = [(exponent_of(c) - C_GUARD_BITS) << FLAG_BITS for c in sums]
        tops = tile.unpacked([top.at_least(own) for top, own in zip(greatest, of_c, strict=True)])
        results = []
        for flags, top, c, *products in zip(
            tile.flags, tops, sums, tile.products(k), tile.products(k + 1), strict=True
        ):
            flags.set(flags.get() | ((top < _LOWEST_TOP) & (top > _TOP_OF_ZEROS)).to("i32"))
            last_place = (top - tile.bits).at_least(-127)  # Its power is then 0, as a block of zeros must give.
            sign = c.view("i32") & -(2**31)
            scale, step = ((power_of_two(x).view("i32") | sign).view("f32") for x in (-last_place, last_place))
            total = (c * scale).to("i32")
            for term in (product * scale for product in products):
                total = total + term.to("i32") + (term.view("i32") >> 31)
            results.append(total.to("f32") * step + 0.0)
        return results

    tile.emit(block)
