"""PyTorch's ops, below autograd. An op on the device's tensors is counted, and its results are put on the device."""

import functools
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode

from emu.errors import UnsupportedError
from emu.standin import fakes, orders, randomness, sides, state, widening
from emu.standin.functions import users_code
from emu.standin.sides import CUDA
from emu.torch import higher_order, modes
from emu.torch.products import Chip

_PYTORCHS_OWN = {"aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "inductor"}

# The ops that round nothing, beside the views. Their results are the same on any machine.
_MOVER_NAMES = """
    _local_scalar_dense _unsafe_view all any argmax argmin cat clone constant_pad_nd embedding empty empty_like
    empty_strided eq equal eye fill flip full full_like gather ge gt index index_select isfinite isinf isnan isneginf
    isposinf le lift_fresh lt masked_fill masked_select ne new_empty new_empty_strided new_full new_ones new_zeros
    nonzero ones ones_like repeat resize roll scalar_tensor select_backward set slice_backward stack tril triu where
    zero zeros zeros_like
"""
_MOVERS = frozenset(_MOVER_NAMES.split())
_COPIES = frozenset({"_to_copy", "copy"})  # They round only between types.

# The ops that take some of their tensors from the host.
_MIXER_NAMES = """
    _ctc_loss _foreach_addcdiv _foreach_addcmul _foreach_copy _has_compatible_shallow_copy_type _index_put_impl
    _pack_padded_sequence copy index index_put is_same_size set
"""
_MIXERS = frozenset(_MIXER_NAMES.split())
_TF32_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "addbmm"})
_FLOAT_PRODUCTS = _TF32_PRODUCTS | {"mv", "addmv", "dot", "vdot"}


class NoCpuCode(UnsupportedError, NotImplementedError):
    """The op is a GPU library's, or lacks the type. A test that expects PyTorch's own error catches it too."""


class _Traits(NamedTuple):
    label: str  # As the report names it.
    name: str  # Without the underscore of an in-place op.
    is_foreign: bool  # Whether it is a library's op, and not PyTorch's own.
    is_plain: bool  # Whether PyTorch's CPU code runs it as it is.
    is_random: bool
    may_round: bool
    returns_new_memory: bool


@functools.cache
def _traits(func: Any) -> _Traits:
    label = modes.label_of(func)
    name = label.removesuffix("_")
    return _Traits(
        label,
        name,
        is_foreign=func.namespace not in _PYTORCHS_OWN,
        is_plain=modes.is_plain(func),
        is_random=torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name,
        may_round=not (func.is_view or torch.Tag.inplace_view in func.tags or name in _MOVERS),
        returns_new_memory=name != "_unsafe_view" and any(x.alias_info is None for x in func._schema.returns),
    )


class Dispatch(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch's guard against its compiler costs time in every call. `compiling` has one for free.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Else torch.compile would skip every function.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not state.open_gpus or fakes.is_tracing():  # This thread has outlived the block, or computes nothing.
            return func(*args, **kwargs)
        if isinstance(func, HigherOrderOperator):  # Such as torch.cond. It is Python, which calls other ops.
            with users_code():
                return higher_order.run(self, func, args, kwargs)
        if modes.has_subclass(types):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            traits = _traits(func)
            tensors = sides.tensors_among((*args, *kwargs.values()) if kwargs else args)
            on_host = [tensor for tensor in tensors if not sides.is_on_device(tensor)]
            if on_host:
                _refuse_a_real_gpu(on_host)
            is_on_device = len(on_host) < len(tensors) if tensors else _makes_tensors_on_device()
            if traits.is_foreign:
                return self._foreign(func, args, kwargs, is_on_device)
            if state.thread.call[2] is not None and "device" in kwargs:  # As in zeros_like(x, device="cpu").
                is_on_device = state.thread.call[2] is CUDA
            if not is_on_device:
                return func(*args, **kwargs)
            if 0 < len(on_host) < len(tensors) and traits.name not in _MIXERS:
                _refuse_the_users_host_tensors(traits.label, on_host)
            ordered = orders.run(func, traits.name, args, kwargs) if traits.name in orders.NAMES else None
            try:
                result = ordered if ordered is not None else self._run(func, traits, args, kwargs)
            except NotImplementedError as error:
                raise NoCpuCode(
                    f"emu.device cannot run {func.name()} on these tensors, since PyTorch has no CPU code for that: "
                    + str(error).partition(". ")[0]
                ) from None
            if traits.returns_new_memory:
                _put_results_on_device(result, traits, args, on_host)
            if ordered is None and traits.is_plain and traits.may_round and _has_rounded(traits, tensors, result):
                state.current().report.native_arithmetic[traits.label] += 1
            return result

    def _run(self, func: Any, traits: _Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        gpu = state.current()
        if not traits.is_plain:
            if traits.name in _FLOAT_PRODUCTS and not (args[1].is_floating_point() or args[1].is_complex()):
                raise RuntimeError(f"{traits.label} is not implemented for {args[1].dtype} on a GPU")
            chip = Chip(gpu.target, {"input_precision": _precision(traits.name)}, gpu.report.evidence, is_gpu=True)
            products_before = gpu.report.native_products[traits.label]
            result = modes.run(self, chip, gpu.report, gpu.strict, func, args, kwargs)
            if gpu.report.native_products[traits.label] > products_before:
                gpu.report.native_arithmetic[traits.label] += 1
            return result
        gpu.report.native[traits.label] += 1
        if traits.name in widening.NAMES:
            return widening.run(func, traits.name, args, kwargs)
        if traits.is_random and kwargs.get("generator") is None:
            with randomness.drawing_on_the_device():
                return func(*args, **kwargs)
        given = state.thread.call[1].get("generator")  # The one in `kwargs` has lost its Python class.
        if traits.is_random and given is not None and not isinstance(given, randomness.DeviceGenerator):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        return func(*args, **kwargs)

    def _foreign(self, func: Any, args: Any, kwargs: dict[str, Any], is_on_device: bool) -> Any:
        """An op of `torch.library`. One that is written in Python runs as any of the user's code does."""
        backend = DispatchKey.CUDA if is_on_device else DispatchKey.CPU
        if _has_python_kernel(func, backend):
            with self, users_code():
                return func.redispatch(DispatchKeySet(backend), *args, **kwargs)
        if is_on_device:
            raise UnsupportedError(
                f"{func.name()} has no GPU kernel that is written in Python, and emu.device cannot run a compiled "
                "extension. Launch its CUDA source with emu.ptx.load, or give it tensors on the CPU"
            )
        return func(*args, **kwargs)


def _has_python_kernel(func: Any, backend: Any) -> bool:
    """Whether the kernel that the backend would run was registered from Python."""
    for key in (backend, DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeImplicitAutograd):
        if func.has_kernel_for_dispatch_key(key):
            stem = func.name().replace("::", "/")
            spellings = {key.name, ""} if key == DispatchKey.CompositeImplicitAutograd else {key.name}
            return any(f"{stem}/{name}" in torch.library._impls for name in spellings)
    return False


def _precision(name: str) -> str | None:
    """It is tf32 if PyTorch's flags allow that for this op, and the chip has it. cuBLAS has none for a vector."""
    if "convolution" in name:
        flags = torch.backends.cudnn.conv if hasattr(torch.backends.cudnn, "conv") else None
        is_allowed = flags.fp32_precision == "tf32" if flags else torch.backends.cudnn.allow_tf32
    else:
        flags = torch.backends.cuda.matmul
        is_allowed = flags.fp32_precision == "tf32" if hasattr(flags, "fp32_precision") else flags.allow_tf32
        is_allowed = is_allowed and name in _TF32_PRODUCTS
    return "tf32" if is_allowed and state.current().has_tf32 else None


def _users_tensors() -> list[Any]:
    args, kwargs, _ = state.thread.call
    return sides.tensors_among((*args, *kwargs.values()))


def _makes_tensors_on_device() -> bool:
    """For an op with no tensors. If the user named no device, it is a step of some call on tensors."""
    device = state.thread.call[2]
    return any(map(sides.is_on_device, _users_tensors())) if device is None else device is CUDA


def _refuse_a_real_gpu(tensors: list[Any]) -> None:
    if any(tensor.is_cuda and not hasattr(tensor, "fake_mode") for tensor in tensors):
        raise UnsupportedError("a tensor is on a real GPU, which emu.device never touches. Make it inside the block")


def _refuse_the_users_host_tensors(label: str, on_host: list[Any]) -> None:
    """A scalar may be on the host. So may a tensor that PyTorch's own code made, since that code sees one side."""
    arrays = [tensor for tensor in on_host if tensor.ndim and tensor.is_cpu]
    if arrays and any(sides.share_memory(given, tensor) for given in _users_tensors() for tensor in arrays):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, {CUDA} and cpu! "
            f"(in {label})"
        )


def _put_results_on_device(result: Any, traits: _Traits, args: Any, on_host: list[Any]) -> None:
    results = sides.tensors_among([result])
    if traits.name == "_pack_padded_sequence":  # The sizes of its batches stay on the host.
        results = results[:1]
    if traits.name == "index" and any(args[0] is tensor for tensor in on_host):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    for tensor in results:
        sides.put_on_device(tensor)


def _has_rounded(traits: _Traits, inputs: list[Any], result: Any) -> bool:
    if traits.is_random:
        return True
    dtypes = {tensor.dtype for tensor in (*inputs, *sides.tensors_among([result]))}
    if traits.name in _COPIES and len(dtypes) == 1:
        return False
    return any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
