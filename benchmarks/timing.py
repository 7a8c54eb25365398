"""Timing our work beside a peer's, and printing the result as Markdown."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import emu
from emu.host.threads import thread_count

ALL_THREADS = thread_count()


def normal(dtype: str, *shape: int, seed: int = 0, scale: float = 1.0) -> Any:
    values = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)
    return emu.cast(values * np.float32(40) if "int8" in dtype else values, dtype, saturate=True)


@contextmanager
def our_threads(count: int) -> Iterator[None]:
    os.environ["EMU_NUM_THREADS"] = str(count)
    yield
    del os.environ["EMU_NUM_THREADS"]


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Ours, and the peers'."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)
    with our_threads(count), threadpool_limits(count):
        yield


def best_times(*calls: Callable[[], object], rounds: int = 5, repeats: int = 2) -> list[float]:
    """The least time of each call, in seconds. They take turns, so that a busy spell slows all alike."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for position, call in enumerate(calls):
            time.sleep(0.15 * (thread_count() > 1))  # Lets the peer's spinning threads go idle.
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                best[position] = min(best[position], time.perf_counter() - start)
    return best


def heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def figure(value: float, unit: str = "x") -> str:
    digits = f"{value:.3g}" if value < 1000 else f"{value:,.0f}"
    return f"{digits} {unit}"


def milliseconds(seconds: float) -> str:
    return figure(seconds * 1000, "ms")


def ratio_row(
    name: str, ours: Callable[[], object], peer_name: str, peer: Callable[[], object], rounds: int = 5
) -> None:
    our_time, peer_time = best_times(ours, peer, rounds=rounds)
    row(name, milliseconds(our_time), f"{peer_name}: {milliseconds(peer_time)}", figure(our_time / peer_time))


def extra_megabytes(setup: str, work: str) -> float:
    """How far `work` raises the resident memory of a fresh process above what it holds after `setup`."""
    program = "\n".join(
        [
            "import emu, psutil, re, pathlib",
            "from benchmarks.timing import normal",
            setup,
            "pathlib.Path('/proc/self/clear_refs').write_text('5')",  # Resets the peak.
            "before = psutil.Process().memory_info().rss",
            work,
            "peak = re.search(r'VmHWM:\\s+(\\d+)', pathlib.Path('/proc/self/status').read_text())[1]",
            "print(int(peak) * 1024 - before)",
        ]
    )
    return int(subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stdout) / 1e6
