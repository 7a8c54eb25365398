"""The schedules that `explain` replays, against the products that have them."""

import itertools

import numpy as np
import pytest
from support import normal, same_bits

import emu
from emu.check.explain.recording import FORMS, Schedule, record
from emu.dtypes.formats import format_of
from emu.isa.gemm.replay import replayed_sums
from emu.isa.selection import select
from emu.kernels.schedule import SplitK


@pytest.mark.parametrize(("target", "name", "into"), [("h100", "e4m3", "f32"), ("a100", "f16", "f16")])
def test_a_replayed_schedule_is_the_products(target, name, into):
    rng = np.random.default_rng(0)
    a, b, c = normal(rng, name, (1, 203)), normal(rng, name, (203, 3)), normal(rng, into, (1, 3))
    product = select(emu.targets()[target], format_of(name), format_of(name), format_of(into), None)
    choices = itertools.product(
        (None, 48),
        (1, 5, 9),
        (None, 24),
        ("contiguous", "interleaved"),
        ("serial", "pairwise", "cublaslt"),
        (None, "bf16"),
        (None, "bf16"),
    )
    schedules = [
        Schedule(every, SplitK(**dict(zip(SplitK.model_fields, rest, strict=True))), (None, None, 32)[index % 3])
        for index, (every, *rest) in enumerate(choices)
    ]
    sums = replayed_sums(product, a[0], b, c[0], None, record(schedules, 203, product.unit), FORMS)
    for schedule, replayed in zip(schedules, sums, strict=True):
        start = emu.cast(c, "f32") if schedule.promote_every else c
        y = emu.matmul(a, b, start, target=target, accumulate=into, **schedule._asdict())
        same_bits(replayed, y[0].astype(np.float64))
