"""A matrix unit: one instruction on one set of types, with the parameters of its arithmetic."""

import functools
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

import pydantic

from emu.dtypes.formats import (
    BF16,
    E2M1,
    E4M3,
    E8M0,
    F16,
    F32,
    F64,
    FORMATS,
    INT32,
    INT64,
    TF32,
    DType,
    Format,
    Precision,
)
from emu.errors import InputError, brief
from emu.host.records import Record

Evidence = Literal["recorded", "published", "assumed"]
Family = Literal["T", "S", "G", "H", "E", "P", "R", "R2", "int", "int_saturating", "int_pairs", "fma", "mul_add"]

EVIDENCE_ORDER: tuple[Evidence, ...] = ("assumed", "published", "recorded")
IEEE_CHAINS: tuple[Family, ...] = ("fma", "mul_add")
MAX_BLOCK_LENGTH = 128
GROUP_LENGTH = 16  # Family G adds this many products exactly.

SMALL_FLOATS = tuple(form for form in FORMATS.values() if form.is_float and form.bits <= 8 and form.has_zero)
SMALL_INTEGERS = tuple(form for form in FORMATS.values() if form.kind == "int" and form.bits <= 8)
NARROW_FLOATS = (TF32, F16, BF16, *SMALL_FLOATS)

_ALIGNED = ("alignment_bits", "exponent_floor", "result_bits", "rounding")
_PARAMETERS: dict[str, tuple[str, ...]] = {
    "T": _ALIGNED,
    "S": (*_ALIGNED, "scale", "scale_length"),
    "G": (*_ALIGNED, "scale", "scale_length"),
    "H": _ALIGNED,
    "P": ("instruction_length",),
    "R": ("alignment_bits",),
    "R2": ("alignment_bits",),
}

Length = Annotated[pydantic.StrictInt, pydantic.Field(ge=1, le=MAX_BLOCK_LENGTH)]
Types = Annotated[
    tuple[Precision, ...],
    pydantic.BeforeValidator(lambda given: (given,) if isinstance(given, str | Format) else given),
    pydantic.Field(min_length=1),
]


class Scaling(NamedTuple):
    """Scales that a unit applies itself: their type, and how many elements along K share one."""

    dtype: Format
    group: int

    def __str__(self) -> str:
        return f"{self.dtype} scales per {self.group}"


def _instruction_name(given: str) -> str:
    if not re.fullmatch(r"[a-z]\w{0,31}(\.\w{1,31}){0,3}", name := given.strip().lower(), re.ASCII):
        raise InputError(f"{brief(given)} is not a name such as 'mma' or 'mma.m8n8k4'")
    return name


class Unit(Record):
    """docs/arithmetic.md defines each family and parameter."""

    instruction: Annotated[str, pydantic.AfterValidator(_instruction_name)]
    a: Types
    b: Types
    accumulate: DType
    family: Family
    block_length: Length
    alignment_bits: Annotated[pydantic.StrictInt, pydantic.Field(ge=1, le=40)] | None = None
    exponent_floor: Annotated[pydantic.StrictInt, pydantic.Field(ge=-300, le=0)] | None = None
    result_bits: Annotated[pydantic.StrictInt, pydantic.Field(ge=1)] | None = None
    rounding: Literal["toward_zero", "nearest_even"] | None = None
    instruction_length: Length | None = None
    scale: DType | None = None
    scale_length: Length | None = None
    evidence: Evidence = "assumed"
    mixed_evidence: Evidence | None = None  # Where a and b differ in type, if it is weaker there.
    source: str = ""

    def __hash__(self) -> int:
        return hash((self.instruction, self.family, self.block_length, self.alignment_bits))

    @pydantic.model_validator(mode="before")
    @classmethod
    def _b_defaults_to_a(cls, data: Any) -> Any:
        return {"b": data["a"]} | data if isinstance(data, dict) and "a" in data else data

    @pydantic.model_validator(mode="after")
    def _fits_its_family(self) -> Self:
        needed = _PARAMETERS.get(self.family, ())
        for name in (*_ALIGNED, "instruction_length", "scale", "scale_length"):
            if (getattr(self, name) is None) == (name in needed):
                raise InputError(f"family {self.family} {'needs' if name in needed else 'does not take'} {name}")
        if self.family not in IEEE_CHAINS:
            self._check_types()
            self._check_sizes()
        return self

    def _check_types(self) -> None:
        operands = (
            SMALL_INTEGERS
            if self.is_integer
            else {"H": SMALL_FLOATS, "S": SMALL_FLOATS, "G": (E2M1,)}.get(self.family, NARROW_FLOATS)
        )
        if strays := [form for form in self.a + self.b if form not in operands]:
            raise InputError(f"family {self.family} takes {', '.join(map(str, operands))}, not {strays[0]}")
        results = (INT32,) if self.is_integer else (F32, F16) if self.family in ("T", "H") else (F32,)
        if self.accumulate not in results:
            raise InputError(f"family {self.family} accumulates in {' or '.join(map(str, results))}")
        if self.scale not in (None, E8M0, E4M3 if self.family == "G" else E8M0):
            raise InputError(f"scale is {self.scale}, but must be e8m0, or in family G e4m3")

    def _check_sizes(self) -> None:
        length = self.block_length
        if length % (multiple := self.scale_length or {"H": 4, "R2": 2, "int_pairs": 2}.get(self.family, 1)):
            raise InputError(f"block_length is {length}, but family {self.family} needs a multiple of {multiple}")
        if self.family == "P" and (length & (length - 1) or self.step % length):
            raise InputError("family P needs a block_length that is a power of two and divides instruction_length")
        if self.family == "G" and ((self.scale_length or 0) % GROUP_LENGTH or (self.alignment_bits or 0) > 37):
            raise InputError(
                f"family G needs a scale_length that is a multiple of {GROUP_LENGTH}, and at most 37 alignment_bits"
            )
        if (self.result_bits or 0) > self.accumulate.fraction_bits:
            raise InputError(
                f"result_bits is {self.result_bits}, but {self.accumulate} has only "
                f"{self.accumulate.fraction_bits} fraction bits"
            )

    @property
    def is_integer(self) -> bool:
        return self.family.startswith("int")

    @property
    def step(self) -> int:
        """K is padded with +0 to a multiple of this, and a chain may be cut and resumed at any such multiple."""
        return self.instruction_length or self.block_length

    @property
    def scaling(self) -> Scaling | None:
        return Scaling(self.scale, self.scale_length) if self.scale and self.scale_length else None

    def takes(self, a: Format, b: Format) -> bool:
        return a in self.a and b in self.b

    def evidence_for(self, a: Format, b: Format) -> Evidence:
        return self.mixed_evidence if self.mixed_evidence and a != b else self.evidence

    def arithmetic(self) -> dict[str, Any]:
        """Every parameter that the bits depend on, apart from the operands' types."""
        names = ("family", "accumulate", "block_length", *_PARAMETERS.get(self.family, ()))
        return {name: getattr(self, name) for name in names}

    def arithmetic_text(self) -> str:
        letters = {"L": self.block_length, "F": self.alignment_bits, "floor": self.exponent_floor}
        return " ".join([self.family, *(f"{letter}={value}" for letter, value in letters.items() if value is not None)])

    def operands_text(self) -> str:
        types = " x ".join(dict.fromkeys(" ".join(map(str, side)) for side in (self.a, self.b)))
        return f"{types}, {self.scaling}" if self.scaling else types


@functools.cache
def ieee_units() -> tuple[Unit, ...]:
    """The two chains in ascending k that every target has."""
    wide_integers = [form for form in FORMATS.values() if form.kind == "int" and form.bits > 8]
    accumulators: dict[tuple[Format, ...], tuple[Format, ...]] = {
        (F64,): (F64,),
        **dict.fromkeys([(F32,), (TF32,), (F16,), (BF16,), SMALL_FLOATS], (F32, F64, F16, BF16)),
        SMALL_INTEGERS: (INT32, INT64),
        **{(form,): (INT32, INT64) if form.bits < 64 else (INT64,) for form in wide_integers},
    }
    return tuple(
        Unit(
            instruction=chain,
            a=operands,
            b=operands,
            accumulate=accumulate,
            family=chain,
            block_length=1,
            evidence="published",
            source="IEEE 754" if accumulate.is_float else "two's complement arithmetic",
        )
        for chain in IEEE_CHAINS
        for operands, choices in accumulators.items()
        for accumulate in choices
    )
