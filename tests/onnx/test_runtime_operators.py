"""ONNX Runtime's own operators, one node at a time, against its CPU provider."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx_models import onnx, runtime_outputs

import emu
from emu.errors import UnsupportedError

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def codes(dtype, *shape, limit=256):
    return RNG.integers(0, limit, shape).astype(np.uint8).view(dtype)


def scale(*shape):
    return np.asarray(RNG.uniform(0.01, 0.05, shape), np.float32)


def whole(*values):
    return np.array(values, np.int32)


def both(operator, *operands, outputs="y", domain="com.microsoft", opset_of_model=21, fed=0, **attributes):
    """Our outputs and ONNX Runtime's. The operand `fed` is an input, and the others are constants."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
    node = onnx.helper.make_node(operator, names, outputs.split(","), domain=domain, **attributes)
    first = np.asarray(operands[fed])
    graph = onnx.helper.make_graph(
        [node],
        "node",
        [
            onnx.helper.make_tensor_value_info(
                names[fed], onnx.helper.np_dtype_to_tensor_dtype(first.dtype), first.shape
            )
        ],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
        [
            onnx.numpy_helper.from_array(np.asarray(x), name)
            for x, name in zip(operands, names, strict=True)
            if name not in ("", names[fed])
        ],
    )
    opsets = [onnx.helper.make_opsetid("", opset_of_model), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)
    return list(emu.onnx.Backend.prepare(model).run([first])), list(
        runtime_outputs(model, {names[fed]: first}).values()
    )


def agrees(*args, **keywords):
    __tracebackhide__ = True
    for ours, theirs in zip(*both(*args, **keywords), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        tolerance = 2e-5 * max(1, abs(theirs).max()) if ours.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


BYTES = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


@BYTES
@pytest.mark.parametrize("operator", ["QLinearAdd", "QLinearMul"])
def test_every_pair_of_bytes(operator, dtype):
    column, row = np.arange(256, dtype=np.uint8).view(dtype)[:, None], np.arange(256, dtype=np.uint8).view(dtype)
    for _ in range(25):
        for a, b in ((column, row), (row, column), np.broadcast_arrays(column, row)):
            result = scale() if operator == "QLinearAdd" else scale() * np.float32(3)
            agrees(operator, a, scale(), codes(dtype), b, scale(), codes(dtype), result, codes(dtype))


@BYTES
def test_the_other_integer_operators(dtype):
    def quantized(*shape):
        return codes(dtype, *shape), scale(), codes(dtype)

    def result():
        return scale(), codes(dtype)

    lowest = dtype(np.iinfo(dtype).min)
    for _ in range(5):
        agrees("QLinearSigmoid", *quantized(2000), np.float32(1 / 256), lowest)
        agrees("QLinearLeakyRelu", *quantized(2000), *result(), alpha=0.3)
        agrees("QLinearConcat", *result(), *quantized(3, 500), *quantized(3, 400), axis=1)
        agrees("QLinearWhere", floats(9, 50) > 0, *quantized(9, 50), *quantized(50), *result())
        for opset, axis in ((13, -1), (13, 1), (11, 1)):
            agrees("QLinearSoftmax", *quantized(30, 20, 24), np.float32(1 / 255), lowest, axis=axis, opset=opset)
        for last in (0, 1):
            agrees("QLinearGlobalAveragePool", *quantized(4, 7, 7, 7), *result(), channels_last=last)
            for window in ([3, 3], [7, 7]):
                agrees("QLinearAveragePool", *quantized(4, 7, 7, 7), *result(), kernel_shape=window, channels_last=last)
        agrees("NhwcMaxPool", codes(dtype, 2, 7, 7, 5), kernel_shape=[3, 3], strides=[2, 2])


def weights(*shape):
    """Small enough that no pair of products saturates on a CPU without VNNI."""
    return RNG.integers(-63, 64, shape).astype(np.int8)


def test_integer_products():
    x, w, bias = (codes(np.uint8, 40, 64), scale(), codes(np.uint8)), weights(64, 50), whole(*range(-2500, 2500, 100))
    result = np.float32(0.5), codes(np.uint8)
    agrees("QGemm", *x, w, scale(50), np.zeros(50, np.int8), bias, *result, alpha=0.7)
    agrees("QGemm", x[0].T, *x[1:], w.T, scale(), np.int8(0), bias, transA=1, transB=1)
    agrees("MatMulIntegerToFloat", x[0], w, x[1], scale(50), x[2], None, floats(50))
    agrees("DynamicQuantizeMatMul", floats(2, 9, 64), w, scale(50), None, floats(50))
    image = codes(np.uint8, 2, 6, 6, 4), *x[1:]
    agrees("QLinearConv", *image, weights(5, 4, 3, 3), scale(), np.int8(0), *result, channels_last=1, pads=[1] * 4)


@pytest.mark.parametrize(("bits", "depth"), list(itertools.product([2, 4, 8], [96, 80])))
def test_matmul_n_bits(bits, depth):
    x, packed, scales = floats(2, 3, depth), codes(np.uint8, 10, 3, 32 * bits // 8), scale(10, 3)
    zero_points = [None, codes(np.uint8, 10, -(3 * bits // -8)), *([floats(10, 3)] if bits == 4 else [])]
    for zero in zero_points:
        agrees("MatMulNBits", x, packed, scales, zero, None, floats(10), K=depth, N=10, bits=bits, block_size=32)


def test_gather_block_quantized():
    table, indices = codes(np.uint8, 20, 48, limit=16), np.array([[3, 0, 19], [7, 7, 1]])
    settings = {"gather_axis": 0, "quantize_axis": 1, "block_size": 16, "fed": 1}
    for narrow in (ml_dtypes.uint4, ml_dtypes.int4):
        agrees(
            "GatherBlockQuantized",
            table.view(narrow),
            indices,
            scale(20, 3),
            codes(narrow, 20, 3, limit=16),
            **settings,
        )
    agrees("GatherBlockQuantized", codes(np.uint8, 20, 24), indices, scale(20, 3), **settings)


def test_activations_norms_and_fused_products():
    x, vector = floats(2, 5, 32), floats(32)
    for operator, operands in {"Gelu": [], "BiasGelu": [vector], "FastGelu": [vector], "QuickGelu": []}.items():
        agrees(operator, x, *operands)
    agrees("SkipLayerNormalization", x, floats(2, 5, 32), vector, floats(32), floats(32), outputs="y,,,sum")
    agrees("SkipSimplifiedLayerNormalization", x, floats(5, 32), vector, outputs="y,,,sum", epsilon=0.1)
    agrees("SimplifiedLayerNormalization", x, vector, domain="", axis=-1)
    agrees("LayerNormalization", x, vector, vector, domain="", opset_of_model=12)
    tokens, mask = RNG.integers(0, 9, (2, 5)).astype(np.int32), whole([1, 1, 1, 0, 0], [1] * 5)
    tables = floats(9, 32), floats(7, 32), floats(2, 32)
    agrees("EmbedLayerNormalization", tokens, tokens % 2, *tables, vector, floats(32), mask, outputs="y,mask,sum")
    agrees(
        "EmbedLayerNormalization", tokens, None, *tables[:2], None, vector, vector, None, tokens % 7, outputs="y,mask"
    )
    agrees("FusedMatMul", x, floats(2, 7, 32), transB=1, alpha=0.3)
    agrees("FusedMatMul", floats(6, 2, 3, 4), floats(6, 2, 3, 5), transA=1, transBatchA=1, transBatchB=1)
    agrees("FusedGemm", x[0], floats(32, 4), floats(4), activation="LeakyRelu", activation_alpha=0.2)
    image, filters = floats(1, 3, 6, 6), floats(4, 3, 3, 3)
    agrees("FusedConv", image, filters, floats(4), floats(1, 4, 4, 4), activation="Clip", activation_params=[0.0, 2.0])


MASKS = [
    None,
    whole(3, 5),
    whole(4, 5, 1, 0),
    whole([1, 1, 1, 0, 0], [1] * 5),
    np.tile(np.tri(5, dtype=np.int32), (2, 1, 1)),
]


@pytest.mark.parametrize("mask", MASKS, ids=["none", "counts", "ends and starts", "keys", "pairs"])
def test_attention(mask):
    x, w, bias, added = floats(2, 5, 16), floats(16, 48) / 4, floats(48), floats(2, 4, 5, 5)
    agrees("Attention", x, w, bias, mask, None, added, num_heads=4, scale=0.2)
    agrees("Attention", x, w, bias, mask, num_heads=4, qkv_hidden_sizes=[12, 12, 24])
    quantized = codes(np.uint8, 2, 5, 16), weights(16, 48), bias, scale() / 2, scale() / 2
    agrees("QAttention", *quantized, mask, np.uint8(120), np.int8(0), num_heads=4)
    if mask is None or mask.shape != (4,):
        agrees("MultiHeadAttention", x, floats(2, 5, 16), floats(2, 5, 16), bias, mask, added, num_heads=4)


def test_attention_with_a_past():
    x, w, bias = floats(2, 3, 16), floats(16, 48) / 4, floats(48)
    agrees("Attention", x, w, bias, None, floats(2, 2, 4, 6, 4), outputs="y,present", num_heads=4, unidirectional=1)
    past = floats(2, 4, 6, 4), floats(2, 4, 6, 4)
    agrees("MultiHeadAttention", x, x * 2, -x, None, None, None, *past, outputs="y,k,v", num_heads=4, unidirectional=1)
    agrees("MultiHeadAttention", x, *past, num_heads=4)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    tables, positions = (floats(20, 4), floats(20, 4)), RNG.integers(0, 20, (2, 5))
    agrees("RotaryEmbedding", floats(2, 5, 24), positions, *tables, interleaved=interleaved)
    agrees("RotaryEmbedding", floats(2, 3, 5, 8), np.array([4]), *tables, interleaved=interleaved)
    settings = {"interleaved": interleaved, "num_heads": 2, "rotary_embedding_dim": 8}
    agrees("RotaryEmbedding", floats(2, 5, 32), positions, *tables, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"local_window_size": 3},
        {"softcap": 1.5},
        {"smooth_softmax": 1},
    ],
    ids=str,
)
def test_group_query_attention(settings):
    settings = settings | {"num_heads": 4, "kv_num_heads": 2, "outputs": "y,k,v"}
    tables = (floats(20, 8), floats(20, 8)) if "do_rotary" in settings else (None, None)
    # A prompt, one token for sequences of two lengths, and a later prompt.
    for batch, new, old, last_places in ((2, 5, 0, [4, 4]), (2, 1, 6, [6, 3]), (1, 3, 6, [8])):
        q, k, v = (floats(batch, new, width) for width in (64, 32, 32))
        rest = floats(batch, 2, old, 16), floats(batch, 2, old, 16), whole(*last_places), np.int32(new + old), *tables
        agrees("GroupQueryAttention", q, k, v, *rest, **settings)
        added, sinks = floats(batch, 4, new, new + old), floats(4)
        agrees("GroupQueryAttention", np.concatenate([q, k, v], -1), None, None, *rest, None, added, sinks, **settings)


def test_what_is_not_imported_is_named():
    with pytest.raises(UnsupportedError, match="its do_rotary is not imported"):
        both("Attention", floats(1, 2, 8), floats(8, 24), floats(24), num_heads=2, do_rotary=1)


@pytest.mark.parametrize("opset", [7, 9, 11, 13])
def test_early_opsets(opset):
    x, standard = floats(2, 3, 4), {"domain": "", "opset_of_model": opset}
    agrees("PRelu", x, floats(3, 1), **standard)
    for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"):
        agrees(f"Reduce{name}", abs(x), axes=[0, 2], keepdims=0, **standard)


def test_log_sum_exp_of_far_numbers():
    x = np.float32([[800, 0], [-800, -801], [np.inf, 0], [-np.inf, -np.inf]])
    [ours], _ = both("ReduceLogSumExp", x, np.array([1]), keepdims=0, domain="")
    np.testing.assert_array_equal(ours, np.logaddexp(*x.astype(np.float64).T).astype(np.float32))
