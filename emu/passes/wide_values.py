"""Which float32 values of a quantised model must not be narrowed.

A sum of int8 products overflows float16 before it meets its scale, and a product of two scales vanishes in it. A real
runtime keeps both in its float32 epilogue, so `to-f16` and `to-bf16` do too.
"""

from collections import defaultdict
from typing import NamedTuple

from emu.dtypes.formats import E4M3, F32
from emu.kernels.graph import Kernel, Node
from emu.kernels.natures import Extreme, MatrixProduct, ScaledMatrixProduct
from emu.kernels.op import is_number
from emu.kernels.registry import ops


class Wide(NamedTuple):
    computed: set[str]  # The results of the ops that keep float32 operands.
    held: set[str]  # The values that stay float32 afterwards.


def wide_values(kernel: Kernel) -> Wide:
    factors = _possible_scales(kernel)
    readers = defaultdict(list)
    for node in kernel.nodes:
        for name in node.sources():
            readers[name].append(node)

    def scales(node: Node, name: str) -> bool:
        """Whether the node multiplies that value by a scale."""
        others = [given for given in node.args.values() if given != name]
        return node.is_a(ops.mul) and len(others) == 1 and (is_number(others[0]) or others[0] in factors)

    def awaits_its_scale(name: str) -> bool:
        return bool(readers[name]) and all(scales(node, name) or node.op.quantizes_by for node in readers[name])

    sums, scalings = set[str](), set[str]()
    for node in kernel.nodes:
        name = node.names[0]
        if node.is_a(ops.mul) and sums.intersection(node.sources()):
            scalings.add(name)
        if (name in scalings or _gives_an_unscaled_sum(kernel, node)) and awaits_its_scale(name):
            sums.add(name)
    used_as_scales = _used_as_scales(kernel, factors, scalings)
    return Wide(scalings | used_as_scales, sums | used_as_scales)


def _gives_an_unscaled_sum(kernel: Kernel, node: Node) -> bool:
    if kernel.types[node.names[0]].dtype != F32:
        return False
    types, nature = node.argument_types(kernel.types), node.op.nature
    if node.is_a(ops.cast):
        return bool(types["x"].dtype.kind == "int" and types["x"].dtype.bits >= 32)
    if isinstance(nature, ScaledMatrixProduct):
        return bool(types[nature.scales[0]].dtype == E4M3)  # NVFP4, whose tensor scale comes after.
    return isinstance(nature, MatrixProduct) and types[nature.operands[0]].dtype.bits <= 8


def _possible_scales(kernel: Kernel) -> set[str]:
    """Constants, inputs of rank 0 or 1, greatest and least elements, and what is made of those alone."""
    names = {*kernel.constants, *(name for name, given in kernel.inputs.items() if given.rank <= 1)}
    for node in kernel.nodes:
        is_extreme = isinstance(node.op.nature, Extreme) and node.op.type_class != "pooling"
        if is_extreme or (not node.op.products and names.issuperset(node.sources())):
            names.update(node.names)
    return names


def _used_as_scales(kernel: Kernel, possible: set[str], scalings: set[str]) -> set[str]:
    """Those of the possible scales that lead to an op's scale or zero point, or to the factor of a sum."""
    used = set[str]()
    for node in reversed(kernel.nodes):
        if node.names[0] in scalings or node.names[0] in used:
            sources = list(node.sources())
        else:
            sources = [node.args[slot] for slot in (*node.op.scales, "zero_point") if slot in node.args]
        used.update(possible.intersection(sources))
    return used
