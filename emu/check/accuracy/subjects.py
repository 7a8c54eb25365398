"""What `accuracy` needs of a model, and a kernel as such a model."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from emu.backends.model import ideal_step
from emu.check.accuracy.layers import Layer, weighted_product
from emu.check.accuracy.precisions import Precision
from emu.check.evidence import evidence_of
from emu.dtypes.cast import converted
from emu.dtypes.formats import F32, Array, format_of
from emu.isa.ideal import IdealMachine
from emu.isa.target import Target
from emu.isa.tuned import TunedMachine
from emu.kernels.evaluate import check_inputs, evaluate, evaluate_with
from emu.kernels.graph import Kernel, Node
from emu.passes.lowering import lower
from emu.passes.quantized import fold_hints
from emu.passes.quantizing import GEOMETRY, fixed_values, layer_of

# It is handed each layer as the reference reaches it, and returns the layer's product in float64.
Observer = Callable[[Layer], Array]

_SETTINGS = ("instruction", "accumulate", "input_precision", "promote_every", "split_k", "remainder_first")


class Outcome(NamedTuple):
    outputs: dict[str, Array]
    evidence: dict[str, str]  # For each unit that was used.
    notes: list[str]


class Subject(Protocol):
    layer_count: int  # Near enough for a progress bar.

    def reference(self, observe: Observer) -> dict[str, Array]:
        """Its outputs in float64."""

    def run(self, target: Target, precision: Precision) -> Outcome: ...


class KernelSubject:
    def __init__(self, kernel: Kernel, inputs: Mapping[str, Any]) -> None:
        self._inputs = check_inputs(kernel, inputs)
        self._kernel = kernel.specialised(self._inputs)
        self._fixed = fixed_values(self._kernel)
        self.layer_count = sum(node.op.products is not None for node in self._kernel.nodes)

    def reference(self, observe: Observer) -> dict[str, Array]:
        machine = IdealMachine()

        def step(node: Node, args: dict[str, Any]) -> tuple[Array, ...]:
            if not node.op.products:
                return ideal_step(machine, node, args)
            layer, restore = self._layer(node, args)
            return (restore(observe(layer)),)

        return evaluate_with(self._kernel, self._inputs, step)

    def _layer(self, node: Node, args: dict[str, Any]) -> tuple[Layer, Callable[[Array], Array]]:
        """With the function that makes the node's result of the layer's."""
        types, roles = node.argument_types(self._kernel.types), layer_of(self._kernel, node, self._fixed)
        if isinstance(roles, str):
            forms = [types[slot].dtype for slot in node.op.multiplied]
            operands, multiply = (
                [args[slot] for slot in node.op.multiplied],
                functools.partial(_as_node, node, args, types),
            )
            return Layer(
                node.names[0], operands, forms, [form == F32 for form in forms], multiply, lambda _: str(roles)
            ), lambda y: y
        x, w = args[roles.activations], args[roles.weights]
        is_vector, forms = x.ndim == 1, [types[roles.activations].dtype, types[roles.weights].dtype]
        x = x[None] if is_vector else x.mT if roles.turns_activations else x
        w = w.T if roles.turns_weights else w
        geometry = {key: node.options[key] for key in GEOMETRY} if w.ndim > 2 else None
        multiply = functools.partial(weighted_product, geometry, {key: node.options[key] for key in _SETTINGS})

        def restore(y: Array) -> Array:
            y = y[0] if is_vector else y.mT if roles.weights == "a" else y
            return y + IdealMachine().widened(args["c"]) if "c" in args else y

        retypes = [form == F32 for form in forms]
        return Layer(
            node.names[0], [x, w], forms, retypes, multiply, lambda recipe: recipe.why_unsuited(w.shape), geometry
        ), restore

    def run(self, target: Target, precision: Precision) -> Outcome:
        kernel = lower(self._kernel, target=target, passes=[] if precision.form == F32 else [f"to-{precision.name}"])
        units = [unit for unit in evidence_of(kernel, target)["units"] if "b" in unit]
        evidence = {"{instruction}, {a} x {b} into {accumulate}".format(**unit): unit["evidence"] for unit in units}
        return Outcome(evaluate(kernel, self._inputs, TunedMachine(target)), evidence, fold_hints(kernel, target))


def _as_node(
    node: Node,
    args: dict[str, Any],
    types: dict[str, Any],
    operands: Sequence[Array],
    target: Target | None,
    tf32: bool,
) -> Array:
    """A `multiply` that is the node itself, on other operands."""
    replaced = dict(zip(node.op.multiplied, operands, strict=True))
    if target is None:
        return ideal_step(IdealMachine(), node, args | replaced)[0]
    others = {
        slot: converted(x, types[slot].dtype) for slot, x in node.op.with_numbers(args).items() if slot not in replaced
    }
    options = dict(node.options)
    if "input_precision" in options and (tf32 or format_of(operands[0].dtype) != F32):
        options["input_precision"] = "tf32" if tf32 else None
    return node.op.evaluate(TunedMachine(target), others | replaced, options)[0]
