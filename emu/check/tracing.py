"""Each op's range and error, and where an overflow or a NaN begins."""

import functools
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
from emu.kernels.evaluate import last_uses, walk
from emu.kernels.graph import Kernel, Node
from emu.kernels.types import type_of


class Step(NamedTuple):
    name: str
    op: str
    type: str
    least: float
    greatest: float
    error: float  # The greatest, as a share of the greatest true magnitude. It includes that of the ops before.
    event: str | None


def _has_infinity(*arrays: Array) -> bool:
    return any(format_of(x.dtype).infinity_code and np.isinf(x).any() for x in arrays)


def _has_nan(*arrays: Array) -> bool:
    return any((form := format_of(x.dtype)).is_float and form.is_nan(x).any() for x in arrays)


class _WatchfulMachine(TunedMachine):
    """It sees an overflow that an op's result hides, as a norm's zeros do."""

    overflowed = False

    def _watched(self, result: Array, *operands: Array) -> Array:
        self.overflowed |= _has_infinity(result) and not _has_infinity(*operands)
        return result

    def cast(self, x: Array, form: Format, mode: CastMode = NEAREST) -> Array:
        return self._watched(super().cast(x, form, mode), x)

    def apply(self, formula: Formula, form: Format, *operands: Array, reuse: bool = False) -> Array:
        return self._watched(super().apply(formula, form, *operands), *operands)

    def fold(self, formula: Formula, start: Array, *operands: Array, keep_every_step: bool = False) -> Array:
        return self._watched(super().fold(formula, start, *operands, keep_every_step=keep_every_step), start, *operands)

    def fold_lanes(self, formula: Formula, combine: Formula, start: Array, *operands: Array) -> Array:
        return self._watched(super().fold_lanes(formula, combine, start, *operands), start, *operands)


def trace_ops(kernel: Kernel, inputs: Mapping[str, Array], target: Target) -> list[Step]:
    machine, ideal = _WatchfulMachine(target), functools.partial(ideal_step, IdealMachine(target))
    true_values, finished, steps = {**kernel.constants, **inputs}, iter(last_uses(kernel)), []

    def step(node: Node, args: dict[str, Any]) -> tuple[Array, ...]:
        operands = [
            x for given in node.op.with_numbers(args).values() for x in (given if isinstance(given, tuple) else [given])
        ]
        machine.overflowed = False
        results = node.op.evaluate(machine, args, node.options)
        try:
            truths = ideal(node, node.arguments(true_values))
        except EmuError:  # It reads bits, which the mathematics does not have.
            truths = results
        true_values.update(zip(node.names, truths, strict=True))
        for name in next(finished):
            del true_values[name]
        for name, x, truth in zip(node.names, results, truths, strict=True):
            event = None
            if _has_infinity(x) and not _has_infinity(*operands):
                event = "overflow"
            elif machine.overflowed and not _has_infinity(*operands):
                event = "overflow inside"
            elif _has_nan(x) and not _has_nan(*operands):
                event = "NaN"
            steps.append(Step(name, node.op.name, str(type_of(x)), *_measures(as_float64(x), as_float64(truth)), event))
        return results

    with np.errstate(all="ignore"):
        walk(kernel, inputs, step)
    return steps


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
    return lines
