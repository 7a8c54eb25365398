"""What compilers and kernel authors do for speed: fused multiply-adds, approximate functions, a one-pass variance."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from emu.check.explain.candidates import Arguments, Build, Change, Proposal, origin, producer, rewritten, source_format
from emu.dtypes.formats import F32
from emu.kernels.elementary import LOG2_E
from emu.kernels.graph import Kernel, Node
from emu.kernels.registry import ops

Way = tuple[str, str, Build]  # Its kind, its words, and how to record it.


def fast_math(kernel: Kernel, node: Node) -> Iterator[Proposal]:
    for kind, text, build in _ways(kernel, node):
        yield Change(kind, origin(node), text, {kind: text}), functools.partial(rewritten, kernel, node, build)


def fast_math_everywhere(kernel: Kernel) -> Iterator[Proposal]:
    """A compiler's flag is global, so it is one change however many ops it reaches."""

    def usual(current: Kernel, node: Node, kinds: tuple[str, ...]) -> Build | None:
        return next((build for kind, _, build in _ways(current, node) if kind in kinds), None)

    def build(kinds: tuple[str, ...]) -> Kernel:
        changed = kernel
        for names in [node.names for node in reversed(kernel.nodes)]:
            node = next((node for node in changed.nodes if node.names == names), None)
            if node and (way := usual(changed, node, kinds)):
                changed = rewritten(changed, node, way)
        return changed

    for kinds, text in (
        (("contraction",), "every product fused with its addition"),
        (("approximation",), "approximate functions and divisions throughout"),
        (("approximation", "contraction"), "fast math: approximations, and every product fused with its addition"),
    ):
        is_used = all(any(usual(kernel, node, (kind,)) for node in kernel.nodes) for kind in kinds)
        if is_used and sum(bool(usual(kernel, node, kinds)) for node in kernel.nodes) > 1:
            yield Change(kinds[0], "", text, {kinds[0]: text}), functools.partial(build, kinds)


def _ways(kernel: Kernel, node: Node) -> Iterator[Way]:
    """The usual one of each kind is first."""
    form = source_format(kernel, node)
    if form is None or not form.is_float:
        return
    if node.is_a(ops.add, ops.sub):
        yield from _contractions(kernel, node)
    if node.is_a(ops.layer_norm):
        yield from _one_pass_variances(node)
    if form.bits <= 32:
        for text, function in _APPROXIMATIONS.get(node.op.name, {}).items():
            yield "approximation", text, functools.partial(_in_float32, function, node)


def _contractions(kernel: Kernel, node: Node) -> Iterator[Way]:
    def fused(side: str, product: Node, args: Arguments) -> Any:
        (a, b), addend = args(product).values(), args(node)["b" if side == "a" else "a"]
        if node.is_a(ops.add):
            return ops.fma(a, b, addend)
        return ops.fma(a, b, -addend) if side == "a" else ops.fma(-a, b, addend)

    for side in "ab":
        if product := producer(kernel, node.args[side], ops.mul):
            text = f"contraction: the product {origin(product)} fused with this addition"
            yield "contraction", text, functools.partial(fused, side, product)


def _wide(x: Any) -> Any:
    return x if isinstance(x, int | float) or x.format.bits >= 32 else ops.cast(x, F32)


def _in_float32(function: Callable[..., Any], node: Node, args: Arguments) -> Any:
    return function(*map(_wide, args(node).values()), **node.options)


def _approximate(instruction: str, x: Any) -> Any:
    return ops.nvidia_approx(ops.cast(x, F32) if isinstance(x, int | float) else x, instruction)


def _quotient(a: Any, b: Any) -> Any:
    return ops.mul(a, _approximate("rcp", b))


def _quick_exp(x: Any) -> Any:
    return _approximate("ex2", x * LOG2_E)


def _cuda_exp(x: Any) -> Any:
    """`approximations.expf`, in ops."""
    place = ops.clip(ops.fma(x, LOG2_E / 252, 0.5), 0, 1)
    whole = ops.cast(ops.round(ops.cast(place, "f64") * 252, rounding="down"), F32) - 126
    high = float.fromhex("0x1.715476p+0")
    rest = ops.fma(x, float.fromhex("0x1.4ae0cp-26"), ops.fma(x, high, -whole))
    return _approximate("ex2", rest) * ops.exp2(whole)


def _softmax(exp: Callable[[Any], Any], divide: Callable[[Any, Any], Any], x: Any, **options: Any) -> Any:
    t, axis = x * options["scale"], options["axis"]
    parts = exp(t - ops.max(t, axis, keepdims=True))
    return divide(parts, ops.sum(parts, axis, keepdims=True, order=options["order"], lanes=options["lanes"]))


def _rms_norm(x: Any, weight: Any = None, **options: Any) -> Any:
    squares = ops.mean(x * x, options["axis"], keepdims=True, order=options["order"], lanes=options["lanes"])
    y = x * _approximate("rsqrt", squares + options["eps"])
    return y if weight is None else y * weight


_APPROXIMATIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "div": {"approximate division: a product with rcp.approx": _quotient},
    "exp": {"approximate exp: ex2.approx of x log2(e)": _quick_exp, "CUDA's expf": _cuda_exp},
    "exp2": {"approximate exp2: ex2.approx": functools.partial(_approximate, "ex2")},
    "rsqrt": {
        "approximate rsqrt: rsqrt.approx": functools.partial(_approximate, "rsqrt"),
        "rsqrt as 1 / sqrt(x), rounded twice": lambda x: 1 / ops.sqrt(x),
    },
    "sigmoid": {
        "approximate exp and division": lambda x: _approximate("rcp", _quick_exp(-x) + 1),
        "1 / (1 + expf(-x)) in float32": lambda x: 1 / (_cuda_exp(-x) + 1),
    },
    "silu": {
        "approximate exp and division": lambda x: _quotient(x, _quick_exp(-x) + 1),
        "x / (1 + expf(-x)) in float32": lambda x: x / (_cuda_exp(-x) + 1),
    },
    "softmax": {
        "approximate exp and division": functools.partial(_softmax, _quick_exp, _quotient),
        "approximate exp: ex2.approx of x log2(e)": functools.partial(_softmax, _quick_exp, lambda a, b: a / b),
    },
    "rms_norm": {"approximate rsqrt: rsqrt.approx": _rms_norm},
}


def _one_pass_variances(node: Node) -> Iterator[Way]:
    def build(order: str, args: Arguments) -> Any:
        given = {key: _wide(value) for key, value in args(node).items()}
        x, settings = given["x"], {"axis": node.options["axis"], "lanes": node.options["lanes"], "order": order}
        mean, squares = (ops.mean(terms, keepdims=True, **settings) for terms in (x, x * x))
        y = (x - mean) * ops.rsqrt(squares - mean * mean + node.options["eps"])
        y = y * given["weight"] if "weight" in given else y
        return y + given["bias"] if "bias" in given else y

    for order in dict.fromkeys((node.options["order"], "lanes", "serial", "pairwise")):
        text = "a one-pass variance, mean(x * x) - mean(x) ** 2"
        yield "variance", text + f" (order={order})" * (order != node.options["order"]), functools.partial(build, order)
