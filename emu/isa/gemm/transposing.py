"""Copying a block whose columns lie in one piece each, so that its rows do."""

from emu.host.lanes import Lanes
from emu.host.routine import Pointer, Routine

# The positions of the routine's arguments. STRIDE is in bytes, between the source's columns, and PITCH in items.
SOURCE, STRIDE, ROWS, COLUMNS, DESTINATION, PITCH = range(6)

_SQUARE_BYTES = 16  # Every CPU interleaves vectors of this size in one step.


def build(routine: Routine, size: int) -> None:
    """For items of `size` bytes."""
    item, side = f"u{8 * size}", _SQUARE_BYTES // size
    source, destination = routine.pointer(SOURCE, "u8"), routine.pointer(DESTINATION, item)
    stride, rows, columns, pitch = map(routine.integer, (STRIDE, ROWS, COLUMNS, PITCH))
    whole_rows, whole_columns = rows & -side, columns & -side

    def at(row: Lanes, column: Lanes) -> Pointer:
        return (source + column * stride).view(item) + row

    with routine.loop(whole_columns, side) as column, routine.loop(whole_rows, side) as row:
        for offset, vector in enumerate(_transposed([at(row, column + offset).load(side) for offset in range(side)])):
            (destination + (row + offset) * pitch + column).store(vector)
    with routine.loop(columns) as column:  # The ragged edges.
        first = (column < whole_columns).select(whole_rows, 0)
        with routine.loop(rows, start=first) as row:
            (destination + row * pitch + column).store(at(row, column).load())


def _transposed(vectors: list[Lanes]) -> list[Lanes]:
    """Interleaving the first half with the second, once for each bit of the side's length, transposes a square."""
    side, half = len(vectors), len(vectors) // 2
    low = [index for lane in range(half) for index in (lane, side + lane)]
    high = [index + half for index in low]
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [first.shuffle(part, second) for first, second in pairs for part in (low, high)]
    return vectors
