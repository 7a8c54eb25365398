"""The libraries' schedules and steps, against CUDA in the simulator, hand-written sums, and the slow twin."""

import math
from pathlib import Path

import numpy as np
import pytest
from support import edgy, normal, on_both, same_bits

import emu

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("style", "tile", "causal", "target"),
    [("flash2", 128, True, "a100"), ("flash3", 192, False, "h100"), ("flash3", 128, True, "h100")],
)
def test_a_style_equals_the_same_steps_in_cuda(style, tile, causal, target, tmp_path):
    pytest.importorskip("nvidia")
    source = f"#define WIDTH 32\n#define TILE {tile}\n{Path(__file__).with_name('flash.cu').read_text()}"
    (tmp_path / "flash.cu").write_text(source)
    q, k, v = (normal(RNG, "f16", (length, 32), 2) for length in (300, 421, 421))
    y, scale = np.zeros(q.shape, np.float32), float(np.float32(32**-0.5)) * math.log2(math.e)
    emu.ptx.load(tmp_path / "flash.cu", target=target)["flash"](
        (19,), (32,), (q, k, v, y, 300, 421, scale, int(causal))
    )
    same_bits(emu.attention(q, k, v, causal=causal, style=style, out_dtype="f32", target=target), y)


@pytest.mark.parametrize("power", [0, 3, 7, 11])
def test_softmax_equals_the_kernel_in_pytorchs_own_header(power, tmp_path):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("nvidia")
    header = (Path(torch.__file__).parent / "include/ATen/native/cuda/PersistentSoftmax.cuh").read_text()
    kernel = header[header.index("template<typename T>\nstruct Add") : header.index("softmax_warp_backward(")]
    (tmp_path / "softmax.cu").write_text(f"""
        #define C10_WARP_SIZE 32
        #define WARP_SHFL_XOR(x, distance, width) __shfl_xor_sync(~0u, x, distance, width)
        namespace std {{
          using ::exp; using ::log;
          template <class T> struct numeric_limits {{
            static __device__ T infinity() {{ return __int_as_float(0x7F800000); }}
            static __device__ T quiet_NaN() {{ return __int_as_float(0x7FC00000); }}
          }};
        }}
        {kernel[: kernel.rindex("template <")].replace("__global__", "__device__")}
        extern "C" __global__ void run(float* y, const float* x, int rows, int length) {{
          softmax_warp_forward<float, float, float, {power}, false, false, 32>(y, x, rows, length, length);
        }}""")
    length, width = max(2**power * 3 // 4, 1), min(2**power, 32)
    x = normal(RNG, "f32", (9, length), 30)
    y = np.zeros_like(x)
    emu.ptx.load(tmp_path / "softmax.cu", target="h100")["run"]((3,), (width, 128 // width), (y, x, 9, length))
    same_bits(emu.softmax(x, order="torch"), y)


def test_tuned_equals_the_slow_twin():
    for x in (edgy(RNG, "f32", (3, 12)), normal(RNG, "bf16", (2, 132))):
        for op in ("softmax", "layer_norm", "rms_norm", "sum", "mean"):
            on_both(op, x, axis=-1, order="torch")
    for style in ("flash2", "flash2-torch"):
        q, k, v = (normal(RNG, "bf16", (2, length, 4), 8) for length in (5, 19, 19))
        on_both("attention", k, q, q, causal="bottom_right", style=style, target="h100")
        on_both("attention", q, k, v, style=style, key_tile=8, target="h100")


def test_the_new_schedules_are_these_sums():
    a, b = normal(RNG, "bf16", (3, 200)), normal(RNG, "bf16", (200, 5))

    def chain(ks, c=None, **settings):
        return emu.matmul(a[:, ks], b[ks], c, target="a100", **settings)

    same_bits(chain(np.s_[:], remainder_first=45), chain(np.s_[20:], chain(np.s_[:20])))
    promoted = chain(np.s_[:8]) + chain(np.s_[8:136]) + chain(np.s_[136:])
    same_bits(chain(np.s_[:], remainder_first=64, promote_every=128), promoted)
    total = np.zeros((3, 5), np.float32)
    for first in range(0, 200, 56):
        total = (total + chain(np.s_[first : first + 56])).astype(a.dtype).astype(np.float32)
    same_bits(chain(np.s_[:], split_k={"count": 4, "total": "bf16"}), total)
    lanes = np.stack([chain(np.s_[lane::8], instruction="fma") for lane in range(8)])
    while half := len(lanes) // 2:
        lanes = lanes[:half] + lanes[half:]
    split = {"count": 8, "assign": "interleaved", "reduce": "butterfly"}
    same_bits(chain(np.s_[:], instruction="fma", split_k=split), lanes[0])


X = np.ones((4, 6), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: emu.sum(X, 0, order="torch"), "is for the last axes.*lanes, serial and pairwise take this"),
        (lambda: emu.sum(np.ones(200_000, np.float32), order="torch"), "among blocks"),
        (lambda: emu.layer_norm(X, order="torch"), "a multiple of 4"),
        (lambda: emu.softmax(X.astype(float), order="torch"), "takes f32, f16 or bf16"),
        (lambda: emu.attention(X, X, X, style="flash3", target="h100"), "takes f16 or bf16.*With no style"),
        (lambda: emu.attention(X, X, X, key_tile=64, target="h100"), "give block"),
    ],
)
def test_what_does_not_suit(call, message):
    with pytest.raises(emu.EmuError, match=message):
        call()
