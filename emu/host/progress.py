"""How slow work tells a front end what it is doing. By default nobody listens."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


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


listener = Listener()


@contextmanager
def reporting_to(new_listener: Listener) -> Iterator[None]:
    global listener
    previous, listener = listener, new_listener
    try:
        yield
    finally:
        listener = previous
