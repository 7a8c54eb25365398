"""How slow work tells a front end what it is doing. By default nobody listens."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_QUIET_SECONDS = 0.5


class Listener:
    def compiling(self) -> None:
        """Called before each function that the disk cache lacks is compiled."""

    def compiled(self) -> None:
        """Called after it."""

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Spans the loading of a library, which is slow once, as compiling is."""
        yield

    def beat(self) -> None:
        """Called between repetitions of some work."""

    @contextmanager
    def working(self, label: str, total: int) -> Iterator[Callable[[], None]]:
        """Spans `total` tasks, and yields the function to call as each one ends."""
        yield lambda: None


class Bar(Listener):
    """It draws on standard error, if that is a terminal."""

    _is_busy = False

    @contextmanager
    def working(self, label: str, total: int) -> Iterator[Callable[[], None]]:
        """The outermost work gets a bar, once it has taken a while."""
        if self._is_busy or not sys.stderr.isatty():
            yield lambda: None
            return
        from rich.console import Console
        from rich.progress import Progress

        bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        task, start = bar.add_task(label, total=total or None), time.monotonic()

        def advance() -> None:
            bar.advance(task)
            if time.monotonic() - start > _QUIET_SECONDS:
                bar.start()

        self._is_busy = True
        try:
            yield advance
        finally:
            self._is_busy = False
            if bar.live.is_started:
                bar.stop()


listener = Listener()


@contextmanager
def reporting_to(new_listener: Listener) -> Iterator[None]:
    global listener
    previous, listener = listener, new_listener
    try:
        yield
    finally:
        listener = previous


def with_a_bar() -> AbstractContextManager[None]:
    """For a function that is slow enough to show its progress even when Python calls it."""
    return reporting_to(Bar()) if type(listener) is Listener else nullcontext()
