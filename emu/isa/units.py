"""A matrix unit: one instruction on one set of types. Each family in `families/` is a subclass of `Unit`."""

import functools
import re
from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import pydantic

from emu.dtypes.formats import BF16, F16, FORMATS, TF32, Array, DType, Format, Precision
from emu.errors import InputError, brief
from emu.host.records import Record
from emu.isa.traits import ErrorRate, GeneralStep, Parameters, Reading, Tiling

Evidence = Literal["recorded", "published", "assumed"]

EVIDENCE_ORDER: tuple[Evidence, ...] = ("assumed", "published", "recorded")
IEEE_CHAINS = ("fma", "mul_add")  # The instructions that every target has.
# The orders in which RDNA4's instructions take their groups.
ONE_GROUP, TWO_GROUPS, WAVE32, WAVE64 = (0,), (0, 1), (0, 1, 4, 5, 2, 3, 6, 7), (0, 2, 1, 3)

MAX_BLOCK_LENGTH = 128
MAX_ALIGNMENT_BITS = 40

SMALL_FLOATS = tuple(form for form in FORMATS.values() if form.is_float and form.bits <= 8 and form.has_zero)
SMALL_INTEGERS = tuple(form for form in FORMATS.values() if form.kind == "int" and form.bits <= 8)
NARROW_FLOATS = (TF32, F16, BF16, *SMALL_FLOATS)

_SHARED_PARAMETERS = (
    "alignment_bits", "exponent_floor", "result_bits", "rounding", "instruction_length", "scale", "scale_length",
)  # fmt: skip

Length = Annotated[pydantic.StrictInt, pydantic.Field(ge=1, le=MAX_BLOCK_LENGTH)]
AlignmentBits = Annotated[pydantic.StrictInt, pydantic.Field(ge=1, le=MAX_ALIGNMENT_BITS)]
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


class Scales(NamedTuple):
    """The scales of a product of a [..., M, K] and b [..., K, N], one for each group of K. The last may be short."""

    a: Array  # [..., M, groups]
    b: Array  # [..., groups, N]

    def part(self, groups: slice | Array) -> "Scales":
        return Scales(self.a[..., groups], self.b[..., groups, :])


def _instruction_name(given: str) -> str:
    name = given.strip().lower()
    if not re.fullmatch(r"[a-z]\w{0,31}(\.\w{1,31}){0,3}", name, re.ASCII):
        raise InputError(f"{brief(given)} is not a name such as 'mma' or 'mma.m8n8k4'")
    return name


class Unit(Record):
    """docs/arithmetic.md defines each family and parameter, and docs/chips.md says how to add a family.

    Code outside a family asks a unit for these traits and methods, and never for its letter.
    """

    # A family sets each of these.
    letter: ClassVar[str]  # The value of `family`. A target file may also give the name of the family's module.
    operand_types: ClassVar[tuple[Format, ...]]
    accumulator_types: ClassVar[tuple[Format, ...]]
    block_multiple: ClassVar[int]  # `block_length` must be a multiple of it.
    reading: ClassVar[Reading]
    zero_block_changes_c: ClassVar[bool]  # Whether a further block of zeros can change a finished chain's result.
    probe_order: ClassVar[int | None]  # `emu probe` tries the lowest first, and declines a family that has None.

    is_ieee_chain: ClassVar[bool] = False  # Whether it is scalar arithmetic, which needs no matrix unit.
    nan_code: ClassVar[int | None] = 0x7FFFFFFF  # Of every NaN result, as a float32. With None, the step says which.

    instruction: Annotated[str, pydantic.AfterValidator(_instruction_name)]
    a: Types
    b: Types
    accumulate: DType
    family: str
    block_length: Length
    # Any unit can be asked for these. A family that takes one declares it again, with its range and no default.
    alignment_bits: int | None = None
    exponent_floor: int | None = None
    result_bits: int | None = None
    rounding: str | None = None
    instruction_length: int | None = None
    scale: DType | None = None
    scale_length: int | None = None

    evidence: Evidence = "assumed"
    mixed_evidence: Evidence | None = None  # Where a and b differ in type, if it is weaker there.
    source: str = ""

    def __hash__(self) -> int:
        return hash((self.instruction, self.family, self.block_length, self.alignment_bits))

    @abstractmethod
    def tiling(self, a: Format, b: Format) -> Tiling | None:
        """The SIMD loop for these operands. With None, the general step computes every output."""

    @abstractmethod
    def general_step(self) -> GeneralStep | None:
        """None for a unit whose tile is exact on every value."""

    @abstractmethod
    def error_rate(self) -> ErrorRate:
        """For `bound`. docs/bound.md derives each family's."""

    @abstractmethod
    def may_clamp(self, a: Array, b: Array, reach: Array) -> Array | bool:
        """Which outputs may saturate, given the operands' magnitudes and a bound on each output's partial sums."""

    @abstractmethod
    def cpu_instruction(self) -> str | None:
        """The instruction of an x86 target that gives the same bits, if any does. oneDNN is held to that."""

    @classmethod
    def guesses(cls, operand: Format, accumulate: Format) -> Iterator[Parameters]:
        """For `emu probe`: the family's own parameters in every combination, apart from those of `completions`."""
        yield {}

    @classmethod
    def with_block_length(cls, guess: Parameters, length: int) -> Parameters | None:
        """For `emu probe`: the guess with another block length, or None if the family has no such blocks."""
        return None if length % cls.block_multiple else guess | {"block_length": length}

    @classmethod
    def completions(cls, guess: Parameters) -> list[Parameters]:
        """For `emu probe`: the guess with each value of the parameters that only its last trials can show."""
        return [guess]

    @classmethod
    @functools.cache
    def parameter_names(cls) -> tuple[str, ...]:
        """The keys that this family adds to those of every unit."""

        def is_own(name: str) -> bool:
            common = Unit.model_fields.get(name)
            return common is None or (cls.model_fields[name].is_required() and not common.is_required())

        return tuple(filter(is_own, cls.model_fields))

    @pydantic.model_validator(mode="before")
    @classmethod
    def _has_its_familys_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not data.keys() <= cls.model_fields.keys():
            return data  # `Record` says what is wrong with it.
        for name in cls.parameter_names():
            if data.get(name) is None and cls.model_fields[name].is_required():
                raise InputError(f"family {cls.letter} needs {name}")
        for name in _SHARED_PARAMETERS:
            if data.get(name) is not None and name not in cls.parameter_names():
                raise InputError(f"family {cls.letter} does not take {name}")
        return {"b": data["a"]} | data if "a" in data else data

    @pydantic.model_validator(mode="after")
    def _fits_its_family(self) -> Self:
        family = f"family {self.letter}"
        if strays := [form for form in self.a + self.b if form not in self.operand_types]:
            raise InputError(f"{family} takes {', '.join(map(str, self.operand_types))}, not {strays[0]}")
        if self.accumulate not in self.accumulator_types:
            raise InputError(f"{family} accumulates in {' or '.join(map(str, self.accumulator_types))}")
        multiple = self.scale_length or self.block_multiple
        if self.block_length % multiple:
            raise InputError(f"block_length is {self.block_length}, but {family} needs a multiple of {multiple}")
        return self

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
        """Every parameter that the bits depend on, apart from the operands' types. Manifests hold its hash."""
        names = ("family", "accumulate", "block_length", *self.parameter_names())
        return {name: getattr(self, name) for name in names}

    def arithmetic_text(self) -> str:
        letters = {"L": self.block_length, "F": self.alignment_bits, "floor": self.exponent_floor}
        return " ".join([self.family, *(f"{letter}={value}" for letter, value in letters.items() if value is not None)])

    def operands_text(self) -> str:
        types = " x ".join(dict.fromkeys(" ".join(map(str, side)) for side in (self.a, self.b)))
        return f"{types}, {self.scaling}" if self.scaling else types
