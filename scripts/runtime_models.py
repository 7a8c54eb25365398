"""Holds emu to ONNX Runtime on real models that ONNX Runtime's own tools have optimised and quantised.

`python -m scripts.runtime_models` prints a row for each form of MiniLM and ResNet-50, and for DINOv2-small. It needs
torch, transformers and onnxruntime, and downloads the models. The tests run it on MiniLM and a small ResNet.
"""

import copy
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

import emu
from emu.onnx.runtime import load_runtime

Tensors = dict[str, np.ndarray]

runtime = load_runtime()


class Agreement(NamedTuple):
    integer_nodes: int
    differing: list[str]  # The integer nodes that differ, on ONNX Runtime's own inputs to them.
    greatest_error: float  # Of the whole model's first output, as a share of its greatest magnitude.
    cosine: float


def exported(module: Any, pixels: np.ndarray, path: Path) -> Path:
    """An image model of transformers, with its first output."""
    import torch

    class First(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, pixels: Any) -> Any:
            return self.model(pixels)[0]

    with warnings.catch_warnings(action="ignore"):
        arguments = (torch.from_numpy(pixels),)
        axes = {"pixels": {2: "height", 3: "width"}} if "Dino" in type(module).__name__ else None
        torch.onnx.export(
            First().eval(), arguments, path, input_names=["pixels"], dynamic_axes=axes, opset_version=17, dynamo=False
        )
    return path


def _settings(level: str) -> Any:
    settings = runtime.SessionOptions()
    settings.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, level)
    settings.log_severity_level = 3
    return settings


def forms(source: Path, inputs: Tensors, folder: Path, *, is_bert: bool) -> Iterator[tuple[str, Path]]:
    """The model as each tool writes it. Weights have 7 bits, so that a CPU without VNNI does not saturate."""
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers import optimizer

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.batches = iter([inputs])

        def get_next(self) -> Tensors | None:
            return next(self.batches, None)

    def optimised(path: Path, name: str) -> Path:
        """With the fusions that do not depend on the CPU."""
        settings = _settings("ORT_ENABLE_EXTENDED")
        settings.optimized_model_filepath = str(folder / name)
        runtime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        return folder / name

    yield "optimised", optimised(source, "optimised.onnx")
    recent = onnx.version_converter.convert_version(onnx.load(source), 17)  # Scales for each channel need opset 13.
    options = {
        "per_channel": True,
        "reduce_range": True,
        "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT},
    }
    for name, activations in (("QOperator", "QUInt8"), ("QDQ", "QInt8")):
        kind, path = getattr(quantization.QuantFormat, name), folder / f"{name}.onnx"
        activation_type = getattr(quantization.QuantType, activations)
        quantization.quantize_static(
            copy.deepcopy(recent), path, Reader(), kind, activation_type=activation_type, **options
        )
        yield name, path
    if is_bert:
        fused = optimizer.optimize_model(str(source), "bert", num_heads=12, hidden_size=384, opt_level=0)
        fused.save_model_to_file(str(source := folder / "fused.onnx"))
        yield "fused for transformers", source
        quantization.quantize_dynamic(source, path := folder / "dynamic.onnx", **options)
        yield "fused, dynamic int8, optimised", optimised(path, "dynamic-optimised.onnx")
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=False)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path := folder / "nbits.onnx"))
    if is_bert:  # A ResNet has no MatMul for it.
        yield "MatMulNBits", path


def _every_value(model: Any, inputs: Tensors) -> Tensors:
    exposed, names = onnx.ModelProto(), [name for node in model.graph.node for name in node.output if name]
    exposed.CopyFrom(model)
    exposed.graph.ClearField("output")
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    settings = _settings("ORT_DISABLE_ALL")
    session = runtime.InferenceSession(exposed.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    return dict(zip(names, session.run(None, inputs), strict=True))


def agreement(path: Path, inputs: Tensors) -> Agreement:
    model = onnx.load(path)
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values |= inputs | _every_value(model, inputs)
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    nodes = [node for node in model.graph.node if values[node.output[0]].dtype in (np.int8, np.uint8)]
    nodes += [node for node in model.graph.node if node.op_type.endswith("Integer")]
    differing = []
    for node in nodes:
        given = [values[name] for name in node.input if name]
        ours = emu.onnx.Backend.run_node(node, given, opset_version=opset)[0]
        if not np.array_equal(ours, values[node.output[0]]):
            differing.append(f"{node.name} ({node.op_type})")
    name = model.graph.output[0].name
    ours = emu.run(emu.load(path), inputs, target="ieee")[name].ravel().astype(np.float64)
    theirs = values[name].ravel().astype(np.float64)
    cosine = ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs)
    return Agreement(len(nodes), differing, float(abs(ours - theirs).max() / abs(theirs).max()), float(cosine))


def main() -> None:
    import huggingface_hub
    import transformers

    logging.disable(logging.WARNING)  # The tools note every tensor that they pass over.
    rng = np.random.default_rng(0)
    tokens = rng.integers(1000, 30000, (2, 32))
    text = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    image = {"pixels": rng.standard_normal((1, 3, 224, 224), np.float32)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        minilm = Path(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        resnet = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
        for model, source, inputs in (
            ("MiniLM", minilm, text),
            ("ResNet-50", exported(resnet, image["pixels"], folder / "resnet.onnx"), image),
        ):
            for form, path in forms(source, inputs, folder, is_bert=model == "MiniLM"):
                print(f"{model}, {form}: {agreement(path, inputs)}", flush=True)
        dino = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")
        print(f"DINOv2-small: {agreement(exported(dino, image['pixels'], folder / 'dino.onnx'), image)}")


if __name__ == "__main__":
    main()
