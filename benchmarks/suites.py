"""`emu suite` on small cases."""

import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.timing import heading, row


def main() -> None:
    heading("Suites of small cases, with start-up", "Cases", "Time", "Cases a second", "The parent's peak memory")
    with tempfile.TemporaryDirectory() as folder:
        _run(Path(folder), 200)
        for count in (1_000, 10_000):
            seconds, peak = _run(Path(folder), count)
            row(f"{count:,}", f"{seconds:.1f} s", f"{count / seconds:.0f}", f"{peak / 1e6:.0f} MB")


def _run(folder: Path, count: int) -> tuple[float, int]:
    with (folder / "cases.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["testcase_name", "api_name", "tensor_view_shapes", "tensor_dtypes", "target"])
        for at in range(count):
            m, k, n = 4 + at % 13, 16 + at % 47, 4 + at % 29
            api, shapes = [
                ("aclnnMatmul", ((m, k), (k, n), (m, n))),
                ("aclnnSoftmax", ((m, k), (m, k))),
                ("aclnnAdd", ((m, k), (k,), (m, k))),
                ("layer_norm", ((m, k), (k,), (k,))),
            ][at % 4]
            writer.writerow([f"case_{at}", api, shapes, "bf16", "h100"])
    command = [sys.executable, "-m", "emu", "suite", "cases.csv", "--results", "results.csv", "results.html"]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.1)
    assert process.returncode == 0
    return time.perf_counter() - start, peak
