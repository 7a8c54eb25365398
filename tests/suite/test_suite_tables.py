"""Reading tables, and the kernels and inputs that their rows stand for."""

import csv
import hashlib
from pathlib import Path

import numpy as np
import pytest
from suites import EXAMPLE, case, read_csv, write_table
from support import same_bits

import emu
from emu.suite.inputs import storage_of
from emu.suite.tables.aclnn import APIS
from emu.suite.tables.cases import Problems, read_cases
from emu.suite.tables.plans import plan_of

CLEAN = """testcase_name,api_name,tensor_view_shapes,tensor_dtypes,attributes,absolute_precision,is_enabled,remark
one,aclnnSoftmax,"((4,6),(4,6))","('bf16',)",{'dim':-1},0.001,True,NOTE
two,sum,"((4,),)","('f32',)","{'axis':0,'keepdims':True}",,,
off,neg,"((1,),)","('f32',)",,,False,
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cases_of(path):
    problems = Problems()
    found = read_cases([Path(path)], problems).cases
    assert problems == []
    return found


def planned(**row):
    [found] = cases_of(write_table([case("c", **row)]))
    return plan_of(found)


def inputs_of(plan, name="c", seed=0):
    return {operand.name: operand.view.of(storage_of(operand, name, seed)) for operand in plan.operands}


def delimited(text, delimiter):
    return "\n".join(delimiter.join(row) for row in csv.reader(text.splitlines()))


SAVED = {
    "semicolons": lambda text: ("sep=;\n" + delimited(text, ";").replace("0.001", "0,001")).encode(),
    "tabs": lambda text: delimited(text, "\t").encode("utf-16"),
    "no mark": lambda text: text.encode("utf-16-le"),
    "mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "GBK": lambda text: text.replace("(4,6)", "\uff084\uff0c6\uff09").encode("gbk"),
    "title and blanks": lambda text: ('Nightly, "v2\n\n' + text.replace("\n", "\n,,,\n\n# a comment\n")).encode(),
    "case": lambda text: (
        text.replace("testcase_name,api_name", "TestCase Name,API_NAME").replace("True", "TRUE").encode()
    ),
    "spaces": lambda text: text.replace(",", " , ").encode(),
    "curly": lambda text: text.replace("'", "\u2019").replace('"(', "\u201c(").replace(')"', ")\u201d").encode(),
    "no quotes": lambda text: text.replace('"', "").encode(),
    "no last commas": lambda text: text.replace("((4,),)", "((4))").replace("('f32',)", "f32").encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_table_as_people_save_it(save):
    text = CLEAN.replace("NOTE", "\u5907\u6ce8")
    Path("clean.csv").write_text(text, encoding="utf-8")
    Path("saved.csv").write_bytes(save(text))
    clean, saved = cases_of("clean.csv"), cases_of("saved.csv")
    assert [found.values for found in saved] == [found.values for found in clean]
    assert [(found.name, found.cells["remark"]) for found in saved] == [("one", "\u5907\u6ce8"), ("two", "")]
    assert clean[1].values["attributes"] == {"axis": 0, "keepdims": True}


def test_western_text_is_not_taken_for_chinese():
    Path("t.csv").write_bytes(CLEAN.replace("NOTE", "d\u00e9j\u00e0").replace("'", "\u2018").encode("cp1252"))
    assert cases_of("t.csv")[0].cells["remark"] == "d\u00e9j\u00e0"


def test_a_workbook():
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["A cover sheet"])
    sheet, rows = book.create_sheet("cases"), read_csv(EXAMPLE)
    for row in (["A title"], [], [None, *rows[0], "is_enabled"]):
        sheet.append(row)
    for row in rows:
        sheet.append([None, *(float(cell) if cell.isdecimal() else cell or None for cell in row.values()), True])
    book.save("t.xlsx")
    assert [found.values for found in cases_of("t.xlsx")] == [
        found.values | {"is_enabled": True} for found in cases_of(EXAMPLE)
    ]
    assert cases_of("t.xlsx")[0].place == "t.xlsx, sheet 'cases', row 4"


BAD_CELLS = [
    ("tensor_view_shapes", "((4,4),", "is not a literal"),
    ("tensor_view_shapes", "((4,-4),)", "is not a shape"),
    ("tensor_view_shapes", "((2,),(2,),(2,))", "lists 2 outputs"),
    ("tensor_view_shapes", "((2,),(3,))", "but the op gives f32[2]"),
    ("tensor_view_shapes", "(" * 500 + ")" * 500, "is not a literal"),
    ("tensor_dtypes", "('flaot32',)", "Did you mean 'float32'"),
    ("tensor_dtypes", "('f32','f32')", "2 entries for 1 tensors"),
    ("attributes", "{'a': open('evaluated','w')}", "never run as code"),
    ("attributes", "{'axsi': 1}", "unknown attribute"),
    ("tensor_storage_shapes", "((3,5),)", "its storage [3, 5] has 15"),
    ("tensor_view_strides", "((1,),)", "do not fit the shape"),
    ("output_tensor_indexes", "(1,)", "from 0 to 0"),
    ("input_data_ranges", "((2,1),)", "from low to high"),
    ("input_data_ranges", "((1e39,1e40),)", "has no value from"),
    ("precision_tolerances", "((0.1,),)", "(rtol, ptol)"),
    ("priority", "high", "a whole number"),
    ("is_enabled", "maybe", "True or False"),
    ("target", "h101", "Did you mean 'h100'"),
    ("standard", "ulps", "Did you mean 'ulp'"),
    ("api_name", "absent.toml", "cannot read the file"),
    ("testcase_name", "CASE0", "duplicate of that in t.csv, row 2"),
]


def test_every_bad_cell_is_reported_at_once(cli):
    write_table([case(f"case{at}") | {column: text} for at, (column, text, _) in enumerate(BAD_CELLS)])
    lines = cli("suite t.csv", 2).splitlines()
    for at, (column, _, cause) in enumerate(BAD_CELLS):
        assert [line for line in lines if f"t.csv, row {at + 2}, column {column}: " in line and cause in line], cause
    assert [path.name for path in Path().iterdir()] == ["t.csv"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no row names the columns"),
        ("testcase_name,api_name\n", "the tables have none"),
        (CLEAN.replace("NOTE", '"open'), 'opens a "'),
        (CLEAN.replace("NOTE", "a,b"), "9 cells, but the header has 8"),
        (CLEAN.replace("remark", "API name"), "api_name twice"),
        ("PK\x03\x04", "xlsx"),
    ],
)
def test_bad_tables(cli, text, cause):
    Path("t.csv").write_text(text)
    assert cause in cli("suite t.csv", 2)


def test_what_we_lack_is_unsupported(cli):
    rows = [
        case("op", "aclnnFlashAttentionScore"),
        case("format", tensor_formats="('FRACTAL_NZ',)"),
        case("type", dtypes=("complex64",)),
        case("promotion", "aclnnAdd", ((2,), (2,)), ("f16", "f32")),
        case("unit", "matmul", ((2, 2), (2, 2)), ("e4m3",), target="a100"),
        case("files", manual_golden_binaries="('a.bin',)"),
    ]
    write_table([*rows, case("fine", tensor_formats="('ND',)")])
    found = cli("suite t.csv --validate --json")
    assert [row["testcase_name"] for row in found["unsupported"]] == [row["testcase_name"] for row in rows]
    assert "no case could run" in cli("suite t.csv --name op type --json", 2)["notes"]


@pytest.mark.parametrize(
    ("selection", "count"), [("--name 'softmax*' embedding", 3), ("--op matmul", 2), ("--priority 1-2 --op gather", 1)]
)
def test_selection(cli, selection, count):
    assert cli(f"suite {EXAMPLE} {selection} --validate --json")["total"] == count
    assert "none is selected" in cli(f"suite {EXAMPLE} {selection.split('--priority')[0]} --priority 9", 2)


def test_a_kernel_table():
    row = {"op_name": "MatMul", "input_shapes": ((2, 3), (3, 4), None), "input_dtypes": ("fp16",)}
    [found] = cases_of(write_table([row | {"output_shapes": "ELEWISE", "output_dtypes": ("bfloat16",)}]))
    plan = plan_of(found)
    assert repr(plan.kernel) == "<emu.Kernel (a: f16[2, 3], b: f16[3, 4]) -> (y: bf16[2, 4]), 2 op(s)>"
    assert (found.name, plan.absent) == ("auto_testcase_name_1", (2,))


def test_ranges_and_planted_values():
    layout = {"tensor_storage_shapes": ((200, 300),), "tensor_view_strides": ((1, 300),), "tensor_view_offsets": (7,)}
    x = inputs_of(planned(shapes=((100, 200),), input_data_ranges="((1,3,inf,nan,-0),)", **layout))["x"]
    assert (x.shape, x.strides) == ((100, 200), (4, 1200))
    planted = [x == 1, x == 3, x == np.inf, np.isnan(x), (x == 0) & np.signbit(x)]
    assert [round(found.mean() * 20) for found in planted] == [1] * 5
    assert 1 < x[~sum(planted).astype(bool)].min() < 1.01
    few = inputs_of(planned(shapes=((3,),), input_data_ranges="((1,3,9),)", tensor_storage_shapes=((99,),)))["x"]
    assert few.tolist() == [1, 3, 9]
    wide = inputs_of(planned(shapes=((9999,),), dtypes="bf16", input_data_ranges="((-inf,inf),)"))["x"].astype(float)
    assert (abs(wide) < 1e-20).mean() > 0.1 < (abs(wide) == np.inf).mean()


@pytest.mark.parametrize("dtype", ["f64", "f16", "e4m3", "e5m2fnuz", "e2m1", "e8m0", "int4", "uint64", "bool"])
@pytest.mark.parametrize("bounds", [None, (0.1, 1.7), (1, 1), (-1e30, 1e30)])
def test_every_type_stays_in_its_range(dtype, bounds):
    x = inputs_of(planned(api="identity", shapes=((500,),), dtypes=dtype, input_data_ranges=(bounds,)))["x"].astype(
        float
    )
    low, high = bounds or (-2, 2)
    assert low <= x.min() <= x.max() <= high


def test_inputs_follow_the_documented_hash():
    """SplitMix64 in Python's integers, so no numpy version can change it."""

    def words(key):
        state = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little")
        for _ in range(40):
            state = word = (state + 0x9E3779B97F4A7C15) % 2**64
            word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
            yield word ^ word >> 31

    drawn = [word % 1001 for word in words("5:c:input:0")]
    expected = [
        (0, 1000)[w >> 2 & 1] if w % 4 == 0 else x for x, w in zip(drawn, words("5:c:input:0:planted"), strict=True)
    ]
    for which, word in zip((0, 1), words("5:c:input:0:places"), strict=False):
        expected[20 * which + word % 20] = 1000 * which
    plan = planned(shapes=((40,),), dtypes="int32", input_data_ranges=(0, 1000))
    assert inputs_of(plan, seed=5)["x"].tolist() == expected
    assert inputs_of(plan, "other", 5)["x"].tolist() != expected


def test_attributes_fix_tensors_and_scalars():
    plan = planned(api="gather", shapes=((4, 2), (3,)), dtypes=("f32", "int64"), attributes={"indices": [3, 0, 3]})
    assert inputs_of(plan)["indices"].tolist() == [3, 0, 3]
    plan = planned(api="aclnnMuls", scalar_dtypes=("f16",), attributes={"other": 0.1})
    same_bits(inputs_of(plan)["other"], np.array(0.1, np.float16))


UNARY = "Abs Neg Relu Sqrt Rsqrt Exp Exp2 Log Tanh Erf Sigmoid Sin Cos Floor Ceil Trunc Round Reciprocal"
X, PAIR = ((3, 8),), ((3, 8), (8,))
ACLNN = {
    **{name: (X, {}, f"torch.{name.lower()}(a)") for name in UNARY.split()},
    **{name: (PAIR, {}, f"torch.{name.lower()}(a, b)") for name in ("Mul", "Div", "Maximum", "Minimum")},
    **{f"{name}Tensor": (PAIR, {}, f"a.{name.lower()}(b)") for name in ("Eq", "Ne", "Lt", "Le", "Gt", "Ge")},
    **{f"{name}Scalar": (X, {"other": 2}, f"a.{name.lower()}(2)") for name in ("Eq", "Ne", "Lt", "Le", "Gt", "Ge")},
    **{name: (PAIR, {"alpha": 3}, f"a.{name.lower()}(b, alpha=3)") for name in ("Add", "Sub")},
    **{f"{name}s": (X, {"other": 2, "alpha": 3}, f"a.{name.lower()}(2, alpha=3)") for name in ("Add", "Sub")},
    **{f"{name}s": (X, {"other": 3}, f"a.{name.lower()}(3)") for name in ("Mul", "Div")},
    **{name: (((3, 8), (8, 2)), {"cubeMathType": 1}, "a @ b") for name in ("Matmul", "Mm", "BatchMatMul")},
    **{
        name: (X, {"dim": 0, "keepdim": True}, f"a.{name.lower()}(0, True)")
        for name in ("Amax", "Amin", "Mean", "ArgMax", "ArgMin")
    },
    "LogicalAnd": (PAIR, {}, "a & b", "bool"),
    "LogicalOr": (PAIR, {}, "a | b", "bool"),
    "LogicalNot": (X, {}, "~a", "bool"),
    "Silu": (X, {}, "F.silu(a)"),
    "Gelu": (X, {}, "F.gelu(a)"),
    "GeluV2": (X, {"approximate": 1}, "F.gelu(a, approximate='tanh')"),
    "PowTensorTensor": (PAIR, {}, "a ** b"),
    "PowTensorScalar": (X, {"exponent": 2.5}, "a ** 2.5"),
    "Clamp": (X, {"clipValueMax": 0.5}, "a.clamp(max=0.5)"),
    "SWhere": (((8,), *PAIR), {}, "torch.where(a, b, c)", "bool", "f32", "f32"),
    "Cast": (X, {"dtype": 3}, "a.to(torch.int32)"),
    "Softmax": (X, {"dim": 0}, "a.softmax(0)"),
    "Addmm": (((2,), (3, 8), (8, 2)), {"alpha": 2, "beta": 3}, "torch.addmm(a, b, c, alpha=2, beta=3)"),
    "Convolution": (
        ((1, 4, 6, 7), (6, 2, 2, 3), (6,)),
        {"stride": [2, 1], "padding": [1, 2], "groups": 2},
        "F.conv2d(a, b, c, (2, 1), (1, 2), groups=2)",
    ),
    "LayerNorm": ((*PAIR, (8,)), {"normalized_shape": [8]}, "torch.native_layer_norm(a, [8], b, c, 1e-5)"),
    "RmsNorm": (PAIR, {}, "F.rms_norm(a, [8], b, 1e-6), (a.square().mean(1, True) + 1e-6).rsqrt()"),
    "ReduceSum": (X, {"dims": [1], "keepDims": False}, "a.sum(1)"),
    "Cumsum": (X, {"dim": 1}, "a.cumsum(1)"),
    "Topk": (X, {"k": 2}, "tuple(x[:, :2] for x in a.sort(descending=True, stable=True))"),
    "Cat": ((((2, 3), (2, 1)),), {"dim": 1}, "torch.cat([a, b], 1)"),
    "Permute": (X, {"dims": [1, 0]}, "a.T"),
    "Gather": (((3, 8), (3, 2)), {"dim": 1}, "a.gather(1, b)", "f32", "int64"),
    "IndexSelect": (((3, 8), (5,)), {"dim": 1}, "a.index_select(1, b)", "f32", "int64"),
    "GatherV2": (((3, 8), (5,)), {"dim": 0}, "a[b]", "f32", "int64"),
    "SplitTensor": (X, {"splitSections": 3, "dim": 1}, "a.split(3, 1)"),
    "Nonzero": (X, {}, "a.nonzero()", "int8"),
    "NonzeroV2": (X, {}, "a.nonzero().T", "int8"),
    "MaskedSelect": (PAIR, {}, "a.masked_select(b)", "f32", "bool"),
    "InplaceFillTensor": (((3,), ()), {}, "a.clone().fill_(b)"),
    "InplaceFillScalar": (X, {"value": 2.5}, "a.clone().fill_(2.5)"),
    "Embedding": (((3, 8), (5, 2)), {}, "F.embedding(b, a)", "f32", "int64"),
}


@pytest.mark.parametrize("name", APIS)
def test_an_aclnn_name_means_what_torch_computes(name):
    torch = pytest.importorskip("torch")
    shapes, attributes, expression, *dtypes = ACLNN[name.removeprefix("aclnn")]
    plan = planned(api=name, shapes=shapes, dtypes=tuple(dtypes or ["f32"]), attributes=attributes)
    inputs = {key: torch.from_numpy(x) for key, x in inputs_of(plan).items()}
    expected = eval(
        expression, {"torch": torch, "F": torch.nn.functional, **dict(zip("abc", inputs.values(), strict=False))}
    )
    outputs = tuple(emu.run(plan.kernel, inputs, target="ieee").values())
    torch.testing.assert_close(outputs, expected if isinstance(expected, tuple) else (expected,))
