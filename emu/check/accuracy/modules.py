"""A PyTorch module as the subject of `accuracy`. The module is left as it was found."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from emu.check.accuracy.layers import Layer, weighted_product
from emu.check.accuracy.precisions import Precision
from emu.check.accuracy.subjects import Observer, Outcome
from emu.dtypes.formats import BF16, F16, F32, TF32, Array, Format, format_of
from emu.dtypes.tensors import as_array
from emu.errors import InputError, brief
from emu.isa.catalog import targets
from emu.isa.target import Target
from emu.torch import modes
from emu.torch.files import tensors_in
from emu.torch.layers import LayerChip, Marking, QuantizingChip, why_left_alone
from emu.torch.products import Chip
from emu.torch.report import Report
from emu.torch.retyping import Retyping


class ModuleSubject:
    def __init__(self, module: Any, inputs: Any) -> None:
        if isinstance(inputs, torch.Tensor):
            inputs = (inputs,)
        if not isinstance(inputs, Mapping | tuple | list):
            raise InputError(f"a module's inputs must be a tuple or a dict, not {brief(type(inputs).__name__)}")
        self._module, self._form = module, _own_format(module)
        self._args, self._keywords = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
        self.layer_count = sum(x.ndim > 1 for x in module.parameters())

    def reference(self, observe: Observer) -> dict[str, Array]:
        functions, report = Retyping(self._module, torch.float64), Report("ieee")
        with _naming(self._module) as names:
            return self._outputs(functions, _ObservedChip(functions, names, self._form, observe), report, torch.float64)

    def run(self, target: Target, precision: Precision) -> Outcome:
        dtype = getattr(torch, (precision.form or self._form).numpy_name)
        functions, report = Retyping(self._module, dtype), Report(target.name)
        chip = Chip(target, {"input_precision": "tf32"} if precision.form is TF32 else {}, report.evidence)
        if precision.recipe:
            chip = QuantizingChip(chip, functions, precision.recipe, report)
        outputs = self._outputs(functions, chip, report, dtype)
        notes = [
            f"{name} ran {count:,} time(s) on the CPU, and not on the chip"
            for name, count in report.native_products.items()
        ]
        return Outcome(outputs, report.evidence, notes)

    def _outputs(self, functions: Marking, chip: Chip, report: Report, dtype: Any) -> dict[str, Array]:
        def fresh(x: Any) -> Any:
            return x.to(dtype if x.is_floating_point() else x.dtype, copy=True)

        with torch.no_grad(), _evaluating(self._module):
            args, keywords = tree_map_only(torch.Tensor, fresh, (self._args, self._keywords))
            with modes.installed(functions, chip, report, strict=False):
                returned = self._module(*args, **keywords)
        return {".".join(keys) or "output": as_array(y) for keys, y in tensors_in(returned, ())}


def _own_format(module: Any) -> Format:
    """The type of most of its weights, which a recipe leaves the rest of the model in."""
    sizes = dict.fromkeys((F32, BF16, F16), 0)
    for name, x in module.named_parameters():
        if modes.has_subclass([type(x)]) or x.itemsize == 1:
            raise InputError(f"{name} is quantised already. Give the float model, and name the recipe as a precision")
        if not x.is_cpu:
            raise InputError(f"{name} is on the device {x.device}. Move the module to the CPU with .cpu()")
        if x.dtype in (torch.float32, torch.bfloat16, torch.float16):
            sizes[format_of(x.dtype)] += x.numel()
    return max(sizes, key=sizes.__getitem__)


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Dropout would be counted as error, and batch norms would learn from the inputs."""
    modes_before = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, was_training in modes_before:
            part.training = was_training


@contextmanager
def _naming(module: Any) -> Iterator[list[str]]:
    """It yields the names of the modules that are running, the innermost last."""
    names = [""]

    def leave(*_: Any) -> None:
        names.pop()

    with ExitStack() as hooks:
        for name, part in module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):  # It takes no hooks.
                hooks.enter_context(part.register_forward_pre_hook(lambda *_, name=name: names.append(name)))
                hooks.enter_context(part.register_forward_hook(leave, always_call=True))
        yield names


class _ObservedChip(LayerChip):
    def __init__(self, marking: Marking, names: list[str], form: Format, observe: Observer) -> None:
        super().__init__(Chip(targets()["ieee"], {}, {}), marking)
        self._names, self._form, self._observe = names, form, observe

    def layer(self, x: Array, w: Array, geometry: dict[str, Any] | None) -> Array:
        multiply = functools.partial(weighted_product, geometry, {})
        reason = functools.partial(why_left_alone, form=self._form, shape=w.shape)
        return self._observe(Layer(self._names[-1], [x, w], [self._form] * 2, [True] * 2, multiply, reason, geometry))
