"""Searching for a product's promotion interval and split-K."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emu.check.chains import Chain, depth_of
from emu.check.explain.candidates import Candidate, Change, origin, with_options
from emu.check.explain.recording import FORMS, Schedule, partition, record
from emu.check.explain.screens import Axes, Evaluator
from emu.check.explain.stacking import CannotStackError, element_screen, stacked
from emu.dtypes.formats import BF16, F16, Array, format_of
from emu.isa.gemm.replay import Schedules, replayed_sums
from emu.isa.selection import unit_for
from emu.kernels.graph import Node
from emu.kernels.schedule import NO_SPLIT, SplitK

_COUNTS = (*range(2, 33), 48, 64)
_PROMOTIONS = (None, 16, 32, 64, 128, 256, 512, 1024)
# These are not tried together with a new split.
_RARE_PROMOTIONS = (4, 8, *(n for n in range(48, 512, 16) if n not in _PROMOTIONS), 2048, 4096)
_TILES = {"contiguous": (8, 16, 32, 64, 128, 256), "interleaved": (16, 32, 64, 128)}
_VECTORS = (2, 4, 8)  # How many neighbours a lane takes at a time, in a kernel that uses no matrix unit.
_USUAL_COUNTS = (1, 2, 3, 4, 8, 16)
_MOST_PRODUCTS = 1 << 15  # In one row.


@functools.lru_cache(maxsize=64)
def _splits(depth: int, length: int) -> list[SplitK]:
    """The splits to try for this K and block length. Of those that give the same sum, the plainest is kept."""
    splits, seen = [NO_SPLIT], set()
    dealings = [(assign, tile) for assign, tiles in _TILES.items() for tile in (None, *tiles)]
    dealings += [("interleaved", tile) for tile in _VECTORS if length == 1]
    for count, (assign, tile) in itertools.product(_COUNTS, dealings):
        ks, lengths = partition(count, tile, assign, depth, length)
        used = count - lengths.count(0)
        is_power_of_two = count.bit_count() == 1
        key = ks.tobytes(), lengths
        if used < 2 or (used < count and not is_power_of_two) or key in seen:
            continue
        seen.add(key)
        for reduce, form in itertools.product(_reductions(count, used), (None, BF16, F16)):
            splits.append(_split(count=count, tile=tile, assign=assign, reduce=reduce, partials=form))
            if form and reduce == "serial" and assign == "contiguous":
                splits += [_split(count=count, tile=tile, partials=partials, total=form) for partials in (None, form)]
    return splits


def _reductions(count: int, used: int) -> list[str]:
    """The orders worth trying for `count` splits, of which `used` are not empty. The rest repeat a plainer sum."""
    orders = []
    if used == count:
        orders.append("serial")
    if used == count and count > 3:
        orders.append("pairwise")
    if used == count > 2 and count.bit_count() == 1:
        orders.append("butterfly")
    if count > 2:
        orders.append("cublaslt")
    return orders


@functools.cache
def _split(**fields: Any) -> SplitK:
    return SplitK.model_construct(**fields)


@functools.lru_cache(maxsize=64)
def _schedules(own: Schedule, depth: int, length: int, changes: int, may_promote: bool) -> tuple[Schedule, ...]:
    """The schedules that differ from the kernel's own in `changes` of the two settings, promotion and split-K."""
    intervals = _PROMOTIONS + _RARE_PROMOTIONS if changes == 1 else _PROMOTIONS
    promotions = [n for n in intervals if n != own.promote_every and (n or 0) < depth and may_promote]
    splits = [split for split in _splits(depth, length) if split != own.split_k]
    if changes == 2:
        return tuple(own._replace(promote_every=n, split_k=split) for n in promotions for split in splits)
    return (*(own._replace(promote_every=n) for n in promotions), *(own._replace(split_k=split) for split in splits))


class ScheduleSearch:
    """It replays thousands of schedules on one element at a time, and keeps those that give the device's bits.

    Where a kernel does not allow that, it offers only the usual schedules, and sets `is_partial`.
    """

    def __init__(self, name: str, axes: Axes, actual: Array, evaluator: Evaluator) -> None:
        self.name, self.axes, self.actual, self.evaluator = name, axes, actual, evaluator
        self.is_partial = False
        self._tables: dict[tuple[Any, ...], tuple[Schedules, Any]] = {}
        self._sums: dict[tuple[Any, ...], Array] = {}
        self._screen = functools.cache(lambda position: element_screen(name, axes, position, actual))

    def candidates(self, base: Candidate, node: Node, changes: int, positions: Sequence[int]) -> Iterator[Candidate]:
        """The base with `changes` of the node's two settings changed. Most that miss these positions are left out."""
        types = node.argument_types(base.kernel.types)
        if not (product := unit_for(base.target, *node.op.requests(types, node.options)[0])):
            return
        unit = product.unit
        own, depth = Schedule(*(node.options[key] for key in Schedule._fields)), depth_of(node, types)
        if not unit.accumulate.is_float or depth < 2:
            return
        schedules = _schedules(own, depth, unit.block_length, changes, unit.accumulate.bits <= 32)
        try:
            if unit.accumulate.bits > 32 or not set(own.split_k.narrow_types) <= set(FORMS):
                raise CannotStackError
            fitting = self._fitting(base, node, schedules, positions) if schedules else []
        except CannotStackError:
            self.is_partial = True
            usual = [schedule for schedule in schedules if schedule.split_k.count in _USUAL_COUNTS]
            fitting = [schedule for schedule in usual if changes + _cost(schedule.split_k) <= 2]
        for schedule in fitting:
            yield _with_schedule(base, node, own, schedule)

    def _fitting(
        self, base: Candidate, node: Node, schedules: Sequence[Schedule], positions: Sequence[int]
    ) -> list[Schedule]:
        alive = np.arange(len(schedules))  # Those that have fitted every position so far.

        def sums(chain: Chain) -> Array:
            if chain.b.size > _MOST_PRODUCTS * 4 or (chain.b.size > _MOST_PRODUCTS and chain.b.shape[1] > 1):
                raise CannotStackError
            unit = chain.product.unit
            key = id(schedules), len(chain.a), unit.block_length, unit.accumulate
            if key not in self._tables:
                self._tables[key] = record(schedules, len(chain.a), unit), schedules  # The list keeps its id.
            tables = self._tables[key][0]
            arrays = chain.a, chain.b, chain.c, *(chain.scales or ())
            known = (key, chain.product, alive.tobytes(), *(x is None or x.tobytes() for x in arrays))
            if known not in self._sums:
                chosen = tables._replace(schedules=tables.schedules[alive])
                self._sums[known] = replayed_sums(*chain, chosen, FORMS)
                self.evaluator.work += 8 * chain.b.size * len(alive)
            return self._sums[known]

        for position in positions:
            screen = self._screen(position)
            if len(alive) == 1:  # A stack of one row would be read as having one scale, and not one for each row.
                alive = np.repeat(alive, 2)
            results = stacked(base, node, screen, len(alive), sums, self.evaluator)
            alive = np.unique(alive[_rows_that_match(results, screen.actual.reshape(1, -1))])
            if len(alive) <= 1:
                break
        return [schedules[at] for at in alive.tolist()]


def _rows_that_match(results: Array, wanted: Array) -> Array:
    """For each row, whether it has the wanted bits. All NaNs are equal."""
    form = format_of(wanted.dtype)
    same = form.codes(results) == form.codes(wanted)
    if form.is_float:
        same |= form.is_nan(results) & form.is_nan(wanted)
    return np.asarray(same.all(1))


def _unusual_settings(split: SplitK) -> dict[str, Any]:
    """Those of its settings, but for the count, that are not the default."""
    defaults = NO_SPLIT.model_dump()
    return {key: value for key, value in split.model_dump().items() if key != "count" and value != defaults[key]}


def _cost(split: SplitK) -> int:
    """How many of its settings, but for the count, are not the default."""
    return sum(getattr(split, key) != getattr(NO_SPLIT, key) for key in SplitK.model_fields if key != "count")


def _with_schedule(base: Candidate, node: Node, own: Schedule, schedule: Schedule) -> Candidate:
    candidate, at = base, origin(node)
    interval, split, _ = schedule
    if interval != own.promote_every:
        text = f"promotion every {interval} (promote_every={interval})" if interval else "no promotion"
        candidate = candidate.changed(Change("promotion", at, text, {"promote_every": interval}))
    if split != own.split_k:
        fields = {"count": split.count} | _unusual_settings(split)
        spelt = ", ".join(f"{key} {value}" for key, value in fields.items())
        text = f"split-K (split_k: {spelt})" if split.count > 1 else "no split-K"
        candidate = candidate.changed(Change("split_k", at, text, {"split_k": fields}, _cost(split)))
    return replace(candidate, kernel=with_options(base.kernel, node, promote_every=interval, split_k=split))
