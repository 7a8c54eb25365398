"""ONNX's operators, and ONNX Runtime's, each as calls to the op library. Importing a module enrols its operators."""

from emu.onnx.operators import elementwise, indexing, products, quantization, reductions, resizing, shapes
from emu.onnx.operators.runtime import attention, fused, quantized
from emu.onnx.operators.table import OPERATORS, RUNTIME_OPERATORS

__all__ = [
    "OPERATORS", "RUNTIME_OPERATORS", "attention", "elementwise", "fused", "indexing", "products", "quantization",
    "quantized", "reductions", "resizing", "shapes",
]  # fmt: skip
