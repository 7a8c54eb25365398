"""Which compiled routines compute a product."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from emu.dtypes.formats import F16, INT32, Format, format_of
from emu.host.routine import Routine, compile_routine
from emu.isa.gemm import aligned, packing, plain
from emu.isa.gemm.packing import Style
from emu.isa.gemm.tile import DEPTH, columns
from emu.isa.selection import Product
from emu.isa.units import IEEE_CHAINS, Unit

TileBuilder = Callable[[Routine, Unit], None]


class Routines(NamedTuple):
    """What the compiled driver needs: three addresses, then sizes."""

    pack_a: int
    pack_b: int
    tile: int
    columns: int
    depth: int
    block_length: int
    value_size: int
    sum_size: int
    has_nan: int


class Plan(NamedTuple):
    carrier: Format  # The type that holds the accumulator's values.
    routines: Routines | None  # None if no tile fits the unit's parameters.
    tiles_are_complete: bool  # Whether a NaN from a tile is the true result.


@functools.lru_cache(maxsize=4096)
def plan(product: Product) -> Plan:
    unit = product.unit
    carrier = format_of(unit.accumulate.native)
    if not (choice := _choose(product)):
        return Plan(carrier, None, False)
    builder, style = choice
    # Units that differ only in name or operand types share a tile.
    anonymous = unit.model_copy(update={"instruction": "", "a": (), "b": (), "source": ""} | _NO_EVIDENCE)
    routines = Routines(
        _routine(packing.build, product.a, style, True),
        _routine(packing.build, product.b, style, False),
        _routine(builder, anonymous),
        columns(),
        DEPTH - DEPTH % unit.step,
        unit.step,
        int(style.type[1:]) // 8,
        carrier.dtype.itemsize,
        int(carrier.is_float),
    )
    return Plan(carrier, routines, style.kind == "exact")


_NO_EVIDENCE = {"evidence": "assumed", "mixed_evidence": None}
_routine = functools.cache(compile_routine)


def _choose(product: Product) -> tuple[TileBuilder, Style] | None:
    unit = product.unit
    if unit.accumulate == INT32 and max(product.a.bits, product.b.bits) <= 8:
        return plain.small_integers, Style("exact")
    if unit.family in IEEE_CHAINS:
        return (plain.ieee_chain, Style("exact", unit.accumulate.native)) if unit.accumulate.bits >= 32 else None
    if unit.family == "E":
        return plain.exact_block, Style("ranged")
    if unit.family == "P":
        return plain.pairwise, Style("flushed")
    if not aligned.has_tile(unit):
        return None
    lowest_exponent = F16.lowest_exponent if unit.family == "H" else None
    is_grouped = unit.family == "G"
    window = (unit.alignment_bits or 0) + (
        12 if is_grouped else 2
    )  # A term is below 2^12, or 2^2, times its exponent's.
    return aligned.build, Style("aligned", "f32", lowest_exponent, window, unit.scale, is_grouped)
