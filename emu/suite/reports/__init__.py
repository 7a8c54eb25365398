"""A run's results as files: CSV, JSON, JUnit XML or HTML."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from emu.errors import InputError, located
from emu.host.files import checked_destination, replacing
from emu.suite.journal import Entry
from emu.suite.reports import junit, page, tabular
from emu.suite.results import Summary

Entries = Callable[[], Iterator[Entry]]

_WRITERS: dict[str, Callable[[TextIO, Entries, Summary, list[str]], None]] = {
    ".csv": tabular.write_csv,
    ".json": tabular.write_json,
    ".xml": junit.write,
    ".html": page.write,
}
_LEAST_SECONDS_BETWEEN = 2
_MOST_SHARE_OF_TIME = 0.05


def check_paths(paths: Sequence[Path]) -> None:
    for path in paths:
        checked_destination(path, _WRITERS)


class Reports:
    """A CSV file grows by a row for each result. The others are rewritten now and then, and all are at the end."""

    def __init__(self, paths: Sequence[Path], entries: Entries, summary: Summary, headings: list[str]) -> None:
        self.paths, self.entries, self.summary, self.headings = paths, entries, summary, headings
        self._growing = [path for path in paths if path.suffix.lower() == ".csv"]
        self._columns, self._due = tabular.columns(headings), 0.0

    def add(self, entry: Entry) -> None:
        for path in self._growing:
            try:
                with _open(path, "a") as file:
                    tabular.write_row(file, entry, self._columns)
            except OSError as error:
                raise InputError(f"{path}: cannot write the file: {error.strerror}") from None
        if time.monotonic() > self._due:
            self.write([path for path in self.paths if path not in self._growing])

    def write(self, paths: Sequence[Path] | None = None) -> None:
        start = time.monotonic()
        for path in self.paths if paths is None else paths:
            with located(path), replacing(path) as temporary, _open(temporary, "w") as file:
                _WRITERS[path.suffix.lower()](file, self.entries, self.summary, self.headings)
        self._due = start + max((time.monotonic() - start) / _MOST_SHARE_OF_TIME, _LEAST_SECONDS_BETWEEN)


def _open(path: Path, mode: str) -> TextIO:
    return open(path, mode, encoding="utf-8", errors="backslashreplace", newline="")  # type: ignore[return-value]
