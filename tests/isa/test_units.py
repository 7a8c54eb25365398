"""The tuned path against the slow twin, and both against the worked examples."""

import numpy as np
import pytest
from gemm_cases import edge_products, random_unit
from support import bits, on_backend, same_bits, tensor

import emu
from emu.isa.families import ieee_units, parse_unit
from emu.isa.reference.machine import ReferenceMachine
from emu.isa.selection import Product
from emu.isa.tuned import TunedMachine


def distinct_products():
    """Each arithmetic once for each type that it reads, and with a pair of mixed types."""
    found = {}
    for target in emu.targets().values():
        for unit in [unit for unit in target.units if not unit.scaling] or ieee_units():
            types = [*zip(unit.a, unit.b, strict=True), (unit.a[0], unit.b[-1])]
            for a, b in types[-1:] if unit in ieee_units() else types:
                name = f"{target}-{unit.instruction}-{a}-{b}-{unit.accumulate}"
                found.setdefault((a, b, *unit.arithmetic().values()), pytest.param(Product(unit, a, b), id=name))
    return list(found.values())


def check_against_twin(product, seed, rows=5, columns=7):
    depth = min(2 * product.unit.step, 48) + 3
    forms = (product.a, product.b, product.unit.accumulate)
    for name, a, b, c in edge_products(np.random.default_rng(seed), *forms, rows, depth, columns):
        print(name)
        same_bits(TunedMachine().chain(product, a, b, c), ReferenceMachine().chain(product, a, b, c))


@pytest.mark.parametrize("product", distinct_products())
def test_tuned_equals_the_slow_twin(product):
    check_against_twin(product, seed=0)


@pytest.mark.parametrize("seed", range(24))
def test_so_does_a_users_own_unit(seed):
    unit = random_unit(np.random.default_rng(seed))
    check_against_twin(Product(unit, unit.a[0], unit.b[0]), seed, rows=3, columns=5)


@pytest.mark.parametrize("bits", [9, 23, 26, 31])
@pytest.mark.parametrize(
    "fields",
    [
        {"family": "W3", "block_length": 2},
        {"family": "W4", "block_length": 12, "group_order": [3, 0, 2, 1]},
        {"family": "C", "block_length": 5},
    ],
    ids=lambda fields: fields["family"],
)
def test_and_with_other_parameters(fields, bits):
    unit = parse_unit(fields | {"instruction": "x", "a": "bf16", "accumulate": "f32", "alignment_bits": bits})
    check_against_twin(Product(unit, unit.a[0], unit.b[0]), bits, rows=3, columns=5)


NAN = 0x7FFFFFFF
WORKED_EXAMPLES = [
    ("f16", "f32", [1, 2**-12], [1, 2**-12], -1, {0: "v100 mi250", 0x33800000: "a100 h100 mi100 mi300x"}),
    ("f16", "f32", [1, 2**-12], [1, 2**-13], -1, {0: "v100 a100 mi250 mi300x", 0x33000000: "h100 mi100"}),
    ("f16", "f32", [1.5, 2**-12], [1.5, 2**-12], -1.5, {0x3F400001: "a100"}),
    ("f16", "f32", [1.125, 2**-12], [2, 2**-12], -1.5, {0x3F400000: "a100"}),
    ("f16", "f32", [1], [1], -(2**-40), {0x3F7FFFFF: "mi300x", 0x3F800000: "v100 a100 h100 mi100 mi250"}),
    ("f16", "f32", [2**-24], [1], 0, {0: "mi250", 0x33800000: "v100 a100 h100 mi100 mi300x"}),
    ("f16", "f16", [2**-12, 2**-23], [2**-13, 2**-23], 0, {0: "v100 a100", 1: "h100"}),
    ("bf16", "f32", [2**127, -(2**127)], [2, 2], 1, {0: "a100 h100", 0x3F800000: "mi100", NAN: "mi250"}),
    ("bf16", "f32", [2**127, -(2**127)], [2, 2], 1, {0xFFC00000: "mi300x"}),
    ("f16", "f32", [3, 8], [8, 4], -1, {0x425C0001: "gfx1100 gfx1151", 0x425C0000: "gfx1200"}),
    ("f16", "f32", [1, -1], [1, 0], 0, {0x3F7FFFFF: "gfx1100"}),
    ("e4m3", "f32", [0], [0], 1 + 0x600 / 2**23, {0x3F800400: "l40s h100", 0x3F800600: "h100/mma b200"}),
    ("bf16", "f32", [1, 1, 2**-23], [1, -1, 2**-23], 0, {0x28800000: "gaudi2"}),
    ("bf16", "f32", [1, 1, 2**-23], [1, -1, 2**-24], 0, {0: "gaudi2"}),
    # Where the two published models of CDNA3 differ, these are MMA-Sim's results.
    ("f16", "f32", [-(2**-12), 2**-16], [3 * 2**-13, 2**-16], 1, {0x3F7FFFFF: "mi300x"}),
    ("f16", "f32", [2**-12, 2**-16], [2**-10, 2**-15], 2 - 2**-23, {0x40000000: "mi300x"}),
]


@pytest.mark.parametrize("backend", ["emu", "reference"])
@pytest.mark.parametrize(("operand", "accumulate", "a", "b", "c", "results"), WORKED_EXAMPLES)
def test_worked_examples(backend, operand, accumulate, a, b, c, results):
    operands = tensor(a, operand), tensor(b, operand), tensor(c, accumulate)
    for expected, chips in results.items():
        for chip in chips.split():
            target, _, instruction = chip.partition("/")
            settings = {"target": target, "instruction": instruction or None, "accumulate": accumulate}
            assert (chip, int(bits(on_backend(backend, "matmul", *operands, **settings)))) == (chip, expected)
