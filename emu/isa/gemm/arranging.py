"""Turning a product so that the tiles' vectors run along a long dimension: N, M or the batch.

No tile's result depends on which operand is a, and which is b.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emu.dtypes.formats import Array
from emu.host.routine import float_lanes
from emu.isa.gemm.tile import ROWS, Shape
from emu.isa.selection import Product
from emu.isa.units import Scales

_MOST_OUTPUTS_AS_DOTS = 16  # Of each matrix in a batch.


class Operands(NamedTuple):
    a: Array
    b: Array
    c: Array | None
    scales: Scales | None


class Arranged(NamedTuple):
    product: Product
    operands: Operands
    shape: Shape
    restored: Callable[[Array], Array]  # It turns the result back.


def arranged(product: Product, operands: Operands, is_large: bool) -> Arranged:
    """A small product stays as it is, so that it needs no other compiled code."""
    a, b, c, scales = operands
    rows, columns = a.shape[-2], b.shape[-1]
    if not is_large:
        return Arranged(product, operands, "square", np.asarray)
    if scales is None and rows * columns <= _MOST_OUTPUTS_AS_DOTS and math.prod(a.shape[:-2]) >= 4 * float_lanes():
        return _as_dots(product, a, b, c)
    if 4 * _padded(columns, rows) > 3 * _padded(rows, columns):
        return Arranged(product, operands, _shape_for(rows), np.asarray)
    turned = Operands(
        _turned(b), _turned(a), None if c is None else _turned(c), scales and Scales(*map(_turned, scales[::-1]))
    )
    swapped = Product(product.unit, product.b, product.a)
    return Arranged(swapped, turned, _shape_for(columns), lambda y: np.ascontiguousarray(_turned(y)))


def _padded(rows: int, columns: int) -> int:
    """About how many outputs the tiles compute."""
    width = 4 * float_lanes()
    return rows * -(columns // -width) * width


def _shape_for(rows: int) -> Shape:
    return "row" if rows < ROWS else "square"


def _turned(x: Array) -> Array:
    return x.swapaxes(-1, -2)


def _as_dots(product: Product, a: Array, b: Array, c: Array | None) -> Arranged:
    """One row of outputs, each with a column of a and a column of b of its own."""
    shape, depth = (*a.shape[:-1], b.shape[-1]), a.shape[-1]
    left, right = (
        np.broadcast_to(x, (*shape, depth)).reshape(-1, depth).T for x in (a[..., None, :], _turned(b)[..., None, :, :])
    )
    operands = Operands(left, right, None if c is None else c.reshape(1, -1), None)
    return Arranged(product, operands, "dots", lambda y: y.reshape(shape))
