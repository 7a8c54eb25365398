"""The user's calls into PyTorch, as Python makes them. Here "cuda" becomes the CPU, and tensors say where they are."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils import _device

from emu.errors import UnsupportedError
from emu.standin import autocast, fakes, moving, orders, sides, state
from emu.standin.properties import MissingProperty
from emu.standin.sides import CUDA, HOST
from emu.torch import modes

# Each takes the function and its arguments, and runs in place of it.
Handler = Callable[..., Any]


class Functions(modes.Functions):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return _traced(func, args, kwargs)
        if not state.open_gpus:  # This thread has outlived the block.
            return func(*args, **kwargs)
        if fakes.is_tracing():
            return _traced(func, args, kwargs)
        thread = state.thread
        outer, thread.call = thread.call, (args, kwargs, None)
        try:
            if handler := _HANDLERS.get(func):
                return handler(func, *args, **kwargs)
            if kwargs.get("device") is not None or kwargs.get("pin_memory"):
                return moving.made(func, *args, **kwargs)
            if _device.CURRENT_DEVICE is not None and func in _device._device_constructors():
                return moving.made(func, *args, **kwargs)
            return func(*args, **kwargs)
        finally:
            thread.call = outer


def _traced(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What is traced in place of the mode. It gives the GPU its index, which C++ would ask the CUDA runtime for."""
    if func is Tensor.cuda:
        return args[0].to(CUDA, memory_format=kwargs.get("memory_format", torch.preserve_format))
    if func is Tensor.to and len(args) > 1:
        args = (args[0], _with_index(args[1]), *args[2:])
    if "device" in kwargs:
        kwargs = {**kwargs, "device": _with_index(kwargs["device"])}
    return func(*args, **kwargs)


def _with_index(given: Any) -> Any:
    if isinstance(given, (str, torch.device)):
        return CUDA if torch.device(given) == torch.device("cuda") else given
    return torch.device("cuda", given) if isinstance(given, int) else given


@contextmanager
def users_code() -> Iterator[None]:
    """For a call that leads back to the user's code. PyTorch turns a mode off while that mode handles a call."""
    is_on = any(isinstance(mode, Functions) for mode in torch.overrides._get_current_function_mode_stack())
    with torch._C._EnableTorchFunction(), nullcontext() if is_on else Functions():
        yield


def _answering(answer: Any) -> Handler:
    """For a question that has another answer on the device."""
    return lambda func, tensor: answer if sides.is_on_device(tensor) else func(tensor)


def _device_object(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.device(0)` asks the build for its accelerator."""
    is_index = len(args) == 1 and isinstance(args[0], int)
    return func("cuda", *args) if is_index else func(*args, **kwargs)


def _parsed_to(func: Any, *args: Any, **kwargs: Any) -> Any:
    return moving.parsed_to(*args, **kwargs)


def _numpy(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not sides.is_on_device(tensor):
        return func(tensor, *args, **kwargs)
    if kwargs.get("force"):
        return func(tensor, *args, **kwargs).copy()
    raise TypeError(
        f"can't convert {CUDA} device type tensor to numpy. Use Tensor.cpu() to copy the tensor to host memory first."
    )


def _exported(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if sides.is_on_device(tensor):
        raise UnsupportedError(
            "emu.device cannot hand a tensor to another library by DLPack, which would compute on it as the host's"
        )
    return func(tensor, *args, **kwargs)


def _array_interface(func: Any, tensor: Any) -> Any:
    if sides.is_on_device(tensor):
        raise MissingProperty("emu.device cannot hand a tensor to a library that needs a real GPU, such as CuPy")
    return func(tensor)


def _text(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not sides.is_on_device(tensor):
        return func(tensor, *args, **kwargs)
    stock = torch._tensor_str._add_suffixes

    def with_the_device(text: str, suffixes: list[str], *rest: Any, **more: Any) -> Any:
        return stock(text, [f"device='{CUDA}'", *suffixes], *rest, **more)

    torch._tensor_str._add_suffixes = with_the_device
    try:
        return func(tensor, *args, **kwargs)
    finally:
        torch._tensor_str._add_suffixes = stock


def _alike(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """For a method whose new tensor is on its own tensor's side, and is not made by an op that we see."""
    if kwargs.get("device") is None and sides.is_on_device(tensor):
        kwargs["device"] = CUDA
    return moving.made(func, tensor, *args, **kwargs)


def _deep_copy(func: Any, tensor: Any, memo: Any) -> Any:
    copy = func(tensor, memo)
    if sides.is_on_device(tensor):
        for part in sides.tensors_among([copy, copy.grad]):
            sides.put_on_device(part)
    return copy


def _attention(func: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(sides.is_on_device, sides.tensors_among([*args, *kwargs.values()]))):
        return func(*args, **kwargs)
    return autocast.narrowing(functools.partial(modes.steered, func), *args, **kwargs)


_HANDLERS: dict[Any, Handler] = {
    Tensor.device.__get__: _answering(CUDA),
    Tensor.is_cuda.__get__: _answering(True),
    Tensor.is_cpu.__get__: _answering(False),
    Tensor.get_device: _answering(0),
    Tensor.to: lambda func, *args, **kwargs: moving.to(*args, **kwargs),
    Tensor.cuda: lambda func, *args, **kwargs: moving.cuda(*args, **kwargs),
    Tensor.cpu: lambda func, tensor, **kwargs: moving.to(tensor, HOST, **kwargs),
    Tensor.type_as: lambda func, tensor, other: moving.to(tensor, other),
    Tensor.type: lambda func, *args, **kwargs: moving.typed(*args, **kwargs),
    Tensor.pin_memory: lambda func, tensor, device=None: moving.pinned(tensor),
    Tensor.is_pinned: lambda func, tensor, device=None: sides.is_pinned(tensor),
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
    Tensor.__cuda_array_interface__.__get__: _array_interface,
    Tensor.__dlpack__: _exported,
    Tensor.__repr__: _text,
    Tensor.__format__: _text,
    Tensor.__deepcopy__: _deep_copy,
    Tensor.new: _alike,
    Tensor.new_tensor: _alike,
    torch.tensor: moving.from_data,
    torch.as_tensor: moving.from_data,
    torch.asarray: moving.from_data,
    torch.device: _device_object,
    torch._C._nn._parse_to: _parsed_to,
    torch.nn.functional.scaled_dot_product_attention: _attention,
    torch.lstm: modes.steered,
    torch.nn.functional.rms_norm: orders.rms_norm,
    torch.rms_norm: orders.rms_norm,
}
