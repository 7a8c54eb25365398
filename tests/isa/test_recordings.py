"""The model against the bits that real devices returned."""

import numpy as np
import pytest
from support import from_bits, on_backend, recorded_arrays, recordings, same_bits

import emu
from scripts.nvidia.instructions import MATRIX_INSTRUCTIONS


def rows_of(entry, step=1):
    """Each recorded dot product as one 1 x 1 matrix of a batch, and matmul's settings."""
    arrays = {name: x[::step] for name, x in recorded_arrays(entry).items()}
    a, b = from_bits(arrays["a"], entry["a_dtype"])[:, None, :], from_bits(arrays["b"], entry["b_dtype"])[:, :, None]
    c, d = (from_bits(arrays[name], entry["acc_dtype"])[:, None, None] for name in "cd")
    settings = {"target": entry["target"], "instruction": entry["instruction"], "accumulate": entry["acc_dtype"]}
    return (a, b, c), d, settings | {"input_precision": "tf32" if entry["a_dtype"] == "tf32" else None}


def agree(entry, ours, recorded):
    if entry.get("note") == "compare zeros without their sign":
        ours, recorded = (np.where(x == 0, abs(x), x) for x in (ours, recorded))
    same_bits(ours, recorded)


@pytest.mark.parametrize("entry", recordings("dot"))
def test_every_recorded_dot_product(entry):
    operands, recorded, settings = rows_of(entry)
    assert recorded.size == entry["n"]
    agree(entry, emu.matmul(*operands, **settings), recorded)


@pytest.mark.parametrize("entry", recordings("dot"))
def test_the_slow_twin_on_a_sample(entry):
    operands, recorded, settings = rows_of(entry, step=max(entry["n"] * entry["K"] // 4000, 1))
    agree(entry, on_backend("reference", "matmul", *operands, **settings), recorded)


@pytest.mark.parametrize("entries", [[case.values[0] for case in recordings("dot")]], ids=["all"])
def test_a_unit_is_called_recorded_only_if_a_recording_runs_on_it(entries):
    if entries == [None]:
        pytest.skip("the recordings are absent")
    entries = [entry for entry in entries if entry.get("supports", "recorded") == "recorded"]
    recorded = {(entry["target"], entry["instruction"], entry["a_dtype"], entry["acc_dtype"]) for entry in entries}
    recorded |= {("h100", matrix.instruction, matrix.a, matrix.accumulate) for matrix in MATRIX_INSTRUCTIONS}
    # The tf32 sets have K = 4, and every x86 CPU with VNNI has AVX2.
    recorded |= {("b200", "mma.m16n8k4", "tf32", "f32"), ("x86-vnni", "vpmaddubsw", "uint8", "int32")}
    recorded |= {("x86-bf16", *unit) for target, *unit in recorded if target == "x86-vnni"}
    claimed = {
        (name, unit.instruction, a.name, unit.accumulate.name)
        for name, target in emu.targets().items()
        for unit in target.units
        for a in unit.a
        if unit.evidence == "recorded"
    }
    assert claimed == recorded
