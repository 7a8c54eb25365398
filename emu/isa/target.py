"""A chip, as a record."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic

from emu.dtypes.formats import F32, F64, Format, Precision
from emu.errors import InputError, located, unknown
from emu.host.records import Record
from emu.isa.units import IEEE_CHAINS, Unit, ieee_units

Defaults = Annotated[
    tuple[tuple[Precision, str], ...],
    pydantic.BeforeValidator(lambda given: tuple(given.items()) if isinstance(given, Mapping) else given),
    pydantic.PlainSerializer(lambda pairs: {str(form): instruction for form, instruction in pairs}),
]


class Target(Record):
    """A chip: its matrix units, and the instruction that each type of first operand uses by default."""

    name: Annotated[str, pydantic.Field(min_length=1, max_length=200)]
    description: str = ""
    aliases: tuple[str, ...] = ()
    defines_nan: pydantic.StrictBool = False  # Whether its arithmetic is known to return the all-ones NaN.
    gfx: str | None = None  # An AMD chip's name, by which `legalize` knows its types.
    defaults: Defaults = ()
    units: tuple[Unit, ...] = ()

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<emu.Target {self.name}>"

    def __hash__(self) -> int:
        return hash(self.name)

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        seen: set[tuple[Any, ...]] = set()
        for unit in self.units:
            if unit.family in IEEE_CHAINS or unit.instruction.partition(".")[0] in IEEE_CHAINS:
                raise InputError("every target has fma and mul_add already: make them a default, not a unit")
            for key in {(unit.instruction, a, b, unit.accumulate, unit.scaling) for a in unit.a for b in unit.b}:
                if key in seen:
                    raise InputError("two units are {} for {} x {} into {}".format(*key))
                seen.add(key)
        for form, instruction in self.defaults:
            able = {unit.instruction: None for unit in self.all_units if form in unit.a and not unit.scaling}
            if instruction not in able:
                with located(f"defaults.{form}"):
                    raise unknown(f"{form} instruction", instruction, able)
        return self

    @property
    def all_units(self) -> tuple[Unit, ...]:
        return self.units + ieee_units()

    def default_instructions(self) -> dict[Format, str]:
        """Where `defaults` is silent, the first unit that takes a type is its default."""
        found: dict[Format, str] = {F64: "fma", F32: "fma"}
        for unit in self.units:
            found |= {form: unit.instruction for form in unit.a if form not in found and not unit.scaling}
        return found | dict(self.defaults)
