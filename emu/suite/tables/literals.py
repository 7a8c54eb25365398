"""A cell's Python literal. It is parsed, and never evaluated."""

import ast
import functools
import math
import re
import unicodedata
import warnings
from typing import Any

from emu.errors import InputError, brief

_MOST_CHARACTERS = 100_000
_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf, "nan": math.nan}
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201a\u201c\u201d\u201e\u2212\u2013", "'''\"\"\"--")


def plain(text: str) -> str:
    """Without the quotes, dashes and full-width punctuation that editors put in."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)


@functools.lru_cache(maxsize=4096)
def parse_literal(text: str) -> Any:
    """Lists become tuples, and a bare word such as bf16 is text."""
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"it has {len(text):,} characters; the limit is {_MOST_CHARACTERS:,}")
    try:
        with warnings.catch_warnings(action="ignore"):
            return _value(ast.parse(f"({plain(text)}\n)", mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, OverflowError, ValueError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else str(error) or "it nests too deeply"
        raise InputError(f"{brief(text)} is not a literal: {re.sub(r' [(]detected at .*', '', reason)}") from None


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() | None):
            return node.value
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(_value, items))
        case ast.Dict(keys=keys, values=values):
            names = list(map(_value, keys))
            if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
                raise InputError("the keys of a dict must be names, each given once")
            return dict(zip(names, map(_value, values), strict=True))
        case ast.Name(id=word) | ast.Attribute(value=ast.Name(id="np" | "numpy" | "math" | "torch"), attr=word):
            return _WORDS.get(word.lower(), word)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand) if is_real(number := _value(operand)):
            return number if isinstance(sign, ast.UAdd) else -number
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str(text))], keywords=[]):
            return float(text)
    raise InputError("a cell holds only numbers, names, tuples and dicts, and is never run as code")


def is_real(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
