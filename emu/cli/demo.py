"""`emu demo`. Every figure that it prints is computed as it runs."""

import numpy as np

import emu
from emu.check.evidence import evidence_of
from emu.check.report import decimal, hexadecimal
from emu.cli import terminal
from emu.isa.target_file import find_target
from emu.kernels.inputs import complete_inputs

_ROWS, _DEPTH = 64, 1024
_OPERANDS = f"--inputs a=e4m3:{_ROWS}x{_DEPTH} b=e4m3:{_DEPTH}x{_ROWS}"
_NEXT = (
    "emu targets h100",
    f"emu run matmul {_OPERANDS} --target h100 l40s b200",
    f"emu run matmul {_OPERANDS} --target l40s --out y.safetensors",
    f"emu verify matmul {_OPERANDS} --target h100 --outputs y.safetensors",
)


def demo(as_json: bool) -> None:
    operands = emu.kernel(a=("e4m3", [_ROWS, _DEPTH]), b=("e4m3", [_DEPTH, _ROWS]))
    product = operands(lambda a, b: emu.matmul(a, b))
    promoted = operands(lambda a, b: emu.matmul(a, b, promote_every=128))
    inputs = complete_inputs(product, {}, {}, 0, {})
    # These products span under 53 bits, so float64 adds them exactly.
    exact = emu.run(product, inputs, target="ieee", backend="float64")["y"]
    chips = []
    for target, kernel in (("l40s", product), ("h100", product), ("h100", promoted), ("b200", product)):
        y, evidence = emu.run(kernel, inputs, target=target)["y"], evidence_of(kernel, find_target(target))
        chips.append(
            {
                "target": target,
                "schedule": evidence["units"][0]["instruction"]
                + (", promoted every 128" if kernel is promoted else ""),
                "evidence": evidence["evidence"],
                "first": decimal(y[0, 0, ...]),
                "first_bits": hexadecimal(y[0, 0, ...]),
                "inexact": int((y != exact).sum()),
                "max_error": float(abs(y - exact).max()),
            }
        )
    right = operands(lambda a, b: emu.cast(emu.matmul(a, b), "bf16"))
    planted = operands(lambda a, b: emu.cast(emu.matmul(a, b), "bf16", rounding="toward_zero"))
    wrong, golden = (emu.run(kernel, inputs, target="h100")["y"] for kernel in (planted, right))
    tolerant = bool(np.allclose(wrong.astype(np.float32), golden.astype(np.float32), rtol=1e-2, atol=1e-2))
    verdict = emu.compare({"y": wrong}, {"y": golden}, target="h100")
    small_sum = emu.matmul(
        np.array([3, 8], np.float16), np.array([8, 4], np.float16), emu.cast(-1, "f32"), target="gfx1100"
    )
    if as_json:
        parts = {"chips": chips, "allclose": tolerant, "bits": verdict.to_json(), "rdna3": float(small_sum)}
        terminal.show_json(parts | {"next": _NEXT})
        return
    rows = [[*list(chip.values())[:-1], f"{chip['max_error']:.2g}"] for chip in chips]
    header = ["target", "instruction", "evidence", "y[0, 0]", "bits", f"inexact of {exact.size:,}", "max error"]
    terminal.show(
        f"1. One fp8 GEMM, e4m3[{_ROWS}, {_DEPTH}] x e4m3[{_DEPTH}, {_ROWS}], gives other bits on each chip.\n",
        *terminal.table(header, [["exact", "", "", str(exact[0, 0]), "", 0, "0"], *rows]),
        "\n2. A planted bug: the epilogue truncates to bf16 where it should round.\n",
        f"numpy.allclose(rtol=1e-2, atol=1e-2): {'PASS' if tolerant else 'FAIL'}",
        f"emu: {verdict}",
        "\n3. Even small integers are not safe. On an RDNA3 card, such as a Radeon RX 7900:\n",
        f"3 x 8 + 8 x 4 - 1 = {decimal(small_sum)} ({hexadecimal(small_sum)})",
        "\n4. Try next:\n",
        *(f"  {command}" for command in _NEXT),
    )
