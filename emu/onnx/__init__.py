"""ONNX models as kernels. `emu.load` reads them, and `Backend` follows ONNX's own interface."""

import importlib.util

from emu.errors import BackendError

if importlib.util.find_spec("onnx") is None:
    raise BackendError("ONNX needs `pip install 'accel-emu[onnx]'`, and its runtime 'accel-emu[onnxruntime]'")

from emu.onnx.interface import Backend

__all__ = ["Backend"]
