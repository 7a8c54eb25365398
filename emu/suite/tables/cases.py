"""A row's cells as values. Every bad one is reported."""

import difflib
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from emu.check.standards import find_standard
from emu.dtypes.files.raw import check_shape
from emu.dtypes.formats import Format, format_of
from emu.errors import InputError, UnsupportedError, brief
from emu.suite.tables.encodings import LEGACY_ENCODINGS
from emu.suite.tables.literals import is_real, parse_literal, plain
from emu.suite.tables.sheets import SPREADSHEET_ERROR, Reading, Row, column_key, readings_of

# The kernel tables' names for the columns of the aclnn tables.
_SYNONYMS = {
    "op_name": "api_name",
    "input_shapes": "tensor_view_shapes",
    "input_dtypes": "tensor_dtypes",
    "input_formats": "tensor_formats",
}
_TYPES_WE_LACK = re.compile(r"complex\d+|c\d+|hif(loat)?\d+|u?int1|string|q?u?int\d+_\w+|float4_e1m2|qu?int\d+")
_PLAIN_FORMATS = ("ND", "NC", "NCL", "NCHW", "NCDHW")
_FORMAT_CODES: dict[object, str] = {
    0: "NCHW", 1: "NHWC", 2: "ND", 3: "NC1HWC0", 4: "FRACTAL_Z", 29: "FRACTAL_NZ", 30: "NCDHW", 35: "NC", 47: "NCL",
}  # fmt: skip
_MOST_NAME_LENGTH = 1000
_SHOWN_PROBLEMS = 1000


class Case(NamedTuple):
    table: Path
    place: str
    name: str
    cells: dict[str, str]
    values: dict[str, Any]  # Of the columns that we read and that are not blank, by their name in aclnn tables.
    unsupported: str | None
    other_names: tuple[str, ...] = ()  # Its name in the other encodings that its table fits.

    @property
    def names(self) -> tuple[str, ...]:
        """Goldens and results may be stored under any of these, by a run that took another encoding."""
        return self.name, *self.other_names

    @property
    def api(self) -> str:
        return str(self.values.get("api_name", ""))

    def heading(self, column: str) -> str:
        """As the table spells it."""
        spellings = [heading for heading in self.cells if _column(heading) == column]
        return next((heading for heading in spellings if self.cells[heading]), (*spellings, column)[0])


class Problems(list[str]):
    @contextmanager
    def collecting(self, place: str, column: str | None = None) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.append(f"{place}{f', column {column}' if column else ''}: {error}")

    def refuse_any(self, notes: Sequence[str] = ()) -> None:
        lines = list(dict.fromkeys(self))
        count = len(lines)
        if count > _SHOWN_PROBLEMS:
            lines = [*lines[:_SHOWN_PROBLEMS], f"and {count - _SHOWN_PROBLEMS:,} more"]
        if count > 1:
            lines.insert(0, f"the tables have {count:,} problems:")
        if lines:
            raise InputError("\n  ".join([*lines, *notes]))


class Tables(NamedTuple):
    cases: list[Case]  # Those that are enabled, and have no bad cell.
    disabled: int
    notes: list[str]  # On the sheets and columns that are not read.
    encoding_notes: list[str]


def read_cases(paths: Sequence[Path], problems: Problems, encoding: str | None = None) -> Tables:
    cases: list[Case] = []
    places: dict[str, str] = {}  # By each name's lower case.
    headings: dict[str, None] = {}
    encoding_notes: list[str] = []
    sheet_notes: list[str] = []
    disabled = 0
    for path in paths:
        try:
            readings = readings_of(path, encoding)
        except InputError as error:
            problems.append(f"{path}: {error}")
            continue
        taken, others = (readings[0], readings[1:]) if encoding else _likeliest_valid(path, readings)
        if not encoding and taken.encoding in LEGACY_ENCODINGS:
            encoding_notes.append(_encoding_note(path, taken, others))
        if taken.problem:
            problems.append(f"{path}: {taken.problem}")
        other_names = [{row.place: _name_in(row) for row in other.rows} for other in others]
        sheet_notes += taken.notes
        for row in itertools.filterfalse(_is_comment, taken.rows):
            headings |= dict.fromkeys(row.cells)
            own = Problems()
            case = _case(path, row, len(places) + 1, own)
            if (first := places.setdefault(case.name.casefold(), row.place)) is not row.place:
                twice = f"the name {brief(case.name)} is a duplicate of that in {first}"
                problems.append(f"{row.place}, column {case.heading('testcase_name')}: {twice}")
            if case.values.get("is_enabled") is False:  # People switch a row off because it is broken.
                disabled += 1
            elif own:
                problems += own
            else:
                spellings = tuple(names[row.place] for names in other_names if names.get(row.place))
                cases.append(case._replace(other_names=spellings))
    return Tables(cases, disabled, sheet_notes + _misspelt(list(headings)), encoding_notes)


def _likeliest_valid(path: Path, readings: list[Reading]) -> tuple[Reading, list[Reading]]:
    """The reading to take, and the others. A table does not fit an encoding in which its cells make no sense."""
    if len(readings) > 1:
        readings = sorted(readings, key=lambda reading: not _is_valid(path, reading))
    return readings[0], readings[1:]


def _is_valid(path: Path, reading: Reading) -> bool:
    for row in itertools.filterfalse(_is_comment, reading.rows):
        problems = Problems()
        case = _case(path, row, 0, problems)
        # No op or built-in target has a name beyond ASCII, so such a name is a file's.
        files = [name for name in (case.api, case.values.get("target", "")) if not name.isascii()]
        has_its_files = all(os.path.exists(path.parent / name) or os.path.exists(name) for name in files)
        if (problems or not has_its_files) and case.values.get("is_enabled") is not False:
            return False
    return not reading.problem


def _encoding_note(path: Path, taken: Reading, others: list[Reading]) -> str:
    note = f"{path} is not UTF-8, and was read as {LEGACY_ENCODINGS[taken.encoding]}"
    cells = (text for row in taken.rows for text in row.cells.values())
    if example := next((text for text in cells if not text.isascii()), None):
        note += f", which gives {brief(example)}"
    if not others:
        return f"{note}. If that is wrong, give --encoding"
    other = others[0].encoding
    return f"{note}. Its bytes fit {LEGACY_ENCODINGS[other]} too: for that, give --encoding {other}"


def _is_comment(row: Row) -> bool:
    """It begins with #, and the rest is in columns that we do not read. Otherwise the # is a part of a case's name."""
    first, *others = row.cells
    if not row.cells[first].startswith("#") or SPREADSHEET_ERROR.fullmatch(row.cells[first]):
        return False
    return not any(row.cells[heading] for heading in others if _column(heading) in _READERS)


def _name_in(row: Row) -> str:
    return next((text for heading, text in row.cells.items() if _column(heading) == "testcase_name"), "")


def _column(heading: str) -> str:
    key = heading if heading in _READERS else column_key(heading)
    return _SYNONYMS.get(key, key)


def _misspelt(headings: list[str]) -> list[str]:
    absent = {*_READERS, *_SYNONYMS} - set(map(column_key, headings))
    guesses = {
        heading: difflib.get_close_matches(column_key(heading), absent, 1, 0.88)
        for heading in headings
        if _column(heading) not in _READERS and "_ori_" not in heading
    }
    return [f"the column {key!r} is not read. Did you mean {near[0]!r}?" for key, near in guesses.items() if near]


def _case(path: Path, row: Row, number: int, problems: Problems) -> Case:
    values, unsupported = dict[str, Any](), None
    problems += [f"{row.place}: {row.problem}"] if row.problem else []
    for heading, text in row.cells.items():
        if (column := _column(heading)) in _READERS and text:
            with problems.collecting(row.place, heading):
                _refuse_a_spreadsheets_error(column, text)
                try:
                    value = None if text.lower() == "none" and column != "testcase_name" else _READERS[column](text)
                except UnsupportedError as error:
                    value, unsupported = None, unsupported or f"{heading}: {error}"
                if column.startswith("attributes") and value:
                    column, value = "attributes", values.get("attributes", {}) | value
                elif values.get(column, value) != value and value not in (None, ()):
                    if column == "api_name":  # Such a table also names the op that the API launches.
                        value = text if column_key(heading) == column else values[column]
                    else:
                        raise InputError(f"another column of this row gives {column} too. Keep one of them")
                if value not in (None, ()):
                    values[column] = value
    name = values.get("testcase_name", f"auto_testcase_name_{number}")
    case = Case(path, row.place, name, row.cells, values, unsupported)
    if not case.api and not row.cells.get(case.heading("api_name"), "").startswith(("#", "=")):  # Reported above.
        problems.append(f"{row.place}, column {case.heading('api_name')}: it is blank, but must name an op or a file")
    return case


def _refuse_a_spreadsheets_error(column: str, text: str) -> None:
    """Python would read it as a comment. Other languages have their own, such as #WERT!, but a name may be #12."""
    if SPREADSHEET_ERROR.fullmatch(text) or (column != "testcase_name" and re.fullmatch(r"#[^\sa-z]+", text)):
        raise InputError(f"it holds the spreadsheet's error {brief(text)}. Mend its formula, or empty the cell")
    if text.startswith("=") and column != "testcase_name":
        raise InputError("it holds a formula that was never computed. Open the workbook in a spreadsheet, and save it")


def _name(text: str) -> str:
    if len(text) > _MOST_NAME_LENGTH or re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", text):
        raise InputError(f"{brief(text)} cannot be a name: that is one line of at most {_MOST_NAME_LENGTH} characters")
    return text


def _word(text: str) -> str:
    return _name(text.strip("\"'\u2018\u2019\u201c\u201d "))


def _flag(text: str) -> bool:
    word = _word(plain(text)).lower()
    for value, words in ((True, "true 1 1.0 yes y on t \u662f"), (False, "false 0 0.0 no n off f \u5426")):
        if word in words.split():
            return value
    raise InputError(f"expected True or False, got {brief(text)}")


def _whole_number(text: str) -> int:
    if not (found := re.fullmatch(r"([+-]?[0-9]{1,20})(?:[.,]0{1,2})?(?:[eE][+]0+)?", _word(plain(text)))):
        raise InputError(f"expected a whole number, got {brief(text)}")
    return int(found[1])


def _standard(text: str) -> str:
    find_standard(spec := _word(plain(text)), {})
    return spec


def _nested(text: str, is_leaf: Callable[[Any], bool], read: Callable[[Any], Any], example: str) -> tuple[Any, ...]:
    """An entry for each tensor. A list of tensors has a list of them."""

    def entry(value: Any, depth: int) -> Any:
        if value is None:
            return None
        if is_leaf(value):
            return read(value)
        if not isinstance(value, tuple) or depth == 2:
            raise InputError(f"expected a tuple such as {example}, got {brief(text)}")
        return [entry(item, depth + 1) for item in value]

    if (whole := parse_literal(text)) == ():
        return ()
    found = entry(whole, 0)
    return tuple(found) if isinstance(found, list) else (found,)


def _is_integers(value: Any) -> bool:
    return isinstance(value, tuple) and all(is_real(item) and isinstance(item, int) for item in value)


def _with_commas(text: str) -> str:
    """To Python, the shape (4) is a number."""
    return re.sub(r"\(\s*(-?\d+)\s*\)", r"(\1,)", plain(text))


def _shapes(text: str) -> tuple[Any, ...]:
    return _nested(_with_commas(text), _is_integers, lambda shape: check_shape(shape, 8), "((4, 8), (8, 2))")


def _output_shapes(text: str) -> tuple[Any, ...]:
    """A word, such as ELEWISE, leaves them to be inferred."""
    return () if _word(text).isidentifier() else _shapes(text)


def _strides(text: str) -> tuple[Any, ...]:
    return _nested(_with_commas(text), _is_integers, lambda strides: tuple(map(int, strides)), "((8, 1), (2, 1))")


def _counts(text: str) -> tuple[Any, ...]:
    return _nested(text, lambda value: _is_integers((value,)) and value >= 0, int, "(2, 0)")


def _dtype(name: str) -> Format:
    if _TYPES_WE_LACK.fullmatch(name.lower()):
        raise UnsupportedError(f"the type {name} is not modelled")
    return format_of(name)


def _dtypes(text: str) -> tuple[Any, ...]:
    return _nested(text, lambda value: isinstance(value, str), _dtype, "('bf16', 'f32')")


def _formats(text: str) -> None:
    def check(given: str | int) -> None:
        name = _FORMAT_CODES.get(given, str(given))
        if name.upper() not in _PLAIN_FORMATS:
            raise UnsupportedError(f"the tensor format {name} is not modelled; {', '.join(_PLAIN_FORMATS)} are")

    _nested(text, lambda value: isinstance(value, str | int), check, "('ND', 'ND')")


def _as_number(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[+-]?(inf|nan|0)", value.lower()):
        return float(value)
    return value


def _is_numbers(value: Any) -> bool:
    return isinstance(value, tuple) and all(item is None or isinstance(_as_number(item), int | float) for item in value)


def _ranges(text: str) -> tuple[Any, ...]:
    def check(given: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not any(item is not None for item in given):
            return None
        if None in given[2:]:
            raise InputError(f"a range is one value, or (low, high) and any values to plant, not {brief(given)}")
        low, high, *extras = map(_as_number, given * 2 if len(given) == 1 else given)
        if any(isinstance(number, int) and abs(number) > 1e308 for number in given):
            raise InputError(f"{brief(given)} has a number that no type holds")
        low, high = -2 if low is None else low, 2 if high is None else high
        if not (low <= high or (math.isnan(low) and math.isnan(high))):
            raise InputError(f"the range {brief(given)} must go from low to high")
        return low, high, *extras

    signed_zeros = re.sub(r"(?<![\w.])-0(?![\w.])", "-0.0", plain(text))
    return _nested(signed_zeros, _is_numbers, check, "((-1, 1), (0, 10, inf))")


def _tolerance(value: Any) -> float:
    if not is_real(value) or not 0 <= value < 1e308:
        raise InputError(f"a tolerance is a finite number from 0, not {brief(value)}")
    return float(value)


def _tolerance_pairs(text: str) -> tuple[Any, ...]:
    def check(pair: tuple[Any, ...]) -> tuple[float | None, ...]:
        if len(pair) != 2 or (_tolerance(pair[1] or 0) > 1):
            raise InputError(f"expected (rtol, ptol), where ptol is a share of the elements, got {brief(pair)}")
        return tuple(None if item is None else _tolerance(item) for item in pair)

    return _nested(text, _is_numbers, check, "((0.001, 0.001),)")


def _tolerances(text: str) -> tuple[Any, ...]:
    with_a_point = re.sub(r"(?i)^(\d+),(\d+(e[+-]?\d+)?)$", r"\1.\2", text)
    return _nested(with_a_point, is_real, _tolerance, "1e-8")


def _attributes(text: str) -> dict[str, Any]:
    if not isinstance(value := parse_literal(text), dict):
        raise InputError(f"expected a dict such as {{'dim': -1}}, got {brief(text)}")
    return {key: item for key, item in value.items() if not key.startswith("#")}  # Those are comments.


def _refused(feature: str) -> Callable[[str], None]:
    def refuse(text: str) -> None:
        if text.strip("()[], "):
            raise UnsupportedError(f"{feature} are not supported")

    return refuse


_READERS: dict[str, Callable[[str], Any]] = {
    "testcase_name": _name,
    "api_name": _word,
    "tensor_view_shapes": _shapes,
    "tensor_dtypes": _dtypes,
    "tensor_formats": _formats,
    "tensor_storage_shapes": _shapes,
    "tensor_view_strides": _strides,
    "tensor_view_offsets": _counts,
    "output_tensor_indexes": _counts,
    "output_shapes": _output_shapes,
    "output_dtypes": _dtypes,
    "output_formats": _formats,
    **{f"attributes{suffix}": _attributes for suffix in ("", *range(1, 10))},
    "scalar_dtypes": _dtypes,
    "scalar_data_ranges": _ranges,
    "input_data_ranges": _ranges,
    "precision_tolerances": _tolerance_pairs,
    "absolute_precision": _tolerances,
    "is_enabled": _flag,
    "priority": _whole_number,
    "target": _word,
    "standard": _standard,
    "seed": _whole_number,
    "output_inplace_indexes": _counts,  # Each output is compared as a tensor of its own, wherever a device puts it.
    **{f"manual_{role}_binaries": _refused("given files") for role in ("tensor", "input", "golden")},
}
