"""PyTorch's own samples for its product ops give the native shapes, strides and values under `emulate`."""

import warnings

import pytest

import emu

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]

NAMES = """
    mm bmm mv dot vdot addmm addmv addbmm baddbmm matmul __rmatmul__ einsum inner tensordot linalg.multi_dot
    linalg.vecdot linalg.matrix_power nn.functional.linear nn.functional.bilinear nn.functional.conv1d
    nn.functional.conv2d nn.functional.conv3d nn.functional.conv_transpose1d nn.functional.conv_transpose2d
    nn.functional.conv_transpose3d nn.functional.scaled_dot_product_attention
    nn.functional.multi_head_attention_forward sparse.mm sparse.sampled_addmm cdist
"""
NAMES = NAMES.split()
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.complex64]


@pytest.fixture(scope="module")
def op_db():
    flags = torch.backends.__allow_nonbracketed_mutation_flag
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    torch.backends.__allow_nonbracketed_mutation_flag = flags  # Importing it forbids setting any flag.
    return op_db


def other_layout(x):
    """Channels last for an image, and column-major for a matrix."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.ndim < 2:
        return x
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.contiguous(memory_format=formats[x.ndim]) if x.ndim in formats else x.mT.contiguous().mT


def outcome(op, sample):
    """The results, and then the gradients of the first."""
    torch.manual_seed(0)
    results = op(sample.input, *sample.args, **sample.kwargs)
    results = [y for y in (results if isinstance(results, tuple) else [results]) if y is not None]
    leaves = [x for x in (sample.input, *sample.args) if isinstance(x, torch.Tensor) and x.requires_grad]
    if leaves and results[0].requires_grad and all(x.layout == torch.strided for x in (*leaves, *results)):
        gradients = torch.autograd.grad(results[0], leaves, torch.ones_like(results[0]), allow_unused=True)
        results += [y for y in gradients if y is not None]
    return results


def layout(x):
    """The stride of an axis with one element or none means nothing."""
    is_strided = x.layout == torch.strided and x.numel()
    strides = [stride for stride, length in zip(x.stride(), x.shape, strict=True) if length > 1] if is_strided else []
    return x.dtype, x.shape, x.layout, strides


@pytest.mark.parametrize("name", NAMES)
def test_samples(name, op_db):
    checked = 0
    for op in (op for op in op_db if op.name == name):
        for dtype in (dtype for dtype in DTYPES if op.supports_dtype(dtype, "cpu")):
            has_gradients = dtype in op.supported_backward_dtypes("cpu") and dtype != torch.int64
            torch.manual_seed(0)
            for plain in op.sample_inputs("cpu", dtype, requires_grad=has_gradients):
                for sample in (plain, plain.transform(other_layout)):
                    try:
                        native = outcome(op, sample)
                    except RuntimeError:
                        assert sample is not plain
                        continue
                    with emu.torch.emulate("h100"):
                        emulated = outcome(op, sample)
                    held = 1 if "attention" in name else None  # Its gradients are always those of the fused kernel.
                    assert list(map(layout, emulated[:held])) == list(map(layout, native[:held])), sample.summary()
                    if dtype != torch.bfloat16:  # There the orders of summation are too far apart to say anything.
                        for ours, theirs in zip(emulated, native, strict=True):
                            size = float(theirs.detach().to_dense().nan_to_num().abs().sum()) / max(theirs.numel(), 1)
                            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-2 * (1 + size), equal_nan=True)
                    checked += 1
    assert checked
