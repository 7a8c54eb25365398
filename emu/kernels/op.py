"""An op, defined once by a function over a `Machine`.

The function's signature is the op's: parameters annotated as arrays are its tensors, and the rest are its options,
which pydantic validates. The same names are the keys of a kernel file.
"""

import functools
import inspect
import math
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic

from emu.dtypes import exact
from emu.dtypes.formats import BOOL, F32, F64, INT64, Array, Format, format_of
from emu.dtypes.tensors import MAX_RANK
from emu.errors import InputError, brief, unknown
from emu.host.float_mode import keeping_subnormals
from emu.host.records import Record
from emu.isa.machine import Machine
from emu.isa.units import Scaling
from emu.kernels.example import Example
from emu.kernels.natures import Multiplies, Nature
from emu.kernels.types import TensorType, type_of

Number = bool | int | float

# A tensor, or a number that is rounded once to the type of the op's other operands.
Operand = Annotated[Array, "peer"]

NON_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}  # JSON has no other way to write them.

Flag = pydantic.StrictBool
Integer = Annotated[pydantic.StrictInt, pydantic.Field(gt=-(2**63), lt=2**63)]
Count = Annotated[pydantic.StrictInt, pydantic.Field(ge=1, lt=2**62)]
Real = Annotated[
    pydantic.StrictFloat,
    pydantic.BeforeValidator(lambda given: NON_FINITE.get(given, given) if isinstance(given, str) else given),
]


class Slot(NamedTuple):
    """A parameter that takes a tensor."""

    required: bool
    is_list: bool
    number_as: Format | Literal["peer"] | None


class Request(NamedTuple):
    """A product that an op needs of the target: the arguments of `Machine.select`."""

    a: Format
    b: Format
    accumulate: Format
    instruction: str | None
    scaling: Scaling | None = None


@dataclass(frozen=True, eq=False)
class Op:
    """An op and its traits, which are all that the rest of emu knows of it. docs/adding-an-op.md says who reads each.

    Each function among the traits gets those of the op's tensors (as types) and options that its parameters name.
    """

    compute: Callable[..., Any]
    rule: Callable[..., TensorType | tuple[TensorType, ...]]
    nature: Nature
    products: Callable[..., list[Request]] | None = None  # What it asks of a matrix unit, if its nature multiplies.
    # own: a NaN result is the one that the target's arithmetic returns. moved: it comes from an operand.
    nan: Literal["own", "moved", "unknown"] = "unknown"
    chip_approximation: bool = False  # Its option `instruction` names one of a target's `approximations`.
    library: Callable[..., str | None] | None = None  # Whose steps it follows with these options, if anyone's.

    # For generated inputs and fuzzing.
    example: Example = field(default_factory=Example)
    domain: Callable[..., dict[str, tuple[float, float]]] | None = None  # Where generated inputs should lie.
    # Where the scale that it quantises x by comes from: an operand, or each group's greatest magnitude.
    quantizes_by: Literal["given_scale", "power_of_two", "rounded_scale"] | None = None

    # For explain: the values that a device may have used for an option, in place of the kernel's.
    alternatives: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)

    # For the passes. A chip with limited types has them by class of op; a conversion has every type.
    type_class: Literal["elementwise", "conversion", "searching", "pooling"] = "elementwise"
    reads_bits: bool = False  # A pass may not narrow its operands.

    # For the backends. `torch` and `onnx` name a function and an operator that take the op's tensors in order.
    torch: str | None = None
    onnx: str | None = None
    # The same mathematics from other ops, for the backends that approximate. It gets all the op's arguments by name.
    equivalent: Callable[..., Any] | None = None
    on_host: bool = False  # It computes with numpy, and not only with the machine's primitives.

    slots: dict[str, Slot] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        for name, parameter in self.parameters.items():
            if slot := _slot(parameter):
                self.slots[name] = slot
        if isinstance(self.nature, Multiplies) != (self.products is not None):
            raise TypeError(f"{self.name} must have both `products` and a nature that multiplies, or neither")
        if (self.torch or self.onnx) and self.option_names:
            raise TypeError(f"a name in `torch` or `onnx` would ignore the options of {self.name}. Give `equivalent`")
        strays = set(self.nature.named_tensors()) - self.slots.keys()
        strays |= self.alternatives.keys() - self.option_names
        if strays:
            raise TypeError(f"the traits of {self.name} name {sorted(strays)}, which it does not take")

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return self.compute.__name__

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.compute).parameters.items())[1:])

    @property
    def option_names(self) -> list[str]:
        return [name for name in self.parameters if name not in self.slots]

    @property
    def scales(self) -> list[str]:
        """The tensors that are scales: those that take a plain number as float32."""
        return [name for name, slot in self.slots.items() if slot.number_as == F32]

    @property
    def multiplied(self) -> tuple[str, ...]:
        """The tensors that a matrix unit multiplies."""
        return self.nature.operands if isinstance(self.nature, Multiplies) else ()

    @functools.cached_property
    def options_model(self) -> type[Record]:
        fields: dict[str, Any] = {
            name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
            for name, parameter in self.parameters.items()
            if name not in self.slots
        }
        model: type[Record] = pydantic.create_model(self.name, __base__=_Options, **fields)
        return model

    @keeping_subnormals
    def parse_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if "target" in given:
            raise InputError(
                "a kernel names no target, so that it runs on all of them. Give the target when you run it"
            )
        if strays := [key for key in given if key not in self.parameters]:
            raise unknown("key", strays[0], self.parameters)
        return dict(self.options_model.parse({key: _plain(value) for key, value in given.items()}))

    def bind_tensors(self, args: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
        """Tensors by parameter, in the op's order and without the absent ones. A list parameter gets a tuple."""
        if not isinstance(args, Mapping):
            if any(slot.is_list for slot in self.slots.values()):
                args = [args]
            if len(args) > len(self.slots):
                raise InputError(
                    f"it takes at most {len(self.slots)} tensors ({', '.join(self.slots)}), not {len(args)}"
                )
            args = dict(zip(self.slots, args, strict=False))
        if strays := [name for name in args if name not in self.slots]:
            raise unknown("tensor parameter", strays[0], self.slots)
        bound = {}
        for name, slot in self.slots.items():
            if (value := args.get(name)) is None:
                if slot.required:
                    raise InputError(f"the tensor {name!r} is missing")
            elif slot.is_list and not (isinstance(value, list | tuple) and value):
                raise InputError(f"{name} must be a list of one or more tensors")
            else:
                bound[name] = tuple(value) if slot.is_list else value
        return bound

    def map_tensors(self, args: Mapping[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
        """`function` of every tensor. Numbers stay."""

        def one(value: Any) -> Any:
            return value if is_number(value) else function(value)

        return {
            name: tuple(map(one, value)) if self.slots[name].is_list else one(value) for name, value in args.items()
        }

    def with_numbers(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Replace each number among arrays or types by a scalar array of the type that it takes."""
        typed = dict(args)
        for name, value in args.items():
            if isinstance(value, tuple) and not isinstance(value, TensorType) and any(map(is_number, value)):
                raise InputError(f"{name} must hold tensors, not numbers")
            if is_number(value):
                typed[name] = scalar(value, self._number_format(name, args))
        return typed

    def _number_format(self, name: str, args: Mapping[str, Any]) -> Format:
        wanted = self.slots[name].number_as
        if isinstance(wanted, Format):
            return wanted
        peers = [
            value for key, value in args.items() if key == name or (wanted and self.slots[key].number_as == wanted)
        ]
        if tensors := [peer for peer in peers if not is_number(peer)]:
            return format_of(tensors[0].dtype)
        kinds = set(map(type, peers))
        return F64 if float in kinds else INT64 if int in kinds else BOOL

    def types_of(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """The types of arrays, types and numbers."""
        return self.map_tensors(self.with_numbers(args), lambda x: x if isinstance(x, TensorType) else type_of(x))

    def result_types(self, types: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[TensorType, ...]:
        ruled = self.consult(self.rule, types, options)
        results: tuple[TensorType, ...] = (ruled,) if isinstance(ruled, TensorType) else ruled
        for result in results:
            if result.rank > MAX_RANK:
                raise InputError(f"the result would have {result.rank} dimensions; the limit is {MAX_RANK}")
            if math.prod(length for length in result.shape if isinstance(length, int) and length) >= 2**59:
                raise InputError(f"the result {result} is too large for any machine")
        return results

    def requests(self, types: Mapping[str, Any], options: Mapping[str, Any]) -> list[Request]:
        return self.consult(self.products, types, options) if self.products else []

    def library_followed(self, options: Mapping[str, Any]) -> str | None:
        return self.consult(self.library, {}, options) if self.library else None

    def consult(self, function: Callable[..., Any], types: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
        """Call one of the traits that are functions, with the types and options that it asks for."""
        names = _parameter_names(function)
        if names is None:
            return function(**types)
        return function(**{name: options[name] if name in options else types.get(name) for name in names})

    def evaluate(self, machine: Machine, args: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[Array, ...]:
        results = self.compute(machine, **self.with_numbers(args), **options)
        return results if isinstance(results, tuple) else (results,)


class _Options(Record):
    model_config = pydantic.ConfigDict(validate_default=True)


def is_number(value: object) -> bool:
    return type(value) in (bool, int, float)


@keeping_subnormals
def scalar(value: Number, form: Format) -> Array:
    """A number, rounded once. One that an integer type cannot hold is refused."""
    if not form.is_float and not (form.least <= value <= form.largest and value == int(value)):
        raise InputError(f"{brief(value)} is not a value of {form}, the type that this operand must have")
    return _scalar(value.hex() if isinstance(value, float) else value, form)


@functools.lru_cache(maxsize=4096)
def _scalar(value: str | int, form: Format) -> Array:
    code = exact.encode(exact.number(float.fromhex(value) if isinstance(value, str) else value), form)
    array = np.array(code, form.code_dtype).view(form.dtype)
    array.flags.writeable = False
    return array


def _plain(value: Any) -> Any:
    """Options may hold numpy's numbers."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _slot(parameter: inspect.Parameter) -> Slot | None:
    annotation, required = parameter.annotation, parameter.default is parameter.empty
    if parameter.default is None:
        annotation = typing.get_args(annotation)[0]
    if annotation in (Array, Sequence[Array]):
        return Slot(required, annotation != Array, None)
    if typing.get_origin(annotation) is Annotated and typing.get_args(annotation)[0] == Array:
        return Slot(required, False, typing.get_args(annotation)[1])
    return None


@functools.cache
def _parameter_names(function: Callable[..., Any]) -> tuple[str, ...] | None:
    """None if it takes **operands: then it gets all the tensors and no options."""
    parameters = inspect.signature(function).parameters.values()
    return (
        None if any(item.kind is item.VAR_KEYWORD for item in parameters) else tuple(item.name for item in parameters)
    )
