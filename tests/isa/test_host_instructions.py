"""This CPU's own `vdpbf16ps`, beside the model of it."""

import ctypes

import numpy as np
import pytest
from gemm_cases import edge_products
from support import same_bits

import emu
from emu.dtypes.formats import BF16, F32
from emu.host.cpu import cpu_features
from emu.host.machine_code import Library, compile_object

INSTRUCTION = """
declare <4 x float> @llvm.x86.avx512bf16.dpbf16ps.128(<4 x float>, <8 x bfloat>, <8 x bfloat>)
define void @step(ptr %c, ptr %a, ptr %b) {
  %z = load <4 x float>, ptr %c, align 1
  %x = load <8 x bfloat>, ptr %a, align 1
  %y = load <8 x bfloat>, ptr %b, align 1
  %d = call <4 x float> @llvm.x86.avx512bf16.dpbf16ps.128(<4 x float> %z, <8 x bfloat> %x, <8 x bfloat> %y)
  store <4 x float> %d, ptr %c, align 1
  ret void
}
"""


@pytest.mark.skipif("avx512bf16" not in cpu_features(), reason="needs hardware: a CPU with AVX-512 BF16")
def test_vdpbf16ps_itself():
    library = Library(compile_object(INSTRUCTION), ["step"])
    step = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(library.address("step"))
    for _, a, b, c in edge_products(np.random.default_rng(0), BF16, BF16, F32, 32, 16, 4):
        sums = np.zeros((32, 4), np.float32) if c is None else c.copy()
        for row, k in np.ndindex(32, 8):
            x, y = np.tile(a[row, 2 * k : 2 * k + 2], 4), b[2 * k : 2 * k + 2].T.copy()
            step(sums[row].ctypes.data, x.ctypes.data, y.ctypes.data)
        same_bits(emu.matmul(a, b, c, target="x86-bf16"), sums)
