"""Reading models and tensors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from emu.dtypes.formats import Array, Format, format_of
from emu.errors import InputError, located
from emu.host import memory
from emu.host.files import reading
from emu.kernels.files import inside


def format_of_code(code: int) -> Format:
    try:
        return format_of(onnx.helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, InputError):
        names = {number: name for name, number in onnx.TensorProto.DataType.items()}
        raise InputError(f"the type {names.get(code, code)} is not imported") from None


def array_of(tensor: Any) -> Array:
    form = format_of_code(tensor.data_type)
    if external_data_helper.uses_external_data(tensor):
        raise InputError(f"the tensor {tensor.name!r} has external data that has not been loaded")
    try:
        x: Array = numpy_helper.to_array(tensor).view(form.dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"the tensor {tensor.name!r} is damaged: {error}") from None
    x.flags.writeable = False
    return x


def _parse(path: Path, message: Any, what: str) -> Any:
    with reading(path) as (file, size):
        memory.require(3 * size, "reading the file")
        try:
            message.ParseFromString(file.read())
        except DecodeError:
            raise InputError(f"not an ONNX {what}; it may be cut short or damaged") from None
    waiting = [message]
    while waiting:
        part = waiting.pop()
        for field in part.DESCRIPTOR.fields:
            if field.type == field.TYPE_STRING or (
                field.type == field.TYPE_MESSAGE and (field.is_repeated or part.HasField(field.name))
            ):
                items = getattr(part, field.name) if field.is_repeated else [getattr(part, field.name)]
                if any(isinstance(item, bytes) for item in items):
                    raise InputError(f"the ONNX {what} is damaged: a {field.name} in it is not UTF-8 text")
                waiting += items if field.type == field.TYPE_MESSAGE else ()
    return message


def read_tensor(path: Path) -> dict[str, Array]:
    tensor = _parse(path, onnx.TensorProto(), "tensor")
    _load_external(tensor, path.parent)
    return {tensor.name or path.stem: array_of(tensor).copy()}


def read_model(path: Path) -> Any:
    model = _parse(path, onnx.ModelProto(), "model")
    if not model.graph.output:
        raise InputError("not an ONNX model, or one with no outputs; it may be cut short or damaged")
    for tensor in _tensors(model):
        _load_external(tensor, path.parent)
    return model


def _tensors(model: Any) -> Iterator[Any]:
    yield from model.graph.initializer
    for owner in (model.graph, *model.functions):
        yield from (attribute.t for node in owner.node for attribute in node.attribute if attribute.HasField("t"))


def _load_external(tensor: Any, folder: Path) -> None:
    if not external_data_helper.uses_external_data(tensor):
        return
    fields = {entry.key: entry.value for entry in tensor.external_data}
    with located(f"the external data of {tensor.name!r}"):
        path = _inside_or_beside(folder, fields.get("location", ""))
        with located(path), reading(path) as (file, size):
            if not all(fields.get(key, "0").isdecimal() for key in ("offset", "length")):
                raise InputError("its offset or length is not a whole number")
            offset = int(fields.get("offset", 0))
            length = int(fields.get("length", max(size - offset, 0)))
            if offset + length > size:
                raise InputError(f"the file has {size} bytes, but the model needs {offset + length}")
            memory.require(2 * length, "reading it")
            file.seek(offset)
            tensor.raw_data = file.read(length)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _inside_or_beside(folder: Path, location: str) -> Path:
    try:
        return inside(folder, location)
    except InputError:
        raise InputError(
            f"{location!r} is outside the model's folder. Put a copy, not a link, beside the model"
        ) from None
