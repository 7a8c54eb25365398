"""Every way through the tuned product, on small operands, beside the slow twin."""

import functools
from contextlib import ExitStack
from unittest import mock

import numpy as np
from gemm_cases import edge_block_scaled, edge_products
from support import same_bits

import emu
from emu.dtypes.formats import format_of, precision_of
from emu.host.routine import float_lanes
from emu.isa.gemm import driver
from emu.isa.gemm.plan import plan, tiling_of
from emu.isa.reference.machine import ReferenceMachine
from emu.isa.selection import default_accumulator, select
from emu.isa.units import Scales

# The three whose tiles have code of their own for some shape or size of value.
MAIN = ("h100 bf16 bf16", "mi300x bf16 bf16", "h100 uint8 int8")
OTHERS = (
    *("h100 e4m3 e5m2", "a100 tf32 tf32", "a100 f16 f16 f16", "mi300x e4m3fnuz e5m2fnuz", "b200 e4m3 e4m3 f32 mma"),
    *("mi250 bf16 bf16", "gfx1100 f16 f16", "gfx1200 bf16 bf16", "x86-bf16 bf16 bf16", "arm-bf16 bf16 bf16"),
    *("gaudi2 bf16 bf16", "x86-avx2 uint8 int8", "ieee f32 f32", "ieee f64 f64", "ieee int8 int8"),
)


def product_of(name):
    target, a, b, accumulate, instruction = [*name.split(), None, None][:5]
    a, b = (precision_of(form) for form in (a, b))
    return select(
        emu.targets()[target], a, b, format_of(accumulate) if accumulate else default_accumulator(a), instruction
    )


def as_if_large(*, is_wide=False):
    stack = ExitStack()
    stack.enter_context(mock.patch.object(driver, "LEAST_FOR_ANOTHER_TILE", 0))
    if is_wide:
        stack.enter_context(mock.patch.object(driver, "plan", functools.partial(plan, is_wide=True)))
    return stack


def check_every_path(product, seed=0):
    """The twin computes a few outputs. Repeating their rows and columns gives products of every shape."""
    rng, depth = np.random.default_rng(seed), min(2 * product.unit.step, 48) + 19
    if product.unit.scaling:
        cases = [
            (a, b, None, Scales(*scales))
            for a, b, *scales in edge_block_scaled(rng, product.unit, product.a, product.b, 5, depth, 5)
        ]
    else:
        forms = product.a, product.b, product.unit.accumulate
        cases = [(*operands, None) for _, *operands in edge_products(rng, *forms, 5, depth, 5)]
    tiling, many = tiling_of(product), 8 * float_lanes() + 3
    for a, b, c, scales in cases:
        expected = ReferenceMachine().chain(product, a, b, c, scales)
        for is_wide in (False, True) if tiling and tiling.wide else (False,):
            with as_if_large(is_wide=is_wide):
                for height, width in ((1, many), (3, many), (many, 1), (many, 5), (21, 35)):
                    rows, columns = rng.integers(5, size=height), rng.integers(5, size=width)
                    for order in "CF":
                        own = [np.array(x, order=order) for x in (a[rows], b[:, columns])]
                        start = None if c is None else c[rows][:, columns]
                        own_scales = scales and Scales(scales.a[rows], scales.b[:, columns])
                        same_bits(driver.chain(product, *own, start, own_scales), expected[rows][:, columns])
                for height, width in () if scales else ((1, 1), (2, 3)):
                    rows, columns = rng.integers(5, size=(many, height)), rng.integers(5, size=(many, width))
                    places = rows[:, :, None], columns[:, None]
                    same_bits(driver.chain(product, a[rows], b.T[columns].mT, c[places]), expected[places])
