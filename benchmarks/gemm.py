"""The matrix product, casts and the command's start."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import timeit
from functools import partial

import ml_dtypes
import numpy as np

import emu
from benchmarks import timing
from benchmarks.timing import best_times, figure, heading, milliseconds, normal, ratio_row, row, threads

SIZE = 1024
UNITS = (
    ("h100", "f16"),
    ("h100", "bf16"),
    ("h100", "e4m3"),
    ("b200", "e4m3"),
    ("a100", "bf16"),
    ("l40s", "e4m3"),
    ("mi250", "f16"),
    ("mi300x", "bf16"),
    ("mi300x", "e4m3fnuz"),
    ("h100", "int8"),
    ("ieee", "f32"),
    ("v100", "f16"),
    ("mi100", "f16"),
    ("gfx1100", "f16"),
    ("gfx1200", "f16"),
    ("x86-bf16", "bf16"),
    ("arm-bf16", "bf16"),
    ("gaudi2", "bf16"),
    ("gaudi3", "bf16"),
)


def main() -> None:
    units()
    with threads(1):
        other_shapes()
        peers()
    sizes_and_starts()


def units() -> None:
    heading(
        f"{SIZE}-cubed GEMM, as a multiple of numpy's float32 time",
        "Unit",
        "1 thread",
        f"{timing.ALL_THREADS} threads",
    )
    numpy_product = partial(np.matmul, normal("f32", SIZE, SIZE), normal("f32", SIZE, SIZE, seed=1))
    for target, dtype in UNITS:
        product = partial(emu.matmul, normal(dtype, SIZE, SIZE), normal(dtype, SIZE, SIZE, seed=1), target=target)
        cells = []
        for count in (1, timing.ALL_THREADS):
            with threads(count):
                ours, theirs = best_times(product, numpy_product, rounds=3)
            cells.append(f"{figure(ours / theirs)}, {milliseconds(ours)}")
        row(f"{target} {dtype}", *cells)


def other_shapes() -> None:
    heading("Other work, on one thread", "Work", "Time", "Beside", "Ratio")
    h100 = partial(emu.matmul, target="h100")
    clean = [normal("bf16", SIZE, SIZE, seed=seed) for seed in (0, 1)]
    dirty, rng = [x.copy() for x in clean], np.random.default_rng(2)
    for x in dirty:
        x.view(np.uint16)[rng.random(x.shape) < 0.01] &= 0x807F
        x[rng.random(x.shape) < 0.01] = 0
    dirty[0][5, 7], dirty[1][900, 300] = np.nan, np.inf
    name = "h100 bf16 with a NaN, an infinity, 1% subnormals and 1% zeros"
    ratio_row(name, partial(h100, *dirty), "clean data", partial(h100, *clean))
    fp8 = partial(h100, *(normal("e4m3", SIZE, SIZE, seed=seed) for seed in (0, 1)))
    ratio_row("h100 e4m3, promoted every 128", partial(fp8, promote_every=128), "unpromoted", fp8)
    wide = normal("f32", 4096, 4096)
    to_e4m3 = partial(wide.astype, ml_dtypes.float8_e4m3fn)
    ratio_row("float32 to e4m3, 4096 x 4096", partial(emu.cast, wide, "e4m3"), "ml_dtypes", to_e4m3)
    small = partial(h100, normal("bf16", 16, 16), normal("bf16", 16, 16, seed=1))
    row("a 16-cubed call", figure(min(timeit.repeat(small, number=1000, repeat=5)), "ms"), "", "")


def peers() -> None:
    heading(
        "Exact peers on an H100 GEMM of 64 x 1024 x 64, on one thread",
        "Peer",
        "Its time",
        "Ours",
        "It takes",
        "Same bits",
    )
    for name, dtype, run in (("mmasim", "f16", _mma_sim), ("mmaemu", "e4m3", _mmaemu)):
        if importlib.util.find_spec(name) is None:
            row(name, "not installed", "", "", "")
            continue
        import torch

        torch.set_num_threads(1)
        a, b = (emu.cast(torch.from_numpy(normal("f32", *shape)), dtype) for shape in ((64, 1024), (1024, 64)))
        ours, theirs = partial(emu.matmul, a, b, target="h100"), partial(run, a, b)
        our_time, their_time = best_times(ours, theirs, rounds=3)
        same = "yes" if emu.compare(ours(), theirs()).passed else "NO"
        row(
            f"{name}, {dtype}",
            milliseconds(their_time),
            milliseconds(our_time),
            figure(their_time / our_time),
            same,
        )


def _mma_sim(a, b):
    import torch
    from mmasim.nv_ptx.sim import WGMMA

    return WGMMA("Hopper", "m64n64k16.f32.f16.f16")(a, b, torch.zeros(len(a), b.shape[1]))


def _mmaemu(a, b):
    import mmaemu
    import torch

    one, columns = torch.ones(()), b.t().contiguous().t()
    return mmaemu.scaled_mm(a, columns, one, one, out_dtype=torch.float32, use_fast_accum=True, profile="hopper")


def sizes_and_starts() -> None:
    heading("Growth, memory and start-up, on all threads", "Work", "Measured")
    for size in (1024, 2048, 4096):
        a = normal("bf16", size, size)
        [seconds] = best_times(partial(emu.matmul, a, a, target="h100"), rounds=1)
        row(f"h100 bf16, {size}-cubed", figure(size**3 / seconds / 1e9, "GMAC/s"))
    extra = timing.extra_megabytes("a = normal('bf16', 4096, 4096)", "emu.matmul(a, a, target='h100')")
    row("memory of a 4096-cubed GEMM beyond its operands", figure(extra, "MB"))
    small_run = ["-m", "emu", "run", "matmul", "--inputs", "a=bf16:64x64", "b=bf16:64x64", "--target", "h100"]
    with tempfile.TemporaryDirectory() as cache:
        for name, arguments, starts in (
            ("`emu --help`", ["-m", "emu", "--help"], 3),
            ("a small `emu run`, cold cache", small_run, 1),
            ("the same, warm cache", small_run, 3),
            ('`python -c "import ml_dtypes"`', ["-c", "import ml_dtypes"], 3),
        ):
            command = [sys.executable, *arguments]
            start = partial(
                subprocess.run, command, env=os.environ | {"EMU_CACHE_DIR": cache}, check=True, capture_output=True
            )
            row(name, figure(min(timeit.repeat(start, number=1, repeat=starts)), "s"))
