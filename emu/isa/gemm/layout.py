"""How compiled loops see a product's arrays, and how its outputs are shared out as tasks."""

import math
from typing import NamedTuple

import numpy as np

from emu.dtypes.formats import Array
from emu.host.copying import address_table

# The rows of the two tables.
A, B, C, RESULT = range(4)

_POSITIVE_ZERO = np.zeros(1, np.int64)


class Region(NamedTuple):
    first_matrix: int
    last_matrix: int  # Every `last` is exclusive.
    first_row: int
    last_row: int
    first_column: int
    last_column: int


def describe(a: Array, b: Array, c: Array | None, result: Array) -> tuple[Array, Array]:
    """The address of each matrix of each array, and each array's row and column strides."""
    strides = [(0,) * a.ndim if x is None else x.strides for x in (a, b, c, result)]
    batch = list(zip(a.shape[:-2], *strides, strict=False))
    addresses = address_table((a, b, _POSITIVE_ZERO if c is None else c, result), batch)
    return addresses, np.array([own[-2:] for own in strides], np.int64)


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
