"""A guess at what a device computed: the kernel and the target, with some changes."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from emu.dtypes.formats import Array, Format
from emu.isa.target import Target
from emu.kernels.building import Builder
from emu.kernels.defining import recorder
from emu.kernels.graph import Kernel, Node, needed_nodes
from emu.kernels.natures import Cast
from emu.kernels.registry import ops
from emu.kernels.trace import Symbol, Trace
from emu.kernels.types import TensorType, type_of

_MARK = "~"  # In the name of a value that a change added: ORIGIN~op_1.
_BUGS = {
    *("transposed", "fnuz", "nibbles", "tail", "k_tile", "swapped", "mask"),
    *("ignored_scale", "unclamped_scale", "quantising", "rounding", "saturation"),
}

Reading = Callable[[Any], Any]  # Ops on an input. It is called on arrays, and recorded for the amended kernel.
Arguments = Callable[[Node], dict[str, Any]]  # Any old node's arguments, as values of the kernel that is being built.
Build = Callable[[Arguments], Any]  # It calls ops, and returns what takes one node's place.


class Change(NamedTuple):
    """One way in which a device may differ from the kernel."""

    kind: str
    at: str  # The value or op that it is about.
    text: str
    settings: Mapping[str, Any]
    cost: int = 0  # How far-fetched it is, among those of its kind.
    loses_bits: bool = False  # It keeps fewer than the result's own type has, which nothing allows.

    @property
    def is_bug(self) -> bool:
        """Whether the device computed something else than the kernel says, and did not just round in another way."""
        return self.kind in _BUGS or self.loses_bits

    def __str__(self) -> str:
        return f"{self.at}: {self.text}" if self.at else self.text


# A change, and a function that builds the kernel with it. Building is slow, so it waits until the change is wanted.
Proposal = tuple[Change, Callable[[], Kernel]]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A guess that can be run: `kernel` on `target`, with `tensors` as its inputs.

    The tensors are the user's inputs and the kernel's constants, after the `readings` have been applied to them.
    The constants that `kernel` still has are those that changes have added.
    """

    kernel: Kernel
    target: Target
    tensors: Mapping[str, Array]
    changes: tuple[Change, ...] = ()
    readings: tuple[tuple[str, Reading], ...] = field(default=())

    @classmethod
    def of(cls, kernel: Kernel, inputs: Mapping[str, Array], target: Target) -> "Candidate":
        tensors = {**kernel.constants, **inputs}
        return cls(Kernel(_types(tensors), kernel.nodes, kernel.outputs), target, tensors)

    def changed(self, change: Change, **fields: Any) -> "Candidate":
        return replace(self, changes=(*self.changes, change), **fields)

    def reading(self, change: Change, readings: Mapping[str, Reading]) -> "Candidate":
        """This candidate, with some of its tensors misread."""
        tensors = {name: readings[name](x) if name in readings else x for name, x in self.tensors.items()}
        kernel = Kernel(_types(tensors), self.kernel.nodes, self.kernel.outputs, self.kernel.constants)
        return self.changed(change, kernel=kernel, tensors=tensors, readings=(*self.readings, *readings.items()))

    def amended(self, original: Kernel) -> Kernel:
        """The kernel to give the user. It takes the original's inputs, so the readings become ops in it."""
        builder = Builder(original.inputs, self.kernel.types)
        for name, x in {**original.constants, **self.kernel.constants}.items():
            builder.bind(name, builder.constant(x))
        with builder.recording():
            for name, reading in self.readings:
                builder.stem = name
                builder.symbols[name] = reading(builder.symbols[name])
        builder.replay(self.kernel.nodes, lambda node, args: builder.record(node.op, args, node.options))
        return builder.kernel(original.outputs)


def _types(tensors: Mapping[str, Array]) -> dict[str, TensorType]:
    return {name: type_of(x) for name, x in tensors.items()}


def origin(node: Node) -> str:
    """The name of the user's op that this node is, or that a change made it from."""
    return node.names[0].partition(_MARK)[0]


class _Replacement(Trace):
    def __init__(self, kernel: Kernel, stem: str) -> None:
        super().__init__(dict(kernel.types))
        self.stem = stem

    def _define(self, stem: str, result: TensorType, also_taken: Container[str] | None = None) -> str:
        return super()._define(f"{self.stem}{_MARK}{stem}", result, also_taken)


def rewritten(kernel: Kernel, node: Node, build: Build) -> Kernel:
    """The kernel with what `build` records in the node's place, cast to the node's type where that matters."""
    trace = _Replacement(kernel, origin(node))

    def arguments(other: Node) -> dict[str, Any]:
        return other.arguments({name: Symbol(trace, name) for name in other.sources()})

    old_names = {}
    token = recorder.set(trace.record)
    try:
        returned = build(arguments)
        for name, y in zip(node.names, returned if isinstance(returned, tuple) else [returned], strict=True):
            wanted = kernel.types[name].dtype
            if y.format != wanted and not is_only_cast(kernel, name):
                y = ops.cast(y, wanted)
            old_names[y.name] = name
    finally:
        recorder.reset(token)
    replacement = [made.renamed(lambda name: old_names.get(name, name)) for made in trace.nodes]
    nodes = []
    for old in kernel.nodes:
        nodes += replacement if old is node else [old]
    return Kernel(
        kernel.inputs, needed_nodes(nodes, kernel.outputs), kernel.outputs, {**kernel.constants, **trace.constants}
    )


def producer(kernel: Kernel, name: Any, op: Callable[..., Any]) -> Node | None:
    """The node that gives this value, if it uses that op."""
    return next((node for node in kernel.nodes if node.names[0] == name and node.is_a(op)), None)


def is_only_cast(kernel: Kernel, name: str) -> bool:
    """Whether only casts read this value, so that a change may give it another type."""
    readers = [node for node in kernel.nodes if name in node.sources()]
    return name not in kernel.outputs and all(isinstance(node.op.nature, Cast) for node in readers)


def source_format(kernel: Kernel, node: Node) -> Format | None:
    """The type of the node's first tensor, or None if it has only numbers."""
    source = next(node.sources(), None)
    return None if source is None else kernel.types[source].dtype


def again(node: Node, args: Mapping[str, Any], **changes: Any) -> Any:
    """Record the node's op on other arguments, or with other options."""
    return getattr(ops, node.op.name)(**args, **{**node.options, **changes})


def with_options(kernel: Kernel, node: Node, **changes: Any) -> Kernel:
    return rewritten(kernel, node, lambda args: again(node, args(node), **changes))
