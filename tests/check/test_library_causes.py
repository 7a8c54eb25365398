"""`explain` and `bound` on stand-ins for libraries and their faults, at seeded shapes.

A stand-in is numpy, but for the matrix unit's plain chain and the approximate instructions.
"""

import functools

import numpy as np
import pytest
from support import dtype, normal, same_bits

import emu
from emu.check.explain import search

F32, BF16 = np.float32, dtype("bf16")
CASES = {}


def case(words, is_bug=False):
    return lambda function: CASES.setdefault(function.__name__, (function, words, is_bug))


def kernel_of(function, inputs):
    return emu.kernel(**{name: (x.dtype, x.shape) for name, x in inputs.items()})(function)


def gemm(rng, form="bf16", rows=(17, 40), depth=None):
    m, n = rng.integers(*rows, 2)
    k = depth or 32 * rng.integers(6, 14) + 20
    return {"a": normal(rng, form, (m, k)), "b": normal(rng, form, (k, n))}


def chain(a, b, c=None):
    return emu.matmul(a, b, c, target="h100")


def product(a, b):
    return a @ b


def floats(rng, names):
    shape = rng.integers(2, 9), 4 * rng.integers(20, 70)
    return {name: normal(rng, "f32", shape) for name in names}


def fused(a, b, c):
    return (a.astype(np.longdouble) * b + c).astype(F32)


@case("remainder of K first")
def remainder_first(rng):
    a, b = (inputs := gemm(rng)).values()
    return product, inputs, chain(a[:, 20:], b[20:], chain(a[:, :20], b[:20]))


@case("total bf16")
def running_total(rng):
    a, b = (inputs := gemm(rng, depth=64 * rng.integers(3, 7))).values()
    parts = [chain(a[:, k : k + 64], b[k : k + 64]) for k in range(0, len(b), 64)]
    y = functools.reduce(lambda total, part: (total.astype(F32) + part).astype(BF16), parts, np.zeros((), BF16))
    return lambda a, b: emu.cast(a @ b, "bf16"), inputs, y


@case("butterfly")
def decoding(rng):
    inputs = {"a": normal(rng, "f16", (1, 32 * rng.integers(9, 20)))}
    inputs["b"] = normal(rng, "f16", (inputs["a"].size, 50))
    terms = inputs["a"].T.astype(F32) * inputs["b"].astype(F32)
    lanes = np.cumsum(terms.reshape(-1, 32, 50), 0)[-1]
    while half := len(lanes) // 2:
        lanes = lanes[:half] + lanes[half:]
    return product, inputs, lanes


@case("rotated start of K, at 128")
def rotated(rng):
    a, b = (inputs := gemm(rng)).values()
    return product, inputs, chain(np.roll(a, -128, 1), np.roll(b, -128, 0))


@case("stream-K: tiles of 64 x 32")
def stream_k(rng):
    a, b = (inputs := gemm(rng, rows=(70, 130), depth=640)).values()
    y, share, done = np.zeros((len(a), b.shape[1]), F32), 13, 0
    for row in range(0, len(a), 64):
        for column in range(0, b.shape[1], 32):
            cuts = [0, *(32 * step for step in range(1, 20) if (done + step) % share == 0), 640]
            for first, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
                y[row : row + 64, column : column + 32] += chain(
                    a[row : row + 64, first:stop], b[first:stop, column : column + 32]
                )
            done += 20
    return product, inputs, y


@case("skipped tile of K: k = 64 to 95", True)
def skipped(rng):
    a, b = (inputs := gemm(rng)).values()
    return product, inputs, chain(a[:, 96:], b[96:], chain(a[:, :64], b[:64]))


@case("stale tile of K: for k = 128 to 191, b still held the tile from 0", True)
def stale(rng):
    a, b = (inputs := gemm(rng)).values()
    return lambda a, b: emu.cast(a @ b, "bf16"), inputs, chain(a, np.vstack([b[:128], b[:64], b[192:]])).astype(BF16)


@case("swapped rows: 3 holds 11, 11 holds 3", True)
def swapped_rows(rng):
    y = chain(*(inputs := gemm(rng)).values())
    y[[3, 11]] = y[[11, 3]]
    return product, inputs, y


@case("swapped tiles of 16 x 16", True)
def swapped_tiles(rng):
    y = chain(*(inputs := gemm(rng, rows=(48, 49))).values())
    y[:16, 16:32], y[16:32, :16] = y[16:32, :16].copy(), y[:16, 16:32].copy()
    return product, inputs, y


@case("quantised on the fly to e4m3, by the tensor's", True)
def quantised(rng):
    a, b = (inputs := gemm(rng, "f16")).values()
    step = abs(a).max().astype(F32) / F32(448)
    return product, inputs, chain(((a / step).astype(dtype("e4m3")).astype(F32) * step).astype(np.float16), b)


@case("scale_out ignored", True)
def ignored_scale(rng):
    a, b = (inputs := gemm(rng, "e4m3")).values()
    inputs["s"] = np.array(0.5, F32)
    y = chain(a, b).astype(dtype("e4m3"))
    return lambda a, b, s: emu.scaled_matmul(a, b, 1.0, 1.0, scale_out=s, out_dtype="e4m3"), inputs, y


@case("not clamped", True)
def unclamped_scale(rng):
    x = normal(rng, "f32", (rng.integers(2, 9), 32))
    x[1, 3] = 5000
    scales = (abs(x).reshape(len(x), 2, 16).max(2) / F32(6)).astype(dtype("e4m3"))
    return lambda x: emu.quantize_nvfp4(x)[1], {"x": x}, scales


@case("every product fused")
def contraction(rng):
    a, b, c = (inputs := floats(rng, "abc")).values()
    return lambda a, b, c: c - (a * b + c) * a, inputs, fused(-fused(a, b, c), a, c)


@case("approximate division")
def division(rng):
    a, b = (inputs := floats(rng, "ab")).values()
    return lambda a, b: a / b, inputs, a * emu.nvidia_approx(b, "rcp")


@case("approximate exp")
def exp(rng):
    x = (inputs := floats(rng, "x"))["x"]
    return lambda x: emu.exp(x), inputs, emu.nvidia_approx(x * F32(np.log2(np.e)), "ex2")


@case("approximate rsqrt")
def rsqrt(rng):
    x = abs(floats(rng, "x")["x"])
    return lambda x: emu.rsqrt(x), {"x": x}, emu.nvidia_approx(x, "rsqrt")


@case("one-pass variance")
def variance(rng):
    x = floats(rng, "x")["x"] + F32(50)
    mean, squares = (np.cumsum(terms, 1)[:, -1:] / F32(x.shape[1]) for terms in (x, x * x))
    factor = (1 / np.sqrt((squares - mean * mean + F32(1e-5)).astype(float))).astype(F32)
    return lambda x: emu.layer_norm(x), {"x": x}, (x - mean) * factor


@case("order=torch")
def torchs_sum(rng):
    x = normal(rng, "f32", (rng.integers(16, 40), 128 * rng.integers(2, 9)))
    threads = np.cumsum(np.cumsum(x.reshape(len(x), -1, 32, 4), 1)[:, -1], 2)[..., -1]
    while half := threads.shape[1] // 2:
        threads = threads[:, :half] + threads[:, half:]
    return lambda x: emu.sum(x, -1), {"x": x}, threads[:, 0]


def heads(rng):
    length = rng.integers(130, 200)
    return {name: normal(rng, "f16", (length, 16)) for name in "qkv"}


@case("one key more", True)
def causal_mask(rng):
    q, k, v = (inputs := heads(rng)).values()
    y = emu.attention(q, k, v, np.tri(len(q), k=1, dtype=bool), target="h100")
    return lambda q, k, v: emu.attention(q, k, v, causal=True), inputs, y


@case("less_equal for less", True)
def length_mask(rng):
    x = floats(rng, "x")["x"]
    places = np.arange(x.shape[1])
    return lambda x: emu.where(emu.less(places, 50), x, 0), {"x": x}, np.where(places <= 50, x, 0)


@case("style=flash3")
def flash(rng):
    inputs = heads(rng)  # tests/kernels holds the style to a CUDA kernel.
    return (
        lambda q, k, v: emu.attention(q, k, v),
        inputs,
        emu.attention(*inputs.values(), style="flash3", target="h100"),
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in (1, 2))])
@pytest.mark.parametrize("name", CASES)
def test_a_cause_is_named(name, seed):
    device, words, is_bug = CASES[name]
    function, inputs, y = device(np.random.default_rng(seed))
    found = emu.explain(kernel_of(function, inputs), inputs, y, target="h100")
    named = [cause for cause in found.causes if words in str(cause)]
    assert named and named[0].is_bug == is_bug and ("[a bug]" if is_bug else "[legal]") in str(found), found
    same_bits(emu.run(named[0].kernel, inputs, target=named[0].target)["y"], y, any_nan=True)


def test_other_inputs_tell_an_ignored_scale_from_fnuz(cli):
    function, inputs, y = CASES["ignored_scale"][0](np.random.default_rng(0))
    kernel = kernel_of(function, inputs)
    found = emu.explain(kernel, inputs, y, target="h100")
    assert "ignored" in str(found.causes[0]) and any("FNUZ" in str(cause) for cause in found.causes)
    kernel.save("k.json")
    emu.save_tensors("in.safetensors", inputs)
    emu.save_tensors("y.safetensors", {"y": y})
    assert "emu-explained.inputs" in cli(
        "explain k.json --inputs in.safetensors --outputs y.safetensors --target h100", 1
    )
    others = emu.load_tensors("emu-explained.inputs.safetensors")
    again = emu.explain(kernel, others, emu.cast(chain(others["a"], others["b"]), "e4m3", saturate=True), target="h100")
    assert "ignored" in str(again.causes[0]) and not any("FNUZ" in str(cause) for cause in again.causes)


def test_a_spent_budget_says_what_was_not_tried(monkeypatch):
    monkeypatch.setattr(search, "_LEAST_WORK", 1)
    monkeypatch.setattr(search, "_MOST_RUNS", 1)
    function, inputs, y = CASES["rotated"][0](np.random.default_rng(0))
    found = emu.explain(kernel_of(function, inputs), inputs, y, target="h100")
    assert found.verdict == "within_bound" and all(
        kind in str(found) for kind in ("did not try", "rotation", "split k")
    )


@pytest.mark.parametrize("name", ["contraction", "division", "exp", "rsqrt"])
def test_the_bound_admits_fast_math_and_little_more(name):
    function, inputs, y = CASES[name][0](np.random.default_rng(0))
    verify = functools.partial(emu.verify, kernel_of(function, inputs), inputs, target="h100", standard="bound")
    assert verify(y).passed and not verify(y * F32(1 + 2**-20)).passed


def test_a_chip_without_the_approximation_is_held_to_the_division():
    function, inputs, y = CASES["division"][0](np.random.default_rng(0))
    assert not emu.verify(kernel_of(function, inputs), inputs, y, target="ieee", standard="bound").passed


def test_an_op_that_needs_exact_operands_is_still_bounded():
    inputs = floats(np.random.default_rng(0), "ab")
    kernel = kernel_of(lambda a, b: emu.argmax(a * b + a), inputs)
    assert emu.verify(kernel, inputs, backend="emu", target="h100", standard="bound").passed


def test_the_bound_holds_a_narrow_total():
    inputs = gemm(np.random.default_rng(0))
    kernel = kernel_of(lambda a, b: emu.matmul(a, b, split_k={"count": 8, "total": "bf16"}), inputs)
    assert emu.verify(kernel, inputs, backend="emu", target="h100", standard="bound").passed
