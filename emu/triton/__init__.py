"""Users' Triton kernels on a CPU with a chip's arithmetic, and our kernels on a GPU through Triton."""

from emu.triton.emulation import emulate

__all__ = ["emulate"]
