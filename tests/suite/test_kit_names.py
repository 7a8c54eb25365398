"""The names and forms of ops-test-kit's tables. Expected values are numpy's and PyTorch's."""

import csv
from pathlib import Path

import numpy as np
import pytest
from support import SHARED

import emu
from emu.errors import UnsupportedError
from emu.suite.inputs import storage_of
from emu.suite.tables import kit
from emu.suite.tables.apis import find_api
from emu.suite.tables.cases import Problems, read_cases
from emu.suite.tables.plans import plan_of

FORMS = SHARED / "cases/files/kit_forms.csv"
EXPECTED = {
    "absent_operands": lambda a, b: a @ b.T,
    "list_in": lambda *parts: np.concatenate(parts),
    "list_out": lambda x: np.split(x, 2),
    "axis_as_a_tensor": lambda axis, x: np.split(x, 3),
    "axes_as_a_tensor": lambda x, axes: x.min(),
    "no_range": np.zeros_like,
    "length_from_the_data": lambda x, mask: x[np.broadcast_to(mask != 0, x.shape)],
    "positions": np.argwhere,
    "in_place_and_one_value": lambda x, value: np.full(6, 7),
    "padding_on_each_side": lambda x, w: np.pad(np.einsum("nchw,fcij->nfhw", x, w), [(0, 0)] * 2 + [(1, 1)] * 2),
    "torch_name": lambda a, b: a + 3 * b,
    "torch_with_an_output": np.matmul,
    "torch_in_place": lambda x: np.maximum(x, 0),
    "tensorflow_name": np.matmul,
}


def computed(case):
    plan = plan_of(case)
    inputs = {operand.name: storage_of(operand, case.name, 0) for operand in plan.operands}
    return list(inputs.values()), list(emu.run(plan.kernel, inputs, target="ieee").values())


def row(tmp_path, **cells):
    with open(path := tmp_path / "t.csv", "w", newline="") as file:
        csv.writer(file).writerows([cells, cells.values()])
    [case] = read_cases([path], Problems()).cases
    return case


@pytest.mark.skipif(not FORMS.exists(), reason="the shared cases are absent")
def test_every_form(cli):
    cases = read_cases([FORMS], Problems()).cases
    assert [case.name for case in cases] == list(EXPECTED)
    for case in cases:
        inputs, outputs = computed(case)
        expected = EXPECTED[case.name](*(x.astype(float) for x in inputs))
        for ours, theirs in zip(outputs, expected if isinstance(expected, list) else [expected], strict=True):
            assert ours.shape == np.shape(theirs)
            np.testing.assert_allclose(ours.astype(float), theirs, rtol=2**-8, atol=1e-5)
    assert "14 PASS" in cli(f"suite {FORMS} --backend reference --strict --out results")


@pytest.mark.parametrize("name", [name for name in kit.APIS if name.startswith("torch.")])
def test_a_torch_name_means_what_it_does_there(name, tmp_path):
    torch, stem = pytest.importorskip("torch"), name.rpartition(".")[2]
    floats, batch = [(3, 3)] * 3, [(2, 3, 3)] * 2
    shapes, dtypes, attributes = {
        "bmm": (batch, ["f32"], {}),
        "cat": ([floats], ["f32"], {"dim": 1}),
        "clamp": (floats[:1], ["f32"], {"min": 0.5, "max": 1.0}),
        "gather": (floats[:2], ["f32", "int64"], {"dim": 1}),
        "index_select": ([(3, 3), (2,)], ["f32", "int64"], {"dim": 1}),
        "layer_norm": (floats[:1], ["f32"], {"normalized_shape": (3,)}),
        "linear": ([(2, 3), (4, 3), (4,)], ["f32"], {}),
        "masked_select": (floats[:2], ["f32", "bool"], {}),
        "permute": (floats[:1], ["f32"], {"dims": (1, 0)}),
        "topk": (floats[:1], ["f32"], {"k": 2}),
        "where": (floats, ["bool", "f32", "f32"], {}),
        **{f"conv{rank}d": ([(2, 2, *[4] * rank), (3, 2, *[2] * rank)], ["f32"], {"padding": 1}) for rank in (1, 2, 3)},
        **dict.fromkeys(("softmax", "cumsum", "sum", "amax", "argmin"), (floats[:1], ["f32"], {"dim": 0})),
        "argmax": (floats[:1], ["f32"], {}),
    }.get(stem) or (floats[: len(find_api(name, Path()).tensors)], ["f32"], {})
    cells = {"tensor_view_shapes": shapes, "tensor_dtypes": dtypes, "attributes": attributes}
    inputs, outputs = computed(row(tmp_path, api_name=name, **cells))
    tensors, function = list(map(torch.from_numpy, inputs)), torch
    for part in name.split(".")[1:]:
        function = getattr(function, part)
    if stem in ("gather", "index_select"):
        tensors.insert(1, attributes.pop("dim"))
    expected = function(*([tensors] if stem == "cat" else tensors), **attributes)
    np.testing.assert_allclose(outputs[0], expected[0] if stem == "topk" else expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({"api_name": "os.system"}, "unknown op"),
        ({"api_name": "torch.abs", "attributes": {"colour": 1}}, "attributes: unknown attribute"),
        ({"api_name": "torch.abs", "tensor_formats": "(29,)"}, "format FRACTAL_NZ"),
        ({"api_name": "reduce_min", "tensor_view_shapes": "((4,),(1,))"}, "the attributes must give"),
    ],
)
def test_a_row_that_we_cannot_run(cells, reason, tmp_path):
    with pytest.raises(UnsupportedError, match=reason):
        plan_of(row(tmp_path, **{"tensor_view_shapes": "((4,),)", "tensor_dtypes": "('int32',)"} | cells))
