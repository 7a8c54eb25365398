"""The real oneDNN on this CPU, against the model."""

import os
import shlex

import numpy as np
import pytest
from support import ROOT, normal, python, special_codes, sprinkle

import emu
from emu.backends.onednn.backend import OneDnnBackend
from emu.errors import BackendError
from emu.host.cpu import cpu_features
from emu.kernels.graph import kernel_of_op
from emu.kernels.types import type_of

if reason := OneDnnBackend().why_unavailable():
    pytest.skip(reason, allow_module_level=True)

needs_avx2 = pytest.mark.skipif("avx2" not in cpu_features(), reason="needs hardware: a CPU with AVX2")
needs_avx512 = pytest.mark.skipif("avx512bw" not in cpu_features(), reason="needs hardware: a CPU with AVX-512")


def verdict(op, inputs, target="ieee", **options):
    kernel = kernel_of_op(op, {name: type_of(x) for name, x in inputs.items()}, options)
    return emu.verify(kernel, inputs, target=target, backend="onednn")


def check_promised(found):
    assert found.passed, found
    assert found.context["approximate_because"] is None, found
    return found.context["ran_on"]["ops"]["y"]["implementation"]


def weights(name, weight_name, rows, depth, group=None):
    rng = np.random.default_rng(depth)
    shape = (depth // group, 100) if group else (100,)
    scale, zero_point = rng.uniform(-0.1, 0.1, shape).astype(np.float32), normal(rng, "int8", shape)
    x, w = normal(rng, name, (rows, depth)), normal(rng, weight_name, (depth, 100))
    return {"x": x, "w": w, "scale": scale, "zero_point": zero_point, "bias": normal(rng, "f32", 100)}


def bytes_of(a_shape, b_shape):
    rng = np.random.default_rng(0)
    return {"a": normal(rng, "uint8", a_shape), "b": normal(rng, "int8", b_shape)}


@pytest.mark.parametrize(
    "shapes", [((64, 256), (256, 96)), ((3, 5001), (5001,)), ((2, 3, 7), (2, 7, 5)), ((2, 3, 7), (7, 5))]
)
def test_u8_times_s8(shapes):
    check_promised(verdict("matmul", bytes_of(*shapes), "x86-vnni"))


@pytest.mark.parametrize(("depth", "group"), [(96, None), (4096, None), (96, 32), (4096, 128)])
@pytest.mark.parametrize("weight_name", ["int8", "int4", "uint4"])
@pytest.mark.parametrize("name", ["f32", pytest.param("bf16", marks=needs_avx512)])  # It has no bf16 below that.
def test_compressed_weights_in_the_reference_implementation(name, weight_name, depth, group):
    settings = {"group": group, "activation": "relu", "out_dtype": "f32", "instruction": "mul_add"}
    assert (
        check_promised(verdict("dequant_matmul", weights(name, weight_name, 7, depth, group), **settings)) == "ref:any"
    )


@needs_avx512
@pytest.mark.parametrize("weight_name", ["int8", "uint8", "int4", "uint4"])
def test_the_avx512_implementation_scales_after_the_sum(weight_name):
    inputs = weights("f32", weight_name, 100, 96)
    del inputs["zero_point"]
    chosen = check_promised(verdict("dequant_matmul", inputs, activation="relu", scale_at="output"))
    assert chosen == "brg_matmul:avx512_core"


def on_avx2():
    """This runs in a process of its own, since oneDNN reads the cap once."""
    inputs = bytes_of((64, 256), (256, 96))
    assert check_promised(verdict("matmul", inputs, "x86-avx2")) == "gemm:jit"
    assert (emu.matmul(**inputs, target="x86-avx2") != emu.matmul(**inputs, target="ieee")).mean() > 0.9
    rng = np.random.default_rng(0)
    for rows, depth in [(1, 96), (33, 1024), (2, 2048), (200, 3072)]:
        settings = {"promote_every": 1024}
        for group, name in [(None, "int8"), (32, "int4")]:
            inputs = weights("f32", name, rows, depth, group)
            found = verdict(
                "dequant_matmul",
                inputs,
                group=group,
                activation="relu",
                scale_at="weights" if group else "output",
                **settings,
            )
            assert check_promised(found) == "brg_matmul:avx2"
        a = sprinkle(rng, inputs["x"], special_codes("f32"), 0.5 / depth)
        assert (
            check_promised(verdict("matmul", {"a": a, "b": normal(rng, "f32", (depth, 17))}, **settings))
            == "brg_matmul:avx2"
        )
    example = shlex.quote(str(ROOT / "examples/weights_decompression.toml"))
    emu.cli.main(shlex.split(f"verify {example} --dim M=7 --target x86-avx2 --backend onednn --json"))


@needs_avx2
@pytest.mark.parametrize(("threads", "runtime"), [(1, ""), (16, os.path.dirname(OneDnnBackend().path))])
def test_with_the_instruction_set_capped_at_avx2(threads, runtime):
    """With its own C++ runtime on the path, conda's build runs in the same process, and otherwise in a worker."""
    program = "import test_onednn\ntry: test_onednn.on_avx2()\nexcept SystemExit as end: print(end.code)"
    variables = {"ONEDNN_MAX_CPU_ISA": "AVX2", "OMP_NUM_THREADS": threads, "LD_LIBRARY_PATH": runtime}
    printed = python(program, cwd=ROOT / "tests/backends", **variables)
    assert "unimplemented" in printed
    assert "ref:any: unsupported datatype" in printed
    assert printed.splitlines()[-1] == "3"


def test_a_run_time_dimension_and_transposed_weights():
    inputs = {name: x.T for name, x in weights("f32", "uint8", 96, 96, 32).items()}
    declared = {name: (x.dtype, ["M", 96] if name == "x" else x.shape) for name, x in inputs.items()}
    settings = {"group": 32, "transpose_b": True, "instruction": "mul_add"}
    kernel = emu.kernel(**declared)(lambda **given: emu.dequant_matmul(**given, **settings))
    for rows in (1, 50):
        check_promised(emu.verify(kernel, inputs | {"x": inputs["x"][:rows]}, target="ieee", backend="onednn"))


def test_without_a_known_implementation_it_promises_nothing_and_says_what_would_do():
    found = verdict("dequant_matmul", weights("f32", "int8", 7, 96), split_k=2)
    assert found.tensors[0].differing > 0
    assert "ref:any gives those of instruction='mul_add', scale_at='weights'" in str(found)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "sigmoid", "tanh"])
def test_its_own_activations_are_close_and_not_promised(activation):
    inputs = weights("f32", "int4", 7, 96)
    kernel = kernel_of_op(
        "dequant_matmul",
        {name: type_of(x) for name, x in inputs.items()},
        {"activation": activation, "instruction": "mul_add"},
    )
    found = emu.verify(kernel, inputs, target="ieee", backend="onednn", standard="allclose:atol=1e-5")
    assert found.passed
    assert f"its own {activation}" in str(found)


def test_refusals():
    x = np.ones((2, 2), np.float32)
    with pytest.raises(BackendError, match="h100 is not this CPU"):
        verdict("matmul", {"a": x, "b": x}, "h100")
    with pytest.raises(BackendError, match="cannot start a sum from c"):
        verdict("matmul", {"a": x, "b": x, "c": x})
    with pytest.raises(BackendError, match="runs matmul and dequant_matmul only"):
        verdict("exp", {"x": x})
    assert "finds no gpu engine" in OneDnnBackend(engine="gpu").why_unavailable()


@needs_avx2
@pytest.mark.parametrize(("implementation", "expected"), [("ref:any", None), ("brg_matmul:avx2", ("fma", 1024, None))])
def test_settings_are_found_by_measuring(implementation, expected):
    program = f"""
import numpy as np
from emu.backends.onednn import backend, calls, measuring
from emu.dtypes.formats import F32
operands = dict(a=np.ones((8, 2048), "f"), b=np.ones((2048, 24), "f"))
call = calls.matmul_call(operands, dict(transpose_a=False, transpose_b=False), F32, False)
found = measuring.measured_arithmetic(backend.OneDnnBackend().library, {implementation!r}, call, "ieee", "fma")
assert found == {expected!r}, found
"""
    python(program, ONEDNN_MAX_CPU_ISA="AVX2")


@pytest.mark.skipif("avx512bf16" not in cpu_features(), reason="needs hardware: a CPU with AVX-512 BF16")
@pytest.mark.parametrize("depth", [64, 1000, 4096])
def test_a_promise_about_bf16_is_kept(depth):
    rng = np.random.default_rng(depth)
    found = verdict(
        "matmul", {"a": normal(rng, "bf16", (48, depth)), "b": normal(rng, "bf16", (depth, 80))}, "x86-bf16"
    )
    assert found.passed or found.context["approximate_because"], found
