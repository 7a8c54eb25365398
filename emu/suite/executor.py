"""What performs a suite's steps, and the executor that does so on this machine."""

import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from emu.errors import BackendError
from emu.host import memory
from emu.suite.worker import Limits, Reply, Worker

_SHARE_OF_MEMORY = 0.8
_TOO_SMALL_TO_ASK = 64 << 20
_SECONDS_FOR_OTHER_PROGRAMS = 60


class LostError(BackendError):
    """The executor cannot go on, so the run ends."""


class Executor(ABC):
    """`lanes` threads use it at once, each for one case at a time."""

    lanes: int

    @abstractmethod
    def call(self, step: str, task: bytes | None, *values: Any, size: int = 0, on_device: bool = False) -> Reply:
        """Perform a step. The reply's value may be a handle, which later steps take and `fetch` opens."""

    def fetch(self, value: Any) -> Any:
        return value

    def admitting(self, size: int) -> AbstractContextManager[None]:
        """Spans a case that needs that many bytes."""
        return nullcontext()

    @abstractmethod
    def interrupt(self) -> None:
        """Make the calls in progress return."""

    @abstractmethod
    def close(self) -> None: ...


class MemoryGate:
    """Work starts in its turn, once it fits. What can never fit runs alone."""

    def __init__(self, budget: int | None) -> None:
        self.budget = budget or int(memory.available_bytes() * _SHARE_OF_MEMORY)
        self.is_open = False
        self._sizes: list[int] = []
        self._turn, self._changed = threading.Lock(), threading.Condition()

    @contextmanager
    def admitting(self, size: int) -> Iterator[None]:
        with self._turn, self._changed:
            start = time.monotonic()
            while not self.is_open and self._must_wait(size, time.monotonic() - start):
                self._changed.wait(0.5)
            self._sizes.append(size)
        try:
            yield
        finally:
            with self._changed:
                self._sizes.remove(size)
                self._changed.notify()

    def _must_wait(self, size: int, waited: float) -> bool:
        is_short = size > _TOO_SMALL_TO_ASK and size > memory.available_bytes()
        if self._sizes:
            return is_short or sum(self._sizes) + size > self.budget
        return is_short and size <= self.budget and waited < _SECONDS_FOR_OTHER_PROGRAMS


class LocalExecutor(Executor):
    """Each thread that calls it gets a worker process."""

    def __init__(self, setup: bytes, lanes: int, limits: Limits, devices: Sequence[str]) -> None:
        self.lanes, self.setup, self.limits, self.gate = lanes, setup, limits, MemoryGate(limits.memory)
        self._workers: dict[threading.Thread, Worker] = {}
        self._has_devices, self._free = bool(devices), queue.SimpleQueue[str]()
        for device in devices:
            self._free.put(device)

    def call(self, step: str, task: bytes | None, *values: Any, size: int = 0, on_device: bool = False) -> Reply:
        if (worker := self._workers.get(thread := threading.current_thread())) is None:
            worker = self._workers[thread] = Worker(self.setup, self.limits)
        device = self._free.get() if on_device and self._has_devices else None
        try:
            if self.gate.is_open:
                raise InterruptedError
            return worker.call(step, task, *values, *[device] * on_device)
        finally:
            if device is not None:
                self._free.put(device)

    def admitting(self, size: int) -> AbstractContextManager[None]:
        return self.gate.admitting(size)

    def interrupt(self) -> None:
        self.gate.is_open = True
        for worker in list(self._workers.values()):
            worker.kill()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
