"""Causal flash attention in Triton, run on the CPU with an H100's arithmetic."""

import torch
import triton
import triton.language as tl

import emu


@triton.jit
def load_rows(base, rows, length, WIDTH: tl.constexpr):
    return tl.load(base + rows[:, None] * WIDTH + tl.arange(0, WIDTH), mask=rows[:, None] < length, other=0.0)


@triton.jit
def attention_kernel(q, k, v, out, length, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    head = tl.program_id(1) * length * WIDTH
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    queries = load_rows(q + head, rows, length, WIDTH)
    greatest = tl.full((BLOCK,), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    acc = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        scores = tl.dot(queries, tl.trans(load_rows(k + head, keys, length, WIDTH))) * scale
        scores = tl.where(keys[None, :] <= rows[:, None], scores, -float("inf"))
        now = tl.maximum(greatest, tl.max(scores, 1))
        factor, p = tl.exp(greatest - now), tl.exp(scores - now[:, None])
        total = total * factor + tl.sum(p, 1)
        acc = tl.dot(p.to(queries.dtype), load_rows(v + head, keys, length, WIDTH), acc * factor[:, None])
        greatest = now
    places = out + head + rows[:, None] * WIDTH + tl.arange(0, WIDTH)
    tl.store(places, acc / total[:, None], mask=rows[:, None] < length)


def attention(q, k, v):
    heads, length, width = q.shape
    out = torch.empty_like(q)
    attention_kernel[triton.cdiv(length, 64), heads](q, k, v, out, length, width**-0.5, width, 64)
    return out


if __name__ == "__main__":
    q, k, v = torch.randn(3, 2, 150, 32).bfloat16()
    with emu.triton.emulate("h100") as report:
        y = attention(q, k, v)
    emu.assert_matches(
        y, emu.attention(q, k, v, causal=True, block=64, target="h100"), "allclose", rtol=2**-7, atol=2**-9
    )
    print(report)
