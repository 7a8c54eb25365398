"""What counts as a tensor: numpy arrays, and torch tensors where the user has imported torch."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from emu.dtypes.formats import E2M1, PACKED_FP4, Array, Format, format_of
from emu.dtypes.packing import unpack_nibbles
from emu.errors import InputError, brief

MAX_RANK = 32


def is_torch(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_untyped(x: object) -> bool:
    """Whether it is an array of void bytes, which is what numpy makes of a saved fp8 or bf16 array."""
    return isinstance(x, np.ndarray) and x.dtype.type is np.void and x.dtype.names is None


def as_array(x: object, *, untyped_as: Format | None = None, any_device: bool = False) -> Array:
    """`x` as a plain array of one of our formats, with valid codes, and without a copy where that is possible."""
    if _is_packed_fp4(x):
        return _unpacked_fp4(x, any_device)
    return with_valid_codes(as_buffer(x, untyped_as=untyped_as, any_device=any_device))


def _is_packed_fp4(x: Any) -> bool:
    return is_torch(x) and x.itemsize == 1 and str(x.dtype) == f"torch.{PACKED_FP4}"


def _unpacked_fp4(x: Any, any_device: bool) -> Array:
    """The pairs lie along the last axis, or in a transposed matrix along the one before it."""
    pairs = np.atleast_1d(_from_torch(x.view(sys.modules["torch"].uint8), any_device))
    if pairs.ndim > 1 and x.stride(-2) == 1 != x.stride(-1):
        return unpack_nibbles(pairs.mT, E2M1, 2 * pairs.shape[-2]).mT
    return unpack_nibbles(pairs, E2M1, 2 * pairs.shape[-1])


def with_valid_codes(x: Array) -> Array:
    """Every true bool becomes 1. A byte that holds no code of its narrow format is an error."""
    form = format_of(x.dtype)
    if form.bits >= 8:
        return x
    # A broadcast mask may have far more elements than bytes.
    stored = x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)]
    if stored.view(np.uint8).max(initial=0) < 1 << form.bits:
        return x
    if (invalid := form.is_invalid(stored)).any():
        index = tuple(map(int, np.unravel_index(invalid.argmax(), invalid.shape)))
        byte = int(stored.view(np.uint8)[index])
        raise InputError(
            f"the byte at {shape_text(index)} is {byte} ({byte:#04x}), which is no code of {form}. "
            f"It has {form.bits} bits, so check the type and the packing"
        )
    return form.codes(x).view(form.dtype)


def as_buffer(x: object, *, untyped_as: Format | None = None, any_device: bool = False) -> Array:
    """As `as_array`, for a tensor that is to be written to: what it holds now is not looked at."""
    if type(x) is not np.ndarray:
        x = _from_torch(x, any_device) if is_torch(x) else _from_python(x)
    if is_untyped(x):
        if untyped_as is None or untyped_as.dtype.itemsize != x.itemsize:
            wanted = f"are not {untyped_as}" if untyped_as else "do not say their type"
            raise InputError(
                f"its elements are {x.itemsize} untyped byte(s) each, which {wanted}. "
                "Give the type with .view(dtype), load_tensors(path, dtype=...) or FILE:DTYPE"
            )
        x = x.view(untyped_as.dtype)
    if x.ndim > MAX_RANK:
        raise InputError(f"it has {x.ndim} dimensions; the limit is {MAX_RANK}")
    form = format_of(x.dtype)
    return x if x.dtype.isnative else x.byteswap().view(form.dtype)


def torch_has(form: Format) -> bool:
    """Whether torch, which must be imported, has tensors of this type. Its types of under 8 bits are mere names."""
    return (form.bits >= 8 or form.kind == "bool") and hasattr(sys.modules["torch"], form.numpy_name)


def to_torch(x: Array) -> Any:
    """A torch tensor that shares the array's memory, or the array itself if torch has no such type."""
    torch, form = sys.modules["torch"], format_of(x.dtype)
    if not torch_has(form):
        return x
    if not x.flags.writeable or any(stride < 0 for stride in x.strides):
        x = x.copy()
    return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, form.numpy_name))


def owned(array: Array, others: Iterable[Array]) -> Array:
    """The array, or a copy: C-ordered, writable, and sharing no memory with the others."""
    array = np.asarray(array)
    if array.flags.writeable and array.flags.c_contiguous and not any(np.may_share_memory(array, x) for x in others):
        return array
    return np.array(array, order="C")


def all_owned(arrays: Iterable[Array], others: Iterable[Array]) -> list[Array]:
    """Each array as `owned` gives it, sharing no memory with the earlier ones either. Most need no search."""
    seen, results = list(others), []
    taken = {id(_owner(x)) for x in seen}
    for array in arrays:
        owner = _owner(array)
        if id(owner) in taken:
            results.append(np.array(array, order="C"))
        else:
            is_from_numpy = isinstance(owner, np.ndarray) and owner.flags.owndata
            results.append(owned(array, () if is_from_numpy else seen))
        seen.append(results[-1])
        taken.add(id(_owner(results[-1])))
    return results


def _owner(x: Any) -> object:
    """The object that holds an array's memory."""
    while getattr(x, "base", None) is not None:
        x = x.base
    return x


def shape_text(shape: tuple[object, ...]) -> str:
    return f"[{', '.join('?' if length is None else str(length) for length in shape)}]"


def _from_python(x: object) -> Array:
    if isinstance(x, np.ma.MaskedArray):
        raise InputError("a masked array is not a tensor. Fill it first, with .filled()")
    try:
        array = np.asarray(x)
    except InputError:
        raise
    except (ValueError, TypeError, OverflowError):
        array = None
    if array is None or array.dtype.kind in "OUS":
        raise InputError(f"expected a tensor of numbers, got {brief(x)}")
    return array


def _from_torch(x: Any, any_device: bool) -> Array:
    torch = sys.modules["torch"]
    if x.device.type == "meta" or (x.device.type != "cpu" and not any_device):
        raise InputError(f"the tensor is on the device {x.device}. Move it to the CPU with .cpu()")
    if x.layout != torch.strided:
        raise InputError("the tensor is sparse. Make it dense with .to_dense()")
    if _is_packed_fp4(x):
        raise InputError(f"a result cannot be written into a {PACKED_FP4} tensor. Give a numpy array of e2m1")
    form = format_of(x.dtype)
    integer = getattr(torch, f"int{8 * form.dtype.itemsize}")
    return np.asarray(x.detach().cpu().resolve_neg().view(integer).numpy().view(form.dtype))
