"""The op library. Importing it enrols every op."""

import importlib

# In the order of docs/ops.md.
MODULES = (
    "casts", "arithmetic", "logic", "functions", "whole_numbers", "layout", "indexing", "reductions", "ranking",
    "softmax", "norms", "products", "windows", "attention", "quantization", "block_quantization",
    "dequant_matmul", "scaled_matmul",
)  # fmt: skip

for _module in MODULES:
    importlib.import_module(f"{__name__}.{_module}")
