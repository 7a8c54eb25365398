"""emu.device and emu.torch beside an H100's cuBLAS and PyTorch. docs/pytorch.md and docs/device.md give the counts."""

import functools
from collections import Counter

import numpy as np
import pytest
from support import ROOT

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from torch.nn import functional

import emu
from scripts.nvidia import seeded
from scripts.nvidia.archives import read_archive
from scripts.nvidia.libraries import operators, products, transformer
from scripts.nvidia.libraries.results import codes_of, normal


def recorded(group):
    """Each call, and the codes that were kept of its result."""
    index, arrays = read_archive(ROOT / f"tests/recordings/h100/libraries/{group}.npz")
    return [(call, arrays[call["array"]]) for call in index["calls"]]


@functools.cache
def first_rows(seed, rows, k, dtype, kind):
    return products.operand(seed, rows, k, dtype, kind)


def corner_operands(call):
    """Those of the part that was kept. Our sums do not depend on the other rows."""
    a = first_rows("a", min(call["m"], 4), call["k"], call["dtype"], call["inputs"])
    b = first_rows("b", min(call["n"], 32), call["k"], call["dtype"], call["inputs"])
    return [a, b, normal("bias", [len(b)], call["dtype"])] if call["call"] == "linear with bias" else [a, b]


def is_one_chain(call):
    """Whether cuBLAS ran one of its Hopper kernels, and did not split K."""
    return [kernel["name"].startswith("nvjet") for kernel in call["kernels"]] == [True]


def test_a_product_has_cublass_bits_where_it_ran_one_chain_and_is_never_called_exact():
    outcomes = Counter()
    calls = [(call, codes) for call, codes in recorded("products") if call["call"].startswith("linear")]
    with emu.device("h100") as report:
        results = [functional.linear(*(x.cuda() for x in corner_operands(call))).cpu() for call, _ in calls]
    assert not report.is_exact and not report.native_arithmetic
    for (call, codes), y in zip(calls, results, strict=True):
        with emu.torch.emulate("h100"):
            assert torch.equal(functional.linear(*corner_operands(call)), y)
        outcomes[is_one_chain(call), call["inputs"], np.array_equal(codes_of(y), codes)] += 1
    assert outcomes == {
        (True, "normal", True): 33,
        (True, "cancelling", True): 16,
        (False, "normal", True): 43,
        (False, "normal", False): 16,
        (False, "cancelling", False): 30,
        (False, "ones", False): 1,
    }


def codes_apart(ours, theirs):
    """The greatest distance in ULPs, between bfloat16 codes."""
    ours, theirs = (np.where(x >> 15, -(x & 0x7FFF).astype(int), x) for x in (ours, theirs))
    return abs(ours - theirs).max()


@pytest.mark.parametrize("count", transformer.TOKEN_COUNTS)
def test_each_layer_of_a_decoder_from_the_devices_own_inputs(count):
    layers = {call["call"]: (call, codes) for call, codes in recorded("transformer") if call["tokens"] == count}
    weights, products_seen = transformer.weights(count), []
    assert seeded.digest(*map(codes_of, weights.values())) == layers["head"][0]["input_hash"]

    def step(name, function, *arguments):
        before = report.emulated.total()
        ours, (_, theirs) = codes_of(function(*arguments)), layers.pop(name)
        is_product = report.emulated.total() > before
        is_native = bool(report.native_arithmetic)
        report.native_arithmetic.clear()
        products_seen.extend([name] * is_product)
        assert codes_apart(ours, theirs) <= is_native, name
        return torch.from_numpy(theirs.copy()).view(torch.bfloat16).cuda()

    with emu.device("h100") as report:
        transformer.forward({name: x.cuda() for name, x in weights.items()}, step)
    assert not layers and len(products_seen) == 13


ORDERED = ("softmax", "layer_norm", "rms_norm", "sum", "mean", "sum of all")


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_an_operator_has_every_bit_or_is_listed(dtype):
    calls = [(call, codes) for call, codes in recorded("operators") if "rows" in call and call["dtype"] == dtype]
    inputs_of, ordered = functools.lru_cache(1)(operators.row_inputs), Counter()
    with emu.device("h100") as report:
        for call, codes in calls:
            inputs = inputs_of(call["rows"], call["width"], dtype)
            report.native_arithmetic.clear()
            ours = codes_of(operators.ROW_OPERATORS[call["call"]](*(x.cuda() for x in inputs)))
            if not report.native_arithmetic:
                assert seeded.digest(ours) == call["result_hash"], call
                ordered[call["call"]] += 1
            elif dtype == "bf16" and call["rows"] == 33:
                assert codes_apart(ours[tuple(slice(*piece) for piece in call["kept"])], codes) <= 1, call
    assert ordered == dict(zip(ORDERED, (26, 21, 21, 24, 24, 19), strict=True)) and not report.is_exact


def test_rsqrt_has_every_bit_and_the_other_activations_are_listed():
    with emu.device("h100") as report:
        for call, codes in recorded("operators"):
            if activation := operators.ACTIVATIONS.get(call["call"]):
                report.native_arithmetic.clear()
                y = activation(operators.activation_inputs(call["dtype"])[0].cuda()).cpu()
                assert bool(report.native_arithmetic) == (call["call"] != "rsqrt")
                is_nan = y.isnan().numpy()
                assert report.native_arithmetic or np.array_equal(codes_of(y)[~is_nan], codes[~is_nan])


def test_pytorchs_flash_attention_where_it_did_not_split_the_keys():
    calls = [call for call, _ in recorded("operators") if call.get("backend") == "flash" and len(call["kernels"]) == 1]
    for call in calls:
        inputs = operators.attention_inputs(*(call[key] for key in ("dtype", "heads", "queries", "keys", "width")))
        y = emu.attention(*inputs, causal=call["causal"], style="flash2-torch", target="h100")
        assert seeded.digest(codes_of(y)) == call["result_hash"], call
    assert len(calls) == 4


def settings_for(heuristic, dtype):
    """The table of docs/libraries.md."""
    split = {"count": heuristic["splits"], "partials": dtype if heuristic["reduction_scheme"] == 4 else None}
    lanes = {73: 16, 101: 16, 75: 32, 83: 32, 93: 32}.get(heuristic["custom_option"])
    return {
        66: {"split_k": split | {"tile": 64}},
        24: {"split_k": split | {"tile": 8}, "instruction": "mma.m16n8k8", "remainder_first": 32},
        20: {"split_k": split | {"tile": 32}},
        13: lanes
        and {"split_k": {"count": lanes, "assign": "interleaved", "reduce": "butterfly"}, "instruction": "fma"},
    }.get(heuristic["algorithm"])


def test_cublaslts_heuristic_gives_the_settings():
    matched, others = Counter(), 0
    for call, codes in recorded("products"):
        if "heuristic" in call and call["inputs"] == "cancelling":
            if not (settings := settings_for(call["heuristic"], call["dtype"])):
                others += 1
                continue
            a, b = corner_operands(call)
            y = emu.matmul(a, b, transpose_b=True, target="h100", **settings)
            assert np.array_equal(codes_of(y.to(a.dtype)), codes), call
            matched[call["heuristic"]["algorithm"]] += 1
    assert (matched, others) == ({66: 286, 24: 24, 20: 4, 13: 8}, 20)


def test_the_products_that_cublas_dropped():
    [codes] = [codes for call, codes in recorded("products") if call["inputs"] == "ones" and call["call"] == "linear"]
    inputs = {"a": np.ones((1, 11528), np.float16), "b": np.ones((11528, 8), np.float16)}
    kernel = emu.kernel(**{name: (x.dtype, x.shape) for name, x in inputs.items()})(lambda a, b: emu.cast(a @ b, "f16"))
    found = emu.explain(kernel, inputs, codes.view(np.float16), target="h100")
    assert found.causes[0].settings == {"kept": 11520, "dropped": 8} and found.causes[0].is_bug
    assert "cannot show which products" in str(found)
