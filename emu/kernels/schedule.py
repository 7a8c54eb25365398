"""How a product's K is cut into chains, and how their results are added: promotion and split-K.

`SplitK.tiles`, `split_sum` and `total_sum` are the one statement of that. They work on any kind of value: `multiply`
gives them arrays, and `explain` records their steps, to replay thousands of schedules in compiled code.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import pydantic

from emu.dtypes.formats import F32, Array, DType, Format
from emu.errors import InputError
from emu.host.records import Record
from emu.isa.formulas import plus
from emu.isa.machine import Machine
from emu.isa.selection import Product
from emu.isa.units import Scales
from emu.kernels.op import Count

MAX_SPLITS = 4096

Sum = TypeVar("Sum")


class SplitK(Record):
    count: Annotated[pydantic.StrictInt, pydantic.Field(ge=1, le=MAX_SPLITS)]
    tile: Count | None = None
    assign: Literal["contiguous", "interleaved"] = "contiguous"
    reduce: Literal["serial", "pairwise", "cublaslt", "butterfly"] = "serial"
    partials: DType | None = None
    total: DType | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_a_count(cls, given: Any) -> Any:
        return given if isinstance(given, dict | SplitK) else {"count": given}

    @property
    def narrow_types(self) -> list[Format]:
        """Those that it rounds a sum to."""
        return [form for form in (self.partials, self.total) if form]

    def tile_length(self, depth: int, block_length: int) -> int:
        return min(self.tile or block_length, max(depth, 1))

    def tiles(self, split: int, tile_count: int) -> range:
        """The tiles of K that one split owns."""
        if self.assign == "interleaved":
            return range(split, tile_count, self.count)
        each = ceiling(tile_count, self.count)
        return range(min(split * each, tile_count), min((split + 1) * each, tile_count))


NO_SPLIT = SplitK(count=1)


def ceiling(length: int, size: int) -> int:
    """How many pieces of this size cover the length."""
    return (length + size - 1) // size


def elements_of(tiles: Array, tile_length: int, depth: int) -> Array:
    """Every k of these tiles, in their order. The last tile of K may be short."""
    ks = (tiles[:, None] * tile_length + np.arange(tile_length)).ravel()
    return np.asarray(ks[ks < depth])


def result_format(accumulate: Format, promote_every: int | None, split_k: SplitK) -> Format:
    """The type in which chains' results are added."""
    if promote_every and not (accumulate.is_float and accumulate.bits <= 32):
        raise InputError(f"promote_every adds into float32, so it does not suit an accumulator of {accumulate}")
    result = F32 if promote_every else accumulate
    for form in split_k.narrow_types:
        if form.kind != result.kind or not form.has_zero:
            raise InputError(f"partial sums of {result} cannot be kept as {form}")
    return result


def split_sum(
    length: int,
    promote_every: int | None,
    remainder_first: int | None,
    start: Sum,
    zero: Sum,
    chain: Callable[[int, int, Sum], Sum],
    add: Callable[[Sum, Sum], Sum],
) -> Sum:
    """One split's `length` products, onto `start`. `chain(first, stop, c)` runs the unit over some of them."""
    remainder = length % remainder_first if remainder_first else 0
    cuts = sorted({0, *range(remainder, length, promote_every or max(length, 1)), length})
    total = start
    for first, stop in itertools.pairwise(cuts):
        total = add(total, chain(first, stop, zero)) if promote_every else chain(first, stop, total)
    return total


def total_sum(
    split_k: SplitK,
    c: Sum,
    zero: Sum,
    sum_of: Callable[[int, Sum], Sum],
    kept_as: Callable[[Sum, Format], Sum],
    add: Callable[[Sum, Sum], Sum],
) -> Sum:
    """The splits' sums, added. `sum_of(split, start)` is called when that sum is needed, so few are held at once."""
    count = split_k.count

    def partial(split: int) -> Sum:
        total = sum_of(split, c if split == 0 else zero)
        return kept_as(total, split_k.partials) if split_k.partials else total

    def running(total: Sum) -> Sum:
        return kept_as(total, split_k.total) if split_k.total else total

    def joined(left: Sum, right: Sum) -> Sum:
        return running(add(left, right))

    def butterfly(first: int, distance: int) -> Sum:
        if first + distance >= count:
            return partial(first)
        return joined(butterfly(first, 2 * distance), butterfly(first + distance, 2 * distance))

    def tree(first: int, length: int) -> Sum:
        if length == 1:
            return partial(first)
        left = 1 << ((length - 1).bit_length() - 1)  # The greatest power of two below the length.
        return joined(tree(first, left), tree(first + left, length - left))

    if split_k.reduce == "serial" or count == 1:
        return functools.reduce(joined, map(partial, range(1, count)), running(partial(0)))
    if split_k.reduce == "pairwise":
        return tree(0, count)
    if split_k.reduce == "butterfly":
        return butterfly(0, 1)
    last, half = count - 1, ceiling(count, 2)
    total = partial(last)
    for split in range(half):
        pair = joined(partial(split), partial(split + half)) if split + half < last else partial(split)
        total = joined(total, pair)
    return total


def multiply(
    machine: Machine,
    product: Product,
    a: Array,
    b: Array,
    c: Array | None,
    promote_every: int | None,
    split_k: SplitK,
    scales: Scales | None = None,
    *,
    remainder_first: int | None = None,
) -> Array:
    """a is [..., M, K], b is [..., K, N] and c is [..., M, N], all with the same leading dimensions.

    With scales, K must be cut only between their groups. Here a sum of None is +0, which a chain needs no array for.
    """
    form = F32 if promote_every else product.unit.accumulate
    depth, group = a.shape[-1], product.unit.scale_length or 1
    tile_length = split_k.tile_length(depth, product.unit.block_length)

    def as_array(total: Array | None) -> Array:
        if total is not None:
            return total
        zero = machine.convert(np.zeros((), form.dtype), form)
        return np.broadcast_to(zero, (*a.shape[:-1], b.shape[-1]))

    def add(left: Array | None, right: Array | None) -> Array:
        return machine.apply(plus, form, as_array(left), as_array(right))

    def kept_as(total: Array | None, partials: Format) -> Array:
        return machine.convert(machine.convert(as_array(total), partials), form)

    def sum_of(split: int, start: Array | None) -> Array | None:
        ks, groups = _owned(split_k.tiles(split, ceiling(depth, tile_length)), tile_length, depth, group)
        own_a, own_b, own_scales = a[..., ks], b[..., ks, :], scales.part(groups) if scales else None

        def chain(first: int, stop: int, onto: Array | None) -> Array:
            run_scales = own_scales.part(slice(first // group, ceiling(stop, group))) if own_scales else None
            return machine.chain(product, own_a[..., first:stop], own_b[..., first:stop, :], onto, run_scales)

        if promote_every and promote_every < own_a.shape[-1] and not remainder_first:
            total = machine.promoted_chains(product, own_a, own_b, start, promote_every)
            if total is not None:
                return total
        return split_sum(own_a.shape[-1], promote_every, remainder_first, start, None, chain, add)

    if 0 in (*a.shape[:-1], b.shape[-1]):  # With no outputs, K may be of any length.
        return as_array(None)
    return as_array(total_sum(split_k, c, None, sum_of, kept_as, add))


def _owned(tiles: range, tile_length: int, depth: int, group: int) -> tuple[slice | Array, slice | Array]:
    """The k of these tiles, and their groups of scales. Neighbouring tiles give slices, which copy nothing."""
    if tiles.step == 1:
        first, stop = min(tiles.start * tile_length, depth), min(tiles.stop * tile_length, depth)
        return slice(first, stop), slice(ceiling(first, group), ceiling(stop, group))
    ks = elements_of(np.arange(tiles.start, tiles.stop, tiles.step), tile_length, depth)
    return ks, ks[::group] // group
