"""Each op's range and error, and where an overflow or a NaN begins."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from emu.backends.model import ideal_step
from emu.check.pair import as_float64
from emu.dtypes.formats import NEAREST, Array, CastMode, Format, format_of
from emu.errors import EmuError
from emu.isa.formulas import Formula
from emu.isa.ideal import IdealMachine
from emu.isa.target import Target
from emu.isa.tuned import TunedMachine
from emu.kernels.evaluate import require_memory
from emu.kernels.graph import Kernel, Node, flattened, walk
from emu.kernels.types import type_of


class Step(NamedTuple):
    name: str
    op: str
    type: str
    least: float
    greatest: float
    error: float  # The greatest, as a share of the greatest true magnitude. It includes that of the ops before.
    event: str | None
    clipped: float  # The share of the elements that a cast in it clamped to the end of a range.


def _has_infinity(*arrays: Array) -> bool:
    return any(format_of(x.dtype).infinity_code and np.isinf(x).any() for x in arrays)


def _has_nan(*arrays: Array) -> bool:
    return any((form := format_of(x.dtype)).is_float and form.is_nan(x).any() for x in arrays)


def _clipped_share(x: Array, form: Format) -> float:
    """Of the elements that are further beyond the format's range than rounding alone would move them."""
    if form.kind == "bool" or not form.has_zero or not x.size:
        return 0.0
    values = as_float64(x)
    return (
        np.count_nonzero((values > form.largest + form.top_half_step) | (values < form.least - form.top_half_step))
        / x.size
    )


class _WatchfulMachine(TunedMachine):
    """It sees an overflow that an op's result hides, as a norm's zeros do."""

    overflowed = False
    clipped = 0.0

    def _watched(self, result: Array, *operands: Array) -> Array:
        self.overflowed |= _has_infinity(result) and not _has_infinity(*operands)
        return result

    def cast(self, x: Array, form: Format, mode: CastMode = NEAREST) -> Array:
        if mode.saturate or form.kind == "int" or form.specials == "none":
            self.clipped = max(self.clipped, _clipped_share(x, form))
        return self._watched(super().cast(x, form, mode), x)

    def apply(self, formula: Formula, form: Format, *operands: Array, reuse: bool = False) -> Array:
        return self._watched(super().apply(formula, form, *operands), *operands)

    def fold(self, formula: Formula, start: Array, *operands: Array, keep_every_step: bool = False) -> Array:
        return self._watched(super().fold(formula, start, *operands, keep_every_step=keep_every_step), start, *operands)

    def fold_lanes(self, formula: Formula, combine: Formula, start: Array, *operands: Array) -> Array:
        return self._watched(super().fold_lanes(formula, combine, start, *operands), start, *operands)


class _Traced(NamedTuple):
    """A value as the target computes it, and as the mathematics has it."""

    actual: Array
    true: Array


def trace_ops(kernel: Kernel, inputs: Mapping[str, Array], target: Target) -> list[Step]:
    machine, ideal = _WatchfulMachine(target), IdealMachine(target)
    steps: list[Step] = []

    def step(node: Node, traced: dict[str, Any]) -> list[_Traced]:
        args = node.op.map_tensors(traced, lambda value: value.actual)
        operands = flattened(node.op.with_numbers(args))
        machine.overflowed, machine.clipped = False, 0.0
        results = node.op.evaluate(machine, args, node.options)
        try:
            truths = ideal_step(ideal, node, node.op.map_tensors(traced, lambda value: value.true))
        except EmuError:  # It reads bits, which the mathematics does not have.
            truths = results
        for name, x, truth in zip(node.names, results, truths, strict=True):
            measures = _measures(as_float64(x), as_float64(truth))
            event = _event(x, operands, machine.overflowed)
            steps.append(Step(name, node.op.name, str(type_of(x)), *measures, event, machine.clipped))
        return list(map(_Traced, results, truths))

    require_memory(kernel, inputs)
    given = {name: _Traced(x, x) for name, x in {**kernel.constants, **inputs}.items()}
    with np.errstate(all="ignore"):
        walk(kernel.nodes, given, step, keep=())
    return steps


def _event(result: Array, operands: list[Array], overflowed_inside: bool) -> str | None:
    """What first arises in the op that gave this result."""
    if not _has_infinity(*operands):
        if _has_infinity(result):
            return "overflow"
        if overflowed_inside:
            return "overflow inside"
    return "NaN" if _has_nan(result) and not _has_nan(*operands) else None


def _measures(values: Array, truth: Array) -> tuple[float, float, float]:
    numbers = values[~np.isnan(values)]
    least, greatest = (float(numbers.min()), float(numbers.max())) if numbers.size else (math.nan, math.nan)
    if values.shape != truth.shape:
        return least, greatest, math.inf
    errors = np.where((values == truth) | (np.isnan(values) & np.isnan(truth)), 0, abs(values - truth))
    scale = float(abs(truth[np.isfinite(truth)]).max(initial=0)) or 1
    return least, greatest, float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0)) / scale


def findings(steps: list[Step]) -> list[str]:
    lines = []
    for word, label in (("overflow", "overflow or infinity"), ("NaN", "NaN")):
        first = next((step for step in steps if word in (step.event or "")), None)
        place = first and f"{'inside' if first.event == 'overflow inside' else 'at'} {first.name!r} ({first.op})"
        lines.append(f"the first {label} arises {place}" if first else f"no {label} arises")
    if clipping := [step for step in steps if step.clipped]:
        most = max(clipping, key=lambda step: step.clipped)
        lines.append(
            f"{len(clipping):,} value(s) are clipped; {most.name!r} ({most.op}) most, in {most.clipped:.2%} of it"
        )
    else:
        lines.append("nothing is clipped")
    if steps:
        worst = max(steps, key=lambda step: step.error)
        lines.append(
            f"the greatest error of {len(steps):,} values is {worst.error:.4g}, at {worst.name!r} ({worst.op})"
        )
    return lines
