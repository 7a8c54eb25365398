"""Checking a device's outputs, or a backend, against the model."""

from collections.abc import Mapping
from typing import Any

from emu.backends.finding import BackendLike, find_backend
from emu.backends.model import EmuBackend
from emu.backends.running import run_backend
from emu.check.comparing import as_arrays, judge
from emu.check.evidence import evidence_lines, evidence_of, values_with_defined_nan
from emu.check.pair import Pair
from emu.check.provenance import NOT_HARDWARE, backend_facts, backend_notes
from emu.check.report import Comparison
from emu.check.standards import find_standard
from emu.errors import InputError, unknown
from emu.isa.target_file import TargetLike, find_target
from emu.kernels.evaluate import check_inputs
from emu.kernels.graph import Kernel, check_kernel


def verify(
    kernel: Kernel,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any] | None = None,
    *,
    target: TargetLike,
    backend: BackendLike | None = None,
    backend_options: Mapping[str, Any] | None = None,
    standard: str = "bits",
    **limits: Any,
) -> Comparison:
    """Compare `outputs`, or what `backend` gives, with the target's bits. The result also says what those rest on."""
    if (outputs is None) == (backend is None):
        raise InputError("give either the outputs to check or a backend to run, and not both")
    chosen, chip = find_standard(standard, limits), find_target(target)
    arrays = check_inputs(check_kernel(kernel), inputs, any_device=True)
    kernel = kernel.specialised(arrays)
    context = evidence_of(kernel, chip)
    notes = evidence_lines(context)
    if backend is not None:
        runner = find_backend(backend, backend_options)
        outputs = run_backend(runner, kernel, arrays, chip)
        context |= backend_facts(runner, kernel, chip)
        notes += backend_notes(context) + [NOT_HARDWARE] * context["is_model"]
    actual = check_outputs(kernel, outputs)
    defined = values_with_defined_nan(kernel, chip)
    reports = []
    for name, expected in EmuBackend().run(kernel, arrays, chip).items():
        reports.append(judge(name, Pair(*as_arrays(name, actual[name], expected), name in defined), chosen))
        if (form := kernel.types[name].dtype).is_float and expected.size and form.is_nan(expected).mean() > 0.9:
            notes.append(f"{name} is nearly all NaN in the model, so this proves little. Give other inputs or ranges")
    return Comparison(str(chosen), tuple(reports), tuple(notes), context)


def check_outputs(kernel: Kernel, outputs: Any) -> Mapping[str, Any]:
    if not isinstance(outputs, Mapping):
        if len(kernel.outputs) > 1:
            raise InputError(f"outputs must be a dict with the keys {list(kernel.outputs)}")
        return {kernel.outputs[0]: outputs}
    if strays := [name for name in outputs if name not in kernel.outputs and name not in kernel.inputs]:
        raise unknown("output", strays[0], kernel.outputs)
    if missing := [name for name in kernel.outputs if name not in outputs]:
        raise InputError(f"the output {missing[0]!r}, {kernel.types[missing[0]]}, is missing")
    return outputs
