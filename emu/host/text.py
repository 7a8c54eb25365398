"""Tables, and values as a terminal or JSON can hold them."""

import math
import re
from collections.abc import Sequence
from typing import Any

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Plain columns, which stay whole in a log or a pipe. Whole numbers line up on the right."""
    from tabulate import tabulate  # Importing it takes 25 ms, which only a command with a table should pay.

    cells = [[f"{cell:,}" if type(cell) is int else printable(str(cell)) for cell in row] for row in (header, *rows)]
    sides = ["right" if any(type(row[column]) is int for row in rows) else "left" for column in range(len(header))]
    # The header goes in as a row, since tabulate would widen each column by two for a header of its own.
    rule, heading, *body, _ = tabulate(cells, colalign=sides, disable_numparse=True).split("\n")
    return [heading, rule, *body]


def printable(text: str) -> str:
    """With control characters spelt out, so that a file's text cannot steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def finite(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become text."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
