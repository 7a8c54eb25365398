"""How compiled loops see a product's arrays, and how its outputs are shared out as tasks."""

import math
from typing import NamedTuple

import numpy as np

from emu.dtypes.formats import Array
from emu.host.copying import address_of, address_table
from emu.host.jitable import jitable
from emu.isa.units import Scales

# The rows of the two tables.
A, B, C, RESULT, A_SCALES, B_SCALES = range(6)

_POSITIVE_ZERO = np.zeros(1, np.int64)
_ZERO_ADDRESS = address_of(_POSITIVE_ZERO)


class Region(NamedTuple):
    first_matrix: int
    last_matrix: int  # Every `last` is exclusive.
    first_row: int
    last_row: int
    first_column: int
    last_column: int

    @property
    def outputs(self) -> int:
        return math.prod(last - first for first, last in zip(self[::2], self[1::2], strict=True))


def describe(a: Array, b: Array, c: Array | None, result: Array, scales: Scales | None) -> tuple[Array, Array]:
    """The address of each matrix of each array, and each array's row and column strides. An absent one is +0."""
    arrays = (a, b, c, result, *(scales or (None, None)))
    if a.ndim == 2:
        table = np.array(
            [(_ZERO_ADDRESS, 0, 0) if x is None else (address_of(x), *x.strides) for x in arrays], np.int64
        )
        return table[:, :1].copy(), table[:, 1:].copy()
    strides = [(0,) * a.ndim if x is None else x.strides for x in arrays]
    batch = list(zip(a.shape[:-2], *strides, strict=False))
    addresses = address_table([_POSITIVE_ZERO if x is None else x for x in arrays], batch)
    return addresses, np.array([own[-2:] for own in strides], np.int64)


@jitable
def corner(addresses: Array, strides: Array, array: int, matrix: int, region: Region) -> int:
    """The address of the first element that a region needs of one matrix of one array."""
    place: int = addresses[array, matrix]
    if array not in (B, B_SCALES):
        place += region.first_row * strides[array, 0]
    if array not in (A, A_SCALES):
        place += region.first_column * strides[array, 1]
    return place


def divide(whole: Region, depth: int, rows: int, columns: int, products: int) -> list[Region]:
    """Regions of at most these sizes. Small matrices are grouped, up to about this number of products."""
    per_matrix = max(whole.last_row - whole.first_row, 4) * max(whole.last_column - whole.first_column, 32) * depth
    matrices = math.ceil(products / per_matrix)
    return [
        Region(
            matrix,
            min(matrix + matrices, whole.last_matrix),
            row,
            min(row + rows, whole.last_row),
            column,
            min(column + columns, whole.last_column),
        )
        for matrix in range(whole.first_matrix, whole.last_matrix, matrices)
        for column in range(whole.first_column, whole.last_column, columns)
        for row in range(whole.first_row, whole.last_row, rows)
    ]
