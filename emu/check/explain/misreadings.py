"""Changes to what a kernel reads, which move its results a long way."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from emu.check.chains import Chain, depth_of, is_plain_product, k_axes, operand_values, operands_of
from emu.check.explain.candidates import Candidate, Change, again, origin, rewritten, with_options
from emu.check.explain.screens import Axes, Evaluator
from emu.check.explain.stacking import CannotStackError, element_screen, stacked
from emu.check.pair import as_float64
from emu.dtypes.formats import Array, Format, format_of
from emu.errors import EmuError
from emu.kernels.graph import Kernel, Node
from emu.kernels.registry import ops

MISREADINGS = ("transposed", "fnuz", "nibbles", "tail")

_OTHER_FAMILY = {"e4m3": "e4m3fnuz", "e5m2": "e5m2fnuz", "e4m3fnuz": "e4m3", "e5m2fnuz": "e5m2"}
_MOST_INPUTS = 16


def misreadings(base: Candidate) -> Iterator[Candidate]:
    """All but a dropped tail."""
    done = {(change.kind, change.at) for change in base.changes}
    tensors = dict(list(base.tensors.items())[-_MOST_INPUTS:])
    for change, readings in (*_transposed(tensors), *_other_family(tensors), *_nibbles(tensors)):
        if (change.kind, change.at) not in done:
            with suppress(EmuError):
                yield base.reading(change, readings)
    for node in base.kernel.nodes:
        for change, build in _in_ops(base.kernel, node):
            if not any(change.kind == kind for kind, _ in done):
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
    for group in [names] * bool(names) + [[name] for name in names] * (len(names) > 1):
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
        for axis in range(x.ndim)[:-3:-1] if format_of(x.dtype).bits == 4 else ():
            if x.shape[axis] % 2 == 0:
                change = Change(
                    "nibbles", name, f"swapped nibbles along axis {axis}", {"swapped_nibbles": name, "axis": axis}
                )
                yield change, {name: functools.partial(_swapped_nibbles, axis)}


def _in_ops(kernel: Kernel, node: Node) -> Iterator[tuple[Change, Any]]:
    at, result, name = origin(node), kernel.types[node.names[0]], node.op.name
    source = kernel.types[next(node.sources(), node.names[0])].dtype
    if name in ("pack", "unpack"):
        order = "high_first" if node.options["order"] == "low_first" else "low_first"
        yield (
            Change("nibbles", at, f"swapped nibbles (order={order})", {"order": order}),
            lambda: with_options(kernel, node, order=order),
        )
    elif (
        result.dtype.bits == 4
        and result.rank
        and node.names[0] in kernel.outputs
        and not any(other.op.products for other in kernel.nodes)
    ):

        def swapped(args: Any) -> Any:
            first, *others = found if isinstance(found := again(node, args(node)), tuple) else [found]
            return _swapped_nibbles(-1, first), *others

        if result.lengths[-1] % 2 == 0:
            yield (
                Change("nibbles", at, "swapped nibbles in the result", {"swapped_nibbles": at}),
                lambda: rewritten(kernel, node, swapped),
            )
    key = next((key for key in ("dtype", "out_dtype") if key in node.options), None)
    if key and len(node.names) == 1 and (other := _OTHER_FAMILY.get(result.dtype.name)) and name != "bitcast":
        change = Change(
            "fnuz", at, f"{_family_text(format_of(other))}: the result written as {other}", {"written_as": other}
        )
        yield (
            change,
            lambda: rewritten(kernel, node, lambda args: _as_other_family(again(node, args(node), **{key: other}))),
        )
    if name in ("matmul", "scaled_matmul") and source.name in _OTHER_FAMILY and "c" not in node.args:
        # The two families' exponents differ by one, so where the unit has only one of them, that is all that shows.
        for count in (2, 1):
            factor = 2.0 ** (count if source.name.endswith("fnuz") else -count)
            operands = "both operands" if count == 2 else "one operand"
            text = f"{_family_text(source)} in {operands}: the result times {factor:g}"
            yield Change("fnuz", at, text, {"factor": factor}, 1), functools.partial(_times, kernel, node, factor)


def _times(kernel: Kernel, node: Node, factor: float) -> Kernel:
    def build(args: Any) -> Any:
        given = args(node)
        if node.op.name == "matmul":
            return ops.mul(again(node, given), factor)
        scale = given["scale_a"]
        return again(node, given | {"scale_a": scale * factor})

    return rewritten(kernel, node, build)


def dropped_tails(
    base: Candidate, name: str, axes: Axes, positions: list[int], actual: Array, evaluator: Evaluator
) -> Iterator[Candidate]:
    if any(change.kind == "tail" for change in base.changes):
        return
    for node in base.kernel.nodes:
        if is_plain_product(node) and node.op.name != "conv":
            depth = depth_of(node, node.argument_types(base.kernel.types))
            try:
                kept = _likely_depths(
                    base, node, depth, [element_screen(name, axes, at, actual) for at in positions], evaluator
                )
            except CannotStackError:
                sizes = [1 << power for power in range(9)]
                kept = sorted({depth - depth % size for size in sizes} | {depth - size for size in sizes}, reverse=True)
            for count in [count for count in kept if 0 < count < depth]:
                text = f"a dropped tail of K: the last {depth - count} of {depth}"
                change = Change("tail", origin(node), text, {"kept": count, "dropped": depth - count})
                for build, remark in ((_shortened, ""), (_zeroed, ", read as zeros")):
                    with suppress(EmuError):
                        kernel = rewritten(base.kernel, node, functools.partial(build, base.kernel, node, count))
                        yield base.changed(change._replace(text=text + remark, cost=len(remark[:1])), kernel=kernel)


def _likely_depths(base: Candidate, node: Node, depth: int, screens: list[Any], evaluator: Evaluator) -> list[int]:
    """By the running sums in float64."""
    done = 0

    def running_sums(chain: Chain) -> Array:
        nonlocal done
        product = chain.product
        if chain.b.size > 1 << 22:
            raise CannotStackError
        a, b = (
            operand_values(x, form, product.unit.scaling)[0] for x, form in ((chain.a, product.a), (chain.b, product.b))
        )
        sums = np.cumsum(np.concatenate([np.zeros_like(b[:1]), a[:, None] * b]), 0)
        kept, done = (np.arange(depth + 1) - done).clip(0, len(a)), done + len(a)
        return np.asarray(sums[kept] + (0 if chain.c is None else as_float64(chain.c)))

    gaps = np.zeros(depth + 1)
    for screen in screens:
        done = 0
        found = as_float64(stacked(base, node, screen, depth + 1, running_sums, evaluator))
        wanted = as_float64(screen.actual).reshape(1, -1)
        gaps += np.nan_to_num(abs(found - wanted) / (abs(found).mean() + abs(wanted)), nan=1, posinf=1).mean(1)
    return list(map(int, depth - np.argsort(gaps[::-1], kind="stable")[:2]))


def _shortened(kernel: Kernel, node: Node, count: int, args: Any) -> Any:
    given, axes = args(node), k_axes(node, node.argument_types(kernel.types))
    return again(
        node,
        given
        | {key: ops.slice(given[key], 0, count, axis=axis) for key, axis in zip(operands_of(node), axes, strict=True)},
    )


def _zeroed(kernel: Kernel, node: Node, count: int, args: Any) -> Any:
    """As a masked load does. The splits and the groups of scales stay where they were."""
    given, key, axis = args(node), operands_of(node)[0], k_axes(node, node.argument_types(kernel.types))[0]
    return again(
        node,
        given
        | {key: ops.pad(ops.slice(given[key], 0, count, axis=axis), after=given[key].shape[axis] - count, axis=axis)},
    )
