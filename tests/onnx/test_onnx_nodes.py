"""ONNX's own node tests: each passes or is refused, and none is silently wrong."""

import warnings

import numpy as np
import pytest
from support import ROOT

import emu

onnx = pytest.importorskip("onnx")

from onnx.backend.test.case.node import collect_testcases

from emu.onnx.operators import OPERATORS

EXPANDED = {"Attention", "GroupNormalization", "HardSwish", "RotaryEmbedding", "Swish"}


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def outcome(case):
    try:
        prepared = emu.onnx.Backend.prepare(case.model)
        for inputs, expected in case.data_sets:
            for actual, wanted in zip(prepared.run(list(map(as_array, inputs))), map(as_array, expected), strict=True):
                assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
                # ONNX's own runner allows bfloat16 two units in the last place.
                rtol = max(case.rtol, 2**-6) if actual.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(actual.astype(np.float64), wanted.astype(np.float64), rtol, case.atol)
    except emu.EmuError as error:
        return f"refused: {error}"
    except AssertionError as error:
        return f"wrong: {error}"
    return "passed"


def test_node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    imported = OPERATORS.keys() | EXPANDED
    assert all(f"`{name}`" in (ROOT / "docs/onnx.md").read_text() for name in EXPANDED)
    cases = [case for case in cases if all(node.op_type in imported for node in case.model.graph.node)]
    # ONNX's own reference evaluator fails these.
    cases = [case for case in cases if not ("small_log_probability" in case.name and "expanded" in case.name)]
    outcomes = {case.name: outcome(case) for case in cases}
    assert {name: found for name, found in outcomes.items() if found.startswith("wrong")} == {}
    assert list(outcomes.values()).count("passed") >= 1486
