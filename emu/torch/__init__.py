"""Unchanged PyTorch code with a chip's matrix arithmetic, and our kernels on PyTorch's own ops."""

from emu.torch.emulation import emulate

__all__ = ["emulate"]
