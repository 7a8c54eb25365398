"""Other names for a chip."""

import pytest

import emu
from emu.isa.target_file import find_target


def test_every_alias_has_its_chips_name_and_arithmetic():
    for name, chip in emu.targets().items():
        for alias in map(find_target, chip.aliases):
            assert (alias.name, alias.default_instructions()) == (name, chip.default_instructions())
            assert [unit.arithmetic() for unit in alias.units] == [unit.arithmetic() for unit in chip.units]


@pytest.mark.parametrize(
    ("alias", "name", "architecture", "evidence"),
    [
        ("sm_90", "h100", "sm_90", "recorded"),
        ("NVIDIA H20", "h100", "sm_90", "recorded"),
        ("a30", "a100", "sm_80", "recorded"),
        ("NVIDIA GeForce RTX 3090", "a100", "sm_86", "published"),
        ("RTX 4090", "l40s", "sm_89", "recorded"),
        ("b300", "b200", "sm_103", "assumed"),
        ("sm_121", "rtx5090", "sm_121", "assumed"),
        ("gfx942:xnack-", "mi300x", "gfx942", "recorded"),
        ("AMD Radeon RX 7900 XTX", "gfx1100", "gfx1100", "recorded"),
        ("gfx1151", "gfx1100", "gfx1151", "assumed"),
        ("gfx1201", "gfx1200", "gfx1201", "recorded"),
        ("Intel Gaudi 3", "gaudi3", None, "published"),
    ],
)
def test_an_alias_has_its_own_architecture_and_evidence(alias, name, architecture, evidence, cli):
    assert (find_target(alias).name, find_target(alias).architecture) == (name, architecture)
    line = f"verify matmul --inputs a=bf16:2x8 b=bf16:8x2 --backend reference --target '{alias}'"
    assert f"into f32: {evidence}" in cli(line)


def test_and_its_own_device():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("triton")
    with emu.device("rtx3090"):
        device = torch.cuda.get_device_properties(0)
    assert (device.name, device.major, device.minor) == ("NVIDIA GeForce RTX 3090", 8, 6)
    assert (device.multi_processor_count, device.shared_memory_per_block_optin) == (82, 101_376)


def test_a_chip_and_its_alias_run_once(cli):
    printed = cli("run matmul --inputs a=bf16:2x8 b=bf16:8x2 --target h100 h200 a100 rtx3090")
    assert [line.split()[0] for line in printed.splitlines() if " recorded " in line] == ["h100", "a100"]


@pytest.mark.parametrize(
    "name", ["mi355x", "cdna4", "pvc", "Intel Arc B580", "xmx", "ascend910b", "910B", "Ascend 950"]
)
def test_a_chip_that_we_cannot_model_says_so(name):
    with pytest.raises(emu.EmuError, match=r"no model of .* units\. `emu probe`"):
        emu.matmul(emu.cast([1], "f16"), emu.cast([1], "f16"), target=name)
