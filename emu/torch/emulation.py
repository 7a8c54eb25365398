"""`emulate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from emu.errors import located, needing
from emu.isa.target_file import TargetLike, find_target
from emu.kernels.registry import find_op
from emu.passes.recipes import find_recipe
from emu.torch.report import Report


@contextmanager
def emulate(
    target: TargetLike,
    *,
    strict: bool = False,
    instruction: str | None = None,
    accumulate: Any = None,
    input_precision: str | None = None,
    promote_every: int | None = None,
    split_k: Any = 1,
    quantize: str | None = None,
) -> Iterator[Report]:
    """Inside, PyTorch's matrix products on CPU tensors have the target's arithmetic, under `emu.matmul`'s settings.

    It yields a report of which ops were emulated. With `strict`, a product that cannot be is refused.
    `quantize` names a recipe, such as "fp8", for the forward pass of every linear layer.
    """
    chip = find_target(target)
    given = {"instruction": instruction, "accumulate": accumulate, "input_precision": input_precision}
    given |= {"promote_every": promote_every, "split_k": split_k}
    with located("emulate"):
        options = find_op("matmul").parse_options(given)
        recipe = None if quantize is None else find_recipe(quantize, chip)
    needing("torch", "torch", "emu.torch.emulate")
    from emu.torch.layers import Marking, QuantizingChip
    from emu.torch.modes import Functions, installed
    from emu.torch.products import Chip

    report = Report(chip.name)
    functions, runner = Functions(), Chip(chip, {key: options[key] for key in given}, report.evidence)
    if recipe:
        functions = Marking()
        runner = QuantizingChip(runner, functions, recipe, report)
    with installed(functions, runner, report, strict):
        yield report
