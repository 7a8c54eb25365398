"""One hash of many results, to compare across hosts and processes."""

import hashlib

import numpy as np
from gemm_cases import edge_products
from support import edgy, normal

import emu

UNITS = [
    ("h100", "bf16", "f32", None),
    ("h100", "e4m3", "f16", "mma"),
    ("l40s", "e5m2", "f32", None),
    ("mi100", "bf16", "f32", None),
    ("mi250", "f16", "f32", None),
    ("mi300x", "e4m3fnuz", "f32", None),
    ("a100", "int8", "int32", "mma.satfinite"),
    ("ieee", "f32", "f32", "fma"),
    ("ieee", "f32", "f32", "mul_add"),
]


def results():
    rng = np.random.default_rng(0)
    for target, name, accumulate, instruction in UNITS:
        for _, *operands in edge_products(rng, name, name, accumulate, 9, 70, 37):
            yield emu.matmul(*operands, target=target, accumulate=accumulate, instruction=instruction)
    yield emu.matmul(normal(rng, "bf16", (400, 300)), normal(rng, "bf16", (300, 400)), target="h100")
    x = edgy(rng, "f32", 1_100_000)
    yield emu.cast(x, "e4m3", rounding="stochastic", seed=3)
    yield emu.fma(x, x[::-1], x)


def fingerprint():
    digest = hashlib.sha256()
    for result in results():
        digest.update(result.tobytes())
    return digest.hexdigest()
