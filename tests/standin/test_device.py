"""emu.device as PyTorch's users meet it. What a GPU does is from PyTorch's manual, or its fake tensors."""

import copy
import gc
import io
import sys
import threading

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

import emu

CUDA = torch.device("cuda", 0)


@pytest.fixture
def report():
    with emu.device("h100") as report:
        yield report


def loaded(tensor, **options):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def by_default():
    with torch.device("cuda"):
        return torch.ones(2) + torch.tensor([1.0, 2.0])


ON_DEVICE = {
    "name": lambda x: torch.zeros(2, device="cuda"),
    "index": lambda x: torch.arange(2, device=0),
    "object": lambda x: torch.eye(2, device=torch.device(0)),
    "data": lambda x: torch.tensor([1, 2], device="cuda:0"),
    "array": lambda x: torch.as_tensor(np.ones(2), device="cuda"),
    "to": lambda x: torch.ones(2).to("cuda", torch.half, non_blocking=True),
    "to a tensor": lambda x: torch.ones(2).to(x),
    "type_as": lambda x: torch.ones(2).type_as(x),
    "type": lambda x: torch.ones(2).type("torch.cuda.HalfTensor"),
    "legacy": lambda x: torch.cuda.FloatTensor([1, 2]),
    "like": lambda x: torch.empty_like(x),
    "like one of the host": lambda x: torch.ones_like(torch.ones(2), device="cuda"),
    "new": lambda x: x.new_tensor([1]) + x.new([1]) + x.new_zeros(1),
    "view": lambda x: x.T[1:].view(torch.int32),
    "empty": lambda x: x[:0] + 1,
    "a list of indices": lambda x: x[[0, 1]],
    "a scalar of the host": lambda x: x * torch.tensor(2.0),
    "where": lambda x: torch.where(x > 0, 1.0, 0.0),
    "one of several results": lambda x: x.sort().indices,
    "product": lambda x: x @ x,
    "copy": lambda x: copy.deepcopy(x),
    "parameter": lambda x: torch.nn.Linear(2, 2).to("cuda").weight,
    "sparse": lambda x: x.to_sparse().to_dense(),
    "vmap": lambda x: torch.vmap(lambda row: row + torch.ones(2, device=row.device))(x),
    "saved": lambda x: loaded(x),
    "mapped": lambda x: loaded(torch.ones(2), map_location="cuda"),
    "data parallel": lambda x: torch.nn.DataParallel(torch.nn.Linear(2, 2).cuda())(x.cpu()),
    "recurrent": lambda x: torch.nn.GRU(2, 2).cuda()(x)[0],
    "default": lambda x: by_default(),
}
ON_HOST = {
    "plain": lambda x: torch.zeros(2),
    "cpu": lambda x: x.cpu(),
    "to": lambda x: x.to("cpu", torch.half),
    "like": lambda x: torch.zeros_like(x, device="cpu"),
    "copied into": lambda x: torch.zeros(2, 2).copy_(x),
    "of elements": lambda x: torch.tensor([x[0, 0], x[1, 1]]),
    "mapped": lambda x: loaded(x, map_location="cpu"),
    "pinned": lambda x: torch.zeros(2, pin_memory=True),
}


def test_a_tensor_knows_its_side(report):
    x = torch.ones(2, 2).cuda()
    assert {name: make(x).device for name, make in ON_DEVICE.items()} == dict.fromkeys(ON_DEVICE, CUDA)
    assert {name: make(x).device.type for name, make in ON_HOST.items()} == dict.fromkeys(ON_HOST, "cpu")
    assert (x.is_cuda, x.is_cpu, x.get_device(), x.type()) == (True, False, 0, "torch.cuda.FloatTensor")
    assert repr(x[0].half()) == f"{x[0].half()}" == "tensor([1., 1.], device='cuda:0', dtype=torch.float16)"
    assert x.to("meta").is_meta and torch.ones(1).pin_memory().is_pinned()


def test_crossing_copies_and_staying_does_not(report):
    host = torch.zeros(2)
    device = host.cuda()
    device += 1
    device.cpu().add_(1)
    assert (host.tolist(), device.tolist(), host.is_cuda) == ([0, 0], [1, 1], False)
    assert device.cuda() is device and device.to(CUDA) is device and host.cpu() is host


def test_mixing_sides_fails_as_on_a_gpu(report):
    device, host = torch.ones(2, 2, device="cuda"), torch.ones(2, 2)
    for mix in (torch.add, torch.matmul, functional.linear, torch.equal, lambda *both: torch.cat(both)):
        with pytest.raises(RuntimeError, match="same device"):
            mix(device, host)
    with pytest.raises(RuntimeError, match="same device"):
        torch.nn.Linear(2, 2)(device)
    with pytest.raises(RuntimeError, match="indices should be"):
        host[device.long()]
    for convert in (np.asarray, torch.Tensor.numpy):
        with pytest.raises(TypeError, match=r"Use Tensor\.cpu"):
            convert(device)
    with pytest.raises(emu.EmuError, match="no cuda:1"):
        host.to("cuda:1")


def test_gradients_are_on_their_tensors_side(report):
    seen = []

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x, x.clone()

        @staticmethod
        def backward(context, gradient, unused):
            seen.extend([gradient.device, unused.device, torch.zeros(1).device.type])
            return 2 * gradient + torch.zeros(1, device="cuda")

    host, device = torch.ones(3, requires_grad=True), torch.ones(3, device="cuda", requires_grad=True)
    Doubled.apply(host.cuda() * device)[0][1:].cpu().sum().backward()
    assert seen == [CUDA, CUDA, "cpu"]
    assert (host.grad.is_cuda, device.grad.is_cuda, host.grad.tolist()) == (False, True, [0, 2, 2])


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_a_training_loop_with_mixed_precision_learns(report, options):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).cuda()
    optimizer, scaler = torch.optim.AdamW(layer.parameters(), 0.02, **options), torch.amp.GradScaler(init_scale=8)
    batches = torch.utils.data.DataLoader([torch.randn(4, 16)] * 12, batch_size=2, pin_memory=True)
    losses = []
    for batch in batches:
        with torch.autocast("cuda"):
            y = torch.utils.checkpoint.checkpoint(layer, batch.cuda(non_blocking=True), use_reentrant=False)
            loss = functional.mse_loss(y, torch.ones_like(y))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]
    assert all(parameter.grad.is_cuda for parameter in layer.parameters())
    assert any("f16 x f16" in unit for unit in report.evidence)


def autocast_types(dtype):
    wide, narrow = torch.ones(2, 2, device="cuda"), torch.ones(2, 2, device="cuda", dtype=dtype)
    with torch.autocast("cuda", dtype):
        results = [
            *(wide @ wide, functional.linear(narrow, wide), functional.conv1d(wide.unsqueeze(0), wide.unsqueeze(2))),
            *(narrow.softmax(0), narrow.softmax(0, dtype=dtype), narrow.sum(), narrow.exp(), narrow**2, narrow + 1),
            *(functional.layer_norm(narrow, [2]), functional.gelu(narrow), narrow.norm(), narrow.long().sum()),
            *(
                torch.addcmul(narrow, narrow, wide),
                torch.addcmul(narrow, narrow, narrow),
                wide.double() @ wide.double(),
            ),
            *(torch.einsum("ij,jk", wide, wide), torch.ones(2, 2) @ torch.ones(2, 2)),
        ]
    return [result.dtype for result in results]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_chooses_the_types_that_cuda_does(dtype, monkeypatch):
    with emu.device("h100"):
        ours = autocast_types(dtype)
    # Fake tensors go through PyTorch's own rules for CUDA, which shows too that those are back in place.
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    with FakeTensorMode():
        assert ours == autocast_types(dtype)


def test_products_follow_the_tf32_flags_and_the_hosts_are_left_alone(request):
    a, b = torch.randn(2, 33, 33, generator=torch.Generator().manual_seed(0))
    native = a @ b
    with emu.device("h100") as report:
        assert torch.equal(a @ b, native) and not report.emulated
        full = (a.cuda() @ b.cuda()).cpu()
        convolved = functional.conv1d(b[None].cuda(), a[..., None].cuda())[0].cpu()
        request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
        torch.backends.cuda.matmul.allow_tf32 = True
        short = (a.cuda() @ b.cuda()).cpu()
    assert torch.equal(full, emu.matmul(a, b, target="h100"))
    assert torch.equal(short, emu.matmul(a, b, target="h100", input_precision="tf32"))
    assert torch.equal(convolved, short) and not torch.equal(full, short)
    assert not report.is_exact and report.emulated == {"mm": 2, "convolution": 1}


def test_the_report_tells_cpu_code_from_the_chips(report):
    x = torch.ones(4, 4).cuda()
    assert not report.is_exact
    torch.cat([x @ x, x.T]).long().sum()
    assert report.native_arithmetic == {"_to_copy": 1}
    x.softmax(0)
    torch.cdist(x, x)
    assert not report.is_exact and report.native_products == {"_cdist_forward": 1}
    assert "CPU code, whose bits may not be the device's:\n    _to_copy (1), _softmax (1)" in str(report)
    with emu.device("h100", strict=True), pytest.raises(emu.EmuError, match="strict=True refuses"):
        torch.cdist(x, x)


def test_only_a_product_of_integers_is_exact(report):
    a = torch.ones(32, 32, dtype=torch.int8, device="cuda")
    assert torch._int_mm(a, a).eq(32).all() and report.is_exact
    with pytest.raises(RuntimeError, match=r"not implemented for torch\.int64 on a GPU"):
        a.long() @ a.long()
    torch.ones(2, 2, device="cuda") @ torch.ones(2, 2, device="cuda")
    assert str(report).startswith("The stand-in for h100: not exact")


LONG_SUMS = {
    "layer_norm": lambda x, w: functional.layer_norm(x, w.shape, w),
    "embedding": lambda x, w: functional.embedding(torch.zeros(len(x), dtype=torch.long, device=x.device), w[None]),
    "nll_loss": lambda x, w: functional.nll_loss(x, torch.zeros(len(x), dtype=torch.long, device=x.device)),
    "prod": lambda x, w: (x * 0 + 1 + 2**-7)[:100].prod(0),
    "avg_pool3d": lambda x, w: functional.avg_pool3d(x.view(1, 16, 64, 8), 8),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_narrow_floats_are_summed_in_float32_as_on_a_gpu(name):
    def results(x, w):
        y = LONG_SUMS[name](x, w.requires_grad_())
        return [y, *(torch.autograd.grad(y.sum(), w) if y.requires_grad else ())]

    x = (torch.rand(1024, 8, generator=torch.Generator().manual_seed(0)) + torch.arange(8)).bfloat16()
    w = torch.ones(8).bfloat16()
    with emu.device("h100"):
        ours = [y.cpu() for y in results(x.cuda(), w.cuda())]
    torch.testing.assert_close(ours, [y.bfloat16() for y in results(x.double(), w.double())], rtol=2**-7, atol=1e-3)


def test_seeds_repeat_and_the_sides_draw_apart(report):
    torch.manual_seed(7)
    first, host = torch.rand(4, device="cuda"), torch.rand(4)
    kept = torch.cuda.get_rng_state()
    second = functional.dropout(torch.ones(64, device="cuda"))
    torch.cuda.set_rng_state(kept)
    assert torch.equal(second, functional.dropout(torch.ones(64, device="cuda")))
    assert torch.equal(host, torch.rand(4, generator=torch.Generator().manual_seed(7)))
    assert torch.equal(first, torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(7)))
    assert torch.cuda.initial_seed() == 7 and not torch.equal(first.cpu(), host)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(4, device="cuda", generator=torch.Generator())


def test_streams_events_and_memory(report):
    side, (start, end) = torch.cuda.Stream(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    start.record()
    with torch.cuda.stream(side), torch.cuda.device(0):
        assert torch.cuda.current_stream() is side
        torch.empty(1000, device="cuda").record_stream(side)
    torch.cuda.current_stream().wait_stream(side)
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0 and torch.cuda.current_stream() is torch.cuda.default_stream()
    assert isinstance(torch.Stream("cuda"), torch.cuda.Stream) and torch.Stream("cpu").device.type == "cpu"
    assert torch.cuda.max_memory_allocated() - before == 4000
    assert "say nothing of the device's" in str(report)


def test_each_target_answers_with_its_own_properties(report):
    with emu.device("mi300x"):
        amd = torch.cuda.get_device_properties(0)
        assert torch.version.hip and not torch.version.cuda
        assert (amd.gcnArchName, amd.major, amd.minor, amd.warp_size) == ("gfx942", 9, 4, 64)
    with emu.device("gfx1030"), pytest.raises(emu.EmuError, match="does not give the device's total_memory"):
        torch.cuda.mem_get_info()
    ours = torch.cuda.get_device_properties("cuda")
    assert torch.version.cuda and not torch.version.hip and torch.accelerator.current_accelerator().type == "cuda"
    assert (torch.cuda.get_device_name(), torch.cuda.get_device_capability()) == ("NVIDIA H100 80GB HBM3", (9, 0))
    assert (ours.multi_processor_count, ours.L2_cache_size >> 20, ours.total_memory >> 30) == (132, 50, 79)


def test_a_thread_that_starts_inside_has_the_device(report):
    x, results = torch.ones(2, 2, device="cuda"), []
    thread = threading.Thread(target=lambda: results.append((x @ torch.ones(2, 2).cuda()).device))
    thread.start()
    thread.join()
    assert results == [CUDA] and report.emulated == {"mm": 1}


def test_everything_is_restored_after_an_error():
    def attributes():
        """Of every module of these packages, and of their classes."""
        gc.collect()  # Dynamo takes its globals away with the code that it compiled.
        packages = ("torch", "triton", "ctypes", "threading", "importlib")
        modules = [module for name, module in list(sys.modules.items()) if name.startswith(packages)]
        classes = [value for module in modules for value in vars(module).values() if issubclass(type(value), type)]
        return {(owner, name): value for owner in {*modules, *classes} for name, value in vars(owner).items()}

    with emu.device("h100"):  # It imports some of PyTorch's modules, and fills some of their caches.
        torch.set_default_device("cuda")
    before, was_available = attributes(), torch.cuda.is_available()
    with pytest.raises(KeyError), emu.device("mi300x"):
        x = torch.ones(2, device="cuda")
        torch.set_default_device("cuda")
        raise KeyError
    after = attributes()
    changed = [name for owner, name in before | after if before.get((owner, name)) is not after.get((owner, name))]
    assert changed == ["_cache"]  # Inductor's, of kernels. It is emptied.
    assert (x + torch.ones(2)).numpy().tolist() == [2, 2] and torch.cuda.is_available() == was_available


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [("ieee", {}, "stands in for a GPU"), ("h100", {"strict": 1}, "strict"), ("h100", {"autotune": "x"}, "autotune")],
)
def test_bad_arguments(target, options, message):
    with pytest.raises(emu.EmuError, match=message), emu.device(target, **options):
        pass
