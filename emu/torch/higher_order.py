"""Ops that call Python, such as `torch.cond` and `flex_attention`. We see the ops that their eager forms run."""

import contextvars
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey
from torch._dynamo import eval_frame
from torch._higher_order_ops import utils
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# Inside flex_attention, the type of its operands.
_attention_type: contextvars.ContextVar[Any] = contextvars.ContextVar("attention_type", default=None)


def run(mode: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    token = _attention_type.set(args[0].dtype if func.name().startswith("flex_attention") else None)
    try:
        with _InEachCall(mode):
            return func.dispatch(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    finally:
        _attention_type.reset(token)


@contextmanager
def compiling_nothing_else(kind: type) -> Iterator[None]:
    """Where a mode of that kind is on, `torch.compile` runs its function as it is, since compiled code would bypass us.

    A higher-order op still has its functions traced, which it needs even to run eagerly.
    """
    stock = eval_frame._callback_from_stance

    def callback(given: Any) -> Any:
        is_ours = any(isinstance(mode, kind) for mode in _get_current_dispatch_mode_stack())
        if not (given and is_ours) or _is_tracing_an_op():
            return stock(given)
        # With fullgraph=True, Dynamo complains unless it counts a compiled frame. Below zero, it is not counting.
        if (set_count := getattr(eval_frame, "set_fullgraph_compiled_frame_count", None)) and set_count(-1) >= 0:
            set_count(1)
        return None

    eval_frame._callback_from_stance = callback
    try:
        yield
    finally:
        if eval_frame._callback_from_stance is callback:  # If not, another thread's block is open, and calls ours.
            eval_frame._callback_from_stance = stock


def _is_tracing_an_op() -> bool:
    """Older releases of PyTorch show it only by a setting that they change for it."""
    if hasattr(utils, "_in_hop_compile"):
        return bool(utils._in_hop_compile())
    return bool(torch._dynamo.config.allow_empty_graphs)


def as_on_a_device(name: str, args: Any) -> Any:
    """A product's arguments. Eager flex_attention widens 16-bit operands, which a GPU's kernel gives to its unit."""
    narrow = _attention_type.get()
    if narrow in (torch.float16, torch.bfloat16) and name == "bmm" and args[0].dtype == torch.float32:
        return args[0].to(narrow), args[1].to(narrow), torch.float32
    return args


class _InEachCall(TorchFunctionMode):  # type: ignore[misc]
    """Turns a dispatch mode on for each call. A higher-order op refuses to start while one is on."""

    def __init__(self, mode: Any) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._mode:
            return func(*args, **(kwargs or {}))
