"""Running an elementwise routine over arrays of any strides, with broadcasting, on all threads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from emu.host.compiler import compile_function
from emu.host.copying import address_of, copy_items, merged_axes
from emu.host.intrinsics import IEEE_MODE, address, call, stack_array, swap_float_mode
from emu.host.jitable import jitable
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
VECTOR = 16  # A routine reads and writes whole multiples of this.
_TASK = 1 << 19
_NONE = np.zeros(0, np.int64)


def parameter(routine: Routine, position: int, name: str) -> Lanes:
    """One of `run`'s parameters, in every lane."""
    return routine.integer(_PARAMETERS + position).to(name).splat(float_lanes())


def emit_loop(
    routine: Routine, types: Sequence[str], body: Callable[[Lanes, list[Lanes]], Lanes], count: int | None = None
) -> None:
    """Emit the loop of an elementwise routine. `body` takes the flat indices and the operands, of these types."""
    count = count or float_lanes()
    operands = [routine.pointer(_OPERANDS + position, name) for position, name in enumerate(types)]
    first = routine.integer(_FIRST_INDEX).splat(count) + routine.ramp(count)
    destination = routine.pointer(_RESULT, "u8")
    with routine.loop(routine.integer(_COUNT), count) as index:
        result = body(first + index.splat(count), [(operand + index).load(count) for operand in operands])
        (destination.view(result.type) + index).store(result)


def run(
    label: str,
    routine: int,
    operands: Sequence[Array],
    dtype: np.dtype[Any],
    parameters: Sequence[int] = (),
    reuse: bool = False,
) -> Array:
    """A C-ordered array, filled by the routine at that address. With `reuse` it may be the first operand."""
    first = operands[0]
    shape, template = _layout(dtype.itemsize, *[(x.shape, x.strides, x.itemsize) for x in operands])
    reuse = reuse and first.shape == shape and first.dtype == dtype and first.flags.carray
    result = first if reuse else np.empty(shape, dtype)
    if result.size == 0:
        return result
    layout = template.copy()
    layout[:, 0] = [address_of(x) for x in (result, *operands)]
    packed = np.array([value % 2**64 for value in parameters], np.uint64).view(np.int64) if parameters else _NONE
    driver = _driver()
    run_tasks(
        label,
        lambda start: driver(routine, layout, packed, start, min(start + _TASK, result.size)),
        range(0, result.size, _TASK),
    )
    return result


@functools.lru_cache(maxsize=4096)
def _layout(itemsize: int, *operands: tuple[tuple[int, ...], tuple[int, ...], int]) -> tuple[tuple[int, ...], Array]:
    """The result's shape, and a row for each array: a place for its address, its item size, and its strides.

    The first row is the result's, and has the lengths of the axes in place of strides.
    """
    shape = np.broadcast_shapes(*(own for own, _, _ in operands))
    strides = [
        (0,) * (len(shape) - len(own)) + tuple(step * (length != 1) for length, step in zip(own, steps, strict=True))
        for own, steps, _ in operands
    ]
    sizes = [itemsize, *(size for _, _, size in operands)]
    rows = zip(sizes, *merged_axes(shape, strides), strict=True)
    return shape, np.array([[0, *row] for row in rows], np.int64)


@functools.cache
def _driver() -> Callable[..., Any]:
    integer = numba.int64
    return compile_function(_drive, (integer, integer[:, ::1], integer[::1], integer, integer), allocates=False)


def _drive(routine: int, layout: Array, parameters: Array, start: int, stop: int) -> None:
    mode = swap_float_mode(IEEE_MODE)
    arguments = stack_array(_MAX_ARGUMENTS, np.int64)
    for position in range(parameters.size):
        arguments[_PARAMETERS + position] = parameters[position]
    buffer = address(stack_array(_BUFFER_WORDS, np.int64))
    row_length = layout[0, -1]
    constant_rows = 0
    for row in range(1, layout.shape[0]):
        strides = 0
        for axis in range(2, layout.shape[1]):
            strides |= layout[row, axis]
        if strides == 0:
            constant_rows |= 1 << row
            arguments[_OPERANDS + row - 1] = buffer + row * _CHUNK * 8
            copy_items(layout[row, 0], 0, buffer + row * _CHUNK * 8, min(_CHUNK, stop - start), layout[row, 1])
    while start < stop:
        count = min(_CHUNK, stop - start)
        line, column = divmod(start, row_length)
        rest_of_row = row_length - column
        if row_length >= 256:
            count = min(count, rest_of_row)  # Within one row, most operands need no copy.
        if count > VECTOR:
            count -= count % VECTOR
        whole = count % VECTOR == 0
        for row in range(1, layout.shape[0]):
            if constant_rows >> row & 1:
                continue
            if whole and count <= rest_of_row and layout[row, -1] == layout[row, 1]:
                arguments[_OPERANDS + row - 1] = _line_address(layout, row, line) + column * layout[row, -1]
            else:
                arguments[_OPERANDS + row - 1] = buffer + row * _CHUNK * 8
                _gather(layout, row, line, column, count, buffer + row * _CHUNK * 8)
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
def _line_address(layout: Array, row: int, line: int) -> Any:
    """A line is a run along the last axis."""
    found = layout[row, 0]
    for axis in range(layout.shape[1] - 2, 2, -1):
        line, position = divmod(line, layout[0, axis])
        found += position * layout[row, axis]
    return found + line * layout[row, 2]


@jitable
def _gather(layout: Array, row: int, line: int, column: int, count: int, destination: int) -> None:
    size, stride = layout[row, 1], layout[row, -1]
    while count > 0:
        length = min(count, layout[0, -1] - column)
        copy_items(_line_address(layout, row, line) + column * stride, stride, destination, length, size)
        line, column, count, destination = line + 1, 0, count - length, destination + length * size
