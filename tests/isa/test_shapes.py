"""Thin products, batches of dots, extreme exponents and promotion take paths of their own, with the same bits."""

from unittest import mock

import numpy as np
import pytest
from gemm_cases import random_unit
from support import normal, on_both, python, same_bits, spread
from tile_paths import MAIN, OTHERS, check_every_path, product_of

import emu
from emu.isa.gemm import driver, general
from emu.isa.selection import Product
from emu.kernels import elementary
from scripts.estimates import differences


@pytest.mark.parametrize("name", [*MAIN, *(pytest.param(name, marks=pytest.mark.long) for name in OTHERS)])
def test_every_path_equals_the_slow_twin(name):
    check_every_path(product_of(name))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(6))
def test_so_with_a_users_own_unit(seed):
    unit = random_unit(np.random.default_rng(seed))
    check_every_path(Product(unit, unit.a[0], unit.b[0]), seed)


@pytest.mark.long
@pytest.mark.parametrize("family", ["S", "G"])
def test_so_with_block_scales(family):
    unit = next(unit for unit in emu.targets()["b200"].units if unit.family == family)
    check_every_path(Product(unit, unit.a[0], unit.b[-1]))


@pytest.mark.long
@pytest.mark.parametrize(("lanes", "feature"), [(4, "sse2"), (8, "avx2"), (16, "avx512bw")])
def test_so_for_each_vector_width(lanes, feature):
    """The vectors are this CPU's own, split or joined by LLVM."""
    program = f"""
from emu.host import routine
routine.cpu_features = lambda: {{"{feature}"}}
from tile_paths import *
for name in MAIN:
    check_every_path(product_of(name), seed=1)
print(float_lanes())
"""
    assert python(program).strip() == str(lanes)


@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("span", [(-72, -68), (49, 52), (-133, 127)])
def test_extreme_exponents_do_not_need_the_general_loop(target, span):
    rng, product = np.random.default_rng(0), product_of(f"{target} bf16 bf16")
    a, b = spread(rng, "bf16", (40, 300), *span), spread(rng, "bf16", (300, 50), *span)
    expected = driver.chain(product, a, b, None, use_tiles=False)
    with mock.patch.object(general, "finisher", side_effect=AssertionError):
        same_bits(driver.chain(product, a, b, None), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_row_times_weights_of_several_slabs(transposed):
    rng, product = np.random.default_rng(0), product_of("h100 bf16 bf16")
    a, b = normal(rng, "bf16", (1, 4200)), np.array(normal(rng, "bf16", (4200, 150)), order="CF"[transposed])
    b[4100, 3], b[7, 70] = np.nan, 2.0**100
    same_bits(driver.chain(product, a, b, None), driver.chain(product, a, b, None, use_tiles=False))


def test_a_block_whose_sum_outgrows_int32():
    a = np.full((2, 16), 2 - 2**-10, np.float16) * np.array([[1], [-1]], np.float16)
    c = np.array([[1.99], [-1.99]], np.float32)
    y = on_both("matmul", a, a[:1].T, c, target="h100")
    assert 65.9 < y[0, 0] == -y[1, 0] < 66


def test_cdna3_rounds_down_to_32_bits_before_it_rounds_to_nearest():
    """c has the top, and the products reach only the adder's last bits, on either side of each power of two."""
    rng, product = np.random.default_rng(0), product_of("mi300x f16 f16")
    a, b = spread(rng, "f16", (400, 8), -18, -8), spread(rng, "f16", (8, 400), -16, -8)
    c = rng.choice(np.float32([1, 2 - 2**-23, 2 - 2**-22, 1.5, 1 + 2**-23]), (400, 400))
    c *= rng.choice(np.float32([-1, 1]), c.shape)
    same_bits(driver.chain(product, a, b, c), driver.chain(product, a, b, c, use_tiles=False))


@pytest.mark.parametrize(("depth", "every"), [(300, 32), (300, 128), (500, 160), (4500, 96), (4500, 4096), (300, 48)])
@pytest.mark.parametrize("shape", [(1, 300), (300, 1), (9, 40)])
@pytest.mark.parametrize("has_nan", [False, True])
def test_promotion_in_the_tiles_is_that_of_separate_chains(depth, every, shape, has_nan):
    rng = np.random.default_rng(depth)
    a, b = normal(rng, "e4m3", (shape[0], depth)), normal(rng, "e4m3", (shape[1], depth)).T
    total = c = normal(rng, "f32", shape)
    c[0, 0] = -0.0
    if has_nan:
        a.view(np.uint8)[0, depth // 2] = 0x7F
    for k in range(0, depth, every):
        total = emu.add(total, emu.matmul(a[:, k : k + every], b[k : k + every], target="h100"))
    same_bits(emu.matmul(a, b, c, promote_every=every, target="h100"), total)


def test_gelus_estimate_changes_no_bit():
    assert differences(elementary.gelu, step=1021) == 0
