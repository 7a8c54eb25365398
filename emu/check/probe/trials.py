"""The products that a probe asks for. They depend on no answer, so they can be run offline."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from emu.check.edge_products import Random, edge_operands, edge_starts, pick, stored
from emu.check.pair import as_float64
from emu.dtypes.formats import F16, F32, TF32, Array, Format, format_of
from emu.errors import InputError
from emu.isa.units import MAX_BLOCK_LENGTH, NARROW_FLOATS
from emu.kernels.graph import Kernel, kernel_of_op
from emu.kernels.types import TensorType

SIDE, DEPTH = 16, 2 * MAX_BLOCK_LENGTH
# A ladder's products are all at least 1, so that the exponent floor cannot show, and fill only the start of K.
LADDERS = (1, 3, 9, 33, DEPTH)
LANDMARKS, FITTING, FRESH = -1, -2, -3
_WIDEST_GAP = 44

Trial = tuple[Array, Array, Array]  # a [M, K], b [N, K] and c [M, N], in float64.


class Subject(NamedTuple):
    """The unit that is probed."""

    dtype: Format
    accumulate: Format
    has_c: bool

    def check(self) -> "Subject":
        if self.dtype not in NARROW_FLOATS:
            hint = " For float32 operands on a matrix unit, give tf32" * (self.dtype == F32)
            raise InputError(f"it measures units of {', '.join(map(str, NARROW_FLOATS))}, not {self.dtype}.{hint}")
        if self.accumulate not in (F32, F16):
            raise InputError(f"a unit accumulates in f32 or f16, not {self.accumulate}")
        return self

    @property
    def storage(self) -> Format:
        return format_of(self.dtype.dtype)

    def kernel(self, batch: tuple[int, ...] = (), instruction: str | None = None) -> Kernel:
        shapes = {"a": (SIDE, DEPTH), "b": (DEPTH, SIDE)}
        types = {name: TensorType(self.storage, (*batch, *shape)) for name, shape in shapes.items()}
        types |= {"c": TensorType(self.accumulate, (*batch, SIDE, SIDE))} if self.has_c else {}
        options = {"accumulate": self.accumulate.name, "input_precision": "tf32" if self.dtype is TF32 else None}
        return kernel_of_op("matmul", types, options | {"instruction": instruction})


class Trials(NamedTuple):
    inputs: dict[str, Array]  # Batches, by the kernel's names.
    groups: list[int]  # For each: a ladder's length, LANDMARKS, FITTING or FRESH.


def trials_for(subject: Subject, seed: int) -> Trials:
    rng, found = np.random.default_rng(seed % 2**64), [(LANDMARKS, _landmarks(subject))]
    found += [(live, _ladder(rng, subject, live)) for live in LADDERS for _ in range(12)]
    found += [(FITTING, trial) for trial in _floor_sweeps(subject)]
    for group, count in ((FITTING, 180), (FRESH, 100)):
        found += [(group, _edge(rng, subject)) for _ in range(count)]
        found += [(group, make(rng, subject)) for make in (_normal, _specials, _vanishing) for _ in range(count // 20)]
    a, b, c = (np.stack(side) for side in zip(*(trial for _, trial in found), strict=True))
    inputs = {"a": _held(a, subject.storage), "b": _held(b.mT, subject.storage)}
    return Trials(
        inputs | ({"c": _held(c, subject.accumulate)} if subject.has_c else {}), [group for group, _ in found]
    )


def _held(values: Array, form: Format) -> Array:
    """Saturated, but with the infinities and NaNs that the type has."""
    is_kept = np.isinf(values) & bool(form.infinity_code) | np.isnan(values) & (form.nan_code is not None)
    x = stored(np.nan_to_num(values), form)
    x[is_kept] = values[is_kept].astype(form.dtype)
    return np.ascontiguousarray(x)


def _blank() -> Trial:
    return np.zeros((SIDE, DEPTH)), np.zeros((SIDE, DEPTH)), np.zeros((SIDE, SIDE))


def _landmarks(subject: Subject) -> Trial:
    """On the diagonal: a subnormal operand, a subnormal c, a subnormal product, and an overflow."""
    (a, b, c), form, total = _blank(), subject.dtype, subject.accumulate
    a[0, 0], b[0, 0] = 2.0 ** (form.lowest_exponent - 1), 2.0 ** min(form.highest_exponent, 100)
    c[1, 1] = 2.0 ** (total.lowest_exponent - 1)
    if (half := (total.lowest_exponent - 2) // 2) >= form.lowest_exponent:
        a[2, 0] = b[2, 0] = 2.0**half
    if 2 * form.highest_exponent > total.highest_exponent:
        a[3, :2] = b[3, :2] = 2.0 ** ((total.highest_exponent + 1) // 2)
    return a, b, c


def _trial(rng: Random, subject: Subject, top: int, gaps: range, live: int) -> Trial:
    a, b = edge_operands(rng, [(SIDE, DEPTH)] * 2, [subject.dtype] * 2, top, gaps, live)
    a, b = (as_float64(stored(x, subject.storage)) for x in (a, b))
    first_few = (a[:, None, :2] * b[None, :, :2]).sum(-1) if rng.random() < 0.5 else a[:, :1] * b[:, 0]
    return a, b, edge_starts(rng, first_few, subject.accumulate, top, _WIDEST_GAP)


def _highest_top(subject: Subject) -> int:
    return min(2 * subject.dtype.highest_exponent, subject.accumulate.highest_exponent - 4, 60)


def _ladder(rng: Random, subject: Subject, live: int) -> Trial:
    top = _highest_top(subject) - int(rng.integers(2))
    a, b, c = _trial(rng, subject, top, range(pick(rng, (4, min(top, _WIDEST_GAP) + 1))), live)
    for x in (a, b):
        x[abs(x) < 1] = 0
        x[:, 0] = np.where(x[:, 0] == 0, 1, x[:, 0])
    return a, b, c


def _edge(rng: Random, subject: Subject) -> Trial:
    form, total = subject.dtype, subject.accumulate
    least = 2 * (form.lowest_exponent - form.fraction_bits)
    spans = (
        (_highest_top(subject) - 2, _highest_top(subject)),
        (max(least, total.lowest_exponent - total.fraction_bits), _highest_top(subject)),
        (total.lowest_exponent - total.fraction_bits - 3, total.lowest_exponent + 2),
        (total.lowest_exponent - total.fraction_bits - 1, total.lowest_exponent - total.fraction_bits + 2),
        (total.highest_exponent - 3, total.highest_exponent + 1),
    )
    low, high = spans[pick(rng, (0, 0, 0, 1, 1, 1, 2, 3, 3, 4))]
    top = int(
        np.clip(
            rng.integers(low, high + 1), least + rng.integers(2 * form.fraction_bits + 8), 2 * form.highest_exponent
        )
    )
    start = int(rng.integers(_WIDEST_GAP))
    gaps = pick(rng, (range(start, start + 3), range(_WIDEST_GAP), range(10)))
    return _trial(rng, subject, top, gaps, pick(rng, (2, 3, 4, 8, 40, DEPTH)))


def _floor_sweeps(subject: Subject) -> Iterator[Trial]:
    """A term at each small exponent, to show where terms are cut off."""
    form, total, steps = subject.dtype, subject.accumulate, np.arange(SIDE)
    for significand in (1, 2 - 2.0**-total.fraction_bits):  # c alone.
        a, b, _ = _blank()
        yield (
            a,
            b,
            significand * 2.0 ** -(SIDE * steps[:, None] + steps).clip(max=total.fraction_bits - total.lowest_exponent),
        )
    for lowest in (form.lowest_exponent - form.fraction_bits, form.lowest_exponent, form.lowest_exponent // 2):
        a, b, c = _blank()  # A product alone.
        a[:, 0], b[:, 0] = 2.0 ** (lowest + steps), 2.0 ** (lowest + SIDE * steps)
        yield a, b, c
    if 2 * form.lowest_exponent > total.lowest_exponent:
        return
    # Below the accumulator's range, a term shows only by tipping another over a boundary.
    for large, small, sign in itertools.product((0, SIDE), range(0, 80, SIDE), (1, -1)):
        a, b, c = _blank()
        half = total.lowest_exponent // 2
        a[:, 0], b[:, 0] = 2.0 ** (half - large - steps), 2.0**half
        a[:, 1], b[:, 1] = sign * 2.0 ** (half - small // 2), 2.0 ** (half - small // 2 - steps)
        yield a, b, c


def _normal(rng: Random, subject: Subject) -> Trial:
    a, b, c = _blank()
    return rng.standard_normal(out=a), rng.standard_normal(out=b), rng.standard_normal(out=c)


def _specials(rng: Random, subject: Subject) -> Trial:
    a, b, c = _normal(rng, subject)
    for x in (a, b, c):
        x[rng.random(x.shape) < pick(rng, (0.5, 0.99, 1))] *= 0
        x.reshape(-1)[rng.integers(x.size, size=3)] = np.inf, -np.inf, np.nan
    return a, b, c


def _vanishing(rng: Random, subject: Subject) -> Trial:
    """A sum that underflows below zero, and then products that do. Its sign shows where an instruction ends."""
    (a, b, c), lowest = _blank(), subject.accumulate.lowest_exponent
    b[:] = 2.0 ** max(lowest // 2, subject.dtype.lowest_exponent)
    for row in a:
        start = DEPTH - 2 - int(rng.integers(pick(rng, (8, 40, DEPTH - 1))))
        row[start:] = np.array([1, -1.5, *[-(2.0**-40)] * (DEPTH - 2 - start)]) * 2.0**lowest / b[0, 0]
    return a, b, c
