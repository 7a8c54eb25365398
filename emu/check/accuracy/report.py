"""What `accuracy` returns."""

import copy
import json
from typing import Any

from emu.check.accuracy.runs import Run, alike, cells, remarks, worst_layers
from emu.host.files import PathLike, checked_destination, write_text
from emu.host.text import finite, printable, table

VERSION = 1
SUFFIXES = (".html", ".json")


class AccuracyReport:
    def __init__(self, runs: list[Run]) -> None:
        self._runs = runs

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, "runs": copy.deepcopy(self._runs)}

    def save(self, path: PathLike) -> None:
        """Writes one .html page, which needs no other file and runs no script, or a .json file."""
        destination = checked_destination(path, SUFFIXES)
        from emu.check.accuracy.page import page  # Importing jinja2 would slow every command's start.

        is_page = destination.suffix.lower() == ".html"
        write_text(destination, page(self._runs) if is_page else json.dumps(finite(self.to_json()), indent=2))

    def __str__(self) -> str:
        header = ["precision", "target", "relative error", "cosine", "top-1 agreement", "evidence", ""]
        lines = [
            "Against float64. ± is one standard error over the rows.",
            *table(header, list(map(cells, self._runs))),
        ]
        lines += remarks(self._runs)
        for group in alike([run for run in self._runs if run["layers"]]):
            lines += ["", *worst_layers(group)]
        return printable("\n".join(lines))

    __repr__ = __str__
