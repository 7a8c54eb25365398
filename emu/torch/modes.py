"""Where PyTorch hands us its calls. The dispatcher does so after autocast and autograd have done their part."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from emu.dtypes.tensors import as_array
from emu.errors import UnsupportedError, located
from emu.torch import attention, convolution, grouped, higher_order, layouts, products, scaled
from emu.torch.products import Chip
from emu.torch.report import Report

_FUSED_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_EMULATED: dict[str, Callable[..., Any]] = {
    **{
        name: functools.partial(products.plain, ranks)
        for name, ranks in {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1), "vdot": (1, 1)}.items()
    },
    **{
        name: functools.partial(products.added, ranks)
        for name, ranks in {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1)}.items()
    },
    "addbmm": products.addbmm,
    "_int_mm": products.int_mm,
    "_scaled_mm": scaled.scaled_mm,
    "_scaled_mm_v2": scaled.scaled_mm_v2,
    "_grouped_mm": grouped.grouped_mm,
    "_scaled_grouped_mm": grouped.scaled_grouped_mm,
    "_scaled_grouped_mm_v2": grouped.scaled_grouped_mm_v2,
    "convolution": convolution.convolution,
    "_convolution": convolution.convolution,
    "convolution_backward": convolution.convolution_backward,
    _FUSED_ATTENTION: attention.forward,
    f"{_FUSED_ATTENTION}_backward": attention.backward,
}
# By name, so that a product that a later PyTorch adds is noticed too.
_PRODUCT = re.compile(
    r"mm(_|$)|matmul|conv(\dd|olution|_)|attention|(?<!bi)(?<!tri)linear(_|$)|^_trilinear|rnn|lstm|gru|transformer"
    r"|cdist|euclidean_dist|matrix_exp|affine_grid"
)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Dispatch(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # torch.cond and flex_attention trace their functions, even where nothing is compiled.

    def __init__(self, functions: "Functions", chip: Chip, report: Report, strict: bool) -> None:
        super().__init__()
        self.functions, self.chip, self.report, self.strict = functions, chip, report, strict

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, HigherOrderOperator):
            with self.functions:
                return higher_order.run(self, func, args, kwargs or {})
        if has_subclass(types):
            return NotImplemented
        return run(self, self.chip, self.report, self.strict, func, args, kwargs or {})


def has_subclass(types: Any) -> bool:
    """Whether an op has a tensor that does its own dispatching. It goes first, and we see the ops that it calls."""
    return any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types)


@contextmanager
def installed(functions: "Functions", chip: Chip, report: Report, strict: bool) -> Iterator[None]:
    """Inside, this thread's products go to the chip."""
    with higher_order.compiling_nothing_else(Dispatch), functions, Dispatch(functions, chip, report, strict):
        yield


class Counts(Protocol):
    """The members of a report that `run` adds to."""

    emulated: Counter[str]
    native: Counter[str]
    native_products: Counter[str]


def run(mode: Any, chip: Chip, report: Counts, strict: bool, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an op that `mode` was handed: on the chip if it is a product that we emulate, and otherwise natively."""
    label = label_of(func)
    if is_plain(func):
        report.native[label] += 1
        return func(*args, **kwargs)
    replacement = _EMULATED.get(label.removesuffix("_"))
    kind = _foreign_kind(args) if replacement or _is_product(func) else None
    if kind == "meta":  # It has no values to compute.
        report.native[label] += 1
        return func(*args, **kwargs)
    if replacement and not kind:
        with located(f"torch's {label}"), _disable_current_modes(), torch._C.DisableTorchFunction():
            result = _emulated(chip, replacement, label, args, dict(kwargs))
        report.emulated[label] += 1
        return result
    if _is_composite(func):  # Under inference_mode, linear and its kin arrive whole.
        with mode:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
    if replacement or _is_product(func):
        if strict:
            what = f"{label} on {kind} tensors" if kind else label
            fix = (
                "Give it dense tensors of real numbers"
                if kind
                else "Write it with matmul, linear, einsum or convolution"
            )
            raise UnsupportedError(
                f"torch's {what} is a matrix product that is not emulated, and strict=True refuses it. "
                f"{fix}, or leave strict off to run it natively"
            )
        report.native_products[label] += 1
    report.native[label] += 1
    return func(*args, **kwargs)


def _foreign_kind(args: Any) -> str | None:
    """The kind of a tensor that is no plain array of real numbers, if the op has one."""
    for x in args:
        if isinstance(x, torch.Tensor):
            kinds = {"meta": x.is_meta, "complex": x.is_complex(), "nested": x.is_nested, "quantised": x.is_quantized}
            if any(kinds.values()):
                return next(name for name, is_so in kinds.items() if is_so)
            if x.layout != torch.strided:
                return str(x.layout).removeprefix("torch.")
    return None


@functools.cache
def label_of(func: Any) -> str:
    """An op's name in a report."""
    name = str(func.overloadpacket.__name__)
    return name if func.namespace == "aten" else f"{func.namespace}.{name}"


@functools.cache
def is_plain(func: Any) -> bool:
    """Whether `run` would only count the op and call it."""
    return not (label_of(func).removesuffix("_") in _EMULATED or _is_composite(func) or _is_product(func))


@functools.cache
def _is_product(func: Any) -> bool:
    name = func.overloadpacket.__name__
    return bool(_PRODUCT.search(name)) and "upsample" not in name and "pack_weight" not in name


def _emulated(chip: Chip, replacement: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    destination = kwargs.pop("out", args[0] if name.endswith("_") else None)
    if name == _FUSED_ATTENTION:
        kwargs["needs_gradient"] = any(x.requires_grad for x in args[:3])
    operands = higher_order.as_on_a_device(name, args)
    arrays = replacement(chip, *map(_as_arrays, operands), **{key: _as_arrays(x) for key, x in kwargs.items()})
    if isinstance(arrays, tuple):
        return tuple(None if y is None else layouts.result(name, args, at, y) for at, y in enumerate(arrays))
    result = layouts.result(name, args, 0, arrays)
    if destination is None:
        return result
    if result.dtype != destination.dtype:
        raise UnsupportedError(f"its result is {result.dtype}, but `out` is {destination.dtype}")
    is_sized = name.endswith("_") or destination.shape == result.shape
    return (destination if is_sized else destination.resize_(result.shape)).copy_(result)


@functools.cache
def _is_composite(func: Any) -> bool:
    return bool(
        func.namespace == "aten"
        and func.has_kernel_for_dispatch_key(_COMPOSITE)
        and not func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)
    )


def _as_arrays(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_arrays, value))
    return as_array(value) if isinstance(value, torch.Tensor) else value


class Functions(TorchFunctionMode):  # type: ignore[misc]
    """It steers calls to ops that we replace. Its presence also keeps nn.Transformer off its fused paths."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # We see the call again when what was traced is run.
            return func(*args, **(kwargs or {}))
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return steered(func, *args, **kwargs)


def steered(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls one of PyTorch's functions, so that it reaches the ops that we replace."""
    if func is torch.nn.functional.scaled_dot_product_attention:
        return _attend(func, *args, **kwargs)
    if func is torch.lstm:
        enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
        try:
            return func(*args, **kwargs)
        finally:
            torch.backends.mkldnn.enabled = enabled
    return func(*args, **kwargs)


def _attend(
    original: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch fuses only some shapes, and widens the others to float32. A shape should not choose the arithmetic."""
    tensors, mask = [query, key, value], attn_mask
    leading = -3 if enable_gqa else -2
    if (
        dropout_p
        or (mask is not None and (mask.requires_grad or is_causal or type(mask) is not torch.Tensor))
        or any(x.is_nested or not x.is_cpu or x.ndim < -leading or not x.numel() for x in tensors)
        or _foreign_kind(tensors)
        or has_subclass(map(type, tensors))
    ):
        return original(*tensors, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if torch.is_autocast_enabled("cpu"):
        narrow = torch.get_autocast_dtype("cpu")
        *tensors, mask = (
            x if x is None or x.dtype in (torch.float64, torch.bool) else x.to(narrow) for x in (*tensors, mask)
        )
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=tensors[0].dtype).masked_fill(~mask, -math.inf)
    is_fused = layouts.is_fused_attention(tensors[0], tensors[1], tensors[2], mask, is_causal, enable_gqa)
    batch = torch.broadcast_shapes(*(x.shape[:leading] for x in tensors))
    rows = (*batch, *query.shape[leading:-1])
    q, k, v = (
        x.expand(*batch, *x.shape[leading:]).reshape(-1, x.shape[-3] if enable_gqa else 1, *x.shape[-2:])
        for x in tensors
    )
    if mask is not None:
        mask = mask.expand(*rows, key.shape[-2]).reshape(*q.shape[:-1], -1)
    y, _ = getattr(torch.ops.aten, _FUSED_ATTENTION)(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)
    y = y.reshape(*rows, value.shape[-1])
    return layouts.laid_out_like(tensors[0], y) if is_fused else y.contiguous()
