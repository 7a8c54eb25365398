""".safetensors. Our own facts are one JSON entry of its metadata, under the key `emu`."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from emu.dtypes.files.raw import check_shape
from emu.dtypes.formats import FORMATS, UINT8, Array, format_of
from emu.dtypes.packing import from_bytes, is_packed, packed_size, to_bytes
from emu.errors import InputError, located
from emu.host import memory
from emu.host.files import check_version, reading

VERSION = 1

_MAX_HEADER_BYTES = 100_000_000  # What the library will read.
_TYPES = {form.safetensors: form for form in FORMATS.values() if form.safetensors}


def read(path: Path) -> dict[str, Array]:
    with reading(path) as (file, size):
        true_types = _read_facts(path).get("dtypes", {})
        memory.require(2 * size, "reading the file")
        entries = safetensors.deserialize(file.read())  # type: ignore[no-untyped-call]
    tensors = {}
    for name, entry in sorted(entries):
        with located(f"tensor {name!r}"):
            tensors[name] = _array(entry, true_types.get(name))
    return tensors


def read_provenance(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(_read_facts(path).get("provenance", {}))


def is_written_by_emu(path: Path) -> bool:
    return bool(_read_facts(path))


def write(path: Path, arrays: dict[str, Array], provenance: dict[str, Any] | None) -> None:
    """What the file format cannot hold is stored as one U8 for each element, and named in our metadata.

    The header is written here because the library's Python writer has no 6-bit types.
    """
    true_types = {name: format_of(x.dtype).name for name, x in arrays.items() if _is_stored_as_bytes(x)}
    stored = arrays | {name: format_of(arrays[name].dtype).codes(arrays[name]) for name in true_types}
    facts = {"version": VERSION, "dtypes": true_types, "provenance": provenance or {}}
    header: dict[str, Any] = {"__metadata__": {"emu": json.dumps(facts, default=str)}}
    names = sorted(stored, key=lambda name: (-stored[name].itemsize, name))  # The widest first, so all are aligned.
    end = 0
    for name in names:
        form = format_of(stored[name].dtype)
        start, end = end, end + packed_size(form, stored[name].size)
        header[name] = {"dtype": form.safetensors, "shape": stored[name].shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise InputError(f"the tensors' names and shapes take {len(text):,} bytes; the limit is {_MAX_HEADER_BYTES:,}")
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(to_bytes(stored[name]).data)


def _is_stored_as_bytes(x: Array) -> bool:
    """Other readers take a packed type only if each row fills whole bytes."""
    form = format_of(x.dtype)
    return form.safetensors is None or (is_packed(form) and math.prod(x.shape[-1:]) * form.bits % 8 != 0)


def _read_facts(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get("emu")
    except safetensors.SafetensorError as error:
        raise InputError(f"not a valid safetensors file; it may be cut short or damaged ({error})") from None
    if text is None:
        return {}
    try:
        facts = json.loads(text)
    except (ValueError, RecursionError):
        facts = None
    if not isinstance(facts, dict) or not all(isinstance(facts.get(key, {}), dict) for key in ("dtypes", "provenance")):
        raise InputError("the metadata entry 'emu' is damaged")
    check_version(facts, VERSION)
    return facts


def _array(entry: dict[str, Any], true_type: str | None) -> Array:
    if entry["dtype"] not in _TYPES:
        raise InputError(f"its type {entry['dtype']} is not supported. The types are {', '.join(FORMATS)}")
    form = _TYPES[entry["dtype"]]
    data, shape = np.frombuffer(entry["data"], np.uint8), check_shape(entry["shape"], form.dtype.itemsize)
    if true_type is None:
        return from_bytes(data, form, shape)
    true_form = format_of(true_type)
    if form != UINT8 or (true_form.safetensors and not is_packed(true_form)):
        raise InputError(f"it is stored as {form}, which cannot hold {true_type} as the metadata says")
    return data.view(true_form.dtype).reshape(shape)
