"""The results so far, one JSON line each. Reports are made from it, and a killed run resumes from it."""

import fcntl
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from emu.errors import InputError, located
from emu.host.files import check_version

VERSION = 1

Key = tuple[str, str]
Entry = dict[str, Any]


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.header: dict[str, Any] = {}
        self._places: dict[Key, tuple[int, str]] = {}
        with located(path):
            try:
                self._file = path.open("a+b")
            except OSError as error:
                raise InputError(f"cannot write the file: {error.strerror}") from None
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.close()
                raise InputError("another run is writing it. Give this one other --results, or another --out") from None

    def load(self) -> None:
        """A last line that a kill has cut short is dropped."""
        self._file.seek(end := 0)
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n"):
                break
            with located(f"{self.path}, line {number}"):
                try:
                    entry = json.loads(line)
                    if number == 1:
                        check_version(entry, VERSION)
                        self.header = {key: entry[key] for key in ("settings", "only")}
                    else:
                        self._places[key_of(entry)] = end, entry["fingerprint"]
                except InputError:
                    raise
                except (ValueError, TypeError, KeyError, AttributeError):
                    raise InputError("it is damaged. Run without --resume") from None
            end += len(line)
        self._file.truncate(end)

    def restart(self, header: dict[str, Any]) -> None:
        self._file.truncate(0)
        self.header, self._places = header, {}
        self._write({"version": VERSION, **header})

    def keep(self, fingerprints: dict[Key, str]) -> None:
        """Forget the cases that have changed or gone."""
        self._places = {key: place for key, place in self._places.items() if fingerprints.get(key) == place[1]}

    def add(self, entry: Entry) -> None:
        self._places[key_of(entry)] = self._write(entry), entry["fingerprint"]

    def __contains__(self, key: Key) -> bool:
        return key in self._places

    def entries(self, keys: Iterable[Key]) -> Iterator[Entry]:
        for key in keys:
            if key in self._places:
                self._file.seek(self._places[key][0])
                yield json.loads(self._file.readline())

    def close(self) -> None:
        self._file.close()

    def _write(self, entry: Entry) -> int:
        try:
            place = self._file.seek(0, 2)
            self._file.write(json.dumps(entry, default=str).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise InputError(f"{self.path}: cannot write the file: {error.strerror}") from None
        return place


def key_of(entry: Entry) -> Key:
    return entry["result"]["testcase_name"], entry["result"]["target"]
