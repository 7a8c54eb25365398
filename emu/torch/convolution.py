"""PyTorch's convolution and its gradients, each as one `conv`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from emu.dtypes.cast import converted
from emu.dtypes.formats import Array, format_of
from emu.kernels.registry import ops
from emu.torch.products import Chip, check_same_type, narrowed, widened


def _part(x: Array, spatial: Iterable[slice]) -> Array:
    return x[slice(None), slice(None), *spatial]


class _Layer(NamedTuple):
    chip: Chip
    strides: list[int]
    pads: list[int]
    dilations: list[int]
    groups: int

    @classmethod
    def of(cls, chip: Chip, rank: int, groups: int, *settings: Sequence[int]) -> "_Layer":
        strides, pads, dilations = (list(given) * (rank if len(given) == 1 else 1) for given in settings)
        return cls(chip, strides, pads, dilations, groups)

    def forward(self, x: Array, w: Array) -> Array:
        geometry = {"strides": self.strides, "pads": self.pads * 2, "dilations": self.dilations, "groups": self.groups}
        if not format_of(x.dtype).is_float:
            return np.asarray(ops.conv(x, w, target="ieee", **geometry))
        return widened(self.chip.run("conv", x, w, **geometry))

    def transposed(self, x: Array, w: Array, lengths: Sequence[int]) -> Array:
        """x is spread out among zeros, and meets the reversed filters."""
        reaches = [(size - 1) * dilation for size, dilation in zip(w.shape[2:], self.dilations, strict=True)]
        spans = [(length - 1) * stride + 1 for length, stride in zip(x.shape[2:], self.strides, strict=True)]
        axes = list(zip(reaches, spans, self.strides, self.pads, lengths, strict=True))
        spread = np.zeros(
            (*x.shape[:2], *(reach + max(span, pad + length) for reach, span, _, pad, length in axes)), x.dtype
        )
        _part(spread, (slice(reach, reach + span, stride) for reach, span, stride, _, _ in axes))[...] = x
        seen = _part(spread, (slice(pad, pad + length + reach) for reach, _, _, pad, length in axes))
        filters = (
            w.reshape(self.groups, -1, *w.shape[1:]).swapaxes(1, 2).reshape(-1, len(w) // self.groups, *w.shape[2:])
        )
        plain = self._replace(strides=[1] * len(axes), pads=[0] * len(axes))
        return plain.forward(seen, np.flip(filters, tuple(range(2, w.ndim))))

    def filter_gradient(self, x: Array, gradient: Array, window: Sequence[int]) -> Array:
        """k runs over the batch, and within it over the positions."""
        by_channel = x.reshape(len(x), self.groups, -1, *x.shape[2:]).swapaxes(0, 2)
        turned = self._replace(strides=self.dilations, dilations=self.strides)
        found = turned.forward(by_channel.reshape(len(by_channel), -1, *x.shape[2:]), gradient.swapaxes(0, 1))
        return _part(found, map(slice, window)).swapaxes(0, 1)


def convolution(
    chip: Chip,
    x: Array,
    w: Array,
    bias: Array | None,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    output_pads: Sequence[int],
    groups: int,
    *library_flags: Any,
) -> Array:
    form, layer = check_same_type(x, w, bias), _Layer.of(chip, w.ndim - 2, groups, strides, pads, dilations)
    if transposed:
        extras = list(output_pads) * (w.ndim - 2 if len(output_pads) == 1 else 1)
        axes = zip(x.shape[2:], w.shape[2:], layer.strides, layer.pads, layer.dilations, extras, strict=True)
        y = layer.transposed(x, w, [(n - 1) * s - 2 * p + d * (k - 1) + 1 + extra for n, k, s, p, d, extra in axes])
    else:
        y = layer.forward(x, w)
    if bias is not None:
        if chip.is_gpu:  # cuDNN returns a rounded result, and PyTorch adds the bias with a kernel of its own.
            y = widened(narrowed(y, form))
        y = ops.add(y, converted(bias, format_of(y.dtype)).reshape(-1, *[1] * (w.ndim - 2)))
    return narrowed(y, form)


def convolution_backward(
    chip: Chip,
    gradient: Array,
    x: Array,
    w: Array,
    bias_sizes: Any,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    output_pads: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Array | None, ...]:
    layer = _Layer.of(chip, w.ndim - 2, groups, strides, pads, dilations)
    parts = (
        lambda: layer.forward(gradient, w) if transposed else layer.transposed(gradient, w, x.shape[2:]),
        lambda: layer.filter_gradient(*((gradient, x) if transposed else (x, gradient)), w.shape[2:]),
        lambda: ops.sum(gradient, [0, *range(2, w.ndim)]),
    )
    found: list[Any] = [part() if is_wanted else None for part, is_wanted in zip(parts, wanted, strict=True)]  # type: ignore[no-untyped-call]
    if transposed and found[0] is not None:
        found[0] = _part(found[0], map(slice, x.shape[2:]))
    return tuple(None if y is None else narrowed(y, format_of(x.dtype)) for y in found)
