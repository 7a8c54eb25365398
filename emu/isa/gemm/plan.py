"""Which compiled routines compute a product."""

import functools
import math
from typing import NamedTuple

from emu.dtypes.formats import Format, format_of
from emu.host.routine import compile_routine
from emu.isa.gemm import packing, transposing
from emu.isa.gemm.tile import DEPTH, Shape, host_geometry
from emu.isa.selection import Product
from emu.isa.traits import Packing, Tiling

# Units that differ only in these share a tile.
_ANONYMOUS = {"instruction": "", "a": (), "b": (), "evidence": "assumed", "mixed_evidence": None, "source": ""}
_F32_NAN = 2**31 - 1


class Routines(NamedTuple):
    """What the compiled loop over a region needs: five addresses, then sizes."""

    pack_a: int
    pack_b: int
    transpose_a: int
    transpose_b: int
    tile: int
    rows: int  # Of a tile.
    columns: int
    is_paired: int  # See `Geometry`.
    depth: int  # The most of K that one call may cover.
    block_length: int  # A call covers a multiple of this.
    a_size: int  # Of an operand as it is stored, in bytes.
    b_size: int
    value_size: int  # Of a packed operand.
    sum_size: int
    nan: int  # The code that a NaN of float32 sums is given, and 0 if the sums are integers.
    scale_length: int  # How much of K one scale covers, and 1 for a unit without scales.


class Plan(NamedTuple):
    routines: Routines
    is_complete: bool  # Whether a NaN from a tile is the true result.


@functools.lru_cache(maxsize=4096)
def tiling_of(product: Product) -> Tiling | None:
    """That of whole products. None if no tile fits the unit's parameters."""
    tiling = product.unit.tiling(product.a, product.b)
    return tiling and (tiling.quicker or tiling)


def carrier_of(product: Product) -> Format:
    """The type that holds the accumulator's values."""
    return format_of(product.unit.accumulate.native)


@functools.lru_cache(maxsize=4096)
def plan(product: Product, shape: Shape = "square", *, is_wide: bool = False) -> Plan:
    """For a product that has a tiling."""
    unit, tiling, carrier = product.unit, tiling_of(product), carrier_of(product)
    assert tiling
    nan = _F32_NAN if carrier.is_float else 0
    if is_wide:
        assert tiling.wide and unit.nan_code
        tiling, nan = Tiling(tiling.wide, Packing("wide", "f64")), unit.nan_code
    style, geometry = packing.style_of(unit, tiling), host_geometry(tiling.packing, shape)
    a_size, b_size, step = product.a.dtype.itemsize, product.b.dtype.itemsize, math.lcm(unit.step, tiling.step)
    routines = Routines(
        pack_a=_routine(packing.build, product.a, style, not geometry.is_paired),
        pack_b=_routine(packing.build, product.b, style, False),
        transpose_a=_routine(transposing.build, a_size),
        transpose_b=_routine(transposing.build, b_size),
        tile=_routine(tiling.build, unit.model_copy(update=_ANONYMOUS), geometry),
        rows=geometry.rows,
        columns=geometry.columns,
        is_paired=int(geometry.is_paired),
        depth=DEPTH - DEPTH % step,
        block_length=step,
        a_size=a_size,
        b_size=b_size,
        value_size=format_of(tiling.packing.type).dtype.itemsize,
        sum_size=carrier.dtype.itemsize,
        nan=nan,
        scale_length=unit.scale_length or 1,
    )
    return Plan(routines, tiling.packing.kind in ("exact", "wide"))


_routine = functools.cache(compile_routine)
