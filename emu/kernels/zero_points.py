"""Integer products with zero points, as ops: the unit multiplies the stored values, and int32 corrects the sum."""

from typing import Any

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


def integer_matmul(a: Any, b: Any, a_zero: Any, b_zero: Any) -> Any:
    """For matrices. The zero points broadcast against the result."""

    def depth() -> Any:
        return ops.sum(ops.equal(column := ops.cast(ops.slice(b, 0, 1, axis=-1), "int8"), column), -2, keepdims=True)

    return corrected(
        ops.matmul(a, b),
        lambda: ops.sum(a, -1, keepdims=True),
        lambda: ops.sum(b, -2, keepdims=True),
        depth,
        a_zero,
        b_zero,
    )
