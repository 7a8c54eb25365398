"""Running a step along the first axis of strided arrays, for many outputs at once, on all threads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numba
import numpy as np

from emu.host.compiler import compile_function
from emu.host.copying import address_of, address_table, merged_axes
from emu.host.intrinsics import IEEE_MODE, call, pointer, swap_float_mode
from emu.host.lanes import Lanes
from emu.host.routine import Pointer, Routine, Variable
from emu.host.threads import run_tasks

Array = np.ndarray[Any, Any]

# The positions of a routine's arguments. Then each array has its stride across columns, and from step to step.
_ROW_ADDRESSES, _ROWS, _FIRST_ROW, _LAST_ROW, _FIRST_COLUMN, _LAST_COLUMN, _STEPS, _STRIDES = range(8)
_TASK = 1 << 21


# across: `finish` makes one lane of a whole last axis.
Keeps = Literal["last", "every_step", "across"]


class Access(NamedTuple):
    """How a routine reads: this many outputs at once, and from the start and each operand in this way."""

    width: int
    kinds: tuple[Literal["contiguous", "same", "strided"], ...]
    keeps: Keeps


def emit_loop(
    routine: Routine,
    access: Access,
    types: Sequence[str],
    begin: Callable[[Lanes], Lanes],
    step: Callable[[Lanes, list[Lanes]], Lanes],
    finish: Callable[[Lanes], Lanes],
) -> None:
    """`types` are those of the start, which is the result's too, and of the operands."""
    width, count = access.width, len(types) + 1
    across, along = ([routine.integer(_STRIDES + 2 * array + side) for array in range(count)] for side in (0, 1))
    rows, last_column = routine.integer(_ROWS), routine.integer(_LAST_COLUMN)
    with routine.loop(routine.integer(_LAST_ROW), start=routine.integer(_FIRST_ROW)) as row:
        addresses = routine.pointer(_ROW_ADDRESSES, "i64") + row
        with routine.loop(last_column, width, routine.integer(_FIRST_COLUMN)) as wanted:
            column = wanted.at_most(last_column - width)  # The last vector overlaps the one before.
            firsts = [routine.at((addresses + rows * array).load() + column * across[array]) for array in range(count)]

            def read(array: int, k: Lanes | int) -> Lanes:
                return _load(
                    firsts[array] + along[array] * k, types[array - 1], access.kinds[array - 1], across[array], width
                )

            total = Variable(begin(read(1, 0)))
            with routine.loop(routine.integer(_STEPS)) as k:
                total.set(step(total.get(), [read(array, k) for array in range(2, count)]))
                if access.keeps == "every_step":
                    (firsts[0] + along[0] * k).view(types[0]).store(finish(total.get()))
            if access.keeps != "every_step":
                firsts[0].view(types[0]).store(finish(total.get()))


def _load(first: Pointer, name: str, kind: str, stride: Lanes, width: int) -> Lanes:
    if kind == "contiguous":
        return first.view(name).load(width)
    lanes = first.view(name).load().splat(width)
    for lane in range(1, width if kind == "strided" else 1):
        lanes = lanes.with_lane(lane, (first + stride * lane).view(name).load())
    return lanes


def run(
    label: str, routine_for: Callable[[Access], int], start: Array, operands: Sequence[Array], keeps: Keeps
) -> Array:
    """The operands are [steps, ...], and they and `start` have been broadcast."""
    steps, *shape = operands[0].shape
    result = np.empty({"last": shape, "every_step": (steps, *shape), "across": shape[:-1]}[keeps], start.dtype)
    if result.size == 0:
        return result
    arrays = [np.broadcast_to(result[..., None], shape) if keeps == "across" else result, start, *operands]
    strides = [(0,) * (len(shape) + 1 - x.ndim) + x.strides for x in arrays]
    *outer, (columns, *across) = merged_axes(tuple(shape), [own[1:] for own in strides])
    addresses = address_table(arrays, outer)
    row_count = addresses.shape[1]
    width = columns if keeps == "across" else 32 if columns >= 32 else 8 if columns >= 8 else 1
    kinds: Any = tuple(
        "contiguous" if stride == x.itemsize or width == 1 else "strided" if stride else "same"
        for x, stride in zip(arrays[1:], across[1:], strict=True)
    )
    routine, driver = routine_for(Access(width, kinds, keeps)), _driver()
    tail = [stride for step, own in zip(across, strides, strict=True) for stride in (step, own[0])]
    span = min(columns, max(_TASK // max(steps, 1) // width, 1) * width * 4)
    rows = max(_TASK // (span * max(steps, 1)), 1)

    def work(task: tuple[int, int]) -> None:
        row, column = task
        bounds = (row, min(row + rows, row_count), column, min(column + span, columns))
        driver(routine, np.array([address_of(addresses), row_count, *bounds, steps, *tail], np.int64))

    run_tasks(label, work, [(row, column) for row in range(0, row_count, rows) for column in range(0, columns, span)])
    return result


@functools.cache
def _driver() -> Callable[..., Any]:
    return compile_function(_drive, (numba.int64, numba.int64[::1]))


def _drive(routine: int, arguments: Array) -> None:
    mode = swap_float_mode(IEEE_MODE)
    call(routine, pointer(arguments.ctypes.data, np.int64))
    swap_float_mode(mode)
