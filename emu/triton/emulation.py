"""`emulate`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from emu.isa.target import Target
from emu.isa.target_file import TargetLike, find_target
from emu.triton.compiler_rules import require_triton
from emu.triton.report import Report

_lock = threading.RLock()  # The interpreter works by patching Triton's modules.
active_targets: list[Target] = []


@contextmanager
def emulate(target: TargetLike) -> Iterator[Report]:
    """Inside, a launch of a `@triton.jit` kernel runs on CPU tensors with the target's arithmetic.

    It yields a report of which operations were bit-exact, and which were not modelled.
    """
    chip = find_target(target)
    require_triton()
    from emu.triton.interpreter import Interpreter

    report = Report(chip.name)
    with _lock, Interpreter(chip, report).installed():
        active_targets.append(chip)
        try:
            yield report
        finally:
            active_targets.pop()
