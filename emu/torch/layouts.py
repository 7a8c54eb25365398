"""The strides that PyTorch's own code gives a product's results. Code that calls `view` relies on them."""

from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend

from emu.dtypes.tensors import to_torch

_ROW_ALIGNMENT = 16  # In bytes, for the results of a grouped product.


def result(name: str, args: Any, position: int, y: Any) -> Any:
    """One of an op's results as a tensor.

    It is in PyTorch's own memory: a view of an array cannot be resized, or changed in place as a leaf.
    """
    values = to_torch(np.asarray(y))
    if "convolution" in name and values.ndim > 2:
        laid_out = _with_two_axes(values).clone(memory_format=_convolution_format(name, args))
        return laid_out.squeeze(2) if values.ndim == 3 else laid_out
    if "grouped_mm" in name:
        *batch, rows, columns = values.shape
        padded = columns + -columns % (_ROW_ALIGNMENT // values.itemsize)
        strides = (rows * padded, padded, 1)[-2 - len(batch) :]
        return torch.empty_strided(values.shape, strides, dtype=values.dtype, device="cpu").copy_(values)
    if name.endswith("attention_for_cpu") and position == 0 and values.shape == args[0].shape:
        return torch.empty_like(args[0]).copy_(values)
    if "attention" in name:  # The others are [batch, length, heads, ...] in memory.
        return values.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)
    return values.clone(memory_format=torch.contiguous_format)


def _convolution_format(name: str, args: Any) -> Any:
    """It depends on which of its kernels PyTorch would choose."""
    if name == "convolution_backward":
        args = (*args[1:3], None, *args[4:10])
    x, w, bias, *geometry = args[:9]
    backend = torch._C._select_conv_backend(x, w, bias, *geometry)
    if x.ndim == 3:
        x = x.contiguous()
    return torch._C._conv_determine_backend_memory_format(_with_two_axes(x), _with_two_axes(w), backend)


def _with_two_axes(x: Any) -> Any:
    """PyTorch convolves a sequence as an image of one row."""
    return x.unsqueeze(2) if x.ndim == 3 else x


def is_fused_attention(q: Any, k: Any, v: Any, mask: Any, is_causal: bool, enable_gqa: bool) -> bool:
    """Whether PyTorch would run its fused kernel, whose result is laid out like q. Under vmap it cannot be asked."""
    if q.ndim != 4 or any(map(torch._C._functorch.is_functorch_wrapped_tensor, (q, k, v))):
        return False
    with torch._C._DisableTorchDispatch():
        choice = torch._fused_sdp_choice(q, k, v, mask, 0.0, is_causal, enable_gqa=enable_gqa)
    return bool(choice == SDPBackend.FLASH_ATTENTION.value)


def laid_out_like(model: Any, y: Any) -> Any:
    """y's values with the strides that `empty_like` gives for the model. Gradients flow through it."""
    laid_out = torch.empty_like(model)
    return y if y.shape != model.shape or y.stride() == laid_out.stride() else laid_out.copy_(y)
