"""Applying passes by name."""

import functools
from collections.abc import Mapping, Sequence

from emu.dtypes.formats import Array
from emu.errors import EmuError, InputError, brief, located, unknown
from emu.host.records import parse_settings
from emu.isa.target import Target
from emu.isa.target_file import TargetLike, find_target
from emu.kernels.deferred import Build, DeferredKernel
from emu.kernels.graph import Kernel, check_kernel
from emu.kernels.types import TensorType, differ
from emu.passes.legalize import Legalize
from emu.passes.precision import ToBf16, ToF16, ToTf32
from emu.passes.quantized import FoldQdq, OcpToFnuz
from emu.passes.quantizing import RECIPE_PASSES
from emu.passes.rewriting import Pass
from emu.passes.scale_softmax import FuseScaleSoftmax

PASSES: dict[str, type[Pass]] = {
    kind.name: kind for kind in (Legalize, ToF16, ToBf16, ToTf32, *RECIPE_PASSES, FoldQdq, OcpToFnuz, FuseScaleSoftmax)
}


def find_pass(spec: str) -> Pass:
    """`spec` is a name, or a name and options: `legalize:narrow_64_bit=true`."""
    if not isinstance(spec, str):
        raise InputError(f"expected the name of a pass, such as 'legalize', got {brief(spec)}")
    name, _, text = spec.partition(":")
    if (name := name.strip().lower().replace("_", "-")) not in PASSES:
        raise unknown("pass", name, PASSES)
    with located(f"pass {name}"):
        return PASSES[name].parse(parse_settings(text, "legalize:narrow_64_bit=true"))


def lower(kernel: Kernel, *, target: TargetLike, passes: Sequence[str] = ("legalize",)) -> Kernel:
    """A new kernel, with the same inputs and outputs. Its `report` lists what each pass changed or left alone."""
    chosen, chip = list(map(find_pass, [passes] if isinstance(passes, str) else passes)), find_target(target)
    if isinstance(check_kernel(kernel), DeferredKernel):
        assert isinstance(kernel, DeferredKernel)
        return DeferredKernel(
            kernel.inputs, kernel.outputs, functools.partial(_build_and_apply, kernel.build, chosen, chip)
        )
    return _apply(kernel, chosen, chip)


def _build_and_apply(
    build: Build, passes: list[Pass], target: Target, types: Mapping[str, TensorType], values: Mapping[str, Array]
) -> Kernel:
    return _apply(build(types, values), passes, target)


def _apply(kernel: Kernel, passes: list[Pass], target: Target) -> Kernel:
    result, report = kernel, list(kernel.report)
    for step in passes:
        with located(f"pass {step.name}"):
            result, notes = step.run(result, target)
            report += notes
            for name in kernel.outputs:
                old, new = kernel.types[name], result.types[name]
                if (old.dtype, old.rank) != (new.dtype, new.rank) or any(map(differ, old.shape, new.shape)):
                    raise EmuError(f"it turned the output {name!r} from {old} into {new}, which is a fault in emu")
    return result.with_report(report)
