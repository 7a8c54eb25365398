import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, from_bits, normal, python, recorded_arrays, recordings, same_bits

import emu

KERNEL = shlex.quote(str(ROOT / "examples/fp8_gemm.toml"))
PRODUCT = "matmul --inputs a=bf16:8x64 b=bf16:64x8"


def test_the_demo_and_the_commands_that_it_suggests(cli):
    found = cli("demo --json")
    assert found["allclose"]
    assert not found["bits"]["passed"]
    assert len({chip["first_bits"] for chip in found["chips"]}) == 4
    assert all(command in cli("demo") for command in found["next"])
    for command, status in zip(found["next"], (0, 0, 0, 1), strict=True):
        cli(command.removeprefix("emu "), status)


def test_help_loads_nothing_heavy():
    program = """
import sys, contextlib
from emu.cli import main
with contextlib.suppress(SystemExit):
    main(["run", "--help"])
print({"numpy", "numba", "ml_dtypes"} & set(sys.modules))
"""
    assert python(program).splitlines()[-1] == "set()"


def test_targets(cli):
    assert [target["name"] for target in cli("targets --json")["targets"]] == list(emu.targets())
    assert "recorded   A100" in cli("targets sm_80")
    Path("chip.toml").write_text(cli("targets a100 --toml"))
    first, second = cli(f"run {PRODUCT} --target a100 chip.toml --json")["runs"]
    assert first["outputs"] == second["outputs"]
    assert (first["evidence"], second["evidence"]) == ("recorded", "assumed")


@pytest.mark.parametrize("entry", recordings("gemm")[:1])
def test_a_verdict_on_a_devices_raw_dump(cli, entry):
    arrays = recorded_arrays(entry)
    for name in ("a", "b", "d_fast_f32"):
        arrays[name].tofile(f"{name}.bin")
    inputs = "a.bin:e4m3:32x1920 b.bin:e4m3:128x1920"
    command = f"verify matmul --set transpose_b=true --inputs {inputs} --outputs d_fast_f32.bin"
    assert "all 4,096 elements match" in cli(f"{command} --target rtx4060")
    assert "FAIL" in cli(f"{command} --target h100", 1)


def test_raw_dumps_take_type_and_shape_from_the_kernel(cli):
    cli(f"run {KERNEL} --dim M=7 --seed 3 --target h100 --save-inputs in.bin --out y.bin")
    command = f"verify {KERNEL} --target h100 --inputs a=in.a.bin --inputs b=in.b.bin bias=in.bias.bin --outputs y.bin"
    assert "y bf16[7, 128]: all 896 elements match" in cli(command)
    dump = np.fromfile("y.bin", np.uint16)
    dump[130] ^= 2
    dump.tofile("y.bin")
    report = cli(f"{command} --json", 1)["tensors"]["y"]
    assert (report["mismatches"], report["first"]["index"], report["max_ulp"]) == (1, [1, 2], 2)
    cli(f"{command} --standard ulp:max_ulp=2")


def test_several_targets_are_tabulated_and_each_gets_a_file(cli):
    lines = cli(f"run --target h100,b200 a100 --out y.npz {PRODUCT} --save-inputs in.npz").splitlines()
    a, b = emu.load_tensors("in.npz").values()
    results = {target: emu.matmul(a, b, target=target) for target in ("h100", "b200", "a100")}
    for target, expected in results.items():
        same_bits(emu.load_tensors(f"y.{target}.npz")["y"], expected)
    assert lines[4].split()[::7] == ["b200", "h100"]
    assert lines[5].split()[3] == str((results["a100"] != results["h100"]).sum())


def test_the_kernel_may_follow_an_option_that_takes_several_values(cli):
    assert cli(f"run --target h100 {KERNEL} --dim M=1") == cli(f"run {KERNEL} --dim M=1 --target=h100")


def test_settings_and_ranges(cli):
    settings = "--set split_k.count=2 split_k.partials=bf16 --range a=1:2"
    cli(f"run {PRODUCT} {settings} --target h100 --out y.npy --save-inputs in.npz")
    a, b = emu.load_tensors("in.npz").values()
    assert 1 <= a.min() < a.max() <= 2
    same_bits(np.load("y.npy"), emu.matmul(a, b, target="h100", split_k={"count": 2, "partials": "bf16"}))
    cli("run mul --inputs a=y.npy --set b=.5 --target ieee --out half.npy")
    same_bits(np.load("half.npy"), np.load("y.npy") / 2)


def test_verify_says_where_a_file_of_ours_came_from(cli):
    cli(f"run {PRODUCT} --target h100 --out y.safetensors")
    assert "nothing about hardware" in cli(f"verify {PRODUCT} --target h100 --outputs y.safetensors")
    assert "other inputs" in cli(f"verify {PRODUCT} --seed 1 --target h100 --outputs y.safetensors", 1)


def test_compare(cli):
    x = normal(np.random.default_rng(0), "e4m3", (4, 5))
    emu.save_tensors("golden.safetensors", {"y": x})
    x.tofile("dump.bin")
    np.save("void.npy", x)
    for files in ("dump.bin golden.safetensors", "golden.safetensors void.npy", "dump.bin:e4m3:4x5 dump.bin"):
        assert "e4m3[4, 5]: all 20 elements match" in cli(f"compare {files}")
    from_bits(x.view(np.uint8) ^ 1, "e4m3").tofile("dump.bin")
    assert not cli("compare dump.bin golden.safetensors --json", 1)["passed"]
    cli("compare dump.bin golden.safetensors --standard ulp")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.toml --target h100", "absent.toml: cannot read the file"),
        ("run matmull --target h100", "Did you mean 'matmul'"),
        ("run matmul --target h100", "--inputs a=bf16:64x64 b=bf16:64x64"),
        (f"run {PRODUCT}", "--target"),
        (f"run {PRODUCT} --target h100 v100 --out y.npz", "v100 has no default instruction for bf16"),
        (f"run {PRODUCT} --target h100 --set splitk=2", "Did you mean 'split_k'"),
        (f"run {PRODUCT} --target h100 --set c=text", "a tensor or a number"),
        (f"run {PRODUCT} --target h100 --backend referenc", "Did you mean 'reference'"),
        (f"run {PRODUCT} --target h100 --out absent/y.npz", "does not exist"),
        (f"run {PRODUCT} --target h100 --out y.npz --save-inputs y.npz", "the same file"),
        (f"run {PRODUCT} a=f16:8x64 --target h100", "given twice"),
        (f"run {PRODUCT} d=f32:8x8 --target h100", "unknown input 'd'"),
        (f"run {PRODUCT} c=f32:8by8 --target h100", "a shape is written like 64x4096"),
        (f"run {KERNEL} --target h100", "--dim M=64"),
        (f"run {KERNEL} --target h100 --dim N=3", "unknown dimension 'N'"),
        (f"run {KERNEL} --target h100 --dim M=99999999999", "of memory"),
        (f"run {KERNEL} --target h100 --dim M=1 --range a=2:1", "two finite numbers in order"),
        (f"run {KERNEL} --target h100 --inputs a=bf16:4x512", "the kernel has e4m3[M, 512]"),
        (f"run {KERNEL} --target h100 --inputs weights.txt", "expected a file that ends in"),
        (f"verify {PRODUCT} --target h100", "either --outputs"),
        (f"verify {PRODUCT} --target h100 --outputs y=f32:8x8", "must come from a file"),
        ("compare a.bin b.bin", "cannot read"),
        ("targets --toml", "one target"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(cli, line, message):
    assert message in cli(line, 2)
    assert not os.listdir()


def test_an_error_is_json_too(cli):
    assert "Did you mean 'h100'" in cli("targets h10 --json", 2)["error"]


def test_a_misspelt_tensor_is_not_quietly_generated(cli):
    np.savez("in.npz", bais=np.zeros(128, np.float32), other=np.zeros(1))
    assert "Did you mean 'bias'" in cli(f"run {KERNEL} --dim M=1 --target h100 --inputs in.npz", 2)


def test_a_targets_name_cannot_steer_the_path_or_the_terminal(cli):
    Path("chip.toml").write_text('version = 1\nbase = "h100"\nname = "../x\\u001b[2J"')
    assert "\x1b" not in cli(f"run {PRODUCT} --target h100 chip.toml --out y.npy")
    assert sorted(os.listdir()) == ["chip.toml", "y.___x__2J.npy", "y.h100.npy"]


def test_long_work_shows_progress_on_a_terminal():
    program = """
from emu.cli import main
from emu.host import progress
progress._QUIET_SECONDS = 0
main("run matmul --inputs a=f16:600x600 b=f16:600x600 --target h100".split())
"""
    reader, writer = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(
        [sys.executable, "-c", program], stderr=writer, stdout=subprocess.DEVNULL, env=environment, cwd=ROOT, check=True
    )
    os.write(writer, b"end")
    assert b"matmul" in os.read(reader, 4000)
    os.close(reader)
    os.close(writer)
