"""Softmax, sums, norms and rsqrt with the steps of PyTorch's CUDA kernels, on NVIDIA targets.

A call that those steps do not cover is left to PyTorch's CPU code, and so is listed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from emu.errors import InputError
from emu.kernels.registry import ops
from emu.standin import fakes, sides, state, widening

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_ALIGNMENT = 16


def _softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    return ops.softmax(x, axis=dim, order="torch", out_dtype="f32" if half_to_float else None)


def _reduction(op: str) -> Callable[..., Any]:
    def reduce(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        if dtype not in (None, x.dtype, torch.float32):
            return None
        return getattr(ops, op)(x, dim or None, keepdims=keepdim, order="torch").to(dtype or x.dtype)

    return reduce


def _rsqrt(x: Any) -> Any:
    return ops.nvidia_approx(x.float(), "rsqrt").to(x.dtype)


def _layer_norm(x: Any, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    """Its mean and deviation, which only the backward pass reads, are the CPU's."""
    if (weight is None and bias is not None) or not are_plain(weight, bias):
        return None
    _, *statistics = widening.run(
        torch.ops.aten.native_layer_norm.default, "native_layer_norm", (x, shape, weight, bias, eps), {}
    )
    return ops.layer_norm(x, weight, bias, axis=list(range(-len(shape), 0)), eps=eps, order="torch"), *statistics


def _rms_norm(x: Any, shape: list[int], weight: Any, eps: float | None) -> Any:
    if not are_plain(weight) or (weight is not None and weight.dtype != x.dtype):
        return None
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return ops.rms_norm(x, weight, axis=list(range(-len(shape), 0)), eps=eps, order="torch")


_STEPS: dict[str, Callable[..., Any]] = {
    "_softmax": _softmax,
    "sum": _reduction("sum"),
    "mean": _reduction("mean"),
    "rsqrt": _rsqrt,
    "native_layer_norm": _layer_norm,
}
NAMES = frozenset(_STEPS)


def are_plain(*tensors: Any) -> bool:
    """Whether each is absent, or lies in memory as a fresh tensor does."""
    return all(
        x is None
        or (
            x.dtype in _FLOATS
            and x.layout == torch.strided
            and x.is_contiguous()
            and x.storage_offset() * x.itemsize % _ALIGNMENT == 0
            and x.ndim > 0 < x.numel()
        )
        for x in tensors
    )


def _counted(name: str, steps: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    gpu = state.current()
    if not gpu.target.compute_capability or not are_plain(args[0]):
        return None
    try:
        result = steps(*(x.detach() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
    except InputError:
        return None
    if result is not None:
        gpu.report.in_gpu_order[name] += 1
    return result


def run(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of one of the ops in NAMES, or None."""
    return None if func._schema.is_mutable else _counted(name, _STEPS[name], args, kwargs)


def rms_norm(func: Any, input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    """A CPU build takes it apart before we see any op. Those steps check the arguments, and give the gradients."""
    report = state.current().report
    counts = report.in_gpu_order.copy(), report.native_arithmetic.copy()
    y = func(input, normalized_shape, weight, eps)
    if not sides.is_on_device(input) or fakes.is_tracing() or type(y) is not torch.Tensor:
        return y
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        if torch._C._functorch.is_functorch_wrapped_tensor(y):
            return y
        if (ours := _counted("rms_norm", _rms_norm, (input, normalized_shape, weight, eps), {})) is not None:
            y.data.copy_(ours)
            for counter, before in zip((report.in_gpu_order, report.native_arithmetic), counts, strict=True):
                counter &= before  # Nothing is left of those steps' bits.
            report.in_gpu_order["rms_norm"] = counts[0]["rms_norm"] + 1
    return y
