"""`emu.accuracy` and `emu accuracy`. Expected errors are worked out here, with numpy and ml_dtypes."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from support import ROOT, dtype

import emu

RNG = np.random.default_rng(0)
X, W1, W2 = (RNG.standard_normal(shape, np.float32) for shape in ((64, 256), (256, 128), (128, 128)))


def two_layers(w1=W1, w2=W2):
    def body(x):
        hidden = emu.matmul(x, w1)
        return {"hidden": hidden, "y": emu.matmul(emu.relu(hidden), w2)}

    return emu.kernel(x=("f32", ["M", 256]))(body)


def runs_of(model, inputs, targets, precisions):
    return emu.accuracy(model, inputs, targets=targets, precisions=precisions).to_json()["runs"]


def error(values, truth):
    return np.linalg.norm(values - truth) / np.linalg.norm(truth)


def through_fp8(x):
    scales = abs(x).max(1, keepdims=True) / np.float32(448)
    return (x / scales).astype(dtype("e4m3")).astype(np.float64) * scales


def test_a_layers_two_errors():
    hopper, amd = runs_of(two_layers(), {"x": X}, ["h100", "mi300x"], ["fp8"])
    first, amd_first = (next(layer for layer in run["layers"] if layer["name"] == "hidden") for run in (hopper, amd))
    truth, quantized = X.astype(np.float64) @ W1, through_fp8(X) @ through_fp8(W1.T).T
    assert first["quantization_error"] == pytest.approx(error(quantized, truth), rel=1e-9)
    assert 2**-15 < first["arithmetic_error"] < 2**-11  # Hopper keeps 14 bits of an fp8 sum.
    assert amd_first["arithmetic_error"] < first["arithmetic_error"] / 10
    assert first["activations_flushed"] == (through_fp8(X) == 0).mean()


def test_the_outputs_figures():
    [run] = runs_of(two_layers(), {"x": X}, "h100", "bf16")
    y = emu.run(emu.lower(two_layers(), target="h100", passes=["to-bf16"]), {"x": X}, target="h100")["y"].astype(float)
    truth, figures = np.maximum(X.astype(np.float64) @ W1, 0) @ W2, run["outputs"]["y"]
    assert figures["relative_error"] == pytest.approx(error(y, truth)) == run["relative_error"]
    assert 1 - figures["cosine"] == pytest.approx(1 - np.vdot(y, truth) / np.linalg.norm(y) / np.linalg.norm(truth))
    assert figures["top1_agreement"] == (y.argmax(1) == truth.argmax(1)).mean()
    resampled = [error(y[rows], truth[rows]) for rows in np.random.default_rng(1).integers(64, size=(500, 64))]
    assert figures["relative_error_spread"]["standard_error"] == pytest.approx(np.std(resampled), rel=0.15)


def test_every_precision_in_order_of_its_bits():
    names = ["f32", "f16", "tf32", "bf16", "int8", "fp8", "nvfp4", "mxfp4"]
    errors = [run["relative_error"] for run in runs_of(two_layers(), {"x": X}, "b200", names)]
    assert errors == sorted(errors) and errors[0] < 1e-6 and 0.1 < errors[-1] < 0.3


def test_clipping_is_counted():
    x = X.copy()
    x[0, :64] = 1e5
    [run] = runs_of(two_layers(), {"x": x}, "h100", "f16")
    assert run["relative_error"] == np.inf
    assert next(layer for layer in run["layers"] if layer["name"] == "hidden")["activations_clipped"] == 64 / x.size


def test_what_a_chip_lacks_and_what_a_recipe_does_not_suit():
    model = two_layers(W1[:, :100], W2[:100])
    text = str(emu.accuracy(model, {"x": X}, targets=["a100", "h100"], precisions=["fp8", "int4"]))
    assert "a100 has no unit for fp8. It has f32, tf32, bf16, f16, int8, int4" in text
    assert "left alone: y, as its 100 inputs are not a multiple of 128" in text
    assert "In int4, these inputs do not rank a100 and h100." in text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"precisions": ["fp9"]}, "unknown precision 'fp9'"),
        ({"targets": []}, "targets is empty"),
        ({"model": "model.onnx"}, "expected a torch module, or a Kernel"),
        ({"inputs": {}}, "'x'"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(emu.EmuError, match=message):
        emu.accuracy(**{"model": two_layers(), "inputs": {"x": X}, "targets": "h100", "precisions": "fp8"} | changes)


def test_the_command(cli, tmp_path):
    two_layers().save("k.json")
    line = "accuracy k.json --dim M=8 --target h100 a100 --precision bf16 fp8"
    assert [bool(run["unsupported"]) for run in cli(f"{line} --json")["runs"]] == [False, False, False, True]
    assert "Generated inputs have none of real data's outliers" in cli(f"{line} --out r.json")
    stored, sample = (
        json.loads(path.read_text()) for path in (tmp_path / "r.json", ROOT / "tests/samples/accuracy-v1.json")
    )
    assert keys_of(sample) <= keys_of(stored)
    assert "r.txt" in cli(f"{line} --out r.txt", 2)
    assert "nothing was measured" in cli("accuracy k.json --dim M=8 --target a100 --precision fp8", 2)


def keys_of(value):
    if isinstance(value, dict):
        return {f"{key}.{inner}" for key, item in value.items() for inner in ("", *keys_of(item))}
    return set().union(*map(keys_of, value)) if isinstance(value, list) else set()


def test_the_trace_flags_clipping_first(cli):
    emu.save_tensors("x.npy", {"x": np.array([1, 126, 128, -200], np.float32)})
    emu.kernel(x=("f32", [4]))(lambda x: {"q": emu.quantize(x, 1.0, dtype="int8")}).save("k.json")
    printed = cli("run k.json --inputs x=x.npy --target ieee --trace")
    assert printed.index("'q' (quantize) most, in 50.00% of it") < printed.index("clips 50.00%")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_a_module_with_a_planted_outlier(tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model, name = torch.nn.Sequential(), "<script>alert(1)</script>"
    for own in ("first", "second", name, "last"):
        model.add_module(own, torch.nn.Linear(128, 128, bias=False))
    model.add_module("dropout", torch.nn.Dropout())
    with torch.no_grad():
        model[1].weight[7] *= 1024
        model[2].weight[:, 7] /= 1024
    before = [x.clone() for x in model.parameters()]
    report = emu.accuracy(model, (torch.randn(32, 128),), targets=["h100"], precisions=["int8", "f32"])
    int8, f32 = report.to_json()["runs"]
    worst, second = int8["layers"][:2]
    assert worst["name"] == name and worst["quantization_error"] > 20 * second["quantization_error"]
    assert worst["activations_flushed"] > 0.5 and f32["relative_error"] < 1e-5
    assert model.training and all(map(torch.equal, before, model.parameters()))
    report.save(tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert name in page.texts and "svg" in page.tags and not page.tags & {"script", "link", "img"}
    assert not any("<td" in text for text in page.texts)
