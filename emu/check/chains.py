"""The matrices that a product op hands to its unit, and their values."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from emu.check.pair import as_float64
from emu.dtypes.formats import TF32, Array, Format, format_of
from emu.isa.selection import Product
from emu.isa.target import Target
from emu.isa.tuned import TunedMachine
from emu.isa.units import Scales
from emu.kernels.graph import Node
from emu.kernels.natures import Attention, MatrixProduct
from emu.kernels.schedule import NO_SPLIT
from emu.kernels.types import TensorType

ONE_CHAIN = {"promote_every": None, "split_k": NO_SPLIT, "remainder_first": None}


class Chain(NamedTuple):
    product: Product
    a: Array
    b: Array
    c: Array | None
    scales: Scales | None

    def element_scales(self) -> tuple[Array | None, Array | None]:
        """The scale of each element of a, and of b."""
        if self.scales is None:
            return None, None
        group_of_k = np.arange(self.a.shape[-1]) // (self.product.unit.scale_length or 1)
        return self.scales.part(group_of_k)

    def values(self) -> tuple[Array, Array]:
        """a and b in float64, as the unit reads them."""
        a_scales, b_scales = self.element_scales()
        return operand_values(self.a, self.product.a, a_scales)[0], operand_values(self.b, self.product.b, b_scales)[0]

    def corner(self, side: int) -> "Chain":
        """The chains of at most side x side outputs of the first matrix."""
        first = (0,) * (self.a.ndim - 2)
        c = None if self.c is None else self.c[first][:side, :side]
        scales = Scales(self.scales.a[first][:side], self.scales.b[first][:, :side]) if self.scales else None
        return Chain(self.product, self.a[first][:side], self.b[first][:, :side], c, scales)


class _Recorder(TunedMachine):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.chains: list[Chain] = []

    def chain(self, product: Product, a: Array, b: Array, c: Array | None, scales: Scales | None = None) -> Array:
        self.chains.append(Chain(product, a, b, c, scales))
        return np.zeros((*a.shape[:-1], b.shape[-1]), product.unit.accumulate.dtype)


def is_plain_product(node: Node) -> bool:
    """Whether its chains depend on its operands alone, as attention's do not."""
    return bool(node.op.multiplied) and not isinstance(node.op.nature, Attention)


def is_windowed(node: Node) -> bool:
    """Whether it is a product whose K is a window, and so no one axis of an operand."""
    return isinstance(node.op.nature, MatrixProduct) and node.op.nature.windowed


def chains_of(node: Node, args: Mapping[str, Any], target: Target) -> list[Chain]:
    """One for each group of scales, in ascending k, and none if K is 0. No product is computed."""
    machine = _Recorder(target)
    node.op.evaluate(machine, args, {**node.options, **ONE_CHAIN})
    return machine.chains


def operand_values(x: Array, form: Format, scales: Array | None) -> tuple[Array, Array | float]:
    """In float64, as a unit reads them; and for each, the least magnitude that the unit aligns it as."""
    least = 2.0**form.lowest_exponent if form.is_float else 1.0
    if form is TF32:
        x = (x.view(np.uint32) >> TF32.padding_bits << TF32.padding_bits).view(np.float32)  # Its low bits are ignored.
    if scales is None:
        return as_float64(x), least
    values, factors = as_float64(x), abs(as_float64(scales))  # A scale's sign is ignored.
    least_factor = 2.0 ** format_of(scales.dtype).lowest_exponent
    return values * factors, np.maximum(abs(values), least) * np.maximum(factors, least_factor)


def operands_of(node: Node) -> tuple[str, str]:
    """The parameters of a plain product that are multiplied."""
    first, second = node.op.multiplied
    return first, second


def k_axes(node: Node, types: Mapping[str, TensorType]) -> tuple[int, int]:
    """The axis that K runs along in each operand of a plain product that is not windowed."""
    a, b = (types[name] for name in operands_of(node))
    is_first_turned, is_second_turned = node.options.get("transpose_a"), node.options["transpose_b"]
    return -2 if is_first_turned and a.rank > 1 else -1, -1 if is_second_turned or b.rank == 1 else -2


def depth_of(node: Node, types: Mapping[str, TensorType]) -> int:
    if is_windowed(node):
        return math.prod(types[operands_of(node)[1]].lengths[1:])
    return types[operands_of(node)[0]].lengths[k_axes(node, types)[0]]
