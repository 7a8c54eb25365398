"""Small ONNX models, and MiniLM."""

import importlib.util

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")


def model_of(text, opset=21, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def saved(folder, model):
    onnx.save(model, path := folder / "model.onnx")
    return path


def minilm(name="model"):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def tokens(batch=1, length=24):
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    mask = np.ones_like(ids)
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def runtime_outputs(model, inputs):
    """From ONNX Runtime's CPU provider, which runs each node as it stands."""
    from emu.onnx.runtime import load_runtime

    if not importlib.util.find_spec("onnxruntime"):  # Importing it here would leave its telemetry on.
        pytest.skip("it needs onnxruntime")
    runtime = load_runtime()
    settings = runtime.SessionOptions()
    settings.graph_optimization_level, settings.log_severity_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    session = runtime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    return dict(zip([entry.name for entry in session.get_outputs()], session.run(None, inputs), strict=True))
