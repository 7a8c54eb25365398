"""What all tiles share: the layout of packed operands, and the range of values that they may assume."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from emu.host.lanes import Lanes
from emu.host.routine import Index, Pointer, Routine, Variable, float_lanes
from emu.isa.traits import OPERAND_RANGE, Geometry, Packing

ROWS = 4  # The most that a tile has.
DEPTH = 128  # The most of K that one call covers. A packed row of A has this length.

SUM_RANGE = 2 * OPERAND_RANGE

# The positions of a tile's arguments.
A_VALUES, A_EXPONENTS, B_VALUES, B_EXPONENTS, SUMS, SUMS_STRIDE, LENGTH = range(7)


Shape = Literal["square", "row", "dots"]  # Of a product: with many rows, with few, or a batch of single outputs.


def host_geometry(packing: Packing, shape: Shape) -> Geometry:
    """That of a whole product's tiles, which suits this CPU's registers."""
    lanes = float_lanes()
    if packing.kind == "wide":
        return Geometry(1, 2, lanes, DEPTH, shape == "dots")
    # An aligned tile holds two registers for each vector of outputs, and only AVX-512 has more than 16.
    if shape != "square" or (packing.kind == "aligned" and lanes < 16):
        return Geometry(1, 4, lanes, DEPTH, shape == "dots")
    return Geometry(ROWS, 2, lanes, DEPTH)


def exponent_of(x: Lanes) -> Lanes:
    """The exponent field of float32 lanes, unbiased."""
    return ((x.view("i32") >> 23) & 0xFF) - 127


def is_zero(x: Lanes) -> Lanes:
    """Where float32 lanes have no bit set but the sign."""
    return (x.view("u32") << 1).equals(0)


def outside(x: Lanes, limit: int) -> Lanes:
    """Where float32 lanes are not zero and have an exponent beyond +-limit, as infinity and NaN have."""
    return (abs(exponent_of(x)) > limit) & ~is_zero(x)


def give_up(condition: Lanes, x: Lanes) -> Lanes:
    """Leave these lanes to the general loop."""
    return condition.select(math.nan, x)


class Tile:
    """A rectangle of outputs. A list with one entry per vector of outputs is in row-major order."""

    def __init__(self, routine: Routine, geometry: Geometry, operand_type: str, sum_type: str) -> None:
        self.routine, self._is_paired = routine, geometry.is_paired
        self._rows, self._vectors = range(geometry.rows), range(geometry.vectors)
        self._lanes, self._pitch, self._columns = geometry.lanes, geometry.pitch, geometry.columns
        self._a = routine.pointer(A_VALUES, operand_type)
        self._b = routine.pointer(B_VALUES, operand_type)
        self._a_exponents = routine.pointer(A_EXPONENTS, "i32")  # Each twice: to broadcast 32 bits is free.
        self._b_exponents = routine.pointer(B_EXPONENTS, "i16")
        self._length = routine.integer(LENGTH)
        first, stride = routine.pointer(SUMS, sum_type), routine.integer(SUMS_STRIDE)
        self._places = [first + stride * row + part * self._lanes for row in self._rows for part in self._vectors]
        self.sums = [Variable(place.load(self._lanes)) for place in self._places]

    def variables(self, number: float, name: str) -> list[Variable]:
        return [Variable(self.routine.constant(number, name, self._lanes)) for _ in self.sums]

    @contextmanager
    def blocks(self, length: int) -> Iterator[Lanes]:
        with self.routine.loop(self._length, length) as k:
            yield k

    def operands(self, k: Lanes) -> list[tuple[Lanes, Lanes]]:
        b = self._across(self._b, k)
        if self._is_paired:
            return list(zip(self._across(self._a, k), b, strict=True))
        a = [(self._a + k + row * self._pitch).load().splat(self._lanes) for row in self._rows]
        return [(x, y) for x in a for y in b]

    def _across(self, packed: Pointer, k: Lanes) -> list[Lanes]:
        return [(packed + k * self._columns + part * self._lanes).load(self._lanes) for part in self._vectors]

    def pairs(self, k: Lanes) -> list[tuple[Lanes, Lanes]]:
        """16-bit operands, each of k beside its next. The columns come in the order that the CPU interleaves them."""
        count = 2 * self._lanes
        low = [index for lane in range(count) if lane % 8 < 4 for index in (lane, count + lane)]

        def interleaved(packed: Pointer) -> list[Lanes]:
            places = [packed + k * self._columns + part * self._lanes for part in self._vectors[::2]]
            rows = [(place.load(count), (place + self._columns).load(count)) for place in places]
            return [
                own.shuffle([index + half for index in low], following) for own, following in rows for half in (0, 4)
            ]

        b = interleaved(self._b)
        if self._is_paired:
            return list(zip(interleaved(self._a), b, strict=True))
        a = [(self._a + k + row * self._pitch).view("i32").load().splat(self._lanes).view("i16") for row in self._rows]
        return [(x, y) for x in a for y in b]

    def in_order(self, sums: list[Lanes]) -> list[Lanes]:
        """Sums of `pairs`, with their columns put back."""
        lanes = self._lanes
        places = [column // 8 * 4 + column % 4 + column // 4 % 2 * lanes for column in range(2 * lanes)]
        halves = zip(sums[::2], sums[1::2], strict=True)
        return [low.shuffle(part, high) for low, high in halves for part in (places[:lanes], places[lanes:])]

    def products(self, k: Lanes) -> list[Lanes]:
        return [a * b for a, b in self.operands(k)]

    def exponent_sums(self, k: Index) -> list[Lanes]:
        """One i16 vector for each whole row."""
        b = (self._b_exponents + self._length.like(k) * self._columns).load(self._columns)
        if self._is_paired:
            return [(self._a_exponents.view("i16") + self._length.like(k) * self._columns).load(self._columns) + b]
        words = self._columns // 2  # Each holds a's exponent twice.
        return [(self._a_exponents + k + row * self._pitch).load().splat(words).view("i16") + b for row in self._rows]

    def split_rows(self, rows: list[Lanes]) -> list[Lanes]:
        parts = [list(range(part * self._lanes, (part + 1) * self._lanes)) for part in self._vectors]
        return [row.shuffle(part).to("i32") for row in rows for part in parts]

    def store(self) -> None:
        for place, total in zip(self._places, self.sums, strict=True):
            place.store(total.get())


class RangedTile(Tile):
    """For float32 arithmetic on `ranged` operands. No sum then overflows or is subnormal, if it starts within range."""

    def __init__(self, routine: Routine, geometry: Geometry) -> None:
        super().__init__(routine, geometry, "f32", "f32")
        for total in self.sums:
            total.set(give_up(outside(total.get(), SUM_RANGE), total.get()))
