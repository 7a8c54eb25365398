"""Forms of PyTorch code beyond plain products: scaled and grouped ones, control flow, and `quantize`."""

import itertools

import pytest

import emu

torch = pytest.importorskip("torch")
F, emulate = torch.nn.functional, emu.torch.emulate
E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16

pytestmark = pytest.mark.filterwarnings("ignore:.*flex_attention called without", "ignore::DeprecationWarning")


def random(*shape, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def on_h100(a, b):
    return emu.matmul(a, b, target="h100").to(a.dtype)


@pytest.mark.parametrize("ranks", list(itertools.product((2, 3), repeat=2)), ids=str)
def test_grouped_products(ranks):
    a, b = random(*(3, 48, 2048)[-ranks[0] :]), random(*(3, 32, 2048)[-ranks[1] :]).mT
    ends = [0, 16, 16, {(2, 2): 2048, (2, 3): 48}.get(ranks, 32)]
    offsets = None if ranks == (3, 3) else torch.tensor(ends[1:], dtype=torch.int32)
    native = torch._grouped_mm(a, b, offsets)
    with emulate("h100", strict=True):
        y = torch._grouped_mm(a, b, offsets)
    assert (y.shape, y.stride()) == (native.shape, native.stride())
    torch.testing.assert_close(y, native, atol=0.01, rtol=0.01)
    last = slice(*ends[2:])
    part, left, right = {
        (2, 2): lambda: (y[2], a[:, last], b[last]),
        (2, 3): lambda: (y[last], a[last], b[2]),
        (3, 2): lambda: (y[:, last], a[2], b[:, last]),
        (3, 3): lambda: (y[2], a[2], b[2]),
    }[ranks]()
    assert torch.equal(part, on_h100(left, right))


def test_scaled_grouped_products():
    a, b = random(48, 256, dtype=E4M3), random(2, 32, 256, dtype=E4M3).mT
    rows, columns = random(48, dtype=torch.float32), random(2, 32, dtype=torch.float32)
    with emulate("h100", strict=True):
        y = torch._scaled_grouped_mm(a, b, rows, columns, torch.tensor([5, 48], dtype=torch.int32), out_dtype=BF16)
        with pytest.raises(RuntimeError, match="offs must ascend from 0 to at most 48"):
            torch._scaled_grouped_mm(a, b, rows, columns, torch.tensor([5, 49], dtype=torch.int32), out_dtype=BF16)
    expected = emu.scaled_matmul(a[5:], b[1], rows[5:, None], columns[1:], promote_every=128, target="h100")
    assert torch.equal(y[5:], expected.bfloat16())


def test_scales_for_each_128():
    pytest.importorskip("triton")
    a, b = random(16, 384).sign().to(E4M3), random(256, 384).sign().to(E4M3).t()  # So that every sum is exact.
    rows, blocks = (2.0 ** random(*shape, dtype=torch.float32).round() for shape in ((3, 16), (2, 3)))
    wide = a.float() * rows.t().repeat_interleave(128, 1)
    expected = wide @ (b.float() * blocks.t().repeat_interleave(128, 0).repeat_interleave(128, 1))
    with emu.device("h100", strict=True):
        a, b, rows, blocks = (x.cuda() for x in (a, b, rows, blocks))
        assert torch.equal(torch._scaled_mm(a, b, rows.t(), blocks.t(), out_dtype=torch.float32).cpu(), expected)
        kinds, padded = F.ScalingType, F.pad(blocks, (0, 1)).t()
        y = F.scaled_mm(
            a, b, rows.t(), kinds.BlockWise1x128, padded, kinds.BlockWise128x128, output_dtype=torch.float32
        )
        assert torch.equal(y.cpu(), expected)


REFUSED = {
    "column-major": lambda a, b, one: (a, b.contiguous(), one, one),
    "divisible by 16": lambda a, b, one: (a[:, :24], b[:24], one, one),
    "two e5m2": lambda a, b, one: (a.to(torch.float8_e5m2), b.to(torch.float8_e5m2), one, one),
    "no scaling of a GPU": lambda a, b, one: (a, b, one.repeat(16, 1), one),
    "the bias is f32": lambda a, b, one: (a, b, one, one, one.repeat(32)),
}


@pytest.mark.parametrize("problem", REFUSED)
def test_what_cuda_refuses(problem):
    pytest.importorskip("triton")
    with emu.device("h100"):
        a, b, one = random(16, 64, dtype=E4M3).cuda(), random(32, 64, dtype=E4M3).cuda().t(), torch.ones(()).cuda()
        torch._scaled_mm(a, b, one, one, out_dtype=BF16)
        with pytest.raises(RuntimeError, match=problem):
            torch._scaled_mm(*REFUSED[problem](a, b, one), out_dtype=BF16)


def test_a_gpu_adds_a_convolutions_bias_after_rounding():
    pytest.importorskip("triton")
    x, w, bias = torch.tensor([1, 2**-8]).view(1, 2, 1, 1), torch.ones(1, 2, 1, 1), torch.tensor([2**-8])
    with emu.device("h100"):
        assert F.conv2d(*(y.bfloat16().cuda() for y in (x, w, bias))).item() == 1  # Two ties, each to even.
    with emulate("h100"):
        assert F.conv2d(x.bfloat16(), w.bfloat16(), bias.bfloat16()).item() == 1 + 2**-7


def test_control_flow_and_compiled_functions():
    a, b = random(48, 2000), random(2000, 300)
    with emulate("h100", strict=True) as report:
        chosen = torch.cond(a.abs().sum() > 0, lambda x, y: x @ y, lambda x, y: -(x @ y), (a, b))
        compiled = torch.compile(lambda x, y: x @ y, fullgraph=True)(a, b)
    assert report.emulated == {"mm": 2}
    assert torch.equal(chosen, on_h100(a, b)) and torch.equal(compiled, chosen)


def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    q, k, v = (random(1, 2, length, 32) for length in (16, 24, 24))
    native = flex_attention(q, k, v, lambda score, b, h, i, j: score + (i - j) / 8)
    with emulate("h100", strict=True) as report:
        y = flex_attention(q, k, v, lambda score, b, h, i, j: score + (i - j) / 8)
    assert list(report.evidence) == ["wgmma, bf16 x bf16 into f32"]
    assert y.stride() == native.stride()
    torch.testing.assert_close(y, native, atol=0.02, rtol=0.02)


@torch.no_grad()
def test_quantize_lists_the_layers_that_it_leaves_alone():
    model = torch.nn.Sequential(torch.nn.Linear(128, 100), torch.nn.Linear(100, 8)).bfloat16()
    with emulate("h100", quantize="int4") as report:
        model(random(4, 128))
    assert report.quantized == {"weights [100, 128]": 1}
    assert "NOT quantised (1): weights [8, 100]: its 100 inputs are not a multiple of 128" in str(report)
    with pytest.raises(emu.EmuError, match=r"a100 has no unit for fp8\. Its recipes are int8, int4"):
        emulate("a100", quantize="fp8").__enter__()


def test_packed_fp4_in_files(tmp_path):
    from safetensors import torch as files

    x = torch.arange(256, dtype=torch.uint8).view(8, 32).view(torch.float4_e2m1fn_x2)
    torch.save({"x": x}, tmp_path / "x.pt")
    loaded = emu.load_tensors(tmp_path / "x.pt")
    assert loaded["x"][1, :4].astype(float).tolist() == [0, 1, 0.5, 1]  # The bytes 0x20 and 0x21, low nibble first.
    emu.save_tensors(tmp_path / "x.safetensors", loaded)
    theirs = files.load_file(tmp_path / "x.safetensors")["x"]
    assert theirs.dtype == x.dtype and torch.equal(theirs.view(torch.uint8), x.view(torch.uint8))
