"""All that a kernel's outputs can be, whatever the order of its sums. docs/bound.md derives the rules."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from emu.check.bounds import pointwise, products, reductions, softmax
from emu.check.bounds.context import Context
from emu.check.bounds.intervals import Interval
from emu.dtypes.formats import Array
from emu.errors import located
from emu.host import memory
from emu.isa.target import Target
from emu.kernels.evaluate import last_uses, products_of
from emu.kernels.graph import Kernel
from emu.kernels.types import element_count

_WITH_SUMS: dict[str, Callable[[Context, tuple[int, ...]], Interval]] = {
    **dict.fromkeys(("matmul", "conv"), products.matmul),
    "scaled_matmul": products.scaled_matmul,
    "dequant_matmul": products.dequant_matmul,
    **dict.fromkeys(("sum", "mean", "cumsum", "average_pool"), reductions.total),
    "prod": reductions.product,
    **dict.fromkeys(("layer_norm", "rms_norm"), reductions.norm),
    "softmax": softmax.softmax,
    "attention": softmax.attention,
}
_SELECTING = (
    *("identity", "reshape", "transpose", "expand_dims", "squeeze", "broadcast_to", "slice", "concat", "pad"),
    *("gather", "gather_elements", "max", "min", "max_pool"),
)
_BYTES_PER_ELEMENT = 100


class Bounds(NamedTuple):
    intervals: dict[str, Interval]
    notes: list[str]


def bounds_of(kernel: Kernel, inputs: Mapping[str, Array], target: Target) -> Bounds:
    products_of(kernel, target)
    types, notes = kernel.types_for(inputs), list[str]()
    memory.require(_BYTES_PER_ELEMENT * max(element_count(found.shape) or 0 for found in types.values()), "the bound")
    values = {name: Interval.exactly(x) for name, x in {**kernel.constants, **inputs}.items()}
    for node, finished in zip(kernel.nodes, last_uses(kernel), strict=True):
        numbers = node.op.with_numbers(node.arguments({name: values[name].low for name in node.sources()}))
        args: dict[str, Any] = node.arguments(values)
        args |= {key: Interval.exactly(numbers[key]) for key, given in args.items() if not isinstance(given, tuple)}
        with located(node), np.errstate(all="ignore"):
            result = types[node.names[0]]
            context = Context(node, args, result.dtype, target, notes)
            values.update(zip(node.names, _bounded(context, result.shape), strict=True))
        for name in finished:
            del values[name]
    for name in kernel.outputs:
        if free := int(np.count_nonzero(values[name].is_free)):
            notes.append(f"{free:,} element(s) of {name} have no bound, as where a sum may overflow, and always pass")
    return Bounds({name: values[name] for name in kernel.outputs}, list(dict.fromkeys(notes)))


def _bounded(context: Context, shape: Any) -> list[Interval]:
    name = context.node.op.name
    if name in _WITH_SUMS:
        return [_WITH_SUMS[name](context, shape)]
    if name in pointwise.FUNCTIONS:
        return [pointwise.function(context)]
    if context.uncertain() and name in (*_SELECTING, *pointwise.MONOTONIC):
        return [(pointwise.moved if name in _SELECTING else pointwise.monotonic)(context)]
    context.require_exact()
    return list(map(Interval.exactly, context.model(context.ends(0))))
