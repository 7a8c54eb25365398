"""torchao's recipes on the stand-in, and our recipes beside torchao's."""

import copy
import warnings

import numpy as np
import pytest
from support import same_bits

import emu
from emu.dtypes.tensors import as_array
from emu.passes.recipes import RECIPES

torch = pytest.importorskip("torch")
pytest.importorskip("triton")
with warnings.catch_warnings(action="ignore"):
    pytest.importorskip("torchao")
    from torchao import float8
    from torchao import quantization as ao
    from torchao.prototype import mx_formats as mx
    from torchao.prototype.moe_training.kernels.mxfp8 import quant as groups
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
    from torchao.prototype.mx_formats.utils import to_blocked

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

FP4 = torch.float4_e2m1fn_x2


def uneven(*shape, dtype=torch.bfloat16, seed=0):
    """Rows and columns of very different sizes."""
    generator = torch.Generator().manual_seed(seed)
    rows, columns = (2.0 ** torch.randint(-6, 6, size, generator=generator) for size in ((*shape[:-1], 1), shape[-1:]))
    return (torch.randn(shape, generator=generator) * rows * columns).to(dtype)


def fp8(x, granularity):
    theirs = ao.Float8Tensor.from_hp(x, granularity=granularity)
    return theirs.qdata, theirs.scale


def int8(x):
    theirs = ao.Int8Tensor.from_hp(x, ao.PerRow())
    return theirs.qdata, theirs.scale


def int4(x):
    theirs = ao.IntxUnpackedToInt8Tensor.from_hp(x, (1, 128), torch.int4)
    return theirs.qdata, theirs.scale


def microscaled(x, dtype):
    scales, elements = to_mx(x, dtype, 32, ScaleCalculationMode.RCEIL)
    return elements.view(dtype), scales


def nvfp4(x):
    scales, elements = nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))
    return elements.view(FP4), scales


def fp8_blocks(x):
    elements, scales = fp8(x, ao.PerBlock([128, 128]))
    return elements, scales.repeat_interleave(128, 0)


THEIRS = {
    "fp8 weights": lambda x: fp8(x, ao.PerRow()),
    "int8 weights": int8,
    "fp8-block activations": lambda x: fp8(x, ao.PerBlock([1, 128])),
    "fp8-block weights": fp8_blocks,
    "int4 weights": int4,
    "mxfp8 weights": lambda x: microscaled(x, torch.float8_e4m3fn),
    "mxfp4 weights": lambda x: microscaled(x, FP4),
    "nvfp4 weights": nvfp4,
}


def values(x):
    return (x if isinstance(x, np.ndarray) else as_array(x)).astype(np.float64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", THEIRS)
def test_our_operands_are_torchaos(case, dtype):
    name, side = case.split()
    x = uneven(256, 384, dtype=dtype)
    ours, (elements, scales) = getattr(RECIPES[name], side)(as_array(x)), THEIRS[case](x)
    same_bits(values(ours.scales), values(scales))
    same_bits(values(ours.elements), values(elements))


def test_the_method_torchao_clamps_its_scales():
    x = uneven(64, 64, dtype=torch.float32) * 2.0**-6
    scales, elements = nvfp4_quantize(x, 16, torch.tensor(0.37))
    ours = emu.quantize_nvfp4(as_array(x), np.float32(0.37), method="torchao")
    same_bits(ours[0], as_array(elements.view(FP4)))
    same_bits(ours[1], as_array(scales))
    assert (values(emu.quantize_nvfp4(as_array(x), np.float32(0.37))[1]) < 2.0**-6).any()


FP8 = ao.Float8DynamicActivationFloat8WeightConfig
INFERENCE = {
    "fp8 by tensor": ("h100", lambda: FP8(granularity=ao.PerTensor()), "e4m3", 0.06),
    "fp8 by row": ("h100", lambda: FP8(granularity=ao.PerRow()), "e4m3", 0.06),
    "int8": ("a100", ao.Int8DynamicActivationInt8WeightConfig, "int8", 0.02),
    "mxfp8": ("b200", mx.MXDynamicActivationMXWeightConfig, "e4m3", 0.06),
    "mxfp4": ("b200", lambda: mx.MXDynamicActivationMXWeightConfig(32, FP4, FP4), "e2m1", 0.25),
    "nvfp4": ("b200", lambda: mx.NVFP4DynamicActivationNVFP4WeightConfig(use_triton_kernel=False), "e2m1", 0.2),
}


def layer_and_input():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(256, 128, bias=False)).bfloat16(), torch.randn(128, 256).bfloat16()


def distance(y, truth):
    return float((y.cpu().double() - truth.double()).norm() / truth.double().norm())


@pytest.mark.parametrize("case", INFERENCE)
@torch.no_grad()
def test_inference_reaches_the_narrow_unit(case):
    target, config, element, limit = INFERENCE[case]
    layer, x = layer_and_input()
    truth = layer(x)
    with emu.device(target, strict=True) as report:
        ao.quantize_(layer.cuda(), config())
        assert 0 < distance(layer(x.cuda()), truth) < limit
    assert [unit for unit in report.evidence if f"{element} x {element}" not in unit] == []
    assert report.evidence


@pytest.mark.long
@torch.no_grad()
def test_fp8_in_blocks_runs_torchaos_own_kernel():
    layer, x = layer_and_input()
    truth = layer(x)
    with emu.device("h100", strict=True) as report:
        ao.quantize_(layer.cuda(), FP8(granularity=[ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]))
        assert 0 < distance(layer(x.cuda()), truth) < 0.06
    assert report.launches and "e4m3" in str(report)


@torch.no_grad()
def test_quantize_gives_torchaos_outputs():
    layer, x = layer_and_input()
    with emu.torch.emulate("b200", quantize="mxfp8") as report:
        ours = layer(x)
    assert report.quantized == {"weights [128, 256]": 1}
    with emu.device("b200", strict=True):
        ao.quantize_(layer.cuda(), mx.MXDynamicActivationMXWeightConfig())
        assert torch.equal(layer(x.cuda()).cpu(), ours)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_training(recipe):
    layer, x = layer_and_input()
    plain = copy.deepcopy(layer)
    plain(x).square().sum().backward()
    with emu.device("h100", strict=True) as report:
        float8.convert_to_float8_training(layer.cuda(), config=float8.Float8LinearConfig.from_recipe_name(recipe))
        layer(x.cuda().requires_grad_()).square().sum().backward()
        assert 0 < distance(layer[0].weight.grad, plain[0].weight.grad) < 0.1
    assert report.emulated == {"_scaled_mm": 3}


def mx_product(a, scale_a, b, scale_b):
    return emu.scaled_matmul(a, b, scale_a, scale_b, transpose_b=True, group=32, target="b200").bfloat16()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, FP4], ids=str)
def test_swizzled_scales(dtype):
    (a, scale_a), (b, scale_b) = (microscaled(uneven(rows, 320, seed=rows), dtype) for rows in (130, 48))
    with emu.torch.emulate("b200", strict=True):
        y = torch._scaled_mm(a, b.t(), to_blocked(scale_a), to_blocked(scale_b), out_dtype=torch.bfloat16)
        with pytest.raises(RuntimeError, match="need 3072 swizzled scales"):
            torch._scaled_mm(a, b.t(), scale_a, scale_b, out_dtype=torch.bfloat16)
    assert torch.equal(y, mx_product(a, scale_a, b, scale_b))


def test_swizzled_scales_of_experts():
    a, scale_a = microscaled(uneven(192, 128), torch.float8_e4m3fn)
    b, scale_b = microscaled(uneven(3, 32, 128, seed=1), torch.float8_e4m3fn)
    offsets = torch.tensor([32, 32, 192], dtype=torch.int32)
    blocked = groups.torch_to_blocked_2d_M_groups(scale_a, offsets)[0], groups.torch_to_blocked_per_group_3d(scale_b)
    with emu.torch.emulate("b200", strict=True):
        y = torch._scaled_grouped_mm(a, b.mT, *blocked, offsets, out_dtype=torch.bfloat16)
    for rows, expert in ((np.s_[:32], 0), (np.s_[32:], 2)):
        assert torch.equal(y[rows], mx_product(a[rows], scale_a[rows], b[expert], scale_b[expert]))
