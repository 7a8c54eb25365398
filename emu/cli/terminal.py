"""Printing. Results go to standard output, and all else to standard error."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from emu.errors import EmuError
from emu.host import progress
from emu.host.text import finite, printable
from emu.host.text import table as table


class ReaderGoneError(EmuError):
    """The other end of the pipe has been closed."""


def show(*lines: str) -> None:
    _write(sys.stdout, lines)


def say(*lines: str) -> None:
    _write(sys.stderr, lines)


def show_json(document: Any) -> None:
    with _output_errors(sys.stdout):
        print(json.dumps(finite(document), indent=2, default=str), flush=True)


def flush() -> None:
    with _output_errors(sys.stdout):
        sys.stdout.flush()


def _write(stream: TextIO, lines: Sequence[str]) -> None:
    """A character that the stream's encoding lacks is written as its escape."""
    text = printable("\n".join(lines))
    encoding = stream.encoding or "utf-8"
    with _output_errors(stream):
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


@contextmanager
def _output_errors(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        with open(os.devnull, "wb") as nowhere:  # Python would try the rest again at exit, and change the exit status.
            os.dup2(nowhere.fileno(), stream.fileno())
        kind = ReaderGoneError if isinstance(error, BrokenPipeError) else EmuError
        raise kind(
            f"cannot write to standard {'output' if stream is sys.stdout else 'error'}: {error.strerror}"
        ) from None


class Progress(progress.Bar):
    _has_compiled = False

    def compiling(self) -> None:
        if not self._has_compiled:
            self._has_compiled = True
            say("compiling for this CPU; later runs use the cache")
