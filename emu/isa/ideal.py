"""The primitives with no device rounding: every float is a float64."""

from emu.dtypes.formats import F64, NEAREST, Array, CastMode, Format, format_of
from emu.errors import UnsupportedError
from emu.isa.catalog import targets
from emu.isa.formulas import Formula
from emu.isa.selection import Product, select
from emu.isa.tuned import TunedMachine
from emu.isa.units import Scaling


class IdealMachine(TunedMachine):
    def select(
        self, a: Format, b: Format, accumulate: Format, instruction: str | None, scaling: Scaling | None = None
    ) -> Product:
        return select(targets()["ieee"], _ideal(a), _ideal(b), _ideal(accumulate), "fma")

    def cast(self, x: Array, form: Format, mode: CastMode = NEAREST) -> Array:
        if form.is_float:
            return super().cast(x, F64)
        return super().cast(x, form, mode)

    def apply(self, formula: Formula, form: Format, *operands: Array, reuse: bool = False) -> Array:
        return super().apply(formula, _ideal(form), *map(self.widened, operands), reuse=reuse)

    def fold(self, formula: Formula, start: Array, *operands: Array, keep_every_step: bool = False) -> Array:
        return super().fold(formula, *map(self.widened, (start, *operands)), keep_every_step=keep_every_step)

    def fold_lanes(self, formula: Formula, combine: Formula, start: Array, *operands: Array) -> Array:
        return super().fold_lanes(formula, combine, *map(self.widened, (start, *operands)))

    def precision(self, form: Format) -> Format:
        return _ideal(form)

    def reinterpret(self, x: Array, form: Format) -> Array:
        if x.dtype == F64.dtype and form.bits != 64:
            raise UnsupportedError("the float64 backend keeps no narrow floats, so it cannot read their bits")
        return self.widened(x.view(form.dtype))

    def widened(self, x: Array) -> Array:
        return self.convert(x, _ideal(format_of(x.dtype)))


def _ideal(form: Format) -> Format:
    return F64 if form.is_float else form
