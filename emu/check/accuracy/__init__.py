"""`accuracy`: how much a model loses on each chip and at each precision, and in which layers."""

import dataclasses
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from emu.check.accuracy.layers import Layer, Rounded, Tally
from emu.check.accuracy.outputs import measure_output
from emu.check.accuracy.precisions import Precision, find_precision, precision_name
from emu.check.accuracy.report import AccuracyReport
from emu.check.accuracy.runs import run_entry
from emu.check.accuracy.subjects import KernelSubject, Subject
from emu.check.pair import as_float64
from emu.dtypes.formats import Array, format_of
from emu.errors import InputError, UnsupportedError, brief
from emu.host import progress
from emu.host.float_mode import keeping_subnormals
from emu.isa.target import Target
from emu.isa.target_file import TargetLike, find_target
from emu.kernels.graph import Kernel


@dataclasses.dataclass
class _Run:
    target: Target
    name: str
    precision: Precision | None = None
    unsupported: str | None = None
    tallies: dict[str, Tally] = dataclasses.field(default_factory=dict)

    def give_up(self, error: UnsupportedError) -> None:
        self.precision, self.unsupported = None, str(error).partition("\n")[0]


@keeping_subnormals
def accuracy(model: Any, inputs: Any, *, targets: Iterable[TargetLike], precisions: Iterable[Any]) -> AccuracyReport:
    """Runs a Kernel, or a torch module with a tuple or dict of inputs, on each target at each precision.

    The report has the outputs' errors against float64, and each layer's own. A precision is f32, tf32, bf16 or f16,
    or a recipe: fp8, int8, fp8-block, int4, mxfp8, mxfp4 or nvfp4.
    """
    chips, names = _each_once("targets", targets, find_target), _each_once("precisions", precisions, precision_name)
    subject, runs = _subject(model, inputs), [_Run(chip, name) for name in names for chip in chips]
    for run in runs:
        try:
            run.precision = find_precision(run.name, run.target)
        except UnsupportedError as error:
            run.give_up(error)
    with progress.with_a_bar():
        with progress.listener.working("layers", subject.layer_count) as advance:
            truths = _compared(subject.reference(functools.partial(_observe, runs, advance)))
        entries = []
        with progress.listener.working("whole model", len(runs)) as advance:
            for run in runs:
                entries.append(_finished(subject, run, truths))
                advance()
    return AccuracyReport(entries)


def _each_once(name: str, given: Any, find: Callable[[Any], Any]) -> list[Any]:
    items = [given] if isinstance(given, str | Target) or not isinstance(given, Iterable) else list(given)
    if not items:
        raise InputError(f"{name} is empty. Give one or more")
    return list(dict.fromkeys(map(find, items)))


def _subject(model: Any, inputs: Any) -> Subject:
    if isinstance(model, Kernel):
        return KernelSubject(model, inputs)
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from emu.check.accuracy.modules import ModuleSubject

        return ModuleSubject(model, inputs)
    raise InputError(f"expected a torch module, or a Kernel from @emu.kernel or emu.load(path), got {brief(model)}")


def _observe(runs: list[_Run], advance: Callable[[], None], layer: Layer) -> Array:
    """Adds the layer to every run, and keeps none of its tensors."""
    truth = layer.multiply(layer.operands, None, False)
    by_precision = defaultdict(list)
    for run in runs:
        if run.precision:
            by_precision[run.precision].append(run)
    for precision, sharing in by_precision.items():
        rounded = Rounded(layer, as_float64(truth), precision)
        for run in sharing:
            try:
                rounded.add_to(run.tallies.setdefault(layer.name, Tally(len(run.tallies))), run.target)
            except UnsupportedError as error:
                run.give_up(error)
    advance()
    return truth


def _compared(outputs: dict[str, Array]) -> dict[str, Array]:
    """Integers, such as tokens, are compared only if the model gives nothing else."""
    filled = {name: y for name, y in outputs.items() if y.size}
    if not filled:
        raise InputError("the model returned no tensor with elements, so there is nothing to compare")
    return {name: y for name, y in filled.items() if format_of(y.dtype).is_float} or filled


def _finished(subject: Subject, run: _Run, truths: dict[str, Array]) -> dict[str, Any]:
    if run.precision:
        try:
            outcome = subject.run(run.target, run.precision)
        except UnsupportedError as error:
            run.give_up(error)
    if not run.precision:
        return run_entry(run.target.name, run.name, unsupported=run.unsupported)
    for name, truth in truths.items():
        if name not in outcome.outputs or outcome.outputs[name].shape != truth.shape:
            raise InputError(f"in {run.name} on {run.target}, the output {name!r} is missing or has another shape")
    outputs = {name: measure_output(outcome.outputs[name], truth) for name, truth in truths.items()}
    layers = [tally.to_json(name) for name, tally in run.tallies.items()]
    return run_entry(run.target.name, run.name, outputs, layers, outcome.evidence, outcome.notes)
