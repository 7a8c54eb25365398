"""A Triton softmax, one row to a program, run on the CPU with an H100's arithmetic."""

import torch
import triton
import triton.language as tl

import emu


@triton.jit
def softmax_kernel(x, y, width, scale, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(x + places, mask=columns < width, other=-float("inf")) * scale
    parts = tl.exp(row - row.max())
    tl.store(y + places, parts / tl.sum(parts), mask=columns < width)


def softmax(x, scale=1.0):
    y = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, y, x.shape[1], scale, triton.next_power_of_2(x.shape[1]))
    return y


if __name__ == "__main__":
    x = torch.randn(8, 100).bfloat16()
    with emu.triton.emulate("h100") as report:
        y = softmax(x, 0.3)
    emu.assert_matches(y, emu.softmax(x, scale=0.3), "ulp", max_ulp=1)
    print(report)
