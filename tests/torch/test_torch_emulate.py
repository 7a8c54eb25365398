"""`emu.torch.emulate`."""

import contextlib
import runpy

import numpy as np
import pytest
from support import ROOT, from_bits, recorded_arrays, recordings

import emu
from emu.dtypes.tensors import to_torch

torch = pytest.importorskip("torch")
F, emulate = torch.nn.functional, emu.torch.emulate


def random(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def same(actual, expected):
    assert actual.dtype == expected.dtype
    emu.assert_matches(actual, expected)


A, B, BIAS = random(48, 2000), random(2000, 300), random(300)


def model(a, b, target="h100", **settings):
    return emu.matmul(a, b, target=target, **settings).to(a.dtype)


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_every_spelling_of_a_product(context):
    expected, with_bias = model(A, B), (emu.matmul(A, B, target="h100") + BIAS.float()).bfloat16()
    assert not emu.compare(expected, model(A, B, "ieee"))
    with context(), emulate("h100", strict=True):
        for y in (A.mm(B), A @ B, torch.bmm(A[None], B[None])[0], F.linear(A, B.T), torch.einsum("ik,kj->ij", A, B)):
            same(y, expected)
        same(torch.mm(A, B, out=torch.empty(0, dtype=A.dtype)), expected)
        same(torch.matmul(A.view(2, 24, -1), B).view(48, -1), expected)
        same(torch.stack([A[0] @ B[:, 0], (A @ B[:, 1])[0]]), expected[0, :2])
        for y in (torch.addmm(BIAS, A, B), F.linear(A, B.T, BIAS), BIAS.repeat(48, 1).addmm_(A, B)):
            same(y, with_bias)
        same(torch.addbmm(BIAS, A.view(48, 2, -1).transpose(0, 1), B.view(2, 1000, -1)), with_bias)
        same(torch.baddbmm(BIAS * torch.nan, A[None], B[None], beta=0, alpha=2)[0], 2 * expected)
        same(torch.mm(A, B, out_dtype=torch.float32), emu.matmul(A, B, target="h100"))


def test_settings_apply_where_they_can():
    a, b, small = A.float() * 1.1, B.float(), (A * 30).to(torch.int8)
    with emulate("a100", input_precision="tf32", promote_every=64, split_k=3, instruction="mma") as report:
        found = a @ b, A @ B, a.double() @ b.double(), torch._int_mm(small, small.T), small.long() @ small.long().T
    settings = {"target": "a100", "promote_every": 64, "split_k": 3}
    same(found[0], model(a, b, input_precision="tf32", **settings))
    same(found[1], model(A, B, **settings))
    same(found[2], model(a.double(), b.double(), split_k=3))
    same(found[3], (small.long() @ small.long().T).int())
    same(found[4], small.long() @ small.long().T)
    assert report.evidence["mma, tf32 x tf32 into f32"] == "recorded"


@pytest.mark.parametrize("entry", recordings("gemm"))
def test_scaled_mm_reproduces_the_recordings(entry):
    arrays = recorded_arrays(entry)
    a, b = (to_torch(from_bits(arrays[name], "e4m3")) for name in "ab")
    for name, call in entry["outputs"].items():
        scales = [to_torch(from_bits(call[f"scale_{side}_bits"], "f32")) for side in "ab"]
        recorded = to_torch(from_bits(arrays[name], call["out_dtype"]))
        split = {"split_k": {"count": call["splits"], "tile": 64, "assign": "interleaved", "reduce": "cublaslt"}}
        with emulate("l40s", **(split if call["splits"] > 1 else {})):
            same(torch._scaled_mm(a, b.T, *scales, out_dtype=recorded.dtype, use_fast_accum=call["fast"]), recorded)


def test_scaled_mm_with_rows_a_bias_and_an_fp8_result():
    a, b = A.to(torch.float8_e4m3fn), B.T.contiguous().to(torch.float8_e4m3fn).T
    rows, columns = random(48, 1, dtype=torch.float32), random(1, 300, dtype=torch.float32)
    wide = emu.scaled_matmul(a, b, rows, columns, target="h100", promote_every=128) + BIAS.float()
    with emulate("h100"):
        same(torch._scaled_mm(a, b, rows, columns, BIAS, out_dtype=torch.bfloat16), wide.bfloat16())
        same(torch._scaled_mm(a, b, rows, columns, BIAS, torch.tensor(8.0)), emu.cast(wide * 8, "e4m3", saturate=True))
        by_row = F.ScalingType.RowWise
        same(F.scaled_mm(a, b, rows, by_row, columns, by_row, bias=BIAS), wide.bfloat16())


def test_the_backward_pass_and_autocast():
    x, w, gradient = A.float().requires_grad_(), B.float().requires_grad_(), random(48, 300)
    with emulate("mi300x", strict=True) as report:
        with torch.autocast("cpu", torch.bfloat16):
            y = x @ w
        y.backward(gradient)
    same(y, model(A, B, "mi300x"))
    same(x.grad, model(gradient, B.T, "mi300x").float())
    same(w.grad, model(A.T, gradient, "mi300x").float())
    assert report.emulated == {"mm": 3}


MASK = random(5, 7) > -0.5
MASK[2] = False
CALLS = {
    "conv1d": (lambda x, w, b: F.conv1d(x, w, b, 3, 2, 2, 2), [(2, 4, 12), (6, 2, 3), (6,)]),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), (0, 4), (1, 2)), [(2, 3, 8, 5), (4, 3, 3, 2), (4,)]),
    "same": (lambda x, w: F.conv3d(x, w, padding="same"), [(1, 2, 4, 4, 4), (2, 2, 3, 1, 3)]),
    "transposed": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, (2, 3), (1, 0), (1, 2), 2, (2, 1)),
        [(2, 4, 3, 4), (4, 3, 2, 3), (6,)],
    ),
    "causal": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), [(2, 3, 5, 4), *[(2, 3, 7, 4)] * 2]),
    "masked": (lambda *qkv: F.scaled_dot_product_attention(*qkv, MASK, scale=0.3), [(3, 5, 4), (1, 7, 4), (3, 7, 2)]),
    "grouped": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True),
        [(2, 4, 5, 4), *[(2, 2, 7, 4)] * 2],
    ),
    "addmv": (lambda c, a, x: torch.addmv(c, a, x, beta=0.5, alpha=3), [(3,), (3, 4), (4,)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_are_torchs_in_float64(name):
    function, shapes = CALLS[name]

    def run():
        operands = [
            random(*shape, dtype=torch.float64, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)
        ]
        y = function(*operands)
        return y, *torch.autograd.grad(y, operands, random(*y.shape, dtype=torch.float64))

    with emulate("h100", strict=True) as report:
        found = run()
    torch.testing.assert_close(found, run(), rtol=1e-11, atol=1e-11)
    assert report.emulated.total() >= 2


def test_attention_and_convolution_have_the_models_bits():
    q, k, v = (random(2, 150, 32, seed=seed) for seed in range(3))
    x, w = random(1, 64, 9, 9), random(8, 64, 3, 3)
    with emulate("h100"):
        found = F.scaled_dot_product_attention(q, k, v, is_causal=True), F.conv2d(x, w, padding=1)
        with torch.autocast("cpu", torch.bfloat16):
            same(F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True), found[0])
    same(found[0], emu.attention(q, k, v, causal=True, target="h100"))
    same(found[1], emu.conv(x, w, pads=[1] * 4, target="h100").bfloat16())


def test_a_backward_pass_outside_the_mode():
    function, shapes = CALLS["causal"]
    operands = [random(*shape, dtype=torch.float32).requires_grad_() for shape in shapes]
    with emulate("h100"):
        y = function(*operands)
    torch.testing.assert_close(
        *(torch.autograd.grad(found.square().sum(), operands) for found in (y, function(*operands)))
    )


def test_torchs_own_layers_have_no_native_product():
    x = random(2, 5, 16, dtype=torch.float32)
    for layer in (
        torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        torch.nn.LSTM(16, 8),
        torch.nn.GRU(16, 8),
    ):
        with torch.no_grad():
            with emulate("h100", strict=True) as report:
                found = layer.eval()(x)
            torch.testing.assert_close(found, layer(x))
        assert report.emulated
    assert torch.backends.mkldnn.enabled


def test_native_products_are_listed_or_refused():
    x, w = random(2, 3, dtype=torch.float32), random(4, 3, 3, dtype=torch.float32)
    with emulate("h100") as report:
        F.bilinear(x, x, w).relu()
        F.interpolate(w[None], scale_factor=2, mode="bilinear")
    assert (report.native_products, report.native["relu"]) == ({"_trilinear": 1}, 1)
    assert "NOT emulated: _trilinear (1)" in str(report)
    with pytest.raises(emu.EmuError, match="_trilinear is a matrix product"), emulate("h100", strict=True):
        F.bilinear(x, x, w)


def test_nesting_exceptions_and_weights_changed_in_place():
    a, b = A[:8].clone(), B[:, :8].clone()
    native = a.float() @ b.float()
    with emulate("h100") as outer:
        with pytest.raises(KeyError), emulate("a100") as inner:
            same(torch.mm(a, b, out_dtype=torch.float32), emu.matmul(a, b, target="a100"))
            raise KeyError
        same(torch.mm(a, b, out_dtype=torch.float32), emu.matmul(a, b, target="h100"))
        b.data.mul_(3)
        same(a @ b, model(a, b))
    assert (outer.emulated, inner.emulated) == ({"mm": 2}, {"mm": 1})
    assert (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()) == (0, 0)
    same(a.float() @ B[:, :8].float(), native)


@pytest.mark.parametrize(
    ("target", "a", "b", "cause"),
    [
        ("v100", A, B, r"(?s)torch's mm: .*v100 has no .* bf16.*What would work"),
        ("h100", A, B.float(), r"torch's mm: .*bf16 and f32"),
        ("h100", A, A, r"torch's mm: .*K = 2000"),
    ],
)
def test_errors_name_the_op(target, a, b, cause):
    with pytest.raises(emu.EmuError, match=cause), emulate(target):
        torch.mm(a, b)


def test_the_distilgpt2_example(tmp_path, capsys):
    pytest.importorskip("transformers"), pytest.importorskip("matplotlib")
    runpy.run_path(str(ROOT / "examples/distilgpt2_drift.py"))["main"](str(tmp_path / "drift.png"))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(";")[0] for line in lines[:3]] == [
        f"{name}: 31 products emulated, 0 native" for name in ("a100", "h100", "mi300x")
    ]
    table = np.array([line.split()[-4:] for line in lines if line.startswith(("block", "logits"))], float)
    assert table.shape == (7, 4)
    assert 0 < table.min() < table.max() < 0.05
    assert (tmp_path / "drift.png").stat().st_size
