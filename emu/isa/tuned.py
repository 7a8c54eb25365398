"""The primitives, compiled."""

import functools
import math

from emu.dtypes import rounding as lanes_rounding
from emu.dtypes.cast import cast
from emu.dtypes.formats import F64, NEAREST, Array, CastMode, Format, format_of
from emu.dtypes.rounding import Destination, Source, read_native
from emu.host import elementwise
from emu.host.lanes import Lanes
from emu.host.routine import Routine, compile_routine
from emu.isa.gemm.driver import chain
from emu.isa.machine import Formula, Machine
from emu.isa.selection import Product


class TunedMachine(Machine):
    def cast(self, x: Array, form: Format, mode: CastMode = NEAREST) -> Array:
        return cast(x, form, mode)

    def apply(self, formula: Formula, form: Format, *operands: Array) -> Array:
        if form.is_float and form.nan_code is None:  # The cast refuses a NaN.
            return cast(self.apply(formula, F64, *operands), form)
        routine = _routine(formula, form, *(format_of(operand.dtype) for operand in operands))
        return elementwise.run(formula.__name__.lstrip("_"), routine, operands, form.dtype)

    def chain(self, product: Product, a: Array, b: Array, c: Array | None) -> Array:
        if a.ndim > 2 and not any(b.strides[:-2]) and a.size and b.size:
            # One b serves the whole batch, so pack it once.
            rows = math.prod(a.shape[:-1])
            flat = chain(
                product, a.reshape(rows, -1), b[(0,) * (b.ndim - 2)], None if c is None else c.reshape(rows, -1)
            )
            return flat.reshape(*a.shape[:-1], -1)
        return chain(product, a, b, c)


@functools.cache
def _routine(formula: Formula, form: Format, *sources: Format) -> int:
    return compile_routine(_build, formula, form, *sources)


def _build(routine: Routine, formula: Formula, form: Format, *sources: Format) -> None:
    def body(index: Lanes, codes: list[Lanes]) -> Lanes:
        return to_codes(formula(*map(read_native, codes, sources)), form)

    elementwise.emit_loop(routine, [source.code_type for source in sources], body)


def to_codes(value: Lanes, form: Format) -> Lanes:
    """A formula's result as stored codes: rounded to nearest, and with one NaN."""
    if not value.is_float:
        assert value.type == form.native
        return value.to(form.code_type)
    bits = value.view(f"u{value.width}")
    if value.type == "f32" and lanes_rounding.can_narrow(form):
        bits = lanes_rounding.narrow(value, form)
    elif value.type != form.name:
        source = Source(*map(bits.like, lanes_rounding.source_fields(format_of(value.type))))
        if form.bits > value.width:
            return to_codes(value.to(form.native), form)
        destination = Destination(*map(bits.like, lanes_rounding.destination_fields(form, False, False)))
        bits = lanes_rounding.round_to_float(
            lanes_rounding.unpack_float(bits, source), destination, "nearest_even", None
        )
    return value.is_nan().select(form.nan_code or 0, bits).to(form.code_type)
