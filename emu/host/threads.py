"""A thread pool for compiled loops that release the GIL.

numba's own `parallel=True` kills forked children on one threading layer and aborts under concurrent callers on another.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from emu.errors import InputError
from emu.host import progress

Task = TypeVar("Task")

MAX_THREADS = 1024

_pool: ThreadPoolExecutor
_state = threading.local()


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="emu")  # Threads start on demand.


_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)


def thread_count() -> int:
    for variable in ("EMU_NUM_THREADS", "NUMBA_NUM_THREADS"):
        if text := os.environ.get(variable, "").strip():
            if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
                raise InputError(f"{variable} is {text!r}, but must be a whole number from 1 to {MAX_THREADS}")
            return int(text)
    return core_count()


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_tasks(label: str, work: Callable[[Task], object], tasks: Sequence[Task]) -> None:
    """Call `work` on every task. The caller works too, so it sees Ctrl-C as soon as its current task ends."""
    if len(tasks) <= 1 or getattr(_state, "in_task", False):
        for task in tasks:
            work(task)
        return
    waiting = deque(tasks)

    def drain(advance: Callable[[], None]) -> None:
        _state.in_task = True
        try:
            while True:
                try:
                    task = waiting.popleft()
                except IndexError:
                    return
                work(task)
                advance()
        finally:
            waiting.clear()  # After a failure, the other threads stop too.
            _state.in_task = False

    with progress.listener.working(label, len(tasks)) as advance:
        helpers: list[Future[None]] = []
        try:
            helpers.extend(_pool.submit(drain, advance) for _ in range(min(thread_count(), len(tasks)) - 1))
            drain(advance)
        finally:
            waiting.clear()
            for helper in helpers:
                helper.result()
