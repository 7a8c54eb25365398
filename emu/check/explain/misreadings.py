"""Changes to what a kernel reads, which move its results a long way."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from emu.check.explain.candidates import (
    Arguments,
    Candidate,
    Change,
    Proposal,
    again,
    origin,
    rewritten,
    source_format,
    with_options,
)
from emu.dtypes.formats import Array, Format, format_of
from emu.errors import EmuError
from emu.kernels.graph import Kernel, Node
from emu.kernels.natures import MatrixProduct, ScaledMatrixProduct
from emu.kernels.registry import ops

MISREADINGS = ("transposed", "fnuz", "nibbles", "tail", "k_tile")

_OTHER_FAMILY = {"e4m3": "e4m3fnuz", "e5m2": "e5m2fnuz", "e4m3fnuz": "e4m3", "e5m2fnuz": "e5m2"}
_MOST_INPUTS = 16


def misreadings(base: Candidate) -> Iterator[Candidate]:
    """The base with one more misreading each. `tails` has the dropped tails of K, which need a search of their own."""
    done = {(change.kind, change.at) for change in base.changes}
    tensors = dict(list(base.tensors.items())[-_MOST_INPUTS:])
    for change, readings in (*_transposed(tensors), *_other_family(tensors), *_nibbles(tensors)):
        if (change.kind, change.at) not in done:
            with suppress(EmuError):
                yield base.reading(change, readings)
    kinds_done = {kind for kind, _ in done}
    for node in base.kernel.nodes:
        for propose in (_nibbles_of_result, _written_as_other_family, _multiplied_as_other_family):
            for change, build in propose(base.kernel, node):
                if change.kind not in kinds_done:
                    with suppress(EmuError):
                        yield base.changed(change, kernel=build())


def _swapped_axes(x: Any) -> Any:
    return ops.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _read_by_columns(shape: tuple[int, ...], x: Any) -> Any:
    return _swapped_axes(ops.reshape(x, [*shape[:-2], shape[-1], shape[-2]]))


def _stored_by_columns(shape: tuple[int, ...], x: Any) -> Any:
    return ops.reshape(_swapped_axes(x), shape)


def _transposed(tensors: dict[str, Array]) -> Iterator[tuple[Change, dict[str, Any]]]:
    for name, x in tensors.items():
        if x.ndim < 2 or min(x.shape[-2:]) < 2:
            continue
        ways: dict[str, Any] = {"transposed": _swapped_axes}
        if x.shape[-1] != x.shape[-2]:
            ways = {
                "transposed: stored by rows, but read by columns": functools.partial(_read_by_columns, x.shape),
                "transposed: stored by columns, but read by rows": functools.partial(_stored_by_columns, x.shape),
            }
        for text, reading in ways.items():
            yield Change("transposed", name, text, {"transposed": name}), {name: reading}


def _family_text(form: Format) -> str:
    return "FNUZ read as OCP" if form.name.endswith("fnuz") else "OCP read as FNUZ"


def _as_other_family(x: Any) -> Any:
    return ops.bitcast(x, _OTHER_FAMILY[format_of(x.dtype).name])


def _other_family(tensors: dict[str, Array]) -> Iterator[tuple[Change, dict[str, Any]]]:
    names = [name for name, x in tensors.items() if format_of(x.dtype).name in _OTHER_FAMILY]
    groups = [[name] for name in names]
    if len(names) > 1:
        groups.insert(0, names)
    for group in groups:
        form = format_of(tensors[group[0]].dtype)
        text = f"{_family_text(form)}: the bits of {form} taken as {_OTHER_FAMILY[form.name]}"
        yield (
            Change("fnuz", ", ".join(group), text, {"read_as": _OTHER_FAMILY[form.name]}),
            dict.fromkeys(group, _as_other_family),
        )


def _swapped_nibbles(axis: int, x: Any) -> Any:
    return ops.unpack(ops.pack(x, axis=axis), x.dtype, axis=axis, order="high_first")


def _nibbles(tensors: dict[str, Array]) -> Iterator[tuple[Change, dict[str, Any]]]:
    for name, x in tensors.items():
        if format_of(x.dtype).bits != 4:
            continue
        for axis in reversed(range(x.ndim)[-2:]):
            if x.shape[axis] % 2 == 0:
                change = Change(
                    "nibbles", name, f"swapped nibbles along axis {axis}", {"swapped_nibbles": name, "axis": axis}
                )
                yield change, {name: functools.partial(_swapped_nibbles, axis)}


def _nibbles_of_result(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    at, result = origin(node), kernel.types[node.names[0]]
    if node.is_a(ops.pack, ops.unpack):
        order = "high_first" if node.options["order"] == "low_first" else "low_first"
        change = Change("nibbles", at, f"swapped nibbles (order={order})", {"order": order})
        yield change, lambda: with_options(kernel, node, order=order)
        return

    def build(args: Arguments) -> Any:
        returned = again(node, args(node))
        first, *others = returned if isinstance(returned, tuple) else [returned]
        return _swapped_nibbles(-1, first), *others

    has_pairs = result.dtype.bits == 4 and result.rank > 0 and result.lengths[-1] % 2 == 0
    if has_pairs and node.names[0] in kernel.outputs and not any(other.op.products for other in kernel.nodes):
        change = Change("nibbles", at, "swapped nibbles in the result", {"swapped_nibbles": at})
        yield change, lambda: rewritten(kernel, node, build)


def _written_as_other_family(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    other = _OTHER_FAMILY.get(kernel.types[node.names[0]].dtype.name)
    key = next((key for key in ("dtype", "out_dtype") if key in node.options), None)
    if not (other and key) or len(node.names) > 1 or node.op.reads_bits:
        return

    def build(args: Arguments) -> Any:
        return _as_other_family(again(node, args(node), **{key: other}))

    text = f"{_family_text(format_of(other))}: the result written as {other}"
    yield Change("fnuz", origin(node), text, {"written_as": other}), lambda: rewritten(kernel, node, build)


def _multiplied_as_other_family(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    """The two families' exponents differ by one. Where the unit has only one family, a factor is all that shows."""
    nature, source = node.op.nature, source_format(kernel, node)
    is_bare = isinstance(nature, MatrixProduct) and not nature.windowed and nature.start not in node.args
    if not (is_bare or isinstance(nature, ScaledMatrixProduct)) or source is None or source.name not in _OTHER_FAMILY:
        return

    def build(factor: float, args: Arguments) -> Any:
        given = args(node)
        if isinstance(nature, ScaledMatrixProduct):  # Through a scale, so that it acts before the result is rounded.
            scale = nature.scales[0]
            return again(node, given | {scale: given[scale] * factor})
        return ops.mul(again(node, given), factor)

    for count, operands in ((2, "both operands"), (1, "one operand")):
        factor = 2.0 ** (count if source.name.endswith("fnuz") else -count)
        text = f"{_family_text(source)} in {operands}: the result times {factor:g}"
        change = Change("fnuz", origin(node), text, {"factor": factor}, cost=1)
        yield change, functools.partial(rewritten, kernel, node, functools.partial(build, factor))
