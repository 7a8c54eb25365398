"""Running an elementwise routine over arrays of any strides, with broadcasting, on all threads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from emu.host.compiler import compile_function, jitable
from emu.host.copying import address_of, copy_items
from emu.host.intrinsics import IEEE_MODE, address, call, stack_array, swap_float_mode
from emu.host.lanes import Lanes
from emu.host.routine import Routine, float_lanes
from emu.host.threads import run_tasks

Array = np.ndarray[Any, Any]

MAX_OPERANDS = 6
# The positions of a routine's arguments.
_COUNT, _FIRST_INDEX, _RESULT, _OPERANDS = 0, 1, 2, 3
_PARAMETERS = _OPERANDS + MAX_OPERANDS
_MAX_ARGUMENTS = 48

_CHUNK = 1024  # Elements per call of the routine: its buffers stay in the first-level cache.
_BUFFER_WORDS = (1 + MAX_OPERANDS) * _CHUNK
_VECTOR = 16  # A routine reads and writes whole multiples of this.
_TASK = 1 << 19


def parameter(routine: Routine, position: int, name: str) -> Lanes:
    """One of `run`'s parameters, in every lane."""
    return routine.integer(_PARAMETERS + position).to(name).splat(float_lanes())


def emit_loop(routine: Routine, types: Sequence[str], body: Callable[[Lanes, list[Lanes]], Lanes]) -> None:
    """Emit the loop of an elementwise routine. `body` takes the flat indices and the operands, of these types."""
    count = float_lanes()
    operands = [routine.pointer(_OPERANDS + position, name) for position, name in enumerate(types)]
    first = routine.integer(_FIRST_INDEX).splat(count) + routine.ramp(count)
    destination = routine.pointer(_RESULT, "u8")
    with routine.loop(routine.integer(_COUNT), count) as index:
        result = body(first + index.splat(count), [(operand + index).load(count) for operand in operands])
        (destination.view(result.type) + index).store(result)


def run(
    label: str, routine: int, operands: Sequence[Array], dtype: np.dtype[Any], parameters: Sequence[int] = ()
) -> Array:
    """A new C-ordered array, filled by the routine at that address."""
    shape = operands[0].shape
    if any(operand.shape != shape for operand in operands):
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        operands = [np.broadcast_to(operand, shape) for operand in operands]
    result = np.empty(shape, dtype)
    if result.size == 0:
        return result
    # One row for the shape, then one per operand: address, item size, strides.
    axes = _merged_axes(shape, [operand.strides for operand in operands])
    layout = np.array(
        [
            [address_of(array), array.itemsize, *(axis[row] for axis in axes)]
            for row, array in enumerate([result, *operands])
        ],
        np.int64,
    )
    packed = np.array([value % 2**64 for value in parameters], np.uint64).view(np.int64)
    driver = _driver()
    run_tasks(
        label,
        lambda start: driver(routine, layout, packed, start, min(start + _TASK, result.size)),
        range(0, result.size, _TASK),
    )
    return result


def _merged_axes(shape: tuple[int, ...], strides: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """(length, stride of each operand) for as few axes as describe the same walk."""
    axes: list[tuple[int, ...]] = []
    for length, *steps in zip(shape, *strides, strict=True):
        if length == 1:
            continue
        if axes and all(outer == inner * length for outer, inner in zip(axes[-1][1:], steps, strict=True)):
            length *= axes.pop()[0]
        axes.append((length, *steps))
    return axes or [(1, *(0 for _ in strides))]


@functools.cache
def _driver() -> Callable[..., Any]:
    integer = numba.int64
    return compile_function(_drive, (integer, integer[:, ::1], integer[::1], integer, integer))


def _drive(routine: int, layout: Array, parameters: Array, start: int, stop: int) -> None:
    mode = swap_float_mode(IEEE_MODE)
    arguments = stack_array(_MAX_ARGUMENTS, np.int64)
    for position in range(parameters.size):
        arguments[_PARAMETERS + position] = parameters[position]
    buffer = address(stack_array(_BUFFER_WORDS, np.int64))
    row_length = layout[0, -1]
    while start < stop:
        count = min(_CHUNK, stop - start)
        rest_of_row = row_length - start % row_length
        if row_length >= 256:
            count = min(count, rest_of_row)  # Within one row, most operands need no copy.
        if count > _VECTOR:
            count -= count % _VECTOR
        whole = count % _VECTOR == 0
        for row in range(1, layout.shape[0]):
            if whole and count <= rest_of_row and layout[row, -1] == layout[row, 1]:
                arguments[_OPERANDS + row - 1] = _element_address(layout, row, start)
            else:
                arguments[_OPERANDS + row - 1] = buffer + row * _CHUNK * 8
                _gather(layout, row, start, count, buffer + row * _CHUNK * 8)
        destination = layout[0, 0] + start * layout[0, 1]
        arguments[_COUNT] = count
        arguments[_FIRST_INDEX] = start
        arguments[_RESULT] = destination if whole else buffer
        call(routine, arguments)
        if not whole:
            copy_items(buffer, layout[0, 1], destination, count, layout[0, 1])
        start += count
    swap_float_mode(mode)


@jitable
def _element_address(layout: Array, row: int, index: int) -> Any:
    found = layout[row, 0]
    for axis in range(layout.shape[1] - 1, 1, -1):
        found += index % layout[0, axis] * layout[row, axis]
        index //= layout[0, axis]
    return found


@jitable
def _gather(layout: Array, row: int, start: int, count: int, destination: int) -> None:
    size, stride, row_length = layout[row, 1], layout[row, -1], layout[0, -1]
    while count > 0:
        length = min(count, row_length - start % row_length)
        source = _element_address(layout, row, start)
        copy_items(source, stride, destination, length, size)
        start, count, destination = start + length, count - length, destination + length * size
