"""ONNX's operators, each as calls to the op library."""

from emu.onnx.operators import elementwise, indexing, products, quantization, reductions, shapes
from emu.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS", "elementwise", "indexing", "products", "quantization", "reductions", "shapes"]
