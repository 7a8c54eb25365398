"""Recording the steps of many schedules, as the tables that `isa/gemm/replay.py` runs."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emu.dtypes.formats import BF16, F16, F32, Array, Format
from emu.isa.gemm.replay import ADD, CHAIN, FIRST_FREE, KEEP_AS, SPLIT, START, ZERO, Schedules
from emu.isa.units import Unit
from emu.kernels.schedule import NO_SPLIT, SplitK, ceiling, elements_of, result_format, split_sum, total_sum

FORMS = [F32, BF16, F16]  # The types that a recorded schedule can add in, and keep partial sums as.


class Schedule(NamedTuple):
    promote_every: int | None
    split_k: SplitK
    remainder_first: int | None = None


class Partition(NamedTuple):
    ks: Array  # The k of each split in turn.
    lengths: tuple[int, ...]  # How many each split has.


@functools.lru_cache(maxsize=4096)
def partition(count: int, tile: int | None, assign: str, depth: int, block_length: int) -> Partition:
    split_k = SplitK.model_construct(count=count, tile=tile, assign=assign)
    tile_length = split_k.tile_length(depth, block_length)
    tile_count = ceiling(depth, tile_length)
    owned = [split_k.tiles(split, tile_count) for split in range(count)]
    shortfall = tile_count * tile_length - depth  # Of the last tile.
    lengths = [len(tiles) * tile_length - (shortfall if tile_count - 1 in tiles else 0) for tiles in owned]
    in_turn = np.fromiter(itertools.chain.from_iterable(owned), np.int64, tile_count)
    return Partition(elements_of(in_turn, tile_length, depth), tuple(lengths))


class _Program(NamedTuple):
    steps: Array
    result: int  # A register.


class _Recorder:
    """It stands in for the arithmetic. Each of its values is the number of a register."""

    def __init__(self) -> None:
        self._steps: list[int] = []

    def step(self, operation: int, x: int, y: int, z: int = 0) -> int:
        self._steps += operation, x, y, z
        return FIRST_FREE + len(self._steps) // 4 - 1

    def add(self, left: int, right: int) -> int:
        return self.step(ADD, left, right)

    def kept_as(self, total: int, form: Format) -> int:
        return self.step(KEEP_AS, total, FORMS.index(form))

    def program(self, result: int) -> _Program:
        return _Program(np.array(self._steps, np.int64).reshape(-1, 4), result)


@functools.lru_cache(maxsize=4096)
def _split_program(length: int, promote_every: int | None, remainder_first: int | None) -> _Program:
    recorder = _Recorder()
    chain = functools.partial(recorder.step, CHAIN)
    return recorder.program(split_sum(length, promote_every, remainder_first, START, ZERO, chain, recorder.add))


@functools.lru_cache(maxsize=4096)
def _total_program(count: int, reduce: str, partials: Format | None, total: Format | None) -> _Program:
    recorder, split_k = _Recorder(), SplitK.model_construct(count=count, reduce=reduce, partials=partials, total=total)
    sum_of = functools.partial(recorder.step, SPLIT)
    return recorder.program(total_sum(split_k, START, ZERO, sum_of, recorder.kept_as, recorder.add))


def record(schedules: Sequence[Schedule], depth: int, unit: Unit) -> Schedules:
    """What several schedules share is recorded once."""
    programs: list[_Program] = []
    orders: list[Array] = []
    splits: list[tuple[int, int]] = []

    def numbered(program: _Program) -> int:
        programs.append(program)
        return len(programs) - 1

    split_program = functools.cache(lambda *settings: numbered(_split_program(*settings)))
    total_program = functools.cache(lambda *settings: numbered(_total_program(*settings)))

    @functools.cache
    def order(count: int, tile: int | None, assign: str) -> int:
        orders.append(partition(count, tile, assign, depth, unit.block_length).ks)
        return len(orders) - 1

    @functools.cache
    def dealing(
        count: int, tile: int | None, assign: str, promote_every: int | None, remainder_first: int | None
    ) -> tuple[int, int, int]:
        first_row, first_k = len(splits), 0
        for length in partition(count, tile, assign, depth, unit.block_length).lengths:
            splits.append((first_k, split_program(length, promote_every, remainder_first)))
            first_k += length
        adder = FORMS.index(result_format(unit.accumulate, promote_every, NO_SPLIT))
        return order(count, tile, assign), first_row, adder

    rows = [
        (
            *dealing(split.count, split.tile, split.assign, every, remainder_first),
            total_program(split.count, split.reduce, split.partials, split.total),
        )
        for every, split, remainder_first in schedules
    ]
    stops = np.cumsum([len(program.steps) for program in programs])
    places = [(stop - len(steps), stop, result) for (steps, result), stop in zip(programs, stops, strict=True)]
    steps = np.concatenate([program.steps for program in programs])
    return Schedules(steps, np.array(places), np.array(orders), np.array(splits), np.array(rows))
