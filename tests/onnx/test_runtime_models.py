"""Models as ONNX Runtime's own tools write them."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from onnx_models import minilm, model_of, saved, tokens

import emu

if not importlib.util.find_spec("onnxruntime"):
    pytest.skip("it needs onnxruntime", allow_module_level=True)

from scripts.runtime_models import agreement, exported, forms

pytestmark = pytest.mark.filterwarnings("ignore")  # The tools' own.


def check(source, inputs, folder, is_bert):
    paths = {}
    for name, paths[name] in forms(source, inputs, folder, is_bert=is_bert):
        found = agreement(paths[name], inputs)
        assert found.differing == [], name
        assert (found.integer_nodes > 0) == (name.startswith("Q") or "int8" in name)
        # A float that differs in its last bit can round to another integer, and later layers spread that.
        assert found.cosine > 0.99 if found.integer_nodes else found.greatest_error < 2e-5, name
    return paths


@pytest.mark.long
def test_minilm(tmp_path):
    assert len(check(Path(minilm()), tokens(), tmp_path, True)) == 6


@pytest.mark.long
def test_a_small_resnet(tmp_path, cli):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2], num_labels=10)
    inputs = {"pixels": np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32)}
    model = transformers.ResNetForImageClassification(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # The exporter would join equal ones, which the quantiser cannot follow.
            torch.nn.init.normal_(parameter, std=0.1)
    source = exported(model, inputs["pixels"], tmp_path / "resnet.onnx")
    path = check(source, inputs, tmp_path, False)["QDQ"]
    folded = emu.lower(emu.load(path), target="h100", passes=["fold-qdq"]).specialised(inputs)
    filters = [folded.types[node.args["w"]].dtype.name for node in folded.nodes if node.op.name == "conv"]
    assert len(filters) >= 12 and set(filters) == {"int8"}
    assert "the whole graph matches" in cli(f"verify {path} --target ieee --backend onnxruntime --bisect")


def test_int2_is_packed_for_the_runtime(tmp_path):
    model = model_of("g (int2[9] x, float s) => (float[9] y) { y = DequantizeLinear(x, s) }", opset=25)
    values = [-2, -1, 0, 1, 1, 0, -1, -2, 1]
    inputs = {"x": emu.cast(np.array(values), "int2"), "s": np.array(2, np.float32)}
    y = emu.run(emu.load(saved(tmp_path, model)), inputs, target="ieee", backend="onnxruntime")["y"]
    assert y.tolist() == [2 * value for value in values]
