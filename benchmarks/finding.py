"""`explain` and `fuzz`."""

from functools import partial

import numpy as np

import emu
from benchmarks.timing import heading, normal, ratio_row


def main() -> None:
    heading("Finding causes, on all threads", "Work", "Time", "Beside", "Ratio", "Goal")
    a, b = normal("bf16", 1024, 1024), normal("bf16", 1024, 1024, seed=1)
    operands = emu.kernel(a=("bf16", a.shape), b=("bf16", b.shape))
    plain, rounded = operands(lambda a, b: a @ b), operands(lambda a, b: emu.cast(a @ b, "bf16"))
    gemm, order = partial(emu.matmul, target="h100"), np.random.default_rng(0).permutation(1024)
    cublas = {"count": 4, "tile": 64, "assign": "interleaved", "reduce": "cublaslt"}
    cases = {
        "identical": (plain, gemm(a, b)),
        "another chip": (plain, gemm(a, b, target="a100")),
        "promotion and split-K": (plain, gemm(a, b, promote_every=128, split_k=cublas)),
        "a dropped tail, and truncation to bf16": (
            rounded,
            emu.cast(gemm(a[:, :1000], b[:1000]), "bf16", rounding="toward_zero"),
        ),
        "an unknown order": (plain, gemm(a[:, order], b[order])),
        "an unknown order, and a bf16 result": (rounded, emu.cast(gemm(a[:, order], b[order]), "bf16")),
        "a wrong row": (plain, gemm(a, b) + (np.arange(1024) == 7)[:, None]),
    }
    for name, (kernel, y) in cases.items():
        explain, run = (
            partial(call, kernel, {"a": a, "b": b}, target="h100")
            for call in (partial(emu.explain, outputs=y), emu.run)
        )
        ratio_row(f"`explain`, 1024-cubed, {name}: {explain().verdict}", explain, "one run", run, 10, rounds=2)
