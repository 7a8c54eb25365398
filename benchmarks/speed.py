"""Prints the tables of docs/speed.md: `python -m benchmarks.speed [SECTION...]`."""

import argparse
import importlib
import platform

import numba
import numpy as np
from threadpoolctl import threadpool_info

from benchmarks.timing import ALL_THREADS
from emu.host.cpu import cpu_name
from emu.host.routine import float_lanes

SECTIONS = (
    *("gemm", "release", "shapes", "ops", "simulator", "races", "backends", "models"),
    *("suites", "comparing", "finding", "pytorch", "quantized", "device"),
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; by default all")
    chosen = parser.parse_args().sections or SECTIONS
    if strays := set(chosen) - set(SECTIONS):
        parser.error(f"unknown section {strays.pop()!r}")
    machine = f"{cpu_name()} with {32 * float_lanes()}-bit vectors, {ALL_THREADS} cores"
    print(f"{machine}, Python {platform.python_version()}, numba {numba.__version__}, numpy {np.__version__}")
    for library in threadpool_info():
        if library["user_api"] == "blas":
            print(f"numpy's BLAS: {library['internal_api']} {library['version']}, kernel {library.get('architecture')}")
    for section in chosen:
        importlib.import_module(f"benchmarks.{section}").main()
