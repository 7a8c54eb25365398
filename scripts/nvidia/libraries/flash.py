"""The packages flash_attn and flash_attn_interface, and the cuBLASLt orders that docs/libraries.md calls reported."""

import functools
import importlib.util
import itertools
from pathlib import Path

from scripts.nvidia import seeded
from scripts.nvidia.libraries import cublaslt
from scripts.nvidia.libraries.operators import attention_inputs
from scripts.nvidia.libraries.products import CORNER, operand
from scripts.nvidia.libraries.results import Results, codes_of, traced

PACKAGES = {"flash2": "flash_attn", "flash3": "flash_attn_interface"}
HEADS, LENGTH = 64, 1000  # Enough blocks that the keys are not split.
# Rows that are 4 or 8 bytes from aligned rule out the Hopper kernels, so that CUTLASS's are suggested.
PRODUCTS = [(m, 250, k) for m in (4, 77, 512) for k in (1002, 1004, 4100)]


def _attentions(results: Results) -> None:
    for style, package in PACKAGES.items():
        if not importlib.util.find_spec(package):
            print(f"{package} is not installed, so {style} is not recorded")
            continue
        attend = importlib.import_module(package).flash_attn_func
        for dtype, width, causal in itertools.product(("bf16", "f16"), (64, 96, 128, 192, 256), (False, True)):
            inputs = attention_inputs(dtype, HEADS, LENGTH, LENGTH, width)
            y, kernels = traced(functools.partial(attend, *(x.cuda().transpose(1, 2) for x in inputs), causal=causal))
            settings = {"call": style, "dtype": dtype, "width": width, "causal": causal, "kernels": kernels}
            settings["input_hash"] = seeded.digest(*map(codes_of, inputs))
            results.add(
                settings, (y[0] if isinstance(y, tuple) else y).transpose(1, 2), (slice(1), slice(1), slice(-4, None))
            )


def _products(results: Results) -> None:
    for (m, n, k), dtype in itertools.product(PRODUCTS, ("bf16", "f16")):
        a, b = (operand(seed, rows, k, dtype, "cancelling").cuda() for seed, rows in (("a", m), ("b", n)))
        product, shape = cublaslt.Product(a, b), {"dtype": dtype, "m": m, "n": n, "k": k, "inputs": "cancelling"}
        for suggestion in product.suggestions(32):
            y, kernels = traced(functools.partial(product.run, suggestion))
            results.add(
                shape | {"call": "cublasLtMatmul", "heuristic": suggestion.fields(), "kernels": kernels}, y, CORNER
            )


def record(path: Path) -> None:
    results = Results()
    _attentions(results)
    _products(results)
    results.write(path, cublaslt=cublaslt.version())
