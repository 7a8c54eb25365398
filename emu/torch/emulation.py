"""`emulate`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from emu.errors import located, needing
from emu.isa.target_file import TargetLike, find_target
from emu.kernels.registry import find_op


class Report:
    """`emulated` and `native` count PyTorch's ops by name. `native_products` is a part of `native`."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.emulated: Counter[str] = Counter()
        self.native: Counter[str] = Counter()
        self.native_products: Counter[str] = Counter()
        self.evidence: dict[str, str] = {}  # For each unit that was used.

    def __str__(self) -> str:
        def listed(counts: Counter[str]) -> str:
            return ", ".join(f"{name} ({count:,})" for name, count in counts.most_common()) or "nothing"

        lines = [
            f"emulated: {listed(self.emulated)}",
            *[f"matrix products that were NOT emulated: {listed(self.native_products)}"] * bool(self.native_products),
            f"native: {listed(self.native - self.native_products)}",
            *(f"evidence for {unit}: {level}" for unit, level in self.evidence.items()),
        ]
        return "\n  ".join([f"PyTorch on {self.target}", *lines])

    __repr__ = __str__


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
) -> Iterator[Report]:
    """Inside, PyTorch's matrix products on CPU tensors have the target's arithmetic, under `emu.matmul`'s settings.

    It yields a report of which ops were emulated. With `strict`, a product that cannot be is refused.
    """
    chip = find_target(target)
    given = {"instruction": instruction, "accumulate": accumulate, "input_precision": input_precision}
    given |= {"promote_every": promote_every, "split_k": split_k}
    with located("emulate"):
        options = find_op("matmul").parse_options(given)
    needing("torch", "torch", "emu.torch.emulate")
    from emu.torch.modes import Dispatch, Functions
    from emu.torch.products import Chip

    report = Report(chip.name)
    with Functions(), Dispatch(Chip(chip, {key: options[key] for key in given}, report.evidence), report, strict):
        yield report
