"""How far an output is from the reference's, and how much of that is chance. A row lies along the last axis."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from emu.check.pair import as_float64
from emu.dtypes.formats import Array

_ELEMENTS_AT_ONCE = 1 << 17
_PERCENTILES = (5, 50, 95)


def _comparable(values: Array, truth: Array) -> tuple[Array, Array]:
    """Where both have the same infinity or a NaN, as masked logits do, both get zero."""
    if np.isfinite(truth).all():
        return values, truth
    agree = ~np.isfinite(truth) & ((values == truth) | (np.isnan(values) & np.isnan(truth)))
    return np.where(agree, 0, values), np.where(agree, 0, truth)


def _row_sums(values: Array, truth: Array) -> Array:
    """For each row: the squared error, the truth's and the values' squares, their product, and 1 if top-1 agrees."""
    has_same_top = values.argmax(-1) == truth.argmax(-1)
    values, truth = _comparable(values, truth)
    error = values - truth
    pairs = (error, error), (truth, truth), (values, values), (values, truth)
    return np.stack([*(np.einsum("ij,ij->i", a, b) for a, b in pairs), has_same_top])


def ratio_of_norms(squared_error: Any, squared_truth: Any) -> Any:
    """No error is 0, even where the truth is 0. An error that is not a number is infinite."""
    with np.errstate(all="ignore"):
        ratio = np.sqrt(np.divide(np.maximum(squared_error, 0), squared_truth))
    return np.where(squared_error == 0, 0.0, np.where(np.isnan(ratio), np.inf, ratio))


def squared_distance(values: Array, truth: Array) -> float:
    with np.errstate(all="ignore"):
        error = np.subtract(*_comparable(values, truth)).reshape(-1)
        return float(np.einsum("i,i", error, error))


def squared_norm(truth: Array) -> float:
    flat = _comparable(truth, truth)[0].reshape(-1)
    return float(np.einsum("i,i", flat, flat))


def relative_error(values: Array, truth: Array) -> float:
    """The L2 norm of the difference over the truth's, for float64 arrays."""
    if values.shape != truth.shape:
        return math.inf
    return float(ratio_of_norms(squared_distance(values, truth), squared_norm(truth)))


def _relative_error(sums: Array) -> Any:
    return ratio_of_norms(sums[0], sums[1])


def _cosine(sums: Array) -> Any:
    return np.where(sums[0] == 0, 1.0, sums[3] / (np.sqrt(sums[1]) * np.sqrt(sums[2])))


def _spread(statistic: Callable[[Array], Any], sums: Array) -> dict[str, float | None]:
    """The jackknife's standard error, from leaving out each row in turn, and percentiles of the rows' own figures."""
    count = sums.shape[1]
    without_each = statistic(sums.sum(1, keepdims=True) - sums)
    standard_error = float(math.sqrt(count - 1) * without_each.std())
    percentiles = np.percentile(statistic(sums), _PERCENTILES, method="nearest")
    return {
        "standard_error": standard_error if count > 1 and math.isfinite(standard_error) else None,
        **{f"p{share}": float(value) for share, value in zip(_PERCENTILES, percentiles, strict=True)},
    }


def measure_output(actual: Array, truth: Array) -> dict[str, Any]:
    """The figures of one output, which has the truth's shape and at least one element."""
    width = truth.shape[-1] if truth.ndim else 1
    rows, true_rows = actual.reshape(-1, width), truth.reshape(-1, width)
    step = max(_ELEMENTS_AT_ONCE // width, 1)
    with np.errstate(all="ignore"):
        parts = [np.s_[first : first + step] for first in range(0, len(rows), step)]
        sums = np.concatenate([_row_sums(as_float64(rows[part]), as_float64(true_rows[part])) for part in parts], 1)
        totals, count = sums.sum(1), len(rows)
        share = float(totals[4]) / count
        figures = {
            "rows": count,
            "relative_error": float(_relative_error(totals)),
            "relative_error_spread": _spread(_relative_error, sums),
            "cosine": float(_cosine(totals)),
            "cosine_spread": _spread(_cosine, sums),
            "top1_agreement": share if width > 1 else None,
            "top1_agreement_spread": {"standard_error": _standard_error_of_share(share, count) if width > 1 else None},
        }
    if truth.size == 1:
        figures |= {"value": float(as_float64(actual).item()), "reference_value": float(as_float64(truth).item())}
    return figures


def _standard_error_of_share(share: float, count: int) -> float | None:
    """With two agreeing and two differing rows added, as Agresti and Coull do, so that 100% of a few is not certain."""
    adjusted = (share * count + 2) / (count + 4)
    return math.sqrt(adjusted * (1 - adjusted) / (count + 4)) if count > 1 else None
