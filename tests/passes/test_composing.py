"""The recipes' passes, and passes in pairs."""

import itertools

import numpy as np
import pytest
from support import same_bits

import emu
from emu.isa.target_file import find_target
from emu.kernels.evaluate import products_of
from emu.passes.lowering import PASSES

RECIPES = {"fp8": 0.05, "int8": 0.02, "fp8-block": 0.05, "int4": 0.15, "mxfp8": 0.05, "mxfp4": 0.2, "nvfp4": 0.2}


def lowered(kernel, *passes, target="b200"):
    return emu.lower(kernel, target=target, passes=passes)


def run(kernel, x, target="b200"):
    return emu.run(kernel, {"x": x}, target=target)["y"]


def operand_types(kernel, target="b200"):
    products = products_of(kernel, find_target(target))
    return [str(kernel.types[node.args[node.op.multiplied[1]]].dtype) for node, _ in products]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_however_the_product_is_written(recipe, tmp_path):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((8, 256), np.float32), rng.standard_normal((256, 128), np.float32)
    spellings = [
        lambda x: emu.matmul(x, w),
        lambda x: emu.matmul(x, w.T.copy(), transpose_b=True),
        lambda x: emu.transpose(emu.matmul(w, x, transpose_a=True, transpose_b=True)),
    ]
    kernels = [
        lowered(emu.kernel(x=("f32", ["M", 256]))(lambda x, f=f: {"y": f(x)}), f"to-{recipe}") for f in spellings
    ]
    kernels[0].save(tmp_path / "k.json")
    y = run(emu.load(tmp_path / "k.json"), x)
    assert RECIPES[recipe] / 4 < np.linalg.norm(y - x @ w) / np.linalg.norm(x @ w) < RECIPES[recipe]
    for kernel in kernels:
        same_bits(run(kernel, x), y)
        assert not run(kernel, 0 * x).any()


def quantized_model(rng, element, is_convolution):
    """Two layers between Q and DQ, and then a float one. No value is near float16's limit, though the sums are."""
    largest, size = (448 if element == "e4m3" else 127), 10 ** rng.uniform(-2, 1)
    zero_point = None if element == "e4m3" else np.array(rng.integers(-9, 9), np.int8)
    w = emu.cast(rng.uniform(0, largest, (128, 128)), element)
    last = rng.standard_normal((128, 128), np.float32) / 8

    def body(x):
        for _ in range(2):
            scale = np.float32(size / largest)
            x = emu.expand_dims(x, 2) if is_convolution else x
            x = emu.dequantize(emu.quantize(x, scale, zero_point, dtype=element), scale, zero_point)
            weights = emu.dequantize(emu.reshape(w, [128, 128, 1] if is_convolution else [128, 128]), 1 / 64 / largest)
            x = emu.squeeze(emu.conv(x, weights), 2) if is_convolution else emu.matmul(x, weights)
        return {"y": emu.matmul(x, last)}

    return emu.kernel(x=("f32", [2, 128]))(body), rng.uniform(0, size, (2, 128)).astype(np.float32)


@pytest.mark.parametrize("first", [name for name in PASSES if name != "fuse-scale-softmax"])
def test_no_pair_of_passes_overflows(first):
    rng = np.random.default_rng(len(first))
    for second, element in itertools.product(PASSES, ("int8", "e4m3")):
        kernel, x = quantized_model(rng, element, rng.random() < 0.3)
        truth, y = run(kernel, x, "ieee"), run(lowered(kernel, first, second), x)
        assert np.isfinite(y).all(), (second, element)
        assert np.linalg.norm(y - truth) < 0.4 * np.linalg.norm(truth), (second, element)


@pytest.mark.parametrize("is_convolution", [False, True])
@pytest.mark.parametrize("passes", [*itertools.permutations(["fold-qdq", "to-f16"]), ("to-bf16", "fold-qdq")], ids=str)
def test_folding_and_narrowing_in_either_order(passes, is_convolution):
    kernel, _ = quantized_model(np.random.default_rng(0), "int8", is_convolution)
    forms = operand_types(lowered(kernel, *passes))
    assert set(forms[:-1]) == {"int8"} and forms[-1] in ("f16", "bf16")


def test_a_convolution_with_zero_points_pads_with_them():
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (2, 3, 5, 5)).astype(np.uint8), rng.integers(-128, 128, (4, 3, 3, 3)).astype(np.int8)

    def body(x):
        images, filters = emu.dequantize(x, 0.5, np.uint8(100)), emu.dequantize(w, 0.25, np.int8(-3))
        return {"y": emu.conv(images, filters, pads=[1, 1, 1, 1])}

    kernel = emu.kernel(x=("uint8", x.shape))(body)
    padded = np.pad(x.astype(int) - 100, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    folded = lowered(kernel, "fold-qdq")
    assert "f32" not in operand_types(folded)
    np.testing.assert_array_equal(run(folded, x), np.einsum("ncyxij,fcij->nfyx", windows, w.astype(int) + 3) / 8)


def test_folding_takes_settings_and_is_hinted_at(cli):
    kernel, _ = quantized_model(np.random.default_rng(0), "e4m3", False)
    folded = lowered(kernel, "fold-qdq:promote_every=64", target="h100")
    assert [node.options["promote_every"] for node in folded.nodes if node.op.name == "scaled_matmul"] == [64, 64]
    kernel.save("k.json")
    for command in ("run k.json --target h100", "verify k.json --target h100 --backend reference"):
        assert "hint: 2 product(s) of dequantised operands run in floats on fma" in cli(command)
        assert "hint" not in cli(f"{command} --pass fold-qdq")
