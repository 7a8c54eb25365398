"""Softmax, norms, attention and the quantised products."""

from functools import partial

import numpy as np
import torch

import emu
from benchmarks import timing
from benchmarks.timing import figure, heading, normal, ratio_row, row, threads

SIZE = 1024


def main() -> None:
    heading("Ops, on one thread", "Work", "Time", "Beside", "Ratio")
    with threads(1):
        rows()
        attention()
        quantised_products()
    setup = "q = normal('bf16', 8, 16384, 64)"
    extra = timing.extra_megabytes(setup, "emu.attention(q, q, q, causal=True, target='h100')")
    row("memory of causal attention, 8 heads x 16,384 x 64, all threads", figure(extra, "MB"), "", "")


def rows() -> None:
    x, weight, bias = normal("f32", 4096, SIZE), normal("f32", SIZE), normal("f32", SIZE, seed=1)
    masked = np.where(np.tile(np.tri(SIZE, dtype=bool), (4, 1)), x, np.float32(-np.inf))
    for name, data in (
        ("softmax, float32, 4096 x 1024", x),
        ("the same under a causal mask of -inf", masked),
    ):
        ratio_row(name, partial(emu.softmax, data), "torch", partial(torch.softmax, torch.from_numpy(data), -1))
    theirs = partial(torch.layer_norm, torch.from_numpy(x), (SIZE,), torch.from_numpy(weight), torch.from_numpy(bias))
    ratio_row("layer norm, float32, 4096 x 1024", partial(emu.layer_norm, x, weight, bias), "torch", theirs)
    theirs = partial(torch.nn.functional.gelu, torch.from_numpy(x))
    ratio_row("gelu, float32, 4096 x 1024", partial(emu.gelu, x), "torch", theirs)


def attention() -> None:
    q, k, v = (normal("bf16", 8, SIZE, 64, seed=seed) for seed in range(3))
    p = abs(normal("bf16", 8, SIZE, SIZE))

    def products() -> None:
        emu.matmul(q, k, transpose_b=True, target="h100")
        emu.matmul(p, v, target="h100")

    ratio_row(
        "attention, h100 bf16, 8 x 1024 x 64",
        partial(emu.attention, q, k, v, target="h100"),
        "its two matmuls",
        products,
    )
    plain = partial(emu.attention, q, k, v, target="h100")
    for style in ("flash2", "flash3"):
        ratio_row(f"the same in the style {style}", partial(plain, style=style), "the default", plain)


def quantised_products() -> None:
    a, b = normal("f32", SIZE, SIZE), normal("f32", SIZE, SIZE, seed=1)
    x, scales = emu.cast(a, "f16"), abs(normal("f32", 8, SIZE))
    plain = partial(emu.matmul, x, emu.cast(b, "f16"), target="h100")
    for scale_at in ("weights", "output"):
        ours = partial(emu.dequant_matmul, x, emu.cast(b, "int4"), scales, group=128, scale_at=scale_at, target="h100")
        ratio_row(f"dequant_matmul, 1024-cubed, int4 in groups of 128, scaled at the {scale_at}", ours, "matmul", plain)
    fp8 = emu.cast(a, "e4m3"), emu.cast(b, "e4m3")
    plain = partial(emu.matmul, *fp8, target="h100")
    for name, given in (("tensor", (0.5, 0.3)), ("128-block", (scales.T, scales[:, :8]))):
        ours = partial(emu.scaled_matmul, *fp8, *given, out_dtype="bf16", target="h100")
        ratio_row(f"scaled_matmul, h100 e4m3, scales per {name}", ours, "matmul", plain)
    for name, quantize in (
        ("NVFP4", emu.quantize_nvfp4),
        ("MXFP8", partial(emu.quantize_mx, dtype="e4m3")),
    ):
        (left, scale_a), (right, scale_b) = quantize(a), quantize(b, axis=0)
        ours = partial(emu.scaled_matmul, left, right, scale_a, scale_b, target="b200")
        ratio_row(f"scaled_matmul, b200 {name}", ours, "numpy", partial(np.matmul, a, b))
