"""What `api_name` stands for: one of our ops, another library's name for one, or a kernel's file."""

import functools
import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from emu.dtypes.formats import F32, Format
from emu.errors import InputError, UnsupportedError, brief, near_name, unknown
from emu.kernels.defining import recorder
from emu.kernels.evaluate import bind_dimensions
from emu.kernels.files import load
from emu.kernels.graph import Kernel, needed_nodes
from emu.kernels.op import Op, is_number
from emu.kernels.registry import all_ops, op_functions
from emu.kernels.trace import Symbol, Trace
from emu.kernels.types import TensorType
from emu.suite.tables import aclnn, kit
from emu.suite.tables.literals import plain

# By parameter: a type, a list of them, or a number.
Arguments = Mapping[str, Any]
# For each listed output, its type if that is stated, or False if it is absent.
OutputTypes = Sequence[Format | bool | None]


class Api(ABC):
    name: str
    tensors: list[str]
    scalars: list[str]
    known: Sequence[str] = ()  # The tensors whose values it takes from the attributes.
    is_in_place = False  # Whether its first tensor is also its output.
    is_foreign = False  # Whether a row that does not fit it may still be valid, in a form that we have not mapped.

    @abstractmethod
    def attribute_name(self, key: str) -> str:
        """Its own spelling."""

    def check_attributes(self, attributes: Mapping[str, Any], outputs: OutputTypes) -> dict[str, Any]:
        """With those that the outputs' types imply."""
        return dict(attributes)

    @abstractmethod
    def kernel(self, arguments: Arguments, attributes: Mapping[str, Any], outputs: OutputTypes) -> Kernel: ...


def element_name(parameter: str, position: int) -> str:
    return f"{parameter}_{position}"


def _letters(name: str) -> str:
    return name.lower().replace("_", "")


def find_api(text: str, folder: Path) -> Api:
    """A file is looked for beside the table, and then from here."""
    if text.lower().endswith((".toml", ".json", ".onnx")):
        path = Path(os.path.expanduser(text.replace("\\", "/")))
        return _file_api(path if os.path.exists(path) and not os.path.exists(folder / path) else folder / path)
    return _named_api(plain(text))


def forget_files() -> None:
    """A run reads its kernel files for itself, since they or their constants may have changed since the last."""
    _file_api.cache_clear()


@functools.lru_cache(maxsize=16)
def _file_api(path: Path) -> Api:
    return FileApi(path)


@functools.lru_cache(maxsize=1024)
def _named_api(text: str) -> Api:
    foreign = text.replace("tensorflow.", "tf.", 1)
    if function := kit.APIS.get(foreign.removesuffix("_")):
        return MappedApi(foreign, function, is_in_place=foreign.endswith("_"), is_foreign=True)
    names = {_letters(name): name for name in (*all_ops(), *aclnn.APIS)}
    typed = _letters(text).removeprefix("emu.")
    if (name := names.get(typed) or names.get(typed.replace("aclnninplace", "aclnn"))) is None:
        # The prefix would make any two aclnn names look near.
        stems = {name.removeprefix("aclnn"): name for name in (aclnn.APIS if text.startswith("aclnn") else all_ops())}
        near = near_name(text.removeprefix("aclnn"), stems)
        raise UnsupportedError(f"unknown op {brief(text)}." + (f" Did you mean {stems[near]!r}?" if near else ""))
    if name in aclnn.APIS:
        return MappedApi(name, aclnn.APIS[name], is_in_place=typed.startswith("aclnninplace"))
    return OpApi(all_ops()[name])


def _traced(arguments: Arguments, outputs: OutputTypes, compute: Callable[..., Any]) -> Kernel:
    types: dict[str, TensorType] = {}
    for name, given in arguments.items():
        if isinstance(given, list):
            types |= {element_name(name, position): item for position, item in enumerate(given)}
        elif isinstance(given, TensorType):
            types[name] = given
    trace = Trace(types)

    def value(name: str, given: Any) -> Any:
        if isinstance(given, list):
            return [Symbol(trace, element_name(name, position)) for position in range(len(given))]
        return Symbol(trace, name) if name in types else given

    token = recorder.set(trace.record)
    try:
        returned = compute({name: value(name, given) for name, given in arguments.items()})
        results = returned if isinstance(returned, tuple) else (returned,)
        if len(outputs) > len(results):
            raise InputError(f"the row lists {len(outputs)} outputs, but the op has {len(results)}")
        wanted = zip(results, outputs or [None] * len(results), strict=False)
        whole = trace.finish(
            {
                f"y{position or ''}": aclnn.as_type(y, form) if isinstance(form, Format) else y
                for position, (y, form) in enumerate(wanted)
                if form is not False
            }
        )
    finally:
        recorder.reset(token)
    return Kernel(whole.inputs, needed_nodes(whole.nodes, whole.outputs), whole.outputs, whole.constants)


class OpApi(Api):
    def __init__(self, op: Op) -> None:
        self.op, self.name, self.tensors, self.scalars = op, op.name, list(op.slots), list(op.slots)

    def attribute_name(self, key: str) -> str:
        synonym = {"dim": "axis", "keepdim": "keepdims"}.get(_letters(key), _letters(key))
        if not (name := next((name for name in self.op.parameters if _letters(name) == synonym), None)):
            raise unknown(f"attribute of {self.name}", key, self.op.parameters)
        return name

    def check_attributes(self, attributes: Mapping[str, Any], outputs: OutputTypes) -> dict[str, Any]:
        key = next((key for key in ("dtype", "out_dtype") if key in self.op.parameters), None)
        implied = {key: outputs[0]} if key and outputs and isinstance(outputs[0], Format) else {}
        self.op.parse_options(options := implied | dict(attributes))
        return options

    def kernel(self, arguments: Arguments, attributes: Mapping[str, Any], outputs: OutputTypes) -> Kernel:
        return _traced(arguments, outputs, lambda values: op_functions()[self.name](**values, **attributes))


class MappedApi(Api):
    """A function of `aclnn` or of `kit`."""

    def __init__(self, name: str, function: Callable[..., Any], is_in_place: bool, is_foreign: bool = False) -> None:
        self.name, self.function, self.is_in_place, self.is_foreign = name, function, is_in_place, is_foreign
        listed = inspect.signature(self.function).parameters.values()
        self.parameters = {item.name: item for item in listed if item.kind is not item.VAR_KEYWORD}
        self.tensors = [item.name for item in listed if item.kind is item.POSITIONAL_OR_KEYWORD]
        self.scalars = [item.name for item in listed if item.annotation is aclnn.Scalar]
        self.known = [item.name for item in listed if item.annotation is aclnn.Known]
        takes_settings = len(self.parameters) < len(listed)
        settings = list(all_ops()["matmul"].options_model.model_fields) if takes_settings else []
        self.names = [*self.parameters, *settings]

    def attribute_name(self, key: str) -> str:
        """Versions of aclnn differ in letter case, and between dim and dims."""
        stem = _letters(key).removesuffix("optional")
        stem = {"axis": "dim", "min": "clipvaluemin", "max": "clipvaluemax"}.get(stem, stem).removesuffix("s")
        if not (name := next((name for name in self.names if _letters(name).removesuffix("s") == stem), None)):
            raise unknown(f"attribute of {self.name}", key, self.names)
        return name

    def check_attributes(self, attributes: Mapping[str, Any], outputs: OutputTypes) -> dict[str, Any]:
        found = dict(attributes)
        if "dtype" in found:
            found["dtype"] = aclnn.dtype_attribute(found["dtype"])
        elif self.name == "aclnnCast" and outputs and isinstance(outputs[0], Format):
            found["dtype"] = outputs[0]
        return found

    def kernel(self, arguments: Arguments, attributes: Mapping[str, Any], outputs: OutputTypes) -> Kernel:
        for name, parameter in self.parameters.items():
            if parameter.default is parameter.empty and name not in arguments and name not in attributes:
                raise InputError(f"{self.name} needs {name!r}, which neither the tensors nor the attributes give")
            if name in self.tensors and is_number(given := arguments.get(name)):
                raise InputError(f"{name} must be a tensor, not {brief(given)}")
        try:
            return self._kernel(arguments, attributes, outputs)
        except InputError as error:
            if self._fails_for_its_types(arguments, attributes):
                raise UnsupportedError(str(error)) from None
            raise

    def _kernel(self, arguments: Arguments, attributes: Mapping[str, Any], outputs: OutputTypes) -> Kernel:
        def compute(values: dict[str, Any]) -> Any:
            try:
                returned = self.function(**values | dict(attributes))
            except (TypeError, AttributeError) as error:
                raise InputError(f"an argument of {self.name} is of the wrong kind: {error}") from None
            y, *others = returned if isinstance(returned, tuple) else (returned,)
            first = next((value for name, value in values.items() if name not in self.known), None)
            if not (outputs and outputs[0]) and isinstance(first, Symbol):
                keeps_type = first.format.is_float and y.format.is_float
                y = aclnn.as_type(y, attributes.get("dtype") or (first.format if keeps_type else y.format))
            return y, *others

        return _traced(arguments, outputs, compute)

    def _fails_for_its_types(self, arguments: Arguments, attributes: Mapping[str, Any]) -> bool:
        """aclnn promotes types, and takes some that our ops do not. Such a row is valid."""

        def retyped(name: str, given: Any, form: Format) -> Any:
            if isinstance(given, list):
                return [retyped(name, item, form) for item in given]
            is_data = isinstance(given, TensorType) and name not in ("index", "indices", "condition")
            return given.as_type(form) if is_data else given

        form = aclnn.dtype_attribute("bool") if "Logical" in self.name else F32
        try:
            self._kernel({name: retyped(name, given, form) for name, given in arguments.items()}, attributes, ())
        except InputError:
            return False
        return True


class FileApi(Api):
    def __init__(self, path: Path) -> None:
        self.loaded = load(path)
        self.name, self.tensors, self.scalars = path.name, list(self.loaded.inputs), list(self.loaded.inputs)

    def attribute_name(self, key: str) -> str:
        """An attribute may fix a small input's values."""
        if key not in self.tensors:
            raise unknown("input", key, self.tensors)
        return key

    def kernel(self, arguments: Arguments, attributes: Mapping[str, Any], outputs: OutputTypes) -> Kernel:
        lengths: dict[str, int] = {}
        for name, declared in self.loaded.inputs.items():
            if not isinstance(arguments.get(name), TensorType):
                raise InputError(f"the input {name!r}, {declared}, needs one shape")
            try:
                bind_dimensions(declared, arguments[name], lengths)
            except InputError as error:
                raise InputError(f"input {name!r}: {str(error).partition('. ')[0]}") from None
        kernel = self.loaded.specialised(arguments)
        if outputs and len(outputs) != len(kernel.outputs):
            raise InputError(f"the row lists {len(outputs)} outputs, but the kernel has {len(kernel.outputs)}")
        return kernel
