"""All that a kernel's outputs can be, whatever the order of its sums. docs/bound.md derives the rules."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from emu.check.bounds import pointwise, products, reductions, softmax
from emu.check.bounds.context import Context
from emu.check.bounds.intervals import Interval
from emu.check.bounds.liberties import Liberties
from emu.dtypes.formats import Array
from emu.errors import UnsupportedError
from emu.host import memory
from emu.isa.target import Target
from emu.kernels import natures
from emu.kernels.evaluate import products_of
from emu.kernels.graph import Kernel, Node, walk
from emu.kernels.op import is_number
from emu.kernels.types import element_count

# For the natures whose result is a range even on exact operands.
_RANGES: dict[type[natures.Nature], Callable[[Context, tuple[int, ...]], Interval]] = {
    natures.Approximated: pointwise.function,
    natures.Summation: reductions.total,
    natures.ProductOfElements: reductions.product,
    natures.Norm: reductions.norm,
    natures.Softmax: softmax.softmax,
    natures.MatrixProduct: products.matmul,
    natures.ScaledMatrixProduct: products.scaled_matmul,
    natures.DecodedMatrixProduct: products.dequant_matmul,
    natures.Attention: softmax.attention,
}
# For the natures that have one right result: how they carry operands that are ranges.
_CARRIERS: dict[type[natures.Nature], Callable[[Context], Interval]] = {
    natures.Exact: pointwise.unrounded,
    natures.Layout: pointwise.moved,
    natures.Extreme: pointwise.extreme,
    natures.Monotonic: pointwise.monotonic,
    natures.Cast: pointwise.rounded,
}
_BYTES_PER_ELEMENT = 100


class Bounds(NamedTuple):
    intervals: dict[str, Interval]
    notes: list[str]  # Each way in which they are too wide to prove an output right.


def bounds_of(kernel: Kernel, inputs: Mapping[str, Array], target: Target, *, is_narrow: bool = False) -> Bounds:
    """With `is_narrow`, no sum errs by more than one typical term. Legal orders may leave those intervals."""
    try:
        return _bounds(kernel, inputs, target, is_narrow, Liberties())
    except UnsupportedError:  # An op such as argmax needs exact operands, so its sources are held to their own bits.
        return _bounds(kernel, inputs, target, is_narrow, None)


def _bounds(
    kernel: Kernel, inputs: Mapping[str, Array], target: Target, is_narrow: bool, liberties: Liberties | None
) -> Bounds:
    products_of(kernel, target)
    types, notes = kernel.types_for(inputs), list[str]()
    memory.require(_BYTES_PER_ELEMENT * max(element_count(value.shape) or 0 for value in types.values()), "the bound")

    def step(node: Node, args: dict[str, Any]) -> list[Interval]:
        lows = node.op.with_numbers(node.op.map_tensors(args, lambda x: x.low))
        numbers = {key: Interval.exactly(lows[key]) for key, given in args.items() if is_number(given)}
        result = types[node.names[0]]
        context = Context(node, args | numbers, result.dtype, target, is_narrow, notes)
        first, *others = _bounded(context, result.shape)
        return [liberties.widened(context, first) if liberties else first, *others]

    given = {name: Interval.exactly(x) for name, x in {**kernel.constants, **inputs}.items()}
    with np.errstate(all="ignore"):
        values = walk(kernel.nodes, given, step, kernel.outputs)
    for name in kernel.outputs:
        if free := int(np.count_nonzero(values[name].allows_anything)):
            notes.append(f"{free:,} element(s) of {name} have no bound, as where a sum may overflow")
    return Bounds({name: values[name] for name in kernel.outputs}, list(dict.fromkeys(notes)))


def _bounded(context: Context, shape: Any) -> list[Interval]:
    kind = type(context.nature)
    if kind in _RANGES:
        return [_RANGES[kind](context, shape)]
    if kind not in _CARRIERS:
        raise UnsupportedError(f"the bound has no rule for the nature {kind.__name__}")
    if context.uncertain():
        return [_CARRIERS[kind](context)]
    return list(map(Interval.exactly, context.model(context.ends(0))))
