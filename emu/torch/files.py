"""Tensors in .pt and .pth files. They are read with `weights_only`, which runs none of a file's code."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from emu.dtypes.formats import E2M1, PACKED_FP4, Array
from emu.dtypes.packing import pack_nibbles
from emu.dtypes.tensors import as_array, is_torch, to_torch
from emu.errors import InputError, located, needing
from emu.host import memory
from emu.host.files import MAX_NESTING, reading


def read(path: Path) -> dict[str, Array]:
    """Nested dicts and lists give dotted names. What is not a tensor, such as a checkpoint's step, is passed over."""
    torch = needing("torch", "torch", "a .pt file")
    with reading(path) as (file, size), warnings.catch_warnings(action="ignore"):
        memory.require(size, "reading the file")
        try:
            loaded = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(
                "torch's weights_only loader refuses it: it is damaged, holds objects other than tensors, "
                "or has a pickle_protocol other than 2 or 3"
            ) from None
        except Exception as error:  # It lets all its readers' errors through.
            raise InputError(
                f"not a valid .pt file: {str(error).splitlines()[0] if str(error) else 'it is cut short'}"
            ) from None
    tensors = {}
    for keys, tensor in tensors_in(loaded, ()):
        with located(f"tensor {(name := '.'.join(keys) or path.stem)!r}"):
            if name in tensors:
                raise InputError("two tensors have that name")
            tensors[name] = as_array(tensor)
    if not tensors:
        raise InputError("it holds no tensors")
    return tensors


def tensors_in(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each tensor among nested dicts and lists, with the keys that lead to it."""
    if len(keys) > MAX_NESTING:
        raise InputError(f"its lists and dicts nest more than {MAX_NESTING} deep")
    if is_torch(value):
        yield keys, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, (*keys, str(key)))


def _as_tensor(torch: Any, x: Array) -> Any:
    if x.dtype == E2M1.dtype and x.ndim and x.shape[-1] % 2 == 0:
        pairs = to_torch(pack_nibbles(x)).clone(memory_format=torch.contiguous_format)
        return pairs.view(getattr(torch, PACKED_FP4))
    return to_torch(x.copy())


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    torch = needing("torch", "torch", "a .pt file")
    tensors = {name: _as_tensor(torch, x) for name, x in arrays.items()}
    if lacking := [name for name, x in tensors.items() if not is_torch(x)]:
        raise InputError(f"torch has no type for the tensor {lacking[0]!r}. Use .safetensors")
    with path.open("wb") as file:
        try:
            torch.save(tensors, file)
        except RuntimeError as error:  # After a failed write, it fails again in closing its archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
