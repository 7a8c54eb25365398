"""A dropped tail of K: a device that stops its sums early, as a loop over whole tiles does."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from emu.check.chains import Chain, depth_of, is_plain_product, is_windowed, k_axes, operands_of
from emu.check.explain.candidates import (
    Arguments,
    Candidate,
    Change,
    again,
    origin,
    rewritten,
)
from emu.check.explain.screens import Axes, Evaluator, Screen
from emu.check.explain.stacking import CannotStackError, element_screen, gaps_of_sums
from emu.check.pair import as_float64
from emu.dtypes.formats import Array
from emu.errors import EmuError
from emu.kernels.graph import Kernel, Node
from emu.kernels.registry import ops

_TILES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


def dropped_tails(
    base: Candidate, name: str, axes: Axes, positions: list[int], actual: Array, evaluator: Evaluator
) -> Iterator[Candidate]:
    """The base with the tails dropped that best fit these flat positions of the output `name`."""
    if any(change.kind == "tail" for change in base.changes):
        return
    for node in base.kernel.nodes:
        if not is_plain_product(node) or is_windowed(node):
            continue
        depth = depth_of(node, node.argument_types(base.kernel.types))
        try:
            screens = [element_screen(name, axes, position, actual) for position in positions]
            depths = _likely_depths(base, node, depth, screens, evaluator)
        except CannotStackError:
            whole_tiles = {depth - depth % tile for tile in _TILES}
            one_tile_short = {depth - tile for tile in _TILES}
            depths = sorted(whole_tiles | one_tile_short, reverse=True)
        for kept in depths:
            if 0 < kept < depth:
                yield from _without_tail(base, node, kept, depth)


def _whole_tiles(depth: int) -> list[int]:
    """How much of K a loop over tiles of a usual length covers. What it leaves is the likeliest tail."""
    return [depth - depth % tile for tile in _TILES if tile >= 16]


def _without_tail(base: Candidate, node: Node, kept: int, depth: int) -> Iterator[Candidate]:
    text = f"a dropped tail of K: the last {depth - kept} of {depth}"
    settings = {"kept": kept, "dropped": depth - kept}
    cost = -2 if kept in _whole_tiles(depth) else 0
    for build, change in (
        (_shortened, Change("tail", origin(node), text, settings, cost)),
        (_zeroed, Change("tail", origin(node), f"{text}, read as zeros", settings, cost + 1)),
    ):
        with suppress(EmuError):
            kernel = rewritten(base.kernel, node, functools.partial(build, base.kernel, node, kept))
            yield base.changed(change, kernel=kernel)


def with_the_head_dropped(base: Candidate, tail: Change) -> Candidate | None:
    """The base without as many products as that tail has, but from the start of K."""
    for node in base.kernel.nodes:
        if origin(node) == tail.at and is_plain_product(node):

            def build(args: Arguments, node: Node = node) -> Any:
                given, axes = args(node), k_axes(node, node.argument_types(base.kernel.types))
                for key, axis in zip(operands_of(node), axes, strict=True):
                    given[key] = ops.slice(given[key], tail.settings["dropped"], axis=axis)
                return again(node, given)

            with suppress(EmuError):
                return base.changed(tail, kernel=rewritten(base.kernel, node, build))
    return None


def _likely_depths(base: Candidate, node: Node, depth: int, screens: list[Screen], evaluator: Evaluator) -> list[int]:
    """The two lengths of K whose sums in float64 come nearest to the device's results.

    Of equals, whole tiles win, and then the longer.
    """
    done = 0  # How much of K the earlier chains of this run have covered.

    def running_sums(chain: Chain) -> Array:
        nonlocal done
        if chain.b.size > 1 << 22:
            raise CannotStackError
        a, b = chain.values()
        sums = np.cumsum(np.concatenate([np.zeros_like(b[:1]), a[:, None] * b]), 0)
        kept = (np.arange(depth + 1) - done).clip(0, len(a))
        done = (done + len(a)) % depth
        return np.asarray(sums[kept] + (0 if chain.c is None else as_float64(chain.c)))

    gaps = gaps_of_sums(base, node, screens, depth + 1, running_sums, evaluator)
    lengths = np.arange(depth + 1)
    is_ragged = ~np.isin(lengths, _whole_tiles(depth))
    return [int(kept) for kept in np.lexsort((-lengths, is_ragged, gaps))[:2]]


def _shortened(kernel: Kernel, node: Node, kept: int, args: Arguments) -> Any:
    """The product of the first `kept` of K."""
    given = args(node)
    for key, axis in zip(operands_of(node), k_axes(node, node.argument_types(kernel.types)), strict=True):
        given[key] = ops.slice(given[key], 0, kept, axis=axis)
    return again(node, given)


def _zeroed(kernel: Kernel, node: Node, kept: int, args: Arguments) -> Any:
    """The product with zeros for the tail, as a masked load gives. The splits and the groups of scales stay put."""
    given, key = args(node), operands_of(node)[0]
    axis = k_axes(node, node.argument_types(kernel.types))[0]
    head = ops.slice(given[key], 0, kept, axis=axis)
    given[key] = ops.pad(head, after=given[key].shape[axis] - kept, axis=axis)
    return again(node, given)
