"""Today's times beside the first release's, which is taken from git. Each runs in a process of its own, in turns."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.timing import figure, heading, milliseconds, row

FIRST_RELEASE = "05272de"
ROOT = Path(__file__).parents[1]

_TIMING = """
import json, timeit
import emu, numpy as np

a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024), np.float32)
times = {}
for unit in ("h100 bf16", "h100 e4m3", "a100 bf16", "mi300x bf16", "h100 int8"):
    target, dtype = unit.split()
    operands = [emu.cast(x * (40 if dtype == "int8" else 1), dtype, saturate=True) for x in (a, b)]
    times[unit] = min(timeit.repeat(lambda: emu.matmul(*operands, target=target), number=1, repeat=5))
print(json.dumps(times))
"""


def times_in(folder: Path | str) -> dict[str, float]:
    environment = os.environ | {"EMU_NUM_THREADS": "1", "PYTHONPATH": str(folder)}
    return json.loads(subprocess.check_output([sys.executable, "-c", _TIMING], cwd=folder, env=environment))


def main() -> None:
    heading("1024-cubed GEMM beside the first release, on one thread", "Unit", "Time", "First release", "Ratio")
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "emu"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as first, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(first, filter="data")
        rounds = [(times_in(ROOT), times_in(first)) for _ in range(3)]
    for unit in rounds[0][0]:
        now, then = (min(times[unit] for times in side) for side in zip(*rounds, strict=True))
        row(unit, milliseconds(now), milliseconds(then), figure(now / then))
