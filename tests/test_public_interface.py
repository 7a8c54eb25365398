"""Later releases may add lines to public_interface.txt, and parameters with defaults. They may not take any away."""

import importlib
import inspect
import re

import pytest
import typer
from support import ROOT

import emu
from emu.check.accuracy.report import AccuracyReport
from emu.check.explain import Cause, Explanation
from emu.check.report import Comparison
from emu.check.standards import STANDARDS
from emu.cli.commands import app
from emu.ptx.launching import LoadedKernel
from emu.ptx.report import Launch
from emu.ptx.report import Report as TritonReport
from emu.standin.report import Report as DeviceReport
from emu.testing.fuzzing import Finding
from emu.torch.report import Report as TorchReport

MEMBERS = {
    emu.Kernel: "inputs outputs constants nodes types save specialised",
    emu.Target: "name description aliases units",
    emu.Backend: "name run run_into why_unavailable why_unsupported why_approximate device_seconds provenance",
    Comparison: "passed to_json",
    AccuracyReport: "to_json save",
    Explanation: "verdict causes notes telling_inputs to_json save_picture",
    Cause: "settings kernel target is_bug",
    Finding: "passed inputs error seed examples reached sizes to_json",
}


def signature(item):
    if not inspect.isfunction(item):
        return ""
    parameters = [one.replace(annotation=one.empty) for one in inspect.signature(item).parameters.values()]
    return str(inspect.Signature(parameters))


def interface():
    for module in map(
        importlib.import_module, ("emu", "emu.onnx", "emu.ptx", "emu.testing", "emu.torch", "emu.triton")
    ):
        yield from (f"{module.__name__}.{name}{signature(getattr(module, name))}" for name in module.__all__)
    for kind, names in MEMBERS.items():
        known = {*dir(kind), *getattr(kind, "__annotations__", ())}
        yield from (
            f"{kind.__name__}.{name}{signature(vars(kind).get(name))}" for name in names.split() if name in known
        )
    yield f"a PTX kernel's call{signature(LoadedKernel.__call__)}"
    yield f"emu.ptx.TensorMap.__init__{signature(emu.ptx.TensorMap.__init__)}"
    yield from (f"a launch's {name}" for name in Launch._fields)
    yield from (
        f"torch's report.{name}"
        for name in ("emulated", "native", "native_products", "quantized", "left_alone")
        if hasattr(TorchReport(""), name)
    )
    yield from (
        f"Triton's report.{name}"
        for name in ("exact", "not_modelled", "is_exact", "launches", "warnings", "to_json")
        if hasattr(TritonReport(""), name)
    )
    device_members = "emulated in_gpu_order native native_arithmetic native_products"
    device_members += " exact not_modelled is_exact launches warnings"
    yield from (f"device's report.{name}" for name in device_members.split() if hasattr(DeviceReport(""), name))
    for name, command in typer.main.get_command(app).commands.items():
        yield f"emu {name}: " + " ".join(sorted(item.opts[0] + "!" * item.required for item in command.params))
    for name, standard in STANDARDS.items():
        yield f"standard {name}: " + " ".join(f"{key}={field.default}" for key, field in standard.model_fields.items())


def test_names_signatures_and_flags_are_pinned():
    pytest.importorskip("onnx")
    assert sorted(map(str.strip, interface())) == (ROOT / "tests/public_interface.txt").read_text().splitlines()


def test_the_manual_lists_what_is_public():
    listed = set(
        re.findall(r"`(\w+)", (ROOT / "docs/interface.md").read_text() + (ROOT / "docs/backends.md").read_text())
    )
    listed |= set(re.findall(r"`(\w+)\(", (ROOT / "docs/ops.md").read_text()))
    assert {*emu.__all__, *emu.testing.__all__, *" ".join(MEMBERS.values()).split()} <= listed
