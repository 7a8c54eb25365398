"""`wmma`: its products against recordings and `emu.matmul`, and what it says about results that rest on a layout."""

import numpy as np
import pytest
from cuda_files import load_cuda, needs_nvrtc
from support import edgy, from_bits, normal, recorded_arrays, recordings, same_bits

import emu

pytestmark = needs_nvrtc

HEADER = "#include <mma.h>\n#include <cuda_bf16.h>\nusing namespace nvcuda::wmma;\n"
CPP_TYPES = {
    "f16": "half",
    "bf16": "__nv_bfloat16",
    "tf32": "float",
    "f32": "float",
    "f64": "double",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int32": "int",
}


def product_kernel(folder, target, shape, kind, into, orders=("row", "col", "row"), saturates=False):
    """d = a @ b + c for one matrix of each to a block. `orders` are those of a, b and c in memory."""
    (m, n, k), (a, b, c) = shape, orders
    element, accumulator = "precision::tf32" if kind == "tf32" else CPP_TYPES[kind], CPP_TYPES[into]
    text = f"""{HEADER} extern "C" __global__ void k({CPP_TYPES[kind]}* a, {CPP_TYPES[kind]}* b, {accumulator}* c) {{
        fragment<matrix_a, {m}, {n}, {k}, {element}, {a}_major> A;
        fragment<matrix_b, {m}, {n}, {k}, {element}, {b}_major> B;
        fragment<accumulator, {m}, {n}, {k}, {accumulator}> C;
        c += blockIdx.x * {m * n};
        load_matrix_sync(A, a + blockIdx.x * {m * k}, {k if a == "row" else m});
        load_matrix_sync(B, b + blockIdx.x * {k * n}, {n if b == "row" else k});
        load_matrix_sync(C, c, {n if c == "row" else m}, mem_{c}_major);
        mma_sync(C, A, B, C{", true" if saturates else ""});
        store_matrix_sync(c, C, {n if c == "row" else m}, mem_{c}_major);
    }}"""
    kernel = load_cuda(folder, text, target)["k"]

    def run(*matrices):
        stored = [(x if order == "row" else x.mT).copy() for x, order in zip(matrices, orders, strict=True)]
        report = kernel((len(stored[0]),), (32,), stored)
        return stored[2] if c == "row" else stored[2].mT, report

    return run


def through_wmma(entry):
    """NVRTC no longer compiles for the V100."""
    return entry is None or (entry.get("recorded_with", "").startswith("wmma") and entry["target"] != "v100")


@pytest.mark.long
@pytest.mark.parametrize("entry", [case for case in recordings("dot") if through_wmma(case.values[0])])
def test_dot_products_that_were_recorded_through_wmma(tmp_path, entry):
    arrays, kind, into = recorded_arrays(entry), entry["a_dtype"], entry["acc_dtype"]
    depth, count = 8 if kind == "tf32" else 16, entry["n"] // 16
    a, b = (np.pad(arrays[x][: count * 16], ((0, 0), (0, depth - entry["K"]))).reshape(count, 16, depth) for x in "ab")
    c = np.zeros((count, 16, 16), arrays["c"].dtype)
    c[:, range(16), range(16)] = arrays["c"][: count * 16].reshape(count, 16)
    run = product_kernel(tmp_path, entry["target"], (16, 16, depth), kind, into)
    d, _ = run(from_bits(a, kind), from_bits(b, kind).mT, from_bits(c, into))
    same_bits(d.diagonal(axis1=1, axis2=2).ravel(), from_bits(arrays["d"][: count * 16], into))


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    "target, shape, kind, into, orders, instruction, doubt",
    [
        ("h100", (16, 16, 16), "f16", "f32", "row col row", "mma", None),
        ("h100", (8, 32, 16), "bf16", "f32", "col row col", "mma", "no recording shows"),
        long("h100", (16, 16, 16), "bf16", "f32", "col row col", "mma", None),
        long("h100", (16, 16, 16), "f16", "f16", "row row col", "mma", None),
        long("h100", (32, 8, 16), "f16", "f16", "col col row", "mma", "no recording shows"),
        long("h100", (8, 32, 16), "f16", "f16", "row col row", "mma", "no recording shows"),
        long("h100", (32, 8, 16), "bf16", "f32", "row row row", "mma", "no recording shows"),
        long("h100", (16, 16, 8), "tf32", "f32", "col row row", "mma.m16n8k4", "several blocks"),
        long("a100", (16, 16, 16), "f16", "f32", "row col row", "mma", "several blocks"),
        long("a100", (16, 16, 16), "int8", "int32", "row col row", "mma", None),
        long("t4", (32, 8, 16), "uint8", "int32", "col row col", "mma", None),
        long("h100", (8, 32, 16), "int8", "int32", "col row row", "mma.satfinite", None),
    ],
)
def test_a_product_is_that_of_the_unit(tmp_path, target, shape, kind, into, orders, instruction, doubt):
    rng, (m, n, k) = np.random.default_rng(0), shape
    a, b, c = (
        np.concatenate([draw(rng, name, (8, *lengths)) for draw in (normal, normal if "int" in kind else edgy)])
        for name, lengths in ((kind, (m, k)), (kind, (k, n)), (into, (m, n)))
    )
    if into == "int32":
        c[0] = 2**31 - 1
    run = product_kernel(tmp_path, target, shape, kind, into, orders.split(), instruction == "mma.satfinite")
    d, report = run(a, b, c)
    precision = {"input_precision": "tf32"} if kind == "tf32" else {}
    same_bits(d, emu.matmul(a, b, c, target=target, instruction=instruction, accumulate=into, **precision))
    assert report.is_exact if doubt is None else doubt in "".join(report.not_modelled), report


@pytest.mark.long
def test_f64(tmp_path):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-999, 999, (1, *lengths)).astype(np.float64) for lengths in ((8, 4), (4, 8), (8, 8)))
    d, report = product_kernel(tmp_path, "a100", (8, 8, 4), "f64", "f64", ("col", "row", "col"))(a, b, c)
    same_bits(d, a @ b + c)
    assert not report.is_exact


EPILOGUE = (
    HEADER
    + """#define EACH(f) _Pragma("unroll") for (int i = 0; i < f.num_elements; i++)
extern "C" __global__ void k(half* a, SUM* c, int n) {
    __shared__ __align__(32) half staged[16][24];
    for (int i = threadIdx.x; i < 256; i += 32) staged[i / 16][i % 16] = a[i];
    __syncwarp();
    fragment<matrix_a, 16, 16, 16, half, row_major> A;
    fragment<matrix_b, 16, 16, 16, half, row_major> B;
    fragment<accumulator, 16, 16, 16, SUM> C, D;
    load_matrix_sync(A, staged[0], 24);
    load_matrix_sync(B, a, 16);
    load_matrix_sync(D, c, 16, mem_row_major);
    fill_fragment(C, 0);
    BEFORE;
    for (int turn = 0; turn < n; turn++) mma_sync(C, A, B, C);
    AFTER;
    store_matrix_sync(c, C, 16, mem_row_major);
}"""
)
A, C = np.random.default_rng(0).integers(-3, 4, (2, 16, 16))


def run_epilogue(folder, after="", before="", into="f32"):
    text = EPILOGUE.replace("BEFORE", before).replace("AFTER", after)
    c = C.astype({"f32": np.float32, "f16": np.float16}[into])
    kernel = load_cuda(folder, text, options=(f"-DSUM={CPP_TYPES[into]}",))["k"]
    return c, kernel((1,), (32,), (A.astype(np.float16), c, 2))


@pytest.mark.parametrize(
    "before, after, into, wanted",
    [
        ("", "EACH(C) C.x[i] = fmaxf(fmaf(C.x[i], n, D.x[i]), 0)", "f32", np.maximum(4 * A @ A + C, 0)),
        long("", "EACH(C) C.x[i] = C.x[i] > D.x[i] ? C.x[i] : n", "f32", np.where(2 * A @ A > C, 2 * A @ A, 2)),
        long("", "EACH(C) C.x[i] = __hfma(C.x[i], half(n), D.x[i])", "f16", 4 * A @ A + C),
        long("EACH(A) A.x[i] = __hmul(A.x[i], half(n))", "", "f32", 4 * A @ A),
        long("fill_fragment(B, half(n)); C = D", "", "f32", 4 * A.sum(1, keepdims=True) + C),
    ],
)
def test_a_fragment_whose_elements_are_treated_alike_is_exact(tmp_path, before, after, into, wanted):
    c, report = run_epilogue(tmp_path, after, before, into)
    np.testing.assert_array_equal(c, wanted)
    assert report.is_exact, report


@pytest.mark.parametrize(
    "before, after, into, words",
    [
        ("", "C.x[3] *= 2", "f32", "not all treated alike"),
        ("", "c[threadIdx.x] = C.x[0]", "f32", "use of one element"),
        long("", "EACH(C) C.x[i] += threadIdx.x", "f32", "not all treated alike"),
        long("", "EACH(C) C.x[i] += i + 1", "f32", "not all treated alike"),
        long("", "if (threadIdx.x < n) EACH(C) C.x[i] *= 3", "f32", "not all treated alike"),
        long("", "EACH(C) C.x[i] += D.x[i ^ 1]", "f32", "not all treated alike"),
        long("", "EACH(C) C.x[i] += D.x[0]", "f32", "not all treated alike"),
        long("", "C.x[5] = D.x[5]", "f32", "not all treated alike"),
        long("", "EACH(C) C.x[i] = D.x[i ^ 1]", "f16", "not all treated alike"),
        long("", "EACH(C) C.x[i] = i % 2", "f16", "not all treated alike"),
        long("", "EACH(C) ((half2*)C.x)[i / 2] *= half2(1, n)", "f16", "not all treated alike"),
        long("", "EACH(C) C.x[i] = A.x[i]", "f32", "not all treated alike"),
        long("EACH(B) B.x[i] = A.x[i]", "", "f32", "not all treated alike"),
        long("fill_fragment(C, threadIdx.x)", "", "f32", "not all treated alike"),
        long("", "EACH(C) C.x[i] = __shfl_xor_sync(~0u, C.x[i], 1)", "f32", "use of one element"),
        long("", "if (C.x[0] > 0) a[threadIdx.x] = 0", "f32", "use of one element"),
        long("load_matrix_sync(A, staged[0] + threadIdx.x / 16 * 8, 24)", "", "f32", "lanes differ"),
    ],
)
def test_what_may_depend_on_the_layout_is_listed_with_its_line(tmp_path, before, after, into, words):
    _, report = run_epilogue(tmp_path, after, before, into)
    assert any(words in note and "k.cu:" in note for note in report.not_modelled), report


@pytest.mark.parametrize(
    "before, message",
    [
        ("load_matrix_sync(B, a + 8, 16)", "k.cu:16 .*out of bounds"),
        long("load_matrix_sync(B, a, 12)", "k.cu:16 .*misaligned"),
        long("if (threadIdx.x == 5) return", "needs all 32 lanes"),
    ],
)
def test_faults(tmp_path, before, message):
    with pytest.raises(emu.EmuError, match=message):
        run_epilogue(tmp_path, before=before)
