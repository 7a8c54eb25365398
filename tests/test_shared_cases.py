"""The scripts in the shared data's cases. Each asserts its own right value."""

import runpy

import pytest
from support import shared_files

EXTRAS = {"triton": ["triton"], "models": ["torch", "onnx"], "explain": []}
CASES = [path for folder in EXTRAS for path in shared_files(f"cases/{folder}/*.py")]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path and path.stem)
def test_case(path, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(path)])
    for extra in EXTRAS[path.parent.name]:
        pytest.importorskip(extra)
    runpy.run_path(str(path), run_name="__main__")
