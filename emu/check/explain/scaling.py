"""Other places to apply a scale."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from emu.check.chains import ONE_CHAIN
from emu.check.explain.candidates import Arguments, Build, Change, Proposal, again, origin, producer, rewritten
from emu.dtypes.formats import BF16, E4M3, E8M0, F16, F32, Format
from emu.kernels.graph import Kernel, Node
from emu.kernels.registry import ops
from emu.kernels.types import element_count


def scale_placements(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    """The changes for each pattern of ops that ends in this node and holds a scale."""
    for last_op, placements in _PATTERNS:
        if node.is_a(last_op):
            for text, build in placements(kernel, node):
                change = Change("scale", origin(node), text, {"scale_at": text})
                yield change, functools.partial(rewritten, kernel, node, build)


def _as(x: Any, form: Format) -> Any:
    """x in this type. A number is left to the op that takes it."""
    return x if isinstance(x, int | float) or x.format == form else ops.cast(x, form)


def _times(x: Any, factor: Any) -> Any:
    """x * factor, computed in float32 or wider and rounded back to x's type."""
    wide = _as(x, F32) if x.format.bits < 32 else x
    return _as(ops.mul(wide, _as(factor, wide.format)), x.format)


def _of_scaled_matmul(kernel: Kernel, node: Node) -> Iterator[tuple[str, Build]]:
    types = node.argument_types(kernel.types)
    if types["scale_a"].dtype in (E8M0, E4M3):
        return
    turned = {key: node.options[key] for key in ("transpose_a", "transpose_b")}
    settings = {key: node.options[key] for key in ("instruction", "accumulate", *ONE_CHAIN)} | turned

    def scales(given: Any) -> list[Any]:
        """Both scales in float32, in shapes that broadcast against the result."""

        def placed(key: str, shape: list[int], is_turned: bool) -> Any:
            if types[key].rank == 0:
                return _as(given[key], F32)
            x = _as(given[key], F32)
            if x.ndim == 1:
                return ops.reshape(x, shape)
            return ops.transpose(x) if is_turned and x.ndim == 2 else x

        return [placed("scale_a", [-1, 1], turned["transpose_a"]), placed("scale_b", [1, -1], turned["transpose_b"])]

    def finish(y: Any, given: Any) -> Any:
        form = node.options["out_dtype"]
        if form.bits > 8:
            return _as(y, form)
        if "scale_out" in given:
            y = _times(y, given["scale_out"])
        return ops.cast(y, form, saturate=True)

    def afterwards(order: Callable[[Any, Any, Any], Any]) -> Build:
        def build(args: Arguments) -> Any:
            given = args(node)
            total = _as(ops.matmul(given["a"], given["b"], **settings), F32)
            return finish(order(total, *scales(given)), given)

        return build

    def beforehand(form: Format) -> Build:
        def build(args: Arguments) -> Any:
            given = args(node)
            a, b = (ops.transpose(given[key]) if turned[f"transpose_{key}"] else given[key] for key in "ab")
            operands = (_as(ops.mul(_as(x, F32), scale), form) for x, scale in zip((a, b), scales(given), strict=True))
            return finish(ops.matmul(*operands), given)

        return build

    def together(y: Any, first: Any, second: Any) -> Any:
        return ops.mul(y, _as(ops.mul(first, second), F32))

    yield "the sum times scale_a, and then scale_b", afterwards(lambda y, a, b: ops.mul(ops.mul(y, a), b))
    yield "the sum times scale_b, and then scale_a", afterwards(lambda y, a, b: ops.mul(ops.mul(y, b), a))
    if max(element_count(types[key].shape) or 0 for key in ("scale_a", "scale_b")) > 1:
        yield "the sum times the product of the scales", afterwards(together)
    if node.options["out_dtype"] in (F16, BF16):
        late = afterwards(lambda y, a, b: together(_as(_as(y, node.options["out_dtype"]), F32), a, b))
        yield "the scales applied after the sum is rounded", late
    for form in (BF16, F16, F32):
        yield f"the scales applied to the operands, in {form}", beforehand(form)


def _scaled_value(kernel: Kernel, node: Node) -> tuple[str, str] | None:
    """The parameters of a `mul` that are its tensor and its scale, which is the smaller. None if they are alike."""
    types = node.argument_types(kernel.types)
    sizes = {key: element_count(types[key].shape) or 0 for key in "ab"}
    if sizes["a"] == sizes["b"]:
        return None
    return ("a", "b") if sizes["a"] > sizes["b"] else ("b", "a")


def _of_mul(kernel: Kernel, node: Node) -> Iterator[tuple[str, Build]]:
    if not (roles := _scaled_value(kernel, node)):
        return
    value, scale = roles
    if (product := producer(kernel, node.args[value], ops.matmul)) and "c" not in product.args:
        for key in "ab":

            def early(args: Arguments, key: str = key) -> Any:
                return again(product, args(product) | {key: _times(args(product)[key], args(node)[scale])})

            yield f"the scale applied to the operand {key}, before the product", early
    if rounding := producer(kernel, node.args[value], ops.cast):
        yield (
            "the scale applied before the cast",
            lambda args: again(rounding, {"x": _times(args(rounding)["x"], args(node)[scale])}),
        )


def _of_matmul(kernel: Kernel, node: Node) -> Iterator[tuple[str, Build]]:
    def late(key: str, scaling: Node, roles: tuple[str, str], args: Arguments) -> Any:
        value, scale = (args(scaling)[role] for role in roles)
        return _times(again(node, args(node) | {key: value}), scale)

    if "c" in node.args:
        return
    for key in node.op.multiplied:
        scaling = producer(kernel, node.args[key], ops.mul)
        if scaling and (roles := _scaled_value(kernel, scaling)):
            yield f"the scale of {key} applied after the product", functools.partial(late, key, scaling, roles)


def _of_cast(kernel: Kernel, node: Node) -> Iterator[tuple[str, Build]]:
    scaling = producer(kernel, node.args["x"], ops.mul) if node.options["dtype"].is_float else None
    if scaling and (roles := _scaled_value(kernel, scaling)):

        def late(args: Arguments) -> Any:
            value, scale = (args(scaling)[role] for role in roles)
            return _times(again(node, {"x": value}), scale)

        yield "the scale applied after the cast", late


def _of_div(kernel: Kernel, node: Node) -> Iterator[tuple[str, Build]]:
    def by_reciprocal(args: Arguments) -> Any:
        a, b = args(node).values()
        return ops.mul(a, 1 / b if isinstance(b, int | float) and b else ops.div(1, b))

    yield "a product with the reciprocal, in place of the division", by_reciprocal


def _of_attention(kernel: Kernel, node: Node) -> Iterator[tuple[str, Build]]:
    width = kernel.types[node.args["q"]].lengths[-1]
    scale = max(width, 1) ** -0.5 if node.options["scale"] is None else node.options["scale"]

    def early(key: str, args: Arguments) -> Any:
        return again(node, args(node) | {key: _times(args(node)[key], scale)}, scale=1.0)

    for key in "qk":
        yield f"the scale applied to {key}, before the product", functools.partial(early, key)


_PATTERNS = (
    (ops.scaled_matmul, _of_scaled_matmul),
    (ops.mul, _of_mul),
    (ops.matmul, _of_matmul),
    (ops.cast, _of_cast),
    (ops.attention, _of_attention),
    (ops.div, _of_div),
)
