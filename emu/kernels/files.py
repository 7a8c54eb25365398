"""Kernel files, in TOML and JSON."""

import difflib
import hashlib
import importlib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic

from emu.dtypes.files import load_tensors, save_tensors
from emu.dtypes.formats import Array, DType, Format, format_of
from emu.dtypes.tensors import MAX_RANK, as_array, shape_text
from emu.errors import InputError, brief, located, unknown
from emu.host.files import (
    DOCUMENT_SUFFIXES,
    PathLike,
    as_path,
    check_version,
    checked_destination,
    read_document,
    replacing,
    toml_lines,
)
from emu.host.records import Record
from emu.kernels.graph import Kernel, Node
from emu.kernels.op import NON_FINITE, is_number, scalar
from emu.kernels.types import TensorType, type_of

VERSION = 1
MAX_INLINE_ELEMENTS = 64


def _dimension(given: object) -> int | str:
    if isinstance(given, int | np.integer) and not isinstance(given, bool) and 0 <= given < 2**59:
        return int(given)
    if isinstance(given, str) and given.isprintable() and given.strip() and not given.strip("-").isdecimal():
        return given
    raise InputError(f"a dimension is a whole number from 0, or a name such as 'M', not {brief(given)}")


DimensionEntry = Annotated[int | str, pydantic.PlainValidator(_dimension)]


class InputEntry(Record):
    dtype: DType
    shape: Annotated[tuple[DimensionEntry, ...], pydantic.Field(max_length=MAX_RANK)]

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)


class _ConstantEntry(Record):
    dtype: DType | None = None
    shape: Annotated[tuple[pydantic.StrictInt, ...], pydantic.Field(max_length=MAX_RANK)] | None = None
    values: Any = None
    bits: Any = None
    file: str | None = None
    tensor: str | None = None


class _Document(Record):
    version: int
    outputs: tuple[str, ...]
    inputs: dict[str, InputEntry] = pydantic.Field(default_factory=dict)
    constants: dict[str, _ConstantEntry] = pydantic.Field(default_factory=dict)
    ops: tuple[dict[str, Any], ...] = ()


def load(path: PathLike) -> Kernel:
    """A kernel from a .toml, .json or .onnx file."""
    path = as_path(path)
    with located(path):
        if path.suffix.lower() == ".onnx":  # A higher layer, and an optional one.
            files, importer = (importlib.import_module(f"emu.onnx.{name}") for name in ("files", "importer"))
            imported: Kernel = importer.import_model(files.read_model(path))
            return imported
        return from_document(read_document(path), path.parent)


def from_document(document: dict[str, Any], folder: Path) -> Kernel:
    check_version(document, VERSION)
    parsed = _Document.parse(document)
    constants, files = {}, dict[Path, dict[str, Array]]()
    for name, entry in parsed.constants.items():
        with located(f"constant {name!r}"):
            constants[name] = _read_constant(name, entry, folder, files)
    nodes = [_read_node(position, entry) for position, entry in enumerate(parsed.ops)]
    return Kernel({name: entry.type for name, entry in parsed.inputs.items()}, nodes, parsed.outputs, constants)


def save(kernel: Kernel, path: PathLike) -> None:
    path = checked_destination(path, DOCUMENT_SUFFIXES)
    with located(path):
        large = {name: x for name, x in kernel.constants.items() if x.size > MAX_INLINE_ELEMENTS}
        # Named by content, so that the old kernel file stays whole until the new one replaces it.
        beside = f"{path.stem}.{hash_of_tensors(large)[:12]}.safetensors"
        constants = {
            name: _typed(type_of(x)) | ({"file": beside} if name in large else _inline(x))
            for name, x in kernel.constants.items()
        }
        document = _to_document(kernel, constants)
        text = (
            _to_toml(document)
            if path.suffix.lower() == ".toml"
            else json.dumps(_with_text_for_nan(document), indent=2) + "\n"
        )
        if large:
            save_tensors(path.with_name(beside), large)
        with replacing(path) as temporary:
            temporary.write_text(text, encoding="utf-8")


def digest(kernel: Kernel) -> str:
    document = _with_text_for_nan(_to_document(kernel, {"all": hash_of_tensors(kernel.constants)}))
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _read_node(position: int, entry: dict[str, Any]) -> Node:
    options = dict(entry)
    with located(f"ops[{position}]"):
        for key, kinds, example in (
            ("name", str | list, '"y"'),
            ("op", str, '"matmul"'),
            ("args", list | dict, '["a", "b"]'),
        ):
            if key not in entry:
                if near := difflib.get_close_matches(key, entry, n=1):
                    raise unknown("key", near[0], [key])
                raise InputError(f"the key {key!r} is missing. Add one such as {key} = {example}")
            if not isinstance(entry[key], kinds) or (key == "name" and not entry[key]):
                raise InputError(f"{key} is {brief(entry[key])}, but should look like {example}")
    names, op, args = (options.pop(key) for key in ("name", "op", "args"))
    return Node.make(names, op, args, **options)


def _read_constant(name: str, entry: _ConstantEntry, folder: Path, files: dict[Path, dict[str, Array]]) -> Array:
    if [entry.values, entry.bits, entry.file].count(None) != 2:
        raise InputError("give exactly one of values, bits and file")
    if entry.file is not None:
        path = inside(folder, entry.file)
        if path not in files:
            files[path] = load_tensors(path)
        if (key := entry.tensor or name) not in files[path]:
            with located(path):
                raise unknown("tensor", key, files[path])
        x = as_array(files[path][key], untyped_as=entry.dtype)
        declared = TensorType(entry.dtype or format_of(x.dtype), x.shape if entry.shape is None else entry.shape)
        if declared != type_of(x):
            raise InputError(f"it is declared as {declared}, but {entry.file} holds {type_of(x)}")
        return x
    if entry.dtype is None:
        raise InputError("the key 'dtype' is missing")
    given = np.array(entry.values if entry.bits is None else entry.bits, object)
    read = _code_of_value if entry.bits is None else _code_of_bits
    codes = np.array([read(item, entry.dtype) for item in given.reshape(-1)], entry.dtype.code_dtype)
    shape = given.shape if entry.shape is None else entry.shape
    if (
        len(shape) > MAX_RANK
        or min(shape, default=0) < 0
        or max(shape, default=0) >= 2**31
        or math.prod(shape) != codes.size
    ):
        raise InputError(f"it has {codes.size} element(s), which do not fill the shape {shape_text(shape)}")
    return codes.view(entry.dtype.dtype).reshape(shape)


def inside(folder: Path, name: str) -> Path:
    """The path of a file that a kernel names. It may not lead out of the kernel's folder."""
    path = folder / as_path(name)
    if not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"the file {name!r} is outside the kernel's folder. Put it beside the kernel")
    return path


def _code_of_value(item: Any, form: Format) -> int:
    item = NON_FINITE.get(item, item) if isinstance(item, str) else item
    if not is_number(item):
        raise InputError(f"values must be numbers, in lists of equal lengths, but one is {brief(item)}")
    return int(form.codes(scalar(item, form)))


def _code_of_bits(item: Any, form: Format) -> int:
    code = int(item, 16) if isinstance(item, str) and re.fullmatch("0[xX][0-9a-fA-F]{1,16}", item) else item
    if type(code) is not int or not 0 <= code < 1 << form.bits:
        raise InputError(f'bits must be codes of {form.bits} bits, such as "0x1", but one is {brief(item)}')
    return code


def _inline(x: Array) -> dict[str, Any]:
    form = format_of(x.dtype)
    codes = form.codes(x).reshape(-1)
    if form.is_float and form.is_nan(x).any():
        return {"bits": [hex(code) for code in codes.tolist()]}
    plain = "f8" if form.is_float else "?" if form.kind == "bool" else f"{form.native[0]}8"
    return {"values": codes.view(form.dtype).astype(plain).tolist()}


def _typed(found: TensorType) -> dict[str, Any]:
    return {"dtype": found.dtype.name, "shape": list(found.shape)}


def hash_of_tensors(tensors: Mapping[str, Array]) -> str:
    found = hashlib.sha256()
    for name, x in sorted(tensors.items()):
        found.update(repr((name, str(type_of(x)))).encode())
        found.update(format_of(x.dtype).codes(x).tobytes())
    return found.hexdigest()


def _to_document(kernel: Kernel, constants: dict[str, Any]) -> dict[str, Any]:
    ops = []
    for node in kernel.nodes:
        args: Any = dict(node.args)
        if list(args) == list(node.op.slots)[: len(args)]:
            args = [item for value in args.values() for item in (value if isinstance(value, tuple) else [value])]
        options = node.op.options_model.model_construct(**node.options).model_dump(exclude_none=True)
        name = node.names[0] if len(node.names) == 1 else list(node.names)
        ops.append({"name": name, "op": node.op.name, "args": args} | options)
    inputs = {name: _typed(found) for name, found in kernel.inputs.items()}
    return {"version": VERSION, "outputs": list(kernel.outputs), "inputs": inputs, "constants": constants, "ops": ops}


def _with_text_for_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_text_for_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_text_for_nan, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _to_toml(document: dict[str, Any]) -> str:
    sections = [toml_lines({key: document[key] for key in ("version", "outputs")})]
    sections += [f"[{key}]\n{toml_lines(document[key])}" for key in ("inputs", "constants") if document[key]]
    return "\n".join(sections + [f"[[ops]]\n{toml_lines(entry)}" for entry in document["ops"]])
