"""Every family against all that uses one, and against what the first release returned."""

import ast
import ctypes
import json
import math
import re
import sys
import types
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from gemm_cases import edge_block_scaled, edge_products
from support import ROOT, normal, on_both, same_bits
from unit_digests import digests

import emu
from emu.check.bounds.accumulation import rates_of
from emu.check.probe.fitting import probed_families
from emu.check.probe.trials import Subject
from emu.dtypes.formats import BF16, F32
from emu.host.routine import compile_routine
from emu.isa.families import all_families, family_in, ieee_units, parse_unit
from emu.isa.families.shared.floats import FloatUnit
from emu.isa.gemm import general
from emu.isa.gemm.driver import chain
from emu.isa.gemm.plan import plan
from emu.isa.reference.dot import TWINS
from emu.isa.reference.machine import ReferenceMachine
from emu.isa.selection import Product, select
from emu.isa.target import Target
from emu.isa.traits import Geometry
from emu.isa.units import Scales
from emu.triton.machine import tiling

FIRST_RELEASE = json.loads(Path(__file__).with_name("unit_digests.json").read_text())


@pytest.mark.parametrize("target", FIRST_RELEASE)
def test_every_unit_returns_what_it_did_in_the_first_release(target):
    now = digests(target)
    assert {unit: now.get(unit) for unit in FIRST_RELEASE[target]} == FIRST_RELEASE[target]


def example_of(family):
    """A built-in unit of the family, and its target."""
    for target in emu.targets().values():
        for unit in (*target.units, *(unit for unit in ieee_units() if unit.a == (BF16,))):
            if type(unit) is family:
                return target, unit
    raise AssertionError(f"no target has a unit of {family.letter}, so nothing tests it")


@pytest.mark.parametrize("name", all_families())
def test_everything_handles_or_declines_a_family(name):
    family = all_families()[name]
    target, unit = example_of(family)
    product = Product(unit, unit.a[0], unit.b[0])
    rng = np.random.default_rng(0)

    assert unit.family in TWINS, "it has no slow twin"
    assert f"`{name}`" in (ROOT / "docs/arithmetic.md").read_text()

    # The tile and the general step: either one computes everything, or the step finishes what the tile leaves.
    a, b = normal(rng, product.a, (3, 70)), normal(rng, product.b, (70, 2))
    scales = None
    if unit.scaling:
        groups = -(70 // -unit.scale_length)
        scales = Scales(
            *(np.full(shape, 2, np.float32).astype(unit.scale.dtype) for shape in ((3, groups), (groups, 2)))
        )
    expected = ReferenceMachine().chain(product, a, b, None, scales)
    same_bits(chain(product, a, b, None, scales), expected)
    if unit.general_step():
        same_bits(chain(product, a, b, None, scales, use_tiles=False), expected)
    else:
        assert plan(product).is_complete

    assert rates_of(unit, unit.accumulate).whole_block > 0
    assert not np.any(unit.may_clamp(np.ones((1, 1)), np.ones((1, 1)), np.ones((1, 1))))

    is_probed = family in probed_families(Subject(product.a, unit.accumulate, True))
    assert is_probed == (family.probe_order is not None)
    if is_probed:  # Its search reaches the example's parameters.
        wanted = {key: value for key, value in unit.arithmetic().items() if key not in ("family", "accumulate")}
        sized = (family.with_block_length(own, unit.block_length) for own in family.guesses(product.a, unit.accumulate))
        near = (guess for guess in filter(None, sized) if guess.get("alignment_bits") == unit.alignment_bits)
        assert any(wanted in family.completions(guess) for guess in near)

    if instruction := unit.cpu_instruction():  # What oneDNN is held to.
        on_x86 = select(emu.targets()["x86-bf16"], product.a, product.b, unit.accumulate, instruction)
        same_bits(chain(on_x86, a, b, None), expected)

    if not unit.is_ieee_chain:  # Triton has a tile for it, or says why not.
        answer = tiling(target, product)
        assert "tl.dot takes no" in answer or "cannot be made" in answer if isinstance(answer, str) else min(answer) > 0


def test_a_family_that_leaves_something_out_is_an_error(monkeypatch):
    module = types.ModuleType("halfway")
    monkeypatch.setitem(sys.modules, "halfway", module)
    module.Halfway = type("Halfway", (FloatUnit,), {"__module__": "halfway", "letter": "Z"})
    with pytest.raises(TypeError, match=r"halfway does not define .*error_rate.*reading.*tiling"):
        family_in(module)


def test_nothing_outside_a_family_compares_its_letter():
    def names_a_family(node):
        is_key = isinstance(node, ast.Subscript) and getattr(node.slice, "value", None) == "family"
        return is_key or (isinstance(node, ast.Attribute) and node.attr in ("family", "letter"))

    for path in (ROOT / "emu").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            compared = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
            compared += [node.subject] if isinstance(node, ast.Match) else []
            assert not any(map(names_a_family, compared)), f"{path}:{node.lineno}"


@pytest.mark.parametrize("name", [name for name, family in all_families().items() if not family.is_ieee_chain])
def test_a_descriptive_name_is_the_same_unit_as_its_letter(name):
    _, unit = example_of(all_families()[name])
    target = Target.parse({"name": "chip", "units": [unit.model_dump(exclude_none=True) | {"family": name}]})
    assert target.units == (unit,)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("truncating", {"family": "truncate"}, r"units\[0\]: unknown family 'truncate'. Did you mean 'truncating'"),
        ("truncating", {"family": [3]}, "unknown family"),
        ("truncating", {"alignment_bits": 41}, r"units\[0\].alignment_bits: .* 40"),
        ("truncating", {"result_bits": 24}, "has only 23 fraction bits"),
        ("truncating", {"rounding": "toward_zer"}, "Did you mean 'toward_zero'"),
        ("truncating", {"instruction_length": 4}, "family T does not take instruction_length"),
        ("exact", {"accumulate": "f16"}, "family E accumulates in f32"),
        ("exact", {"family": "fma"}, "every target has fma and mul_add already"),
        ("pairwise", {"block_length": 3}, "power of two"),
        ("through_f16", {"block_length": 6}, "needs a multiple of 4"),
        ("block_scaled", {"scale": "e4m3"}, "must be e8m0"),
        ("block_scaled", {"scale_length": 24}, "needs a multiple of 24"),
        ("grouped", {"scale_length": 8}, "multiple of 16"),
    ],
)
def test_bad_units(family, changes, message):
    _, unit = example_of(all_families()[family])
    with pytest.raises(emu.EmuError, match=message):
        Target.parse({"name": "chip", "units": [unit.model_dump(exclude_none=True) | changes]})


@pytest.mark.parametrize(("block_length", "scale_length"), [(12, 3), (40, 20), (5, 1)])
def test_scales_whose_groups_do_not_fill_a_vector(block_length, scale_length):
    fields = example_of(all_families()["block_scaled"])[1].model_dump(exclude_none=True)
    unit = parse_unit(fields | {"block_length": block_length, "scale_length": scale_length})
    options = {"target": Target(name="chip", units=(unit,)), "group": scale_length}
    cases = edge_block_scaled(np.random.default_rng(0), unit, unit.a[0], unit.b[0], 2, 133, 3)
    for operands in list(cases)[:6]:
        on_both("scaled_matmul", *operands, **options)


def test_scales_follow_their_operands_across_regions_and_slabs():
    """A corner of a large product must equal the small product of its own rows and columns."""
    rng = np.random.default_rng(0)
    (a, scale_a), (b, scale_b) = (
        emu.quantize_mx(normal(rng, "f32", shape) ** 5, "e4m3", axis=axis)
        for shape, axis in (((2, 300, 4224), 2), ((4224, 530), 0))
    )
    scale_b.view(np.uint8)[:, -1] -= 70  # Out of the tiles' range, so that the general loop has work too.
    whole = emu.scaled_matmul(a, b, scale_a, scale_b, target="b200")
    corner = on_both("scaled_matmul", a[1, -1:], b[:, -2:], scale_a[1, -1:], scale_b[:, -2:], target="b200")
    same_bits(whole[1, -1:, -2:], corner)


def call(address, arguments):
    ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(address)((ctypes.c_int64 * len(arguments))(*arguments))


@pytest.mark.parametrize(("position", "form"), [(2, "f32"), (1, "f16")])
def test_compiled_code_can_have_the_nans_of_a_product_recomputed(position, form):
    unit = emu.targets()["h100"].units[position]
    product = Product(unit, unit.a[0], unit.b[0])
    for _, a, b, c in edge_products(np.random.default_rng(0), product.a, product.b, form, 4, 19, 3):
        b, wide_c, result = np.asfortranarray(b), emu.cast(c, "f32"), np.full((4, 3), np.nan, np.float32)
        result[0, 0] = 7
        arguments = [4, 3, 19, *(n for x in (a, b, wide_c, result) for n in (x.ctypes.data, *x.strides))]
        call(general.nan_recomputer(product), arguments + [0] * (general.ARGUMENTS - len(arguments)))
        expected = ReferenceMachine().chain(product, a, b, c)
        expected[0, 0] = 7
        same_bits(emu.cast(result, form), expected)


@pytest.mark.parametrize("geometry", [Geometry(8, 1, 16, 16), Geometry(1, 3, 4, 40)], ids=str)
def test_a_tile_of_any_geometry_gives_the_same_bits(geometry):
    product = select(emu.targets()["h100"], BF16, BF16, F32, None)
    rng, (rows, columns, pitch) = np.random.default_rng(0), (geometry.rows, geometry.columns, geometry.pitch)
    a, b, c = normal(rng, "bf16", (rows, 16)), normal(rng, "bf16", (16, columns)), normal(rng, "f32", (rows, columns))
    routines, sums = plan(product).routines, c.copy()
    packed = []
    for x, pack, width in ((a, routines.pack_a, pitch), (b, routines.pack_b, columns)):
        values, exponents = np.zeros((2, len(x) * width + 16), np.int32)
        source = [x.ctypes.data, *x.strides, *x.shape]
        call(pack, [*source, *x.shape, width, values.ctypes.data, exponents.ctypes.data])
        packed += values, exponents
    tile = compile_routine(product.unit.tiling(BF16, BF16).build, product.unit, geometry)
    call(tile, [*(x.ctypes.data for x in (*packed, sums)), columns, 16])
    same_bits(sums, ReferenceMachine().chain(product, a, b, c))


def test_the_manuals_worked_example():
    page = (ROOT / "docs/arithmetic.md").read_text()
    rows = re.findall(r"^(\S.*?)  +(\S+) +(-?\d+ +)?(-?[01]+)\.([01]{7})\|([01]*)$", page, re.M)
    *terms, total, result = [(label, Fraction(value), exponent) for label, value, exponent, *_ in rows]
    for _, value, _, whole, kept, lost in rows:
        assert Fraction(int(whole + kept + lost, 2), 2 ** len(kept + lost)) == Fraction(value)

    *products, (_, c, _) = terms
    pairs = [[float(factor) for factor in label.split(" x ")] for label, _, _ in products]
    for (a, b), (_, value, exponent) in zip(pairs, products, strict=True):
        assert (a * b, int(exponent)) == (value, math.frexp(a)[1] + math.frexp(b)[1] - 2)
    assert sum(math.trunc(value * 128) for _, value, _ in terms) == total[1] * 128

    exact = sum(value for _, value, _ in terms)
    assert f"The exact sum is {float(exact)}" in page
    assert f"is {(exact - result[1]) * 2 ** (23 - 7)} of float32's last places" in page
    a, b = emu.cast(np.array(pairs).T, "e4m3")
    assert float(on_both("matmul", a, b, np.array(c, np.float32), target="h100")) == result[1]
