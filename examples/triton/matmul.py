"""A blocked Triton matmul with masked edges, run on the CPU with an H100's arithmetic."""

import torch
import triton
import triton.language as tl

import emu


@triton.jit
def matmul_kernel(
    a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PLUS: tl.constexpr
):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows * K + k[None, :], mask=(rows < M) & (k[None, :] < K), other=0.0)
        right = tl.load(b + k[:, None] * N + columns, mask=(k[:, None] < K) & (columns < N), other=0.0)
        if PLUS:
            acc += tl.dot(left, right)
        else:
            acc = tl.dot(left, right, acc)
    tl.store(c + rows * N + columns, acc, mask=(rows < M) & (columns < N))


def matmul(a, b, *, plus=False, tile=(64, 64, 64), out_dtype=torch.float32, **options):
    (m, k), n = a.shape, b.shape[1]
    c = torch.empty((m, n), dtype=out_dtype, device=a.device)
    matmul_kernel[triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1])](a, b, c, m, n, k, *tile, plus, **options)
    return c


if __name__ == "__main__":
    a, b = torch.randn(70, 200).to(torch.float8_e4m3fn), torch.randn(200, 90).to(torch.float8_e4m3fn)
    with emu.triton.emulate("h100") as report:
        one_chain, promoted = matmul(a, b), matmul(a, b, plus=True)
    emu.assert_matches(one_chain, emu.matmul(a, b, target="h100"))
    emu.assert_matches(promoted, emu.matmul(a, b, target="h100", promote_every=64))
    print(report)
