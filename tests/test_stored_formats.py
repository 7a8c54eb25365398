"""What earlier releases stored still opens. The samples are never edited: a new version gets new ones."""

import numpy as np
import pytest
from support import ROOT, bits, same_bits, tensor

import emu

SAMPLES = ROOT / "tests/samples"


@pytest.mark.parametrize("name", ["kernel-v1.toml", "kernel-v1.json"])
@pytest.mark.parametrize(("target", "expected"), [("h100", 0x33000000), (SAMPLES / "target-v1.toml", 0)])
def test_kernels_and_targets(name, target, expected):
    outputs = emu.run(emu.load(SAMPLES / name), {"a": tensor([[1, 2**-12]], "f16")}, target=target)
    assert (bits(outputs["y"]).tolist(), outputs["shifted"].tolist()) == ([expected], [1.5, 2.5, 3.5])


@pytest.mark.parametrize("name", ["tensors-v1.safetensors", "tensors-v1.npz"])
def test_tensors(name):
    loaded = emu.load_tensors(SAMPLES / name)
    for dtype in ("f32", "bf16", "e4m3", "e2m1", "uint4"):
        same_bits(loaded[dtype], tensor([1, 2, 3], dtype))


def test_a_golden_with_the_first_releases_nan_for_mi300x():
    inputs = {"a": tensor([[np.inf, 1]], "f16"), "b": tensor([[0, 1], [1, 1]], "f16")}
    kernel = emu.kernel(a=("f16", [1, 2]), b=("f16", [2, 2]))(lambda a, b: a @ b)
    golden = np.array([[0x7FFFFFFF, 0x7F800000]], np.uint32).view(np.float32)
    assert bits(emu.run(kernel, inputs, target="mi300x")["y"]).tolist() == [[0xFFC00000, 0x7F800000]]
    assert emu.verify(kernel, inputs, golden, target="mi300x").passed


def test_a_probe(cli):
    found = cli(f"probe --results {SAMPLES / 'probe-v1'} --json")["parameters"]
    assert (found["block_length"], found["alignment_bits"]) == (16, 13)


def test_a_recording_of_launches(cli):
    assert "1 of 1 launches give every bit" in cli(f"replay {SAMPLES / 'recording-v1'}")
