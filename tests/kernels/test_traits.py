"""Whatever reads the ops' traits either handles each op or declines it, and none keeps a list of their names."""

import ast
import contextlib
import sys

import numpy as np
import pytest
from op_digests import NARROW_STEPS
from op_examples import EXAMPLES, declared_example, example_kernel
from support import ROOT

import emu
from emu.backends.onednn.backend import OneDnnBackend
from emu.check.bounds import bounds_of
from emu.errors import UnsupportedError
from emu.isa.tuned import TunedMachine
from emu.kernels import defining
from emu.kernels.evaluate import evaluate
from emu.kernels.example import Example
from emu.kernels.inputs import complete_inputs
from emu.kernels.natures import Exact, Layout, MatrixProduct, Monotonic, Nature
from emu.kernels.op import Operand, Real
from emu.kernels.ops.arithmetic import on_floats
from emu.kernels.registry import all_ops, find_op
from emu.passes.lowering import PASSES
from emu.passes.recipes import RECIPES

H100 = emu.targets()["h100"]

# explain has searches of its own for these options, in any op that takes them.
SEARCHED = {"instruction", "accumulate", "input_precision", "promote_every", "split_k", "remainder_first"}
SEARCHED_IN = {"cast": {"rounding", "saturate", "flush_subnormals"}, "pack": {"order"}, "unpack": {"order"}}
# These say what is computed, and not how it is rounded, so explain leaves them as they are.
MEANING = {
    *("axis", "axes", "keepdims", "shape", "start", "stop", "step", "before", "after", "length", "k", "largest"),
    *("window", "strides", "pads", "dilations", "groups", "group", "transpose_a", "transpose_b", "causal", "reduce"),
    *("exclusive", "reverse", "dtype", "out_dtype", "seed", "scale", "eps", "activation", "sign_of"),
}
DECLINED_IN = {"nvidia_approx": {"flush_subnormals"}}  # It is part of the instruction's name.


def small_case(op):
    kernel = example_kernel(op.name, declared_example(op))
    return kernel, complete_inputs(kernel, {}, {}, 0, {})


def bound(op):
    bounds_of(*small_case(op), H100)


def explain(op):
    known = SEARCHED | MEANING | SEARCHED_IN.get(op.name, set()) | DECLINED_IN.get(op.name, set())
    unknown = set(op.option_names) - known - op.alternatives.keys()
    assert not unknown, f"give {op} `alternatives` for {unknown}: the values to try, or () for none"
    for key, values in op.alternatives.items():
        for value in values:
            op.parse_options(op.example.options | {key: value})


def fuzzing(op):
    kernel = example_kernel(op.name, declared_example(op))
    assert emu.testing.fuzz(kernel, "emu", target=H100, examples=5, seed=0).passed


def passes(op):
    kernel, _ = small_case(op)
    for target in ("h100", "mi300x", "gfx1030"):
        for name in PASSES:
            recipe = RECIPES.get(name.removeprefix("to-"))
            if recipe and not recipe.on(emu.targets()[target]):
                with pytest.raises(UnsupportedError, match="Its recipes are"):
                    emu.lower(kernel, target=target, passes=[name])
            else:
                emu.lower(kernel, target=target, passes=[name])


def torch(op):
    pytest.importorskip("torch")
    from emu.torch.operators import why_lacking

    kernel, inputs = small_case(op)
    if why_lacking(kernel.nodes[0], kernel.types) is None:
        emu.run(kernel, inputs, target=H100, backend="torch")


def onnx(op):
    checker = pytest.importorskip("onnx").checker
    from emu.onnx.exporter import export

    kernel, inputs = small_case(op)
    with contextlib.suppress(UnsupportedError):
        checker.check_model(export(kernel, kernel.types_for(inputs)))


def triton(op):
    """It runs the machine's primitives on the device, so an op that computes without them must say that it does."""
    calls = []

    class Watched(TunedMachine):
        def __getattribute__(self, name):
            if name in ("cast", "apply", "fold", "fold_lanes", "chain"):
                calls.append(name)
            return super().__getattribute__(name)

    evaluate(*small_case(op), Watched(H100))
    moves_bits = isinstance(op.nature, Layout) or op.type_class == "conversion"
    assert calls or moves_bits or op.on_host, f"{op} uses no primitive, so it needs `on_host`"


def onednn(op):
    kernel, _ = small_case(op)
    reason = OneDnnBackend().why_unsupported(kernel, kernel.nodes[0], emu.targets()["ieee"])
    assert reason or op.multiplied


READERS = (bound, explain, fuzzing, passes, torch, onnx, triton, onednn)


@pytest.mark.parametrize("reader", READERS)
def test_every_op_is_handled_or_declined(reader):
    for op in all_ops().values():
        try:
            reader(op)
        except Exception as error:
            raise AssertionError(f"{reader.__name__} neither handles nor declines {op}") from error


@pytest.fixture
def new_ops():
    """The ops that a test defines are gone after it."""
    before = set(defining.enrolled)
    yield
    for name in set(defining.enrolled) - before:
        del defining.enrolled[name], defining.public_functions[name]


@pytest.mark.parametrize("reader", [bound, explain, fuzzing, passes, torch, onnx, triton])
def test_an_op_that_declares_too_little_is_noticed(reader, new_ops):
    def only_f32(x):
        assert x.dtype.name == "f32"
        return x

    example = Example(usual="int8") if reader is fuzzing else Example()

    @defining.op(only_f32, Nature() if reader is bound else Exact(), example=example)
    def careless(machine, x: Operand, *, slope: Real = 1.0):
        return x * slope

    with pytest.raises((AssertionError, NotImplementedError, UnsupportedError)):
        reader(find_op("careless"))


def _leaky(x, slope):
    return (x < 0).select(x * slope, x)


def test_one_definition_makes_an_op_that_works_everywhere(new_ops):
    pytest.importorskip("onnxruntime")

    @defining.op(
        on_floats,
        Monotonic(),
        alternatives={"slope": (0.01, 0.25)},
        equivalent=lambda x, slope: emu.where(x < 0, x * slope, x),
    )
    def leaky(machine, x: Operand, *, slope: Real = 0.01):
        return machine.apply(_leaky, emu.kernels.types.type_of(x).dtype, x, np.float32(slope)[...])

    for reader in READERS:
        reader(find_op("leaky"))
    x = np.float32([[-4, 1], [-4, 1]])
    kernel = emu.kernel(x=("f32", [2, 2]))(lambda x: leaky(emu.sum(x, 0), slope=0.5))
    for backend in ("emu", "reference", "torch", "onnxruntime"):
        assert emu.run(kernel, {"x": x}, target="ieee", backend=backend)["y"].tolist() == [-4, 2]
        assert emu.verify(kernel, {"x": x}, target="ieee", backend=backend, standard="bound")
    assert emu.explain(kernel, {"x": x}, np.float32([-2, 2]), target="ieee").causes[0].settings == {"slope": 0.25}


@pytest.mark.parametrize(
    ("nature", "traits", "message"),
    [
        (Layout(("y",)), {}, "does not take"),
        (Exact(), {"alternatives": {"slop": ()}}, "does not take"),
        (MatrixProduct(("x", "x")), {}, "or neither"),
        (Exact(), {"onnx": "LeakyRelu"}, "would ignore the options"),
    ],
)
def test_traits_that_do_not_fit_the_op_are_refused(nature, traits, message, new_ops):
    def misfit(machine, x: Operand, *, slope: Real = 1.0):
        return x

    with pytest.raises(TypeError, match=message):
        defining.op(on_floats, nature, **traits)(misfit)


def test_no_code_branches_on_an_ops_name():
    """Only a backend may look an op up by name, in its own table of forms or of reasons."""
    branches = []
    for path in (ROOT / "emu").rglob("*.py"):
        text = path.read_text()
        for node in ast.walk(ast.parse(text if "op.name" in text else "")):
            if isinstance(node, ast.Compare):
                sides = list(map(ast.unparse, (node.left, *node.comparators)))
                is_branch = any(side.endswith("op.name") for side in sides)
                if is_branch and sides[-1] not in ("DECLINED", "_WRITERS"):
                    branches.append(f"{path}:{node.lineno}")
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("op.name"):
                branches.append(f"{path}:{node.lineno}")  # Such as op.name.startswith.
    assert branches == []


def test_the_reference_backend_runs_none_of_the_tuned_rounding():
    tuned = ("dtypes/rounding.py", "dtypes/cast.py", "isa/tuned.py", "host/lanes.py")
    kernels = [*map(example_kernel, EXAMPLES), *(example_kernel(*case) for case in NARROW_STEPS.values())]
    for kernel in kernels:
        inputs, files = complete_inputs(kernel, {}, {}, 0, {}), set()
        sys.setprofile(lambda frame, event, argument, files=files: files.add(frame.f_code.co_filename))
        try:
            emu.run(kernel, inputs, target=H100, backend="reference")
        finally:
            sys.setprofile(None)
        assert any(name.endswith("kernels/op.py") for name in files)
        assert [name for name in files if name.endswith(tuned)] == [], kernel.nodes[0]
