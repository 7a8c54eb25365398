"""Matrix products, convolution and pooling. A product's accumulator is rounded once to its operands' type."""

import math
import string
from typing import Any

import numpy as np

from emu.dtypes.formats import F64
from emu.errors import InputError, UnsupportedError
from emu.kernels.ops.windows import Geometry
from emu.kernels.registry import ops
from emu.onnx.operators.table import OPERATORS, Call, along_channels, as_type, lengths, operator

OPERATORS.update(MatMul=lambda call, a, b: as_type(ops.matmul(a, b), a.format))


@operator("Gemm")
def _gemm(call: Call, a: Any, b: Any, c: Any = None) -> Any:
    total = ops.matmul(a, b, transpose_a=bool(call.get("transA")), transpose_b=bool(call.get("transB")))
    alpha, beta = call.get("alpha"), call.get("beta")
    if not total.format.is_float:
        alpha, beta = (int(factor) if factor.is_integer() else factor for factor in (alpha, beta))
        total = total if isinstance(alpha + beta, int) else as_type(total, F64)
    total = total if alpha == 1 else total * alpha
    if c is not None and beta != 0:
        total = total + (as_type(c, total.format) if beta == 1 else as_type(c, total.format) * beta)
    return as_type(total, a.format)


def geometry(call: Call, x: Any, window: list[int]) -> Geometry:
    found = Geometry(window, call.get("strides"), call.get("pads") or [0] * 2 * len(window), call.get("dilations"))
    if (mode := call.get("auto_pad", "NOTSET")) not in ("SAME_UPPER", "SAME_LOWER"):
        return found
    totals = [
        max((-(length // -stride) - 1) * stride + (size - 1) * dilation + 1 - length, 0)
        for length, (size, stride, dilation, _, _) in zip(lengths(x, slice(2, None)), found.axes(), strict=True)
    ]
    befores = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
    return found._replace(pads=befores + [total - before for total, before in zip(totals, befores, strict=True)])


def settings_of(found: Geometry) -> dict[str, Any]:
    return {"strides": found.strides, "pads": found.pads, "dilations": found.dilations}


def with_padding(x: Any, found: Geometry, value: Any = None) -> tuple[Any, Geometry]:
    """The padding made real."""
    for axis, (_, _, _, before, after) in enumerate(found.axes(), 2):
        x = ops.pad(x, value, before=before, after=after, axis=axis) if before or after else x
    return x, found._replace(pads=[0] * 2 * len(found.window))


@operator("Conv")
def _conv(call: Call, x: Any, w: Any, bias: Any = None) -> Any:
    total = ops.conv(x, w, groups=call.get("group"), **settings_of(geometry(call, x, lengths(w, slice(2, None)))))
    return as_type(total if bias is None else total + along_channels(as_type(bias, total.format), x.ndim), x.format)


def _transposed_pads(call: Call, full_lengths: list[int], x_lengths: list[int], strides: list[int]) -> list[int]:
    """What ConvTranspose takes off each side of its full result."""
    mode, rank = call.get("auto_pad"), len(strides)
    wanted = (call.get("output_shape") or [])[-rank:]
    if not wanted and mode in ("SAME_UPPER", "SAME_LOWER"):
        wanted = [length * stride for length, stride in zip(x_lengths, strides, strict=True)]
    if not wanted:
        return list(call.get("pads") or [0] * 2 * rank)
    totals = [full - length for full, length in zip(full_lengths, wanted, strict=True)]
    befores = [(max(total, 0) + (mode != "SAME_UPPER")) // 2 for total in totals]
    return befores + [total - before for total, before in zip(totals, befores, strict=True)]


@operator("ConvTranspose")
def _conv_transpose(call: Call, x: Any, w: Any, bias: Any = None) -> Any:
    """x is spread out among zeros, and meets the reversed filters."""
    (channels, per_group, *window), x_lengths, groups = lengths(w), lengths(x, slice(2, None)), call.get("group")
    rank = len(window)
    strides, dilations = (call.get(key) or [1] * rank for key in ("strides", "dilations"))
    reaches = [(size - 1) * dilation for size, dilation in zip(window, dilations, strict=True)]
    extras = call.get("output_padding") or [0] * rank
    full = [(x_lengths[at] - 1) * strides[at] + 1 + reaches[at] + extras[at] for at in range(rank)]
    pads = _transposed_pads(call, full, x_lengths, strides)
    for at, length in enumerate(x_lengths):
        source, offset = np.divmod(np.arange(pads[at] - reaches[at], full[at] - pads[rank + at]), strides[at])
        places = np.where((offset == 0) & (source >= 0) & (source < length), source, length)
        x = ops.gather(ops.pad(x, after=1, axis=at + 2), places, axis=at + 2)
        w = ops.slice(w, step=-1, axis=at + 2)
    by_group = ops.transpose(ops.reshape(w, [groups, channels // groups, per_group, -1]), [0, 2, 1, 3])
    filters = ops.reshape(by_group, [groups * per_group, channels // groups, *window])
    total = ops.conv(x, filters, groups=groups, dilations=dilations)
    return as_type(total if bias is None else total + along_channels(as_type(bias, total.format), x.ndim), x.format)


def _to_whole_windows(call: Call, x: Any, found: Geometry, original: Geometry) -> Geometry:
    """With `ceil_mode`, a last window may reach beyond the padding, if it starts before it."""
    if not call.get("ceil_mode") or call.get("auto_pad") != "NOTSET":
        return found
    afters = []
    for length, (size, stride, dilation, before, after), own in zip(
        lengths(x, slice(2, None)), found.axes(), original.axes(), strict=True
    ):
        room = length + before + after - (size - 1) * dilation - 1
        starts_inside = room + -room % stride < length + before + after - own[4]
        afters.append(after + -room % stride * starts_inside)
    return found._replace(pads=[axis[3] for axis in found.axes()] + afters)


@operator("AveragePool")
def _average_pool(call: Call, x: Any) -> Any:
    found = original = geometry(call, x, call.get("kernel_shape"))
    if call.get("count_include_pad"):
        x, found = with_padding(x, found)
    found = _to_whole_windows(call, x, found, original)
    if call.get("count_include_pad") and any(found.pads or ()) and max(found.dilations or [1]) > 1:
        raise UnsupportedError("with dilations, ONNX's tests disagree on whether what ceil_mode adds is counted")
    return ops.average_pool(x, found.window, **settings_of(found))


@operator("MaxPool")
def _max_pool(call: Call, x: Any) -> Any:
    found = geometry(call, x, call.get("kernel_shape"))
    found = _to_whole_windows(call, x, found, found)
    greatest = ops.max_pool(x, found.window, **settings_of(found))
    if call.output_count == 1:
        return greatest
    shape = lengths(x)
    places = np.arange(math.prod(shape)).reshape(shape)
    members = found.flat_windows(places, np.array(-1))
    values = ops.gather(ops.reshape(x, [-1]), members)
    holds_it = ops.logical_and(ops.logical_or(values == ops.expand_dims(greatest, -1), values != values), members >= 0)
    if call.get("storage_order"):
        places = np.arange(places.size).reshape(*shape[:2], *shape[:1:-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    return greatest, ops.squeeze(
        ops.gather_elements(found.flat_windows(places), ops.argmax(holds_it, keepdims=True), axis=-1), -1
    )


def _labels(equation: str, operands: tuple[Any, ...]) -> tuple[list[str], str]:
    """Each operand's and the result's, with a spare letter for each axis of an ellipsis."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    counts = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    batch = spare[: max(counts)]
    terms = [term.replace("...", batch[len(batch) - count :]) for term, count in zip(terms, counts, strict=True)]
    result = (
        right.replace("...", batch)
        if arrow
        else batch + "".join(sorted(letter for letter in set(left) if letter.isalpha() and left.count(letter) == 1))
    )
    if any(len(term) != x.ndim for term, x in zip(terms, operands, strict=True)) or not set(result) <= set(
        "".join(terms)
    ):
        raise InputError(f"the equation {equation!r} does not fit operands of ranks {[x.ndim for x in operands]}")
    return terms, result


def _only(x: Any, term: str, kept: str) -> tuple[Any, str]:
    """After its diagonals are taken, and the labels that are not kept are summed."""
    while repeated := [letter for letter in term if term.count(letter) > 1]:
        first, second = term.index(repeated[0]), term.rindex(repeated[0])
        rest, size = [at for at in range(len(term)) if at not in (first, second)], lengths(x)[first]
        square = ops.reshape(ops.transpose(x, [*rest, first, second]), [*(lengths(x)[at] for at in rest), size * size])
        x, term = ops.slice(square, step=size + 1, axis=-1), "".join(term[at] for at in rest) + repeated[0]
    if summed := [at for at, letter in enumerate(term) if letter not in kept]:
        x = as_type(ops.sum(x, summed), x.format)
    return x, "".join(letter for letter in term if letter in kept)


@operator("Einsum")
def _einsum(call: Call, *operands: Any) -> Any:
    """Left to right, each pair as one matmul. k is row-major over the summed labels, in the left operand's order."""
    terms, result = _labels(call.get("equation"), operands)
    a, left = _only(operands[0], terms[0], "".join(terms[1:]) + result)
    for position in range(1, len(operands)):
        later = "".join(terms[position + 1 :]) + result
        b, right = _only(operands[position], terms[position], left + later)
        sizes = dict(zip(left, lengths(a), strict=True))
        sizes |= {letter: size for letter, size in zip(right, lengths(b), strict=True) if sizes.get(letter, 1) == 1}
        batch, summed = (
            [letter for letter in left if letter in right and (letter in later) == stays] for stays in (True, False)
        )
        rows, columns = (
            [letter for letter in own if letter not in other] for own, other in ((left, right), (right, left))
        )
        matrices = []
        for x, term, parts in ((a, left, (batch, rows, summed)), (b, right, (batch, summed, columns))):
            order = [letter for part in parts for letter in part]
            whole = ops.broadcast_to(
                ops.transpose(x, list(map(term.index, order))), [sizes[letter] for letter in order]
            )
            matrices.append(ops.reshape(whole, [math.prod(sizes[letter] for letter in part) for part in parts]))
        left = "".join(batch + rows + columns)
        a = ops.reshape(as_type(ops.matmul(*matrices), a.format), [sizes[letter] for letter in left])
    return ops.transpose(a, list(map(left.index, result)))
