"""Searching for a product's promotion interval and split-K."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from emu.check.chains import Chain, depth_of
from emu.check.explain.candidates import Candidate, Change, origin, with_options
from emu.check.explain.screens import Axes, Evaluator
from emu.check.explain.stacking import CannotStackError, element_screen, stacked
from emu.dtypes.formats import BF16, F16, F32, Array, format_of
from emu.isa.gemm.many_orders import Orders, sums_in_orders
from emu.isa.selection import unit_for
from emu.kernels.graph import Node
from emu.kernels.schedule import NO_SPLIT, SplitK, add_partials

_COUNTS = (*range(2, 33), 48, 64)
_PROMOTIONS = (None, 16, 32, 64, 128, 256, 512, 1024)
_RARE_PROMOTIONS = (4, 8, *(n for n in range(48, 512, 16) if n & (n - 1)), 2048, 4096)  # Not tried with a new split.
_TILES = {"contiguous": (16, 32, 64, 128, 256), "interleaved": (16, 32, 64, 128)}
_FORMS = [F32, BF16, F16]
_USUAL_COUNTS = (1, 2, 3, 4, 8, 16)
_MOST_PRODUCTS = 1 << 15  # In one row.


class Schedule(NamedTuple):
    promote_every: int | None
    split_k: SplitK


@functools.lru_cache(maxsize=4096)
def _partition(count: int, tile: int, assign: str, depth: int) -> tuple[Array, Array]:
    split = SplitK.model_construct(count=count, tile=tile, assign=assign)
    if assign == "contiguous":
        ends = [min(split.elements(number, depth, tile).start, depth) for number in range(count)]  # type: ignore[union-attr]
        return np.arange(depth), np.array([*ends, depth])
    owners = np.arange(depth) // tile % count
    return np.argsort(owners, kind="stable"), np.cumsum([0, *np.bincount(owners, minlength=count)])


@functools.cache
def _program(count: int, reduce: str) -> tuple[tuple[int, ...], int]:
    steps: list[int] = []

    def add(left: Any, right: Any) -> Any:
        steps.extend((left, right))
        return left

    total: Any = add_partials(lambda split: split, add, SplitK.model_construct(count=count, reduce=reduce))  # type: ignore[arg-type,return-value]
    return tuple(steps), total


def _parts(split: SplitK, depth: int, length: int) -> tuple[Array, Array]:
    return _partition(
        split.count, min(split.tile or length, depth), split.assign if split.count > 1 else "contiguous", depth
    )


@functools.lru_cache(maxsize=64)
def _splits(depth: int, length: int) -> list[SplitK]:
    """No two that are the same sum. The plainest spelling of each is kept."""
    found, seen = [NO_SPLIT], set()
    for count in _COUNTS:
        for assign, tiles in _TILES.items():
            for tile in (None, *tiles):
                ks, starts = _partition(count, tile or length, assign, depth)
                used = int(np.count_nonzero(np.diff(starts)))
                if (
                    used < 2
                    or (used < count and count & (count - 1))
                    or (key := (ks.tobytes(), starts.tobytes())) in seen
                ):
                    continue
                seen.add(key)
                reductions = ["serial", "pairwise"][: (1 + (count > 3)) * (used == count)] + ["cublaslt"] * (count > 2)
                fields = {"count": count, "tile": tile, "assign": assign}
                found += [
                    _split(**fields, reduce=reduce, partials=form)
                    for reduce in reductions
                    for form in (None, BF16, F16)
                ]
    return found


@functools.cache
def _split(**fields: Any) -> SplitK:
    return SplitK.model_construct(**fields)


@functools.lru_cache(maxsize=64)
def _schedules(own: Schedule, depth: int, length: int, changes: int, may_promote: bool) -> tuple[Schedule, ...]:
    """Those that differ from the kernel's own in that many of the two settings."""
    intervals = _PROMOTIONS + _RARE_PROMOTIONS * (changes == 1)
    promotions = [n for n in intervals if n != own.promote_every and (n or 0) < depth and may_promote]
    splits = [split for split in _splits(depth, length) if split != own.split_k]
    if changes == 2:
        return tuple(Schedule(n, split) for n in promotions for split in splits)
    return (*(Schedule(n, own.split_k) for n in promotions), *(Schedule(own.promote_every, split) for split in splits))


class _Tables:
    """Schedules as the compiled loop takes them."""

    def __init__(self, schedules: Sequence[Schedule], depth: int, length: int) -> None:
        partitions: dict[tuple[Any, ...], int] = {}
        programs: dict[tuple[int, str], int] = {}
        parts, rows = list[tuple[Array, Array]](), []
        for promote_every, split in schedules:
            if (key := (split.count, split.tile, split.assign)) not in partitions:
                partitions[key] = len(parts)
                parts.append(_parts(split, depth, length))
            program = programs.setdefault((split.count, split.reduce), len(programs))
            kind = _FORMS.index(split.partials) if split.partials else 0
            rows.append(
                (
                    partitions[key],
                    promote_every or 0,
                    split.count,
                    program,
                    _program(split.count, split.reduce)[1],
                    kind,
                )
            )
        width = max(count for count, _ in programs)
        starts, steps = np.zeros((len(parts), width + 1), np.int64), np.zeros((len(programs), 2 * width), np.int64)
        for at, (_, own) in enumerate(parts):
            starts[at, : len(own)] = own
        for at, (count, reduce) in enumerate(programs):
            steps[at, : 2 * count - 2] = _program(count, reduce)[0]
        self.orders = Orders(np.array([ks for ks, _ in parts]), starts, steps, np.array(rows))


class ScheduleSearch:
    def __init__(self, name: str, axes: Axes, actual: Array, evaluator: Evaluator) -> None:
        self.name, self.axes, self.actual, self.evaluator = name, axes, actual, evaluator
        self.is_partial = False
        self._tables: dict[tuple[int, int, int], tuple[_Tables, Any]] = {}
        self._sums: dict[tuple[Any, ...], Array] = {}
        self._screen = functools.cache(lambda position: element_screen(name, axes, position, actual))

    def candidates(self, base: Candidate, node: Node, changes: int, positions: Sequence[int]) -> Iterator[Candidate]:
        """With that many of the node's two settings changed, but for most that do not fit the positions."""
        types = node.argument_types(base.kernel.types)
        if not (product := unit_for(base.target, *node.op.requests(types, node.options)[0])):
            return
        unit = product.unit
        own, depth = Schedule(node.options["promote_every"], node.options["split_k"]), depth_of(node, types)
        if not unit.accumulate.is_float or depth < 2:
            return
        schedules = _schedules(own, depth, unit.block_length, changes, unit.accumulate.bits <= 32)
        try:
            if unit.accumulate.bits > 32 or own.split_k.partials not in (None, *_FORMS):
                raise CannotStackError
            fitting = self._fitting(base, node, schedules, unit.block_length, positions) if schedules else []
        except CannotStackError:
            self.is_partial = True
            fitting = [
                found
                for found in schedules
                if found.split_k.count in _USUAL_COUNTS and _cost(found.split_k) <= 2 - changes
            ]
        for found in fitting:
            yield _with_schedule(base, node, own, found)

    def _fitting(
        self, base: Candidate, node: Node, schedules: Sequence[Schedule], length: int, positions: Sequence[int]
    ) -> list[Schedule]:
        alive = np.arange(len(schedules))

        def sums(chain: Chain) -> Array:
            if chain.b.size > _MOST_PRODUCTS * 4 or (chain.b.size > _MOST_PRODUCTS and chain.b.shape[1] > 1):
                raise CannotStackError
            if (key := (id(schedules), len(chain.a), length)) not in self._tables:
                self._tables[key] = _Tables(schedules, len(chain.a), length), schedules
            orders = self._tables[key][0].orders
            known = (key, chain.product, alive.tobytes(), *(x is None or x.tobytes() for x in chain[1:]))
            if known not in self._sums:
                chosen = orders._replace(schedules=orders.schedules[alive])
                self._sums[known] = sums_in_orders(*chain, chosen, _FORMS)
                self.evaluator.work += 8 * chain.b.size * len(alive)
            return self._sums[known]

        for position in positions:
            screen = self._screen(position)
            alive = alive if len(alive) > 1 else np.repeat(alive, 2)  # One row would pass for a scale for each row.
            found, form = stacked(base, node, screen, len(alive), sums, self.evaluator), format_of(self.actual.dtype)
            wanted = screen.actual.reshape(1, -1)
            same = form.codes(found) == form.codes(wanted)
            alive = np.unique(
                alive[(same | form.is_nan(found) & form.is_nan(wanted) if form.is_float else same).all(1)]
            )
            if len(alive) <= 1:
                break
        return [schedules[at] for at in alive.tolist()]


def _cost(split: SplitK) -> int:
    return sum(getattr(split, key) != getattr(NO_SPLIT, key) for key in ("tile", "assign", "reduce", "partials"))


def _with_schedule(base: Candidate, node: Node, own: Schedule, found: Schedule) -> Candidate:
    candidate, at = base, origin(node)
    if (interval := found.promote_every) != own.promote_every:
        text = f"promotion every {interval} (promote_every={interval})" if interval else "no promotion"
        candidate = candidate.changed(Change("promotion", at, text, {"promote_every": interval}))
    if (split := found.split_k) != own.split_k:
        fields = {
            key: value for key, value in split.model_dump().items() if value != getattr(NO_SPLIT, key) or key == "count"
        }
        text = f"split-K (split_k: {', '.join(f'{key} {value}' for key, value in fields.items())})"
        change = Change("split_k", at, text if split.count > 1 else "no split-K", {"split_k": fields}, _cost(split))
        candidate = candidate.changed(change)
    return replace(candidate, kernel=with_options(base.kernel, node, **found._asdict()))
