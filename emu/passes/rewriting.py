"""What every pass shares: its record, and a walk that copies a kernel but for the ops that the pass replaces."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from emu.dtypes.formats import Array, DType, Format, format_of
from emu.host.records import Record
from emu.isa.target import Target
from emu.kernels.building import Builder
from emu.kernels.defining import recorder
from emu.kernels.graph import Kernel, Node
from emu.kernels.op import Count
from emu.kernels.ops.casts import cast
from emu.kernels.ops.products import Instruction
from emu.kernels.registry import find_op, ops
from emu.kernels.schedule import SplitK
from emu.kernels.trace import Symbol


class Note(NamedTuple):
    """What a pass did with one value, or why it left it alone."""

    by: str
    name: str
    changed: bool
    text: str

    def __str__(self) -> str:
        return f"{self.name}: {self.text}" if self.changed else f"{self.name}: left alone, as {self.text}"


class Rewrite(Builder):
    """`symbols` has the new value for each of the old kernel's names."""

    def __init__(self, name: str, old: Kernel) -> None:
        super().__init__(old.inputs, old.types)
        self.name, self.old, self.notes = name, old, list[Note]()
        self.made_by = {result: node for node in old.nodes for result in node.names}
        self.uses = Counter([*old.outputs, *(source for node in old.nodes for source in node.sources())])
        self._casts: dict[tuple[str, Format], Symbol] = {}
        for key, x in old.constants.items():
            self.bind(key, self.constant(x))

    def changed(self, name: str, text: str) -> None:
        self.notes.append(Note(self.name, name, True, text))

    def left_alone(self, node: Node, reason: str) -> Any:
        """Note why the node stays as it is. It returns None, which `replace` returns to keep a node."""
        self.notes.append(Note(self.name, node.names[0], False, reason))

    def args(self, node: Node) -> dict[str, Any]:
        return node.arguments(self.symbols)

    def emit(self, node: Node, args: dict[str, Any], **changes: Any) -> tuple[Symbol, ...]:
        return self.record(node.op, args, {**node.options, **changes})

    def converted(self, x: Symbol, form: Format) -> Symbol:
        """Two equal casts of one value become one."""
        if x.format != form and (x.name, form) not in self._casts:
            self._casts[x.name, form] = cast(x, form)
        return self._casts.get((x.name, form), x)

    def constant_of(self, argument: Any) -> Array | None:
        return self.constants.get(argument.name) if isinstance(argument, Symbol) else None

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Inside, ops compute on arrays and are not recorded."""
        token = recorder.set(None)
        try:
            yield
        finally:
            recorder.reset(token)

    def apply(self, replace: Callable[[Node], Symbol | tuple[Symbol, ...] | None]) -> None:
        def step(node: Node, args: dict[str, Any]) -> tuple[Symbol, ...]:
            self.stem = node.names[0]
            results = replace(node)
            if results is None:
                return self.emit(node, args)
            return results if isinstance(results, tuple) else (results,)

        self.replay(self.old.nodes, step)


class Pass(Record):
    """Its fields are its options."""

    name: ClassVar[str]
    keeps_bits: ClassVar[bool] = False

    def replace(self, rewrite: Rewrite, node: Node, target: Target) -> Symbol | tuple[Symbol, ...] | None:
        """The values that take the place of the node's, or None to keep it."""
        raise NotImplementedError

    def run(self, kernel: Kernel, target: Target) -> tuple[Kernel, list[Note]]:
        rewrite = Rewrite(self.name, kernel)
        rewrite.apply(lambda node: self.replace(rewrite, node, target))
        return rewrite.kernel(kernel.outputs) if any(note.changed for note in rewrite.notes) else kernel, rewrite.notes


class ProductPass(Pass):
    """A pass that makes new products. Its options are `matmul`'s, and each goes to the products that can take it."""

    instruction: Instruction | None = None
    accumulate: DType | None = None
    promote_every: Count | None = None
    split_k: SplitK | None = None
    remainder_first: Count | None = None

    def multiplier(self, inherited: dict[str, Any]) -> Callable[..., Any]:
        """A function that records a product op by name. `inherited` has the settings of the old product."""
        settings = {key: value for key, value in (*inherited.items(), *self) if value is not None}

        def multiply(op: str, *tensors: Any, **own: Any) -> Any:
            is_float = format_of(tensors[0].dtype).is_float
            taken = find_op(op).option_names if is_float else ["instruction"]
            return getattr(ops, op)(*tensors, **own | {key: settings[key] for key in taken if key in settings})

        return multiply
