"""Causes that differ from one tile of the output to the next: swapped rows or tiles, and stream-K.

No screen of a few elements can try these, so each is read off the outputs, and then run whole.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from emu.check.chains import ONE_CHAIN, chains_of
from emu.check.explain.candidates import Arguments, Candidate, Change, again, origin, producer, rewritten
from emu.check.explain.screens import Evaluator, are_same, spread_over
from emu.check.pair import Pair
from emu.dtypes.formats import F32, Array, format_of
from emu.isa.gemm.driver import chain
from emu.kernels.graph import Node
from emu.kernels.registry import ops
from emu.kernels.schedule import ceiling

_SIDES = (256, 128, 64, 32, 16, 8)
_MOST_SHOWN, _MOST_TILES, _MOST_STEPS, _SAMPLES, _MOST_TRIES = 4, 1024, 64, 12, 4

Tile = tuple[slice, slice]
Split = tuple[tuple[int, int], ...]  # The runs of K that a tile sums apart, in the order in which they are added.


def _as_tiles(x: Any, shape: tuple[int, int], tile: tuple[int, int]) -> Any:
    """[tile, its rows, its columns], in row-major order."""
    grid = ops.reshape(x, [shape[0] // tile[0], tile[0], shape[1] // tile[1], tile[1]])
    return ops.reshape(ops.transpose(grid, [0, 2, 1, 3]), [-1, *tile])


def _sources(expected: Array, actual: Array) -> Array | None:
    """For each of the device's tiles, which of the model's it is, if every one is among them."""
    places = {tile.tobytes(): place for place, tile in enumerate(expected)}
    pairs = enumerate(zip(actual, expected, strict=True))
    found = [place if x.tobytes() == y.tobytes() else places.get(x.tobytes(), -1) for place, (x, y) in pairs]
    return np.array(found) if len(set(found) - {-1}) == len(found) else None


def swapped(base: Candidate, name: str, expected: Array, actual: Array) -> Iterator[Candidate]:
    """The largest rows, columns or tiles whose exchange turns the model's output into the device's."""
    codes = [format_of(x.dtype).codes(x) for x in (expected, actual)]
    node = next((node for node in base.kernel.nodes if node.names == (name,)), None)
    if node is None or expected.ndim < 2 or codes[0].sum(dtype=np.uint64) != codes[1].sum(dtype=np.uint64):
        return
    shape = rows, columns = expected.size // expected.shape[-1], expected.shape[-1]
    tiles = [(1, columns), (rows, 1), *itertools.product(_SIDES, _SIDES)]
    found = {
        tile: sources
        for tile in tiles
        if rows % tile[0] == columns % tile[1] == 0
        and (sources := _sources(*(_as_tiles(x, shape, tile) for x in codes))) is not None
    }
    if not found:
        return
    tile, sources = min(found.items(), key=lambda item: np.count_nonzero(item[1] != np.arange(len(item[1]))))

    def build(args: Arguments) -> Any:
        moved = ops.gather(_as_tiles(again(node, args(node)), shape, tile), sources)
        grid = ops.reshape(moved, [rows // tile[0], columns // tile[1], *tile])
        return ops.reshape(ops.transpose(grid, [0, 2, 1, 3]), expected.shape)

    noun = {(1, columns): "rows", (rows, 1): "columns"}.get(tile, f"tiles of {tile[0]} x {tile[1]}")
    moves = {place: source for place, source in enumerate(sources.tolist()) if place != source}
    text = f"swapped {noun}: {_listed([f'{place} holds {source}' for place, source in moves.items()])}"
    change = Change("swapped", origin(node), text, {"tile": list(tile), "holds": list(moves.items())})
    yield base.changed(change, kernel=rewritten(base.kernel, node, build))


def _listed(texts: list[str]) -> str:
    more = f", and {len(texts) - _MOST_SHOWN:,} more" if len(texts) > _MOST_SHOWN else ""
    return ", ".join(texts[:_MOST_SHOWN]) + more


class StreamK:
    """For an output that is one matrix product, perhaps cast. It finds up to two cuts of K for each tile."""

    def __init__(self, base: Candidate, node: Node, last: Node, actual: Array, evaluator: Evaluator) -> None:
        self._base, self._node, self._last, self._actual, self._evaluator = base, node, last, actual, evaluator
        values = evaluator.values(base.kernel, base.tensors, base.target, list(node.sources()))
        [(self._product, self._a, self._b, _, _)] = chains_of(node, node.arguments(values), base.target)
        self._depth = self._a.shape[-1]
        self._step = max(16, 1 << (ceiling(self._depth, _MOST_STEPS) - 1).bit_length())
        # Each way to cut K, as the steps i <= j. Where they are equal there is one cut, and those come first.
        i, j = (cuts + 1 for cuts in np.triu_indices(max(ceiling(self._depth, self._step) - 1, 0)))
        order = np.argsort(i != j, kind="stable")
        self._i, self._j = i[order], j[order]
        self._fits: dict[tuple[int, int], Array] = {}  # By element.

    @classmethod
    def of(cls, base: Candidate, name: str, actual: Array, evaluator: Evaluator) -> "StreamK | None":
        cast = producer(base.kernel, name, ops.cast)
        node = producer(base.kernel, cast.args["x"] if cast else name, ops.matmul)
        if node is None or "c" in node.args or any(node.options[key] != value for key, value in ONE_CHAIN.items()):
            return None
        types = [base.kernel.types[value] for value in (*node.sources(), *node.names)]
        is_plain = all(given.rank == 2 and all(given.shape) for given in types) and types[-1].dtype == F32
        return cls(base, node, cast or node, actual, evaluator) if is_plain else None

    def candidates(self, expected: Array) -> Iterator[Candidate]:
        differs = np.zeros(expected.shape, bool)
        differs.flat[Pair(self._actual, expected, False).differing] = True
        for sides in sorted(itertools.product(_SIDES[:-1], repeat=2), key=lambda sides: -sides[0] * sides[1]):
            starts = [range(0, length, side) for length, side in zip(expected.shape, sides, strict=True)]
            tiles = [
                np.s_[row : row + sides[0], column : column + sides[1]] for row, column in itertools.product(*starts)
            ]
            if 1 < len(tiles) <= _MOST_TILES:
                found = (self._split_of(tile, differs[tile]) for tile in tiles)
                splits = list(itertools.takewhile(bool, found))
                if len(splits) == len(tiles) and len(set(splits)) > 1:
                    yield self._with_splits(dict(zip(itertools.product(*starts), splits, strict=True)), sides)
                    return

    def _split_of(self, tile: Tile, differs: Array) -> Split:
        """It is empty if none gives the whole tile."""
        rows, columns = np.nonzero(differs)
        if not len(rows):
            return ((0, self._depth),)
        known = [at for at in self._fits if all(side.start <= k < side.stop for side, k in zip(tile, at, strict=True))]
        samples = [
            (int(tile[0].start + rows[at]), int(tile[1].start + columns[at]))
            for at in (0, *spread_over(len(rows), _SAMPLES))
        ]
        fitting = np.ones((len(self._i), 2), bool)
        for element in (*known, *samples):  # Those that a larger tile has tried cost nothing.
            if element not in self._fits:
                self._fits[element] = self._splits_that_fit(*element)
            if not (fitting := fitting & self._fits[element]).any():
                return ()
        likeliest = (self._split(*at) for at in np.argwhere(fitting)[: 2 * _MOST_TRIES])
        for split in list(dict.fromkeys(likeliest))[:_MOST_TRIES]:
            parts = [chain(self._product, self._a[tile[0], i:j], self._b[i:j, tile[1]], None) for i, j in split]
            self._evaluator.work += differs.size * self._depth
            if are_same(self._finished(functools.reduce(np.add, parts)), self._actual[tile]):
                return split
        return ()

    def _split(self, way: int, is_backwards: int) -> Split:
        cuts = sorted({0, int(self._i[way]) * self._step, int(self._j[way]) * self._step, self._depth})
        return tuple(itertools.pairwise(cuts))[:: -1 if is_backwards and len(cuts) > 3 else 1]

    def _splits_that_fit(self, row: int, column: int) -> Array:
        """For each way to cut K, whether it gives this element, with its runs added forwards and backwards."""
        # sums[i, j] is the chain over the steps from i up to j.
        step, count = self._step, ceiling(self._depth, self._step)
        a, b, sums = self._a[row], self._b[:, column], np.zeros((count + 1, count + 1), np.float32)
        for end in range(1, count + 1):
            ks = np.s_[(end - 1) * step : end * step]
            repeated = np.broadcast_to(a[ks], (end, len(a[ks])))
            sums[:end, end] = chain(self._product, repeated, b[ks, None], sums[:end, end - 1, None])[:, 0]
        self._evaluator.work += 200_000 * count
        head, middle, tail = sums[0, self._i], sums[self._i, self._j], sums[self._j, count]
        totals = np.stack([head + middle + tail, tail + middle + head], 1)
        fits, wanted = np.ones(totals.shape, bool), np.broadcast_to(self._actual[row, column], totals.shape)
        fits.flat[Pair(self._finished(totals), wanted, False).differing] = False
        return fits

    def _finished(self, sums: Array) -> Array:
        return sums if self._last is self._node else np.asarray(again(self._last, {"x": sums}))

    def _with_splits(self, splits: Mapping[tuple[int, ...], Split], sides: tuple[int, ...]) -> Candidate:
        node = self._node

        def build(args: Arguments) -> Any:
            a, b = (ops.transpose(x) if node.options[f"transpose_{key}"] else x for key, x in args(node).items())

            def tile(row: int, column: int) -> Any:
                rows, columns = (
                    ops.slice(a, row, row + sides[0], axis=0),
                    ops.slice(b, column, column + sides[1], axis=1),
                )
                runs = [
                    (ops.slice(rows, i, j, axis=1), ops.slice(columns, i, j, axis=0)) for i, j in splits[row, column]
                ]
                parts = [again(node, {"a": x, "b": y}, transpose_a=False, transpose_b=False) for x, y in runs]
                return functools.reduce(ops.add, parts)

            by_row = itertools.groupby(splits, key=lambda corner: corner[0])
            return ops.concat([ops.concat([tile(*corner) for corner in row], axis=1) for _, row in by_row], axis=0)

        cuts = {
            corner: sorted(first for first, _ in split if first) for corner, split in splits.items() if len(split) > 1
        }
        places = [f"that at {list(corner)} at k = {' and '.join(map(str, own))}" for corner, own in cuts.items()]
        text = f"stream-K: tiles of {sides[0]} x {sides[1]} differ in where K is cut: {_listed(places)}"
        settings = {"tile": list(sides), "cuts": [[*corner, own] for corner, own in cuts.items()]}
        change = Change("stream_k", origin(node), text, settings)
        return self._base.changed(change, kernel=rewritten(self._base.kernel, node, build))
