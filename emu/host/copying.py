"""Raw addresses, and copying between them in compiled code."""

from typing import Any

import numpy as np

from emu.host.compiler import jitable
from emu.host.intrinsics import pointer


def address_of(array: np.ndarray[Any, Any]) -> int:
    return int(array.ctypes.data)


@jitable
def copy_items(source: Any, stride: Any, destination: Any, length: Any, size: Any) -> None:
    """Copy `length` items of `size` bytes, which lie `stride` bytes apart, into consecutive places."""
    if size == 1:
        _copy(source, stride, destination, length, np.uint8, size)
    elif size == 2:
        _copy(source, stride, destination, length, np.uint16, size)
    elif size == 4:
        _copy(source, stride, destination, length, np.uint32, size)
    else:
        _copy(source, stride, destination, length, np.uint64, size)


@jitable
def _copy(source: Any, stride: int, destination: Any, length: int, element: Any, size: int) -> None:
    reader, writer = pointer(source, element), pointer(destination, element)
    if stride == 0:
        value = reader[0]
        for index in range(length):
            writer[index] = value
    elif stride == size:
        for index in range(length):
            writer[index] = reader[index]
    else:
        for index in range(length):
            writer[index] = pointer(source + index * stride, element)[0]
