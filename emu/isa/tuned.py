"""The primitives, compiled."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from emu.dtypes import rounding as lanes_rounding
from emu.dtypes.cast import cast
from emu.dtypes.formats import F32, F64, NEAREST, Array, CastMode, Format, format_of
from emu.dtypes.rounding import read_native
from emu.host import elementwise, folding
from emu.host.lanes import Lanes
from emu.host.routine import Routine, Variable, compile_routine
from emu.host.threads import run_tasks
from emu.isa.formulas import ESTIMATE_ERROR, ESTIMATES, Formula, specialise
from emu.isa.gemm.driver import chain, promoted_chains
from emu.isa.machine import Machine, Task
from emu.isa.scalar.conversions import nearest_in_format, to_codes
from emu.isa.selection import Product
from emu.isa.units import Scales

_MOST_LANES_IN_REGISTERS = 64


class TunedMachine(Machine):
    def cast(self, x: Array, form: Format, mode: CastMode = NEAREST) -> Array:
        return cast(x, form, mode)

    def apply(self, formula: Formula, form: Format, *operands: Array, reuse: bool = False) -> Array:
        if form.is_float and form.nan_code is None:  # The cast refuses a NaN.
            return cast(self.apply(formula, F64, *operands), form)
        routine = _routine(formula, form, *[format_of(operand.dtype) for operand in operands])
        return elementwise.run(formula.__name__.lstrip("_"), routine, operands, form.dtype, reuse=reuse)

    def fold(self, formula: Formula, start: Array, *operands: Array, keep_every_step: bool = False) -> Array:
        return _fold(formula, None, start, operands, "every_step" if keep_every_step else "last")

    def fold_lanes(self, formula: Formula, combine: Formula, start: Array, *operands: Array) -> Array:
        if not 2 <= operands[0].shape[-1] <= _MOST_LANES_IN_REGISTERS:
            return super().fold_lanes(formula, combine, start, *operands)
        return _fold(formula, combine, start, operands, "across")

    def each(self, label: str, work: Callable[[Task], None], tasks: Sequence[Task]) -> None:
        run_tasks(label, work, tasks)

    def rounding_to(self, form: Format) -> Formula:
        return specialise(nearest_in_format, form)

    def chain(self, product: Product, a: Array, b: Array, c: Array | None, scales: Scales | None = None) -> Array:
        return chain(product, a, b, c, scales)

    def promoted_chains(self, product: Product, a: Array, b: Array, c: Array | None, every: int) -> Array | None:
        # A machine that watches or changes the steps must be shown each one.
        return promoted_chains(product, a, b, c, every) if type(self) is TunedMachine else None


@functools.cache
def _routine(formula: Formula, form: Format, *sources: Format) -> int:
    return compile_routine(_build, formula, form, *sources)


def _on_lanes(formula: Formula, *operands: Lanes) -> Lanes:
    result = formula(*operands)
    assert isinstance(result, Lanes)
    return result


def _build(routine: Routine, formula: Formula, form: Format, *sources: Format) -> None:
    def body(index: Lanes, codes: list[Lanes]) -> Lanes:
        return to_codes(_on_lanes(formula, *map(read_native, codes, sources)), form)

    def estimated(index: Lanes, codes: list[Lanes]) -> Lanes:
        estimate = _on_lanes(ESTIMATES[formula], read_native(codes[0], F32))
        low, high = ((estimate * (1 + sign * ESTIMATE_ERROR)).to("f32") for sign in (-1, 1))
        result = Variable(low.view("u32"))
        with routine.when((~low.equals(high)).any()):
            result.set(body(index, codes))
        return result.get()

    types = [source.code_type for source in sources]
    if formula in ESTIMATES and {form, *sources} == {F32}:
        # An estimate is a long chain of steps that wait for each other, so the CPU needs several vectors to keep busy.
        elementwise.emit_loop(routine, types, estimated, elementwise.VECTOR)
    else:
        elementwise.emit_loop(routine, types, body)


def _fold(
    formula: Formula, combine: Formula | None, start: Array, operands: Sequence[Array], keeps: folding.Keeps
) -> Array:
    routine_for = functools.partial(
        _folding_routine, formula, combine, tuple(format_of(x.dtype) for x in (start, *operands))
    )
    return folding.run("reduce", routine_for, np.broadcast_to(start, operands[0].shape[1:]), operands, keeps)


@functools.cache
def _folding_routine(
    formula: Formula, combine: Formula | None, forms: tuple[Format, ...], access: folding.Access
) -> int:
    return compile_routine(_build_fold, formula, combine, access, *forms)


def _build_fold(
    routine: Routine, formula: Formula, combine: Formula | None, access: folding.Access, form: Format, *sources: Format
) -> None:
    def step(total: Lanes, codes: list[Lanes]) -> Lanes:
        return lanes_rounding.nearest_in(_on_lanes(formula, total, *map(read_native, codes, sources)), form)

    def finish(total: Lanes) -> Lanes:
        while combine and (half := total.count // 2):
            halves = total.shuffle(list(range(half))), total.shuffle(list(range(half, 2 * half)))
            total = lanes_rounding.nearest_in(_on_lanes(combine, *halves), form)
        return to_codes(total, form)

    types = [source.code_type for source in (form, *sources)]
    folding.emit_loop(routine, access, types, lambda code: read_native(code, form), step, finish)
