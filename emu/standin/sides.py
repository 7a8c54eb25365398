"""Which side a tensor is on. All memory is really the host's: a mark on a storage says that it stands for the GPU's.

These functions look at the real tensor, so call them where our function mode is off.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch._C import _functorch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from emu.errors import UnsupportedError

CUDA = torch.device("cuda", 0)
HOST = torch.device("cpu")

_MARK = "_emu_allocation"
_PINNED = "_emu_is_pinned"


class Usage:
    """The bytes that tensors hold on the device."""

    now = peak = 0


usage = Usage()


class _Allocation:
    """The mark. It dies with its storage."""

    __slots__ = ("_size", "_usage")

    def __init__(self, size: int) -> None:
        self._size, self._usage = size, usage
        usage.now += size
        usage.peak = max(usage.peak, usage.now)

    def __del__(self) -> None:
        self._usage.now -= self._size

    def __reduce__(self) -> tuple[Any, ...]:
        return _Allocation, (self._size,)


def _holder(tensor: Any) -> Any:
    """What carries the mark: the storage, which views share, or else the tensor itself."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # It is sparse, or one of the wrappers of vmap and grad.
        if _functorch.is_functorch_wrapped_tensor(tensor):
            return _holder(_functorch.get_unwrapped(tensor))
        return tensor


def is_on_device(tensor: Any) -> bool:
    if hasattr(_holder(tensor), _MARK):
        return True
    if type(tensor) is not torch.Tensor and is_traceable_wrapper_subclass(tensor):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return any(map(is_on_device, tensors_among(inner)))
    return False


def put_on_device(tensor: Any) -> None:
    """Marks the tensor, and every view of its storage. Nothing is copied."""
    if tensor.is_cpu:
        mark(_holder(tensor))


def put_on_host(tensor: Any) -> None:
    vars(_holder(tensor)).pop(_MARK, None)


def mark(holder: Any) -> None:
    if not hasattr(holder, _MARK):
        setattr(holder, _MARK, _Allocation(holder.nbytes() if isinstance(holder, torch.UntypedStorage) else 0))


def mark_wrapper(tensor: Any) -> None:
    """For a subclass that holds other tensors, and no bytes of its own."""
    setattr(_holder(tensor), _MARK, _Allocation(0))


def is_marked(storage: Any) -> bool:
    return hasattr(storage, _MARK)


def pin(tensor: Any) -> None:
    setattr(_holder(tensor), _PINNED, True)


def is_pinned(tensor: Any) -> bool:
    return hasattr(_holder(tensor), _PINNED)


def share_memory(first: Any, second: Any) -> bool:
    return _holder(first) is _holder(second)


def tensors_among(values: Iterable[Any]) -> list[Any]:
    """With those in lists and tuples, one level down."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += [item for item in value if isinstance(item, torch.Tensor)]
    return tensors


def named_device(given: Any) -> Any:
    """The `torch.device` that a `device` argument names. Any name of the one GPU gives `CUDA` itself."""
    device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    if device.type != "cuda":
        return device
    if device.index:
        raise UnsupportedError(f"invalid device ordinal: emu.device stands in for one GPU, so there is no {device}")
    return CUDA
