"""A loop over tiles of K that starts elsewhere, skips a tile, or reads one before its new data has arrived."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from emu.check.chains import Chain, depth_of, is_plain_product, is_windowed, k_axes, operands_of
from emu.check.explain.candidates import Arguments, Candidate, Change, Proposal, again, origin, rewritten, with_options
from emu.check.explain.screens import Axes, Evaluator
from emu.check.explain.stacking import CannotStackError, element_screen, gaps_of_sums
from emu.check.pair import as_float64
from emu.dtypes.formats import Array
from emu.errors import EmuError
from emu.kernels.graph import Kernel, Node
from emu.kernels.registry import ops
from emu.kernels.schedule import ceiling

_TILES = (8, 16, 32, 64, 128, 256)
_MOST_STAGES = 4  # Of a pipeline: a stale buffer holds the tile from that many before.
_MOST_TILES, _MOST_ROTATIONS, _MOST_KEPT = 256, 32, 3


def _has_an_axis_of_k(node: Node) -> bool:
    return is_plain_product(node) and not is_windowed(node)


def _with_ks(kernel: Kernel, node: Node, ks: tuple[Array | None, Array | None], args: Arguments) -> Any:
    """The product, with these k of each operand. With None it is whole."""
    given, axes = args(node), k_axes(node, node.argument_types(kernel.types))
    for key, axis, own in zip(operands_of(node), axes, ks, strict=True):
        given[key] = given[key] if own is None else ops.gather(given[key], own, axis=axis)
    return again(node, given)


def other_starts(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    """The legal ones: the remainder first, or a start that is rotated to spread the loads."""
    if not is_plain_product(node) or not kernel.types[node.names[0]].dtype.is_float:
        return
    depth = depth_of(node, node.argument_types(kernel.types))
    tiles = {depth % tile: tile for tile in _TILES[::-1] if tile < depth and depth % tile}
    for tile in [None] if node.options["remainder_first"] else sorted(tiles.values()):
        text = f"the remainder of K first (remainder_first={tile})" if tile else "the remainder of K last"
        change = Change("start", origin(node), text, {"remainder_first": tile}, cost=int(tile not in (32, 64)))
        yield change, functools.partial(with_options, kernel, node, remainder_first=tile)
    if _has_an_axis_of_k(node):
        step = max(16, 1 << (ceiling(depth, _MOST_ROTATIONS) - 1).bit_length())
        for start in range(step, depth, step):
            ks = np.roll(np.arange(depth), -start)
            change = Change("rotation", origin(node), f"a rotated start of K, at {start}", {"k_start": start})
            yield (
                change,
                functools.partial(rewritten, kernel, node, functools.partial(_with_ks, kernel, node, (ks, ks))),
            )


class _Fault(NamedTuple):
    """In place of the k from `first`, the `stale` operands give those from `source`. With none, they are skipped."""

    first: int
    length: int
    source: int = 0
    stale: tuple[bool, bool] = (False, False)

    def ks(self, depth: int) -> tuple[Array | None, Array | None]:
        whole, own = np.arange(depth), np.s_[self.first : self.first + self.length]
        if not any(self.stale):
            return np.delete(whole, own), np.delete(whole, own)
        whole[own] += self.source - self.first
        return whole if self.stale[0] else None, whole if self.stale[1] else None

    def change(self, node: Node) -> Change:
        span = f"k = {self.first} to {self.first + self.length - 1}"
        settings = {"first": self.first, "length": self.length}
        if not any(self.stale):
            return Change("k_tile", origin(node), f"a skipped tile of K: {span}", settings | {"skipped": True}, cost=1)
        names = [name for name, is_stale in zip(operands_of(node), self.stale, strict=True) if is_stale]
        text = f"a stale tile of K: for {span}, {' and '.join(names)} still held the tile from {self.source}"
        return Change("k_tile", origin(node), text, settings | {"stale": names, "source": self.source}, cost=1)


@functools.lru_cache(maxsize=16)
def _faults(depth: int) -> list[_Fault]:
    faults = []
    for tile in (tile for tile in _TILES if tile < depth <= tile * _MOST_TILES):
        for first in range(0, depth, tile):
            length = min(tile, depth - first)
            faults += [_Fault(first, length)] * (first + length < depth)  # The last is a tail.
            for source in range(max(first - _MOST_STAGES * tile, 0), first, tile):
                faults += [
                    _Fault(first, length, source, stale) for stale in ((True, True), (True, False), (False, True))
                ]
    return faults


def _sums_with_faults(depth: int, chain: Chain) -> Array:
    """[fault, N], in float64."""
    if len(chain.a) != depth or chain.b.size > 1 << 18:
        raise CannotStackError
    a, b = chain.values()

    @functools.cache
    def running(a_lag: int, b_lag: int) -> Array:
        terms = np.roll(a, a_lag)[:, None] * np.roll(b, b_lag, 0)
        return np.cumsum(np.concatenate([np.zeros_like(b[:1]), terms]), 0)

    def part(fault: _Fault, *lags: int) -> Array:
        return np.asarray(running(*lags)[fault.first + fault.length] - running(*lags)[fault.first])

    def stale_part(fault: _Fault) -> Array | float:
        return part(fault, *((fault.first - fault.source) * own for own in fault.stale)) if any(fault.stale) else 0.0

    total = running(0, 0)[-1] + (0 if chain.c is None else as_float64(chain.c))
    return np.array([total - part(fault, 0, 0) + stale_part(fault) for fault in _faults(depth)])


def lost_tiles(
    base: Candidate, name: str, axes: Axes, positions: list[int], actual: Array, evaluator: Evaluator
) -> Iterator[Candidate]:
    """The base with the skipped or stale tiles that best fit these flat positions of the output `name`."""
    for node in filter(_has_an_axis_of_k, base.kernel.nodes):
        depth = depth_of(node, node.argument_types(base.kernel.types))
        if not (faults := _faults(depth)):
            continue
        with suppress(CannotStackError, EmuError):
            screens = [element_screen(name, axes, position, actual) for position in positions]
            sums = functools.partial(_sums_with_faults, depth)
            gaps = gaps_of_sums(base, node, screens, len(faults), sums, evaluator)
            for fault in (faults[at] for at in np.argsort(gaps, kind="stable")[:_MOST_KEPT]):
                build = functools.partial(_with_ks, base.kernel, node, fault.ks(depth))
                yield base.changed(fault.change(node), kernel=rewritten(base.kernel, node, build))
