"""Fake tensors on "cuda", which PyTorch's tracers use. Its C++ has to bear them with no CUDA runtime behind it."""

import ctypes
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from emu.errors import UnsupportedError
from emu.standin import sides
from emu.standin.patching import Patch, applied, nothing
from emu.standin.sides import CUDA, HOST

_DEVICE_OP = torch.ops.prim.device.default  # C++ asks a tensor of Python for its device with this.
_META = torch.device("meta")

# c10::impl::device_guard_impl_registry, and two places in it, from PyTorch's c10/core/DeviceType.h.
_GUARD_TABLE = "_ZN3c104impl26device_guard_impl_registryE"
_CUDA_GUARD, _META_GUARD = 1, 14

_DISPATCH_DEVICE = 10  # Its place among the arguments of `_make_wrapper_subclass`, after the class.


def is_on_device(value: Any) -> bool:
    with torch._C.DisableTorchFunction():
        return isinstance(value, torch.Tensor) and sides.is_on_device(value)


def is_tracing() -> bool:
    """Whether this thread is making fake tensors, as torch.compile, torch.export and opcheck do."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextmanager
def on_cuda() -> Iterator[None]:
    """Inside, the fake of a tensor on the stand-in is on "cuda", and can be indexed and differentiated."""
    stock_describe, stock_backward = MetaTensorDescriber.describe_tensor, torch.autograd._engine_run_backward

    def describe(describer: Any, tensor: Any, **options: Any) -> Any:
        description = stock_describe(describer, tensor, **options)
        return dataclasses.replace(description, device=CUDA) if is_on_device(tensor) else description

    def backward(*args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return stock_backward(*args, **kwargs)
        if torch.backends.cuda.is_built():
            raise UnsupportedError("emu.device traces a backward pass only with a CPU build of PyTorch")
        with _WithoutStreams():
            return stock_backward(*args, **kwargs)

    replacements = [
        *_patches_for_functional_tensors(),
        (proxy_tensor, "unset_fake_temporarily", _computing_constants),
        (MetaTensorDescriber, "describe_tensor", describe),
        (torch.autograd, "_engine_run_backward", backward),
        (fake_tensor.FakeTensorMode, "avoid_device_init", True),
        (fake_tensor, "init_gpu_context", nothing),
        (torch._C, "_ensureCUDADeviceGuardSet", nothing),
    ]
    with applied(replacements), _idle_device_guard():
        yield


def _patches_for_functional_tensors() -> list[Patch]:
    """These wrap the fakes while gradients are traced. C++ must ask for their device, so that we can answer."""
    stock_make = torch.Tensor._make_wrapper_subclass

    def make(kind: type, *args: Any, **kwargs: Any) -> Any:
        if kind is FunctionalTensor:
            args = (*args[:_DISPATCH_DEVICE], True, *args[_DISPATCH_DEVICE + 1 :])
        elif not is_tracing() and kwargs.get("device") is not None and sides.named_device(kwargs["device"]) is CUDA:
            # A user's own wrapper, such as a quantised tensor. Like the tensors in it, it is really on the host.
            wrapper = stock_make(kind, *args, **kwargs | {"device": HOST})
            with torch._C.DisableTorchFunction():
                sides.mark_wrapper(wrapper)
            return wrapper
        return stock_make(kind, *args, **kwargs)

    def answering(stock: Any) -> Any:
        def dispatch(owner: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is _DEVICE_OP and isinstance(args[0], FunctionalTensor):
                return torch._from_functional_tensor(args[0].elem).device
            return stock(owner, func, types, args, kwargs)

        return dispatch

    asked = (FunctionalTensorMode, proxy_tensor.ProxyTorchDispatchMode, fake_tensor.FakeTensorMode, FunctionalTensor)
    return [
        (torch.Tensor, "_make_wrapper_subclass", staticmethod(make)),
        *((owner, "__torch_dispatch__", answering(owner.__torch_dispatch__)) for owner in asked),
    ]


@contextmanager
def _idle_device_guard() -> Iterator[None]:
    """C++ selects a tensor's device through a guard. A CPU build has none for "cuda", and aborts for want of it.

    A CUDA build's would start the real GPU. So "cuda" borrows the guard of "meta", which does nothing.
    """
    # Autograd starts a thread for each device that the guards count, once. After the block it needs the real ones.
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device=HOST, requires_grad=True).clone().backward()
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * (_META_GUARD + 1)).in_dll(library, _GUARD_TABLE)
    stock, guards[_CUDA_GUARD] = guards[_CUDA_GUARD], guards[_META_GUARD]
    try:
        yield
    finally:
        guards[_CUDA_GUARD] = stock


@contextmanager
def _computing_constants() -> Iterator[None]:
    with fake_tensor.unset_fake_temporarily(), on_the_host():
        yield


@contextmanager
def on_the_host() -> Iterator[None]:
    """For the real tensors that the compiler makes, only to read a number from them."""
    with _OnTheHost():
        yield


class _OnTheHost(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        args = [HOST if isinstance(value, torch.device) else value for value in args]
        return func(*args, **(kwargs | {"device": HOST} if kwargs.get("device") else kwargs))


class _WithoutStreams(TorchDispatchMode):  # type: ignore[misc]
    """Autograd's engine wants a stream for each gradient on a GPU. So C++ is told "meta", and its word is put right."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _DEVICE_OP:
            device = func(*args)
            return _META if device == CUDA else device
        if kwargs.get("device") == _META:
            kwargs = kwargs | {"device": CUDA}
        return func(*args, **kwargs)
