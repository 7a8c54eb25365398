"""Integer products with zero points, as ops: the unit multiplies the stored values, and int32 corrects the sum."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from emu.kernels.registry import ops


def corrected(total: Any, row_sums: Any, column_sums: Any, depth: Any, a_zero: Any, b_zero: Any) -> Any:
    """sum((a - a_zero) * (b - b_zero)). The sums and K come from functions, which are called only if needed."""
    if a_zero is not None:
        a_zero = ops.cast(a_zero, "int32")
        total = total - a_zero * column_sums()
    if b_zero is not None:
        rows = row_sums() if a_zero is None else row_sums() - a_zero * depth()
        total = total - rows * ops.cast(b_zero, "int32")
    return total


def integer_matmul(a: Any, b: Any, a_zero: Any, b_zero: Any, matmul: Any = None) -> Any:
    """For matrices. The zero points broadcast against the result."""

    def depth() -> Any:
        return ops.sum(ops.equal(column := ops.cast(ops.slice(b, 0, 1, axis=-1), "int8"), column), -2, keepdims=True)

    return corrected(
        (matmul or ops.matmul)(a, b),
        lambda: ops.sum(a, -1, keepdims=True),
        lambda: ops.sum(b, -2, keepdims=True),
        depth,
        a_zero,
        b_zero,
    )


def integer_conv(x: Any, w: Any, x_zero: Any, w_zero: Any, conv: Any, pads: Sequence[int] | None) -> Any:
    """`conv` convolves with no padding. Ours is made of x's zero point. w has a zero point for each filter, or one."""
    rank, x_zero = w.ndim - 2, None if x_zero is None else ops.reshape(x_zero, [])
    for axis, (before, after) in enumerate(zip(pads[:rank], pads[rank:], strict=True) if pads else (), 2):
        if before or after:
            x = ops.pad(x, None if x_zero is None else ops.cast(x_zero, x.dtype), before=before, after=after, axis=axis)
    by_filter = [-1] + [1] * rank
    return corrected(
        conv(x, w),
        lambda: conv(x, ops.broadcast_to(np.ones((), w.dtype), w.shape)),
        lambda: ops.reshape(ops.sum(w, list(range(1, w.ndim))), by_filter),
        lambda: math.prod(w.shape[1:]),
        x_zero,
        None if w_zero is None else ops.reshape(w_zero, by_filter),
    )
