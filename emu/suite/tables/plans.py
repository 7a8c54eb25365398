"""A case as a kernel, with the layout and the range of each of its tensors."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np

from emu.dtypes.formats import Array, Format
from emu.dtypes.tensors import shape_text
from emu.errors import InputError, UnsupportedError, brief
from emu.kernels.graph import Kernel
from emu.kernels.inputs import domains
from emu.kernels.op import is_number, scalar
from emu.kernels.types import TensorType, differ, element_count
from emu.suite.tables.apis import Api, FileApi, element_name, find_api
from emu.suite.tables.cases import Case
from emu.suite.views import View

_USUAL_RANGE = (-2, 2)
_SHAPES, _DTYPES = "tensor_view_shapes", "tensor_dtypes"
_LAYOUT = ("tensor_storage_shapes", "tensor_view_strides", "tensor_view_offsets")


class Operand(NamedTuple):
    name: str
    role: Literal["input", "scalar"]
    index: int  # type: ignore[assignment]  # Among those of its role, absent ones too.
    dtype: Format
    view: View
    range: tuple[float, ...] | None  # Low, high, and values to plant.
    fixed: Array | None


class Output(NamedTuple):
    dtype: Format
    view: View | None  # None if its shape depends on the data.


class Plan(NamedTuple):
    api: str
    kernel: Kernel
    operands: tuple[Operand, ...]
    absent: tuple[int, ...]
    outputs: dict[str, Output]
    attributes: dict[str, Any]
    peak_bytes: int  # A generous guess.


class CellError(InputError):
    def __init__(self, column: str, message: str) -> None:
        super().__init__(message)
        self.column = column


class _Listed(NamedTuple):
    dtype: Format | None
    view: View | None


Entry = _Listed | list[_Listed] | None


@contextmanager
def _in_column(column: str) -> Iterator[None]:
    try:
        yield
    except CellError:
        raise
    except InputError as error:
        raise CellError(column, str(error)) from None


def plan_of(case: Case) -> Plan:
    if case.unsupported:
        raise UnsupportedError(case.unsupported)
    with _in_column("api_name"):
        api = find_api(case.api, case.table.parent)
    try:
        return _plan(case, api)
    except CellError as error:
        if api.is_foreign:
            raise UnsupportedError(f"{case.heading(error.column)}: {error}") from None
        raise


def _plan(case: Case, api: Api) -> Plan:
    entries = _entries(case, api)
    positions = _output_positions(case, api, len(entries))
    inputs = [entry for position, entry in enumerate(entries) if position not in positions]
    listed = _flat([entries[position] for position in positions]) or _kernel_table_outputs(case)
    has_one_type = len(case.values.get(_DTYPES, ())) == 1 and bool(positions)
    with _in_column("attributes"):
        attributes = {api.attribute_name(key): value for key, value in case.values.get("attributes", {}).items()}
    arguments, operands, absent = _bind_tensors(api, inputs, _input_ranges(case, entries, positions))
    operands += _bind_scalars(case, api, arguments)
    with _in_column("attributes"):
        operands = [_with_fixed_values(operand, attributes.get(operand.name)) for operand in operands]
        options = _bind_numbers(api, attributes, arguments)
        stated = [item is not None and item.dtype for item in listed]
        options = api.check_attributes(options, stated)
    with _in_column(_SHAPES):
        types = {operand.name: TensorType(operand.dtype, operand.view.shape) for operand in operands}
        if has_one_type:  # It was not meant for a comparison's bools, or for indices.
            own = api.kernel(arguments, options, ())
            for position, (form, name) in enumerate(zip(stated, own.outputs, strict=False)):
                if form and form.kind != own.types[name].dtype.kind:
                    stated[position] = own.types[name].dtype
        kernel = api.kernel(arguments, options, stated)
        types = kernel.infer(types)
        stated_types = [form for form in stated if form is not False]
        outputs = _outputs(kernel, types, [item for item in listed if item], stated_types, bool(positions))
    found = domains(kernel, types)
    operands = [_with_range(operand, found.get(operand.name), case) for operand in operands]
    return Plan(api.name, kernel, tuple(operands), absent, outputs, attributes, _peak_bytes(operands, outputs, types))


def _flat(entries: Sequence[Any]) -> list[Any]:
    return [item for entry in entries for item in (entry if isinstance(entry, list) else [entry])]


def _spread(column: str, given: Sequence[Any], shapes: Sequence[Any], one_for_all: bool) -> list[Any]:
    """A value for each tensor, nested as their shapes are."""
    if one_for_all and len(given) == 1:
        given = list(given) * len(shapes)
    if len(given) > len(shapes) or (one_for_all and 0 < len(given) < len(shapes)):
        raise CellError(column, f"it has {len(given)} entries for {len(shapes)} tensors")
    spread = []
    for position, shape in enumerate(shapes):
        value = given[position] if position < len(given) else None
        if isinstance(shape, list):
            value = _spread(column, value if isinstance(value, list) else [value], shape, True)
        elif isinstance(value, list):
            if len(value) != 1 and shape is not None:
                raise CellError(column, f"entry {position} is a list, but that tensor is not")
            value = value[0]
        spread.append(value)
    return spread


def _entries(case: Case, api: Api) -> list[Entry]:
    shapes, dtypes = case.values.get(_SHAPES, ()), case.values.get(_DTYPES, ())
    if isinstance(api, FileApi):
        declared = list(api.loaded.inputs.values())
        if not shapes and all(element_count(found.shape) is not None for found in declared):
            shapes = [found.shape for found in declared]
        dtypes = dtypes or [*(found.dtype for found in declared), *[None] * len(shapes)][: len(shapes)]
    for column, given in ((_SHAPES, shapes), (_DTYPES, dtypes)):
        if not given:
            raise CellError(column, f"it is blank, but must have an entry for each of {', '.join(api.tensors)}")
    layout = [_spread(column, case.values.get(column, ()), shapes, False) for column in _LAYOUT]

    def entry(shape: Any, dtype: Any, *placing: Any) -> Any:
        if isinstance(shape, list):
            return list(map(entry, shape, dtype, *placing))
        with _in_column(
            next((column for column, given in zip(_LAYOUT[1:], placing[1:], strict=True) if given), _LAYOUT[0])
        ):
            return None if shape is None else _Listed(dtype, View.make(shape, *placing))

    return list(map(entry, shapes, _spread(_DTYPES, dtypes, shapes, True), *layout))


def _output_positions(case: Case, api: Api, count: int) -> list[int]:
    given = case.values.get("output_tensor_indexes")
    if given is None:
        return list(range(len(api.tensors), count))
    if not all(isinstance(position, int) and position < count for position in given) or len(set(given)) < len(given):
        raise CellError("output_tensor_indexes", f"{brief(given)} must be different numbers from 0 to {count - 1}")
    return [position for position in given if position or not api.is_in_place]


def _kernel_table_outputs(case: Case) -> list[_Listed | None]:
    shapes, dtypes = case.values.get("output_shapes", ()), case.values.get("output_dtypes", ())
    if not shapes:
        return [_Listed(dtype, None) for dtype in _flat(dtypes)]
    pairs = zip(_flat(shapes), _flat(_spread("output_dtypes", dtypes, shapes, True)), strict=True)
    return [None if shape is None else _Listed(dtype, View.make(shape)) for shape, dtype in pairs]


def _input_ranges(case: Case, entries: list[Entry], outputs: list[int]) -> list[Any]:
    """The column may or may not have entries for the outputs."""
    given = case.values.get("input_data_ranges", ())
    if outputs and len(given) == len(entries):
        given = [bounds for position, bounds in enumerate(given) if position not in outputs]
    inputs = [entry for position, entry in enumerate(entries) if position not in outputs]
    return _spread("input_data_ranges", given, inputs, len(given) == 1)


def _bind_tensors(
    api: Api, entries: list[Entry], ranges: list[Any]
) -> tuple[dict[str, Any], list[Operand], tuple[int, ...]]:
    takes_list = api.tensors == ["tensors"]
    if takes_list:
        entries, ranges = [_flat(entries)], [_flat(ranges)]
    if any(entry is not None for entry in entries[len(api.tensors) :]):
        raise CellError(_SHAPES, f"{api.name} takes {', '.join(api.tensors)}, but the row has {len(entries)} inputs")
    arguments, operands, absent = dict[str, Any](), list[Operand](), list[int]()
    for parameter, entry, bounds in zip(api.tensors, entries, ranges, strict=False):
        if isinstance(entry, list) and not takes_list:
            raise CellError(_SHAPES, f"{parameter} is one tensor, but the row gives a list of them")
        for position, (item, own) in enumerate(zip(_flat([entry]), _flat([bounds]), strict=True)):
            name, index = element_name(parameter, position) if takes_list else parameter, len(operands) + len(absent)
            if item is None:
                absent.append(index)
                continue
            if item.dtype is None:
                raise CellError(_DTYPES, f"{name} has a shape, but its type is None")
            operands.append(Operand(name, "input", index, item.dtype, item.view, own, None))
            found = TensorType(item.dtype, item.view.shape)
            arguments[parameter] = [*arguments.get(parameter, []), found] if takes_list else found
    return arguments, operands, tuple(absent)


def _bind_scalars(case: Case, api: Api, arguments: dict[str, Any]) -> list[Operand]:
    """They are inputs with no dimensions, for the parameters that the tensors have left."""
    dtypes, names = _flat(case.values.get("scalar_dtypes", ())), [name for name in api.scalars if name not in arguments]
    if len(dtypes) > len(names):
        raise CellError(
            "scalar_dtypes", f"it has {len(dtypes)} entries, but {api.name} takes {len(names)} scalars here"
        )
    given = _flat(case.values.get("scalar_data_ranges", ())) if dtypes else []
    operands = [
        Operand(name, "scalar", index, dtype, View.make(()), bounds, None)
        for index, (name, dtype, bounds) in enumerate(
            zip(names, dtypes, _spread("scalar_data_ranges", given, dtypes, len(given) == 1), strict=False)
        )
        if dtype is not None
    ]
    arguments |= {operand.name: TensorType(operand.dtype, ()) for operand in operands}
    return operands


def _with_fixed_values(operand: Operand, given: Any) -> Operand:
    if given is None:
        return operand
    values, count = np.array(given, object).reshape(-1).tolist(), math.prod(operand.view.shape)
    if not all(map(is_number, values)) or len(values) not in (1, count):
        raise InputError(f"{operand.name} must be one number or {count}, for {shape_text(operand.view.shape)}")
    fixed = np.array([scalar(value, operand.dtype) for value in values], operand.dtype.dtype)
    return operand._replace(fixed=fixed.reshape(operand.view.shape if len(values) == count else ()))


def _bind_numbers(api: Api, attributes: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """An attribute may stand for an operand that the row does not list. Returns the other attributes."""
    operands = {*api.tensors, *api.scalars}.difference(api.known)
    for name, value in attributes.items():
        if name in operands and name not in arguments and value is not None:
            if not is_number(value):
                raise InputError(f"{name} is {brief(value)}, but with no shape in the row it must be one number")
            arguments[name] = value
    return {name: value for name, value in attributes.items() if name not in operands}


def _outputs(
    kernel: Kernel, types: dict[str, TensorType], listed: list[_Listed], stated: list[Any], among_tensors: bool
) -> dict[str, Output]:
    outputs = {}
    for position, name in enumerate(kernel.outputs):
        found, view = types[name], listed[position].view if position < len(listed) else None
        if position < len(stated) and stated[position] not in (None, found.dtype):
            column = _DTYPES if among_tensors else "output_dtypes"
            raise CellError(column, f"output {position} is {stated[position]}, but the kernel gives {found}")
        if element_count(found.shape) is None:
            view = None
        elif view is None:
            view = View.make(found.lengths)
        elif (view.shape, found.shape) == ((1,), ()):
            view = View.make((), view.storage, None, view.offset)
        elif len(view.shape) != found.rank or any(map(differ, view.shape, found.shape)):
            column = _SHAPES if among_tensors else "output_shapes"
            raise CellError(column, f"output {position} is {shape_text(view.shape)}, but the op gives {found}")
        elif view.overlaps_itself:
            raise CellError(_LAYOUT[1], f"the strides {shape_text(view.strides)} make output {position} overlap itself")
        outputs[name] = Output(found.dtype, view)
    return outputs


def _with_range(operand: Operand, domain: tuple[float, float] | None, case: Case) -> Operand:
    """Where the row is silent the op's domain holds. So it does for indices, if one range stands for all inputs."""
    is_shared = len(case.values.get("input_data_ranges", ())) == 1 and operand.index > 0
    if domain and (operand.range is None or (is_shared and not operand.dtype.is_float)):
        return operand._replace(range=domain)
    low, high, *_ = bounds = operand.range or _USUAL_RANGE
    form, column = operand.dtype, f"{operand.role}_data_ranges"
    holds_it = low == high and form.infinity_code if form.is_float else math.isfinite(low)
    if (high < form.least or low > form.largest) and not (holds_it and math.isinf(low)):
        raise CellError(column, f"{operand.name} is {form}, which has no value from {low} to {high}")
    if math.isnan(low) and form.nan_code is None:
        raise CellError(column, f"{operand.name} is {form}, which has no NaN")
    return operand._replace(range=bounds)


def _peak_bytes(operands: list[Operand], outputs: dict[str, Output], types: dict[str, TensorType]) -> int:
    """Copies on the way between processes, float64 goldens, and the temporaries of a comparison."""
    inputs = sum(operand.view.size * (4 * operand.dtype.dtype.itemsize + 8) for operand in operands)
    results = sum(output.view.size for output in outputs.values() if output.view)
    largest = max(element_count(found.shape) or 0 for found in types.values())
    return inputs + 80 * results + 16 * largest
