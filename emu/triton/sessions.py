"""The `emulate` blocks that are open, and which of them a launch belongs to."""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

from emu.errors import InputError
from emu.isa.target import Target
from emu.ptx.report import Report

Autotune = Literal["first", "all"] | int

# Held to compile, to launch, and to open or close a block. The interpreter patches the modules that the compiler reads.
lock = threading.RLock()


@dataclass(eq=False)
class Session:
    """One `emulate` block."""

    target: Target
    report: Report
    autotune: Autotune
    interpret: bool
    races: bool
    thread: int = field(default_factory=threading.get_ident)
    is_tuning: bool = False  # Whether an autotuner is trying configurations, and so must see what does not fit.
    # The context that a launch runs in, given its arguments by name.
    around_launch: Callable[[Mapping[str, Any]], AbstractContextManager[Any]] = field(default=nullcontext)

    @property
    def simulates(self) -> bool:
        """Whether launches go to the PTX simulator. It lacks the instructions of the other architectures."""
        capability = self.target.compute_capability or 0
        return not self.interpret and (80 <= capability <= 90 or capability in (100, 103, 120, 121))


open_sessions: list[Session] = []


def current() -> Session:
    """The calling thread's innermost block. A thread with none, such as a pool's worker, joins the one that has."""
    sessions, thread = list(open_sessions), threading.get_ident()
    for session in reversed(sessions):
        if session.thread == thread:
            return session
    if not sessions:
        raise InputError("this launcher belongs to emu.triton.emulate, and its block has ended")
    if len({session.thread for session in sessions}) > 1:
        raise InputError("several threads are inside emu.triton.emulate, and this one is not. Give it its own block")
    return sessions[-1]


def emulated_target() -> Target | None:
    """None outside `emulate`."""
    return current().target if open_sessions else None
