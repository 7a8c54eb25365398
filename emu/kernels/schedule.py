"""How a product's K is cut into chains, and how their results are added: promotion and split-K."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from emu.dtypes.formats import F32, Array, DType, Format
from emu.errors import InputError
from emu.host.records import Record
from emu.isa.formulas import plus
from emu.isa.machine import Machine
from emu.isa.selection import Product
from emu.kernels.op import Count

MAX_SPLITS = 4096


class SplitK(Record):
    count: Annotated[pydantic.StrictInt, pydantic.Field(ge=1, le=MAX_SPLITS)]
    tile: Count | None = None
    assign: Literal["contiguous", "interleaved"] = "contiguous"
    reduce: Literal["serial", "pairwise", "cublaslt"] = "serial"
    partials: DType | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_a_count(cls, given: Any) -> Any:
        return given if isinstance(given, dict | SplitK) else {"count": given}

    def elements(self, split: int, depth: int, block_length: int) -> slice | Array:
        """The k that one split owns."""
        tile = min(self.tile or block_length, max(depth, 1))
        if self.assign == "interleaved" and self.count > 1:
            return np.flatnonzero(np.arange(depth) // tile % self.count == split)
        length = -(depth // -(tile * self.count)) * tile
        return slice(split * length, (split + 1) * length)


NO_SPLIT = SplitK(count=1)


def result_format(accumulate: Format, promote_every: int | None, split_k: SplitK) -> Format:
    if promote_every and not (accumulate.is_float and accumulate.bits <= 32):
        raise InputError(f"promote_every adds into float32, so it does not suit an accumulator of {accumulate}")
    result = F32 if promote_every else accumulate
    if split_k.partials and (split_k.partials.kind != result.kind or not split_k.partials.has_zero):
        raise InputError(f"partial sums of {result} cannot be kept as {split_k.partials}")
    return result


def multiply(
    machine: Machine,
    product: Product,
    a: Array,
    b: Array,
    c: Array | None,
    promote_every: int | None,
    split_k: SplitK,
) -> Array:
    """a is [..., M, K], b is [..., K, N] and c is [..., M, N], all with the same leading dimensions."""
    form = F32 if promote_every else product.unit.accumulate

    def add(left: Array, right: Array) -> Array:
        return machine.apply(plus, form, left, right)

    def start(given: Array | None) -> Array:
        zero = machine.convert(np.zeros((), form.dtype), form)
        return np.broadcast_to(zero, (*a.shape[:-1], b.shape[-1])) if given is None else given

    def own_sum(a: Array, b: Array, c: Array | None) -> Array:
        if promote_every is None:
            return machine.chain(product, a, b, c) if a.shape[-1] else start(c)
        total = start(c)
        for k in range(0, a.shape[-1], promote_every):
            run = slice(k, k + promote_every)
            total = add(total, machine.chain(product, a[..., run], b[..., run, :], None))
        return total

    def partial(split: int) -> Array:
        own = split_k.elements(split, a.shape[-1], product.unit.block_length)
        total = own_sum(a[..., own], b[..., own, :], c if split == 0 else None)
        return machine.convert(machine.convert(total, split_k.partials), form) if split_k.partials else total

    return add_partials(partial, add, split_k)


def add_partials(partial: Callable[[int], Array], add: Callable[[Array, Array], Array], split_k: SplitK) -> Array:
    """Each partial sum is computed when it is needed, so that few are held at once."""
    count = split_k.count

    def tree(first: int, length: int) -> Array:
        left = 1 << (length - 1).bit_length() >> 1
        return add(tree(first, left), tree(first + left, length - left)) if left else partial(first)

    if split_k.reduce == "pairwise" or count == 1:
        return tree(0, count)
    if split_k.reduce == "serial":
        return functools.reduce(add, map(partial, range(count)))
    half = (count + 1) // 2
    pairs = (add(partial(i), partial(i + half)) if i + half < count - 1 else partial(i) for i in range(half))
    return functools.reduce(add, pairs, partial(count - 1))
