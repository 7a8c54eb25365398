"""What a compiler may do to one op: fuse a product with its addition, or use the chip's approximate instruction."""

import dataclasses

import numpy as np

from emu.check.bounds import pointwise
from emu.check.bounds.context import Context
from emu.check.bounds.intervals import Ball, Interval
from emu.dtypes.formats import F32
from emu.kernels.graph import Node
from emu.kernels.registry import ops

_ULP = 2 * F32.unit_roundoff
# For an op: its instruction, and the error that NVIDIA documents for it, as a share of the result and as a distance.
_DOCUMENTED = {
    "div": ("rcp", 2 * _ULP, 0.0),
    "sqrt": ("sqrt", _ULP, 0.0),
    "log": ("lg2", 3 * _ULP, 2.0**-21.41),
    "sin": ("sin", 0.0, 2.0**-21.41),
    "cos": ("cos", 0.0, 2.0**-21.19),
    "tanh": ("tanh", 2.0**-11, 0.0),
}


class Liberties:
    """It sees a kernel's ops in order."""

    def __init__(self) -> None:
        self._factors: dict[str, tuple[Interval, Interval]] = {}  # Of each product so far.

    def widened(self, context: Context, own: Interval) -> Interval:
        """`own` is the op's result as the kernel states it."""
        node = context.node
        if not context.result.is_float or not own.low.size:
            return own
        if node.is_a(ops.mul):
            self._factors[node.names[0]] = context.args["a"], context.args["b"]
        others = self._contracted(context) if node.is_a(ops.add, ops.sub) else _approximated(context, own)
        if not others:
            return own
        return pointwise.hull([end for interval in (own, *others) for end in interval], [own, *others])

    def _contracted(self, context: Context) -> list[Interval]:
        node, results = context.node, []
        for side, other in ("ab", "ba"):
            if factors := self._factors.get(node.args[side]):
                operands = dict(zip("abc", (*factors, context.args[other]), strict=True))
                if node.is_a(ops.sub):
                    subtracted = "c" if side == "a" else "a"
                    operands[subtracted] = _negated(operands[subtracted])
                fused = Node.make(node.names, "fma", list(operands))
                results.append(pointwise.monotonic(dataclasses.replace(context, node=fused, args=operands)))
        return results


def _negated(x: Interval) -> Interval:
    return Interval.exactly(ops.neg(x.low)) if x.is_exact else Interval(ops.neg(x.high), ops.neg(x.low))


def _approximated(context: Context, own: Interval) -> list[Interval]:
    instruction, share, distance = _DOCUMENTED.get(context.node.op.name, ("", 0.0, 0.0))
    if not context.target.approximation(instruction) or context.result.bits > 32:
        return []
    # A narrow op works in float32, and is rounded afterwards.
    wide = {key: x.cast(F32) for key, x in context.args.items()}
    in_float32 = dataclasses.replace(context, args=wide, result=F32)
    is_rounded_once = context.node.is_a(ops.div, ops.sqrt)
    value = (
        pointwise.monotonic(in_float32) if is_rounded_once else pointwise.function(in_float32, own.low.shape)
    ).ball()
    if context.node.is_a(ops.log):  # The distance holds near 1, and the share elsewhere.
        distance = distance * (abs(value.centre) - value.radius <= np.log(2))
    error = np.nan_to_num(share * value.magnitude, posinf=0) + distance
    return [Ball(value.centre, value.radius + error).interval(F32).cast(context.result)]
