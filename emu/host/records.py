"""Frozen pydantic records whose validation errors read like ours."""

from collections.abc import Mapping
from typing import Any, Self

import pydantic

from emu.errors import InputError, brief, unknown


class Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _name_the_nearest_key(cls, data: Any) -> Any:
        if isinstance(data, dict) and not data.keys() <= cls.__pydantic_fields__.keys():
            stray = next(key for key in data if key not in cls.__pydantic_fields__)
            raise unknown("key", stray, cls.__pydantic_fields__)
        return data

    @classmethod
    def parse(cls, data: object) -> Self:
        try:
            return cls.model_validate(data)
        except pydantic.ValidationError as error:
            raise InputError(_describe(error.errors()[0])) from None


def _describe(error: Mapping[str, Any]) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    given = error["input"]
    match error["type"]:
        case "value_error":
            problem = str(error["ctx"]["error"])
        case "missing":
            return f"the key {place!r} is missing"
        case "literal_error" if isinstance(given, str):
            choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            problem = str(unknown("value", given, choices))
        case "model_type" | "dict_type":
            problem = f"expected a table, got {brief(given)}"
        case "tuple_type" | "list_type":
            problem = f"expected a list, got {brief(given)}"
        case _:
            problem = f"{error['msg'].replace('Input should', 'it should')}, but is {brief(given)}"
    return f"{place}: {problem}" if place else problem


def parse_settings(text: str, example: str) -> dict[str, Any]:
    """What follows the colon in `name:key=value,key=value`."""
    found: dict[str, Any] = {}
    for item in filter(str.strip, text.replace(":", ",").split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise InputError(f"a setting is written KEY=VALUE, as in {example}, not {brief(item)}")
        try:
            found[key] = int(value) if value.isdecimal() else float(value)
        except ValueError:
            found[key] = {"true": True, "false": False}.get(value.lower(), value)
    return found
