import gfloat
import gfloat.formats
import numpy as np
import pytest
from support import (
    bits,
    dtype,
    edgy,
    hex_codes,
    normal,
    on_backend,
    on_both,
    reported_cases,
    reported_tensors,
    same_bits,
    spread,
    tensor,
)

import emu
from emu.dtypes.formats import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LAYOUTS = {
    "tensor": ((), {}, lambda p: p),
    "axis": ((6,), {"axis": 0}, lambda p: p[:, None]),
    "rank": ((1, 8), {}, lambda p: p),
    "group": ((6, 2), {"group": 4}, lambda p: p.repeat(4, 1)),
    "group down": ((3, 8), {"group": 2, "axis": -2}, lambda p: p.repeat(2, 0)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["int8", "uint8", "int4", "uint4", "e4m3", "e5m2"])
def test_quantize_and_back_as_onnx_defines_them(name, layout):
    shape, options, expand = LAYOUTS[layout]
    rng, form = np.random.default_rng(0), FORMATS[name]
    scale = np.asarray(2.0 ** rng.integers(-6, 0, shape) * rng.choice([1, 1.3], shape), np.float32)
    zero_point = np.asarray(normal(rng, name, shape, 0 if form.is_float else 1))
    x = tensor(rng.integers(-40, 40, (6, 8)) / 8, "f32")
    quotient, offset = x / expand(scale), expand(zero_point).astype(np.float32)
    expected = np.clip(quotient if form.is_float else np.rint(quotient) + offset, form.least, form.largest).astype(
        form.dtype
    )
    same_bits(on_both("quantize", x, scale, zero_point, dtype=name, **options), expected)
    back = ((expected.astype(np.float32) - offset) * expand(scale)).astype(dtype("bf16"))
    same_bits(on_both("dequantize", expected, scale, zero_point, out_dtype="bf16", **options), back)


def test_what_is_not_finite():
    x = tensor([np.nan, np.inf, -np.inf, 1000], "f32")
    assert on_both("quantize", x, 1.0, 3, dtype="int8").tolist() == [3, 127, -128, 127]
    assert hex_codes(emu.quantize(x, 1.0, dtype="e4m3")) == ["0x7f", "0x7e", "0xfe", "0x7e"]
    assert hex_codes(emu.quantize(x, 1.0, dtype="e4m3", saturate=False)) == ["0x7f", "0x7f", "0xff", "0x7f"]
    groups = tensor([[1] * 31 + [special] for special in (np.nan, np.inf)] + [[0] * 32], "f32")
    elements, scales = on_both("quantize_mx", groups, dtype="e2m1")
    assert (bits(scales).tolist(), bits(elements).max()) == ([[255], [255], [0]], 0)
    elements, scales = on_both("quantize_nvfp4", groups[:, 16:])
    assert (bits(scales).tolist(), bits(elements).max()) == ([[0x7F], [0x7F], [0]], 0)


@pytest.mark.parametrize("case", reported_cases("quantize_element"))
def test_reported_division_and_reciprocal(case):
    method = case["options"]["method"].removeprefix("multiply_by_")
    assert (
        hex_codes(on_both("quantize", *reported_tensors(case).values(), dtype="e2m1", method=method))
        == case["expected_bits"]
    )


@pytest.mark.parametrize("case", reported_cases("mx_scale"))
def test_reported_scale_rules(case):
    x = reported_tensors(case)["block_amax"][:, None] * np.linspace(-1, 0.5, 32, dtype=np.float32)
    _, scales = on_both("quantize_mx", x, dtype=case["options"]["element"], scale_rule=case["options"]["rule"].lower())
    assert hex_codes(scales) == case["expected_bits"]


@pytest.mark.parametrize(
    ("name", "block"), [("e4m3", "mxfp8"), ("e5m2", "mxfp8"), ("e3m2", "mxfp6"), ("e2m1", "mxfp4")]
)
def test_mx_as_gfloat(name, block):
    rng = np.random.default_rng(0)
    x = (normal(rng, "f64", (30, 32)) * 2.0 ** rng.integers(-140, 120, (30, 1))).astype(np.float32)
    info = getattr(gfloat.formats, f"format_info_{block}_{name}")
    expected = [gfloat.quantize_block(info, row.astype(np.float64), gfloat.compute_scale_amax) for row in x]
    elements, scales = emu.quantize_mx(x.T, name, axis=0)
    assert (np.array(expected) == emu.dequantize(elements, scales, group=32, axis=0, out_dtype="f64").T).all()


def test_nvfp4_follows_its_steps():
    x, overall = spread(np.random.default_rng(0), "f32", (50, 3, 16), -4, 6), np.float32(0.013)
    scales = np.minimum(abs(x).max(-1) / np.float32(6) / overall, 448).astype(dtype("e4m3"))
    elements = (x / (scales.astype(np.float32) * overall)[..., None]).astype(dtype("e2m1"))
    for actual, expected in zip(
        emu.quantize_nvfp4(x.reshape(50, 48), overall), (elements.reshape(50, 48), scales), strict=True
    ):
        same_bits(actual, expected)


def test_the_method_vllm_follows_its_steps():
    def rcp(x):
        return emu.nvidia_approx(np.asarray(x, np.float32), "rcp")

    x, global_scale = spread(np.random.default_rng(0), "bf16", (4000, 16), -4, 6).astype(np.float32), np.float32(21)
    scales = np.minimum(global_scale * (abs(x).max(-1, keepdims=True) * rcp(6)), 448).astype(dtype("e4m3"))
    elements = (x * rcp(scales.astype(np.float32) * rcp(global_scale))).astype(dtype("e2m1"))
    ours = emu.quantize_nvfp4(x, np.array(1 / 21), method="vllm")
    same_bits(ours[0], elements)
    same_bits(ours[1], scales)
    assert (emu.quantize_nvfp4(x, np.array(1 / 21))[0] != elements).any()


@pytest.mark.parametrize("name", ["f32", "bf16"])
def test_tuned_equals_the_slow_twin(name):
    rng = np.random.default_rng(1)
    x = edgy(rng, name, (12, 16))
    for rule in ("floor", "ceil", "rceil", "even"):
        on_both("quantize_mx", x, dtype="e2m3", group=2, scale_rule=rule)
    for method in ("reciprocal", "torchao", "vllm"):
        on_both("quantize_nvfp4", np.nan_to_num(x.astype(np.float32)).astype(x.dtype), 0.5, method=method)
        on_both("quantize_nvfp4", x, 0.37, method=method)
    on_both("quantize", x, x[0], normal(rng, "uint4", 16), dtype="uint4", method="reciprocal", rounding="nearest_away")
    on_both("dequantize", edgy(rng, "int32", (12, 16)), x[0], edgy(rng, "int32", 16))


def test_the_float64_backend_rounds_to_integers_only():
    x = normal(np.random.default_rng(0), "f32", (2, 32))
    elements, scales = on_backend("float64", "quantize_mx", x, dtype="e2m1")
    np.testing.assert_allclose(elements * scales, x, rtol=1e-15)
    same_bits(on_backend("float64", "quantize", x, 0.25, dtype="int8"), np.rint(x * 4).astype(np.int8))


X = tensor(np.ones((6, 8)), "f32")


@pytest.mark.parametrize(
    ("operands", "options", "message"),
    [
        ([X, X[:, 0]], {}, r"quantize: scale is f32\[6\], but f32\[6, 8\] takes one value, \[8\] along axis -1"),
        ([X, X[:, :2]], {}, "give `group`"),
        ([X, X[:, :2]], {"group": 3}, r"a group of 3 does not divide axis 1 of x, f32\[6, 8\].*2, 4"),
        ([X, X[:, :3]], {"group": 4}, r"needs \[6, 2\]"),
        ([X, X[0]], {"axis": 2}, "axis 2 is out of range"),
        ([X, 1.0, X], {}, "must be an integer tensor"),
        ([X, np.ones(8, int)], {}, "must be a float tensor"),
    ],
)
def test_bad_calls(operands, options, message):
    with pytest.raises(emu.EmuError, match=message):
        emu.quantize(*operands, dtype="int8", **options)
