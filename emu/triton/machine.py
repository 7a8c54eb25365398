"""The primitives as Triton launches. The host lays out the data, and the device does all arithmetic."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from emu.dtypes.cast import refuse_nan
from emu.dtypes.formats import F32, F64, INT32, NEAREST, TF32, Array, CastMode, Format, format_of
from emu.isa.families.shared.ieee import IeeeChain
from emu.isa.formulas import Formula, Value, specialise
from emu.isa.machine import Machine
from emu.isa.scalar.conversions import nearest_in_format
from emu.isa.selection import Product
from emu.isa.target import Target
from emu.isa.units import Scales
from emu.kernels.ops.layout import padded
from emu.kernels.reducing import itself
from emu.triton import programs
from emu.triton.assembly import OPTIONS
from emu.triton.compiler_rules import Dot, dot_for
from emu.triton.programs import BLOCK, TILE, Program

# It runs a program over a grid on these arrays, and returns the first as the program left it.
Launch = Callable[[Program, int, Sequence[Array]], Array]


def tiling(target: Target, product: Product) -> tuple[int, int] | str:
    """The rows and depth of a tile that gets this instruction, or why there is none."""
    unit = product.unit
    if unit.scaling or not all(map(programs.has_dot, (product.a, product.b))):
        return f"tl.dot takes no {unit.scaling or f'{product.a} x {product.b}'}"
    # A deeper tile would add blocks of zeros. On NVIDIA that changes no bit.
    if target.compute_capability:
        depth = max(32 // product.a.dtype.itemsize, 16)
    else:
        depth = max(unit.step, 4 if product.a == TF32 else 8)
    dots = {rows: dot_for(target, product.a, (rows, TILE), depth, OPTIONS["num_warps"]) for rows in (TILE, 64)}
    for rows, dot in dots.items():
        if dot == Dot(unit.instruction):
            return rows, depth
    choices = {dot.instruction: None for dot in dots.values() if not dot.widened_to}
    return f"Triton cannot be made to use {unit.instruction} for {product.a}" + "".join(
        f"; it can use {name}" for name in choices
    )


def _ieee_step(step: Formula, total: Value, a: Value, b: Value) -> Value:
    return step(total, a.to(total.type), b.to(total.type))


class TritonMachine(Machine):
    target: Target

    def __init__(self, target: Target, launch: Launch) -> None:
        super().__init__(target)
        self._launch = launch

    def cast(self, x: Array, form: Format, mode: CastMode = NEAREST) -> Array:
        source = format_of(x.dtype)
        refuse_nan(x, source, form)
        seeds = [np.array(mode.seed, np.uint64)] if mode.rounding == "stochastic" else []
        by_hardware = source == F32 and self._converts(form, mode)
        program = programs.cast_program(
            source, form, mode._replace(seed=0), by_hardware, *(format_of(seed.dtype) for seed in seeds)
        )
        return self._elementwise(program, form, [x[None] for x in np.broadcast_arrays(x, *seeds)], False)

    def _converts(self, form: Format, mode: CastMode) -> bool:
        """Whether the device has an instruction that we have recorded to give these bits."""
        if self.target.compute_capability != 90:
            return False
        if form.name in ("f16", "bf16"):
            return mode in (NEAREST, CastMode("toward_zero"))
        return form.name in ("e4m3", "e5m2") and mode == CastMode(saturate=True)

    def apply(self, formula: Formula, form: Format, *operands: Array, reuse: bool = False) -> Array:
        if form.is_float and form.nan_code is None:
            return self.cast(self.apply(formula, F64, *operands), form)
        program = programs.apply_program(formula, form, *(format_of(x.dtype) for x in operands))
        return self._elementwise(program, form, [x[None] for x in np.broadcast_arrays(*operands)], False)

    def fold(self, formula: Formula, start: Array, *operands: Array, keep_every_step: bool = False) -> Array:
        forms = [format_of(x.dtype) for x in (start, *operands)]
        if not len(operands[0]) and not keep_every_step:
            return np.broadcast_to(start, operands[0].shape[1:]).copy()
        program = programs.fold_program(formula, keep_every_step, *forms)
        return self._elementwise(
            program, forms[0], [np.broadcast_to(start, operands[0].shape), *operands], keep_every_step
        )

    def _elementwise(self, program: Program, form: Format, operands: list[Array], keeps_every_step: bool) -> Array:
        """The operands are [steps, ...]. Each is sent once, however often it is broadcast."""
        steps, *shape = operands[0].shape
        result = np.zeros((steps, *shape) if keeps_every_step else shape, form.dtype)
        if not result.size:
            return result
        compact = [
            np.ascontiguousarray(x[tuple(slice(None if stride else 1) for stride in x.strides)]) for x in operands
        ]
        places = np.stack([np.broadcast_to(np.arange(x[0].size).reshape(x.shape[1:]), shape) for x in compact])
        sizes = np.array([count := math.prod(shape), steps, *(x[0].size * (len(x) > 1) for x in compact)])
        return self._launch(program, -(count // -BLOCK), [result, places, sizes, *compact])

    def rounding_to(self, form: Format) -> Formula:
        return specialise(nearest_in_format, form)

    def chain(self, product: Product, a: Array, b: Array, c: Array | None, scales: Scales | None = None) -> Array:
        form, shape = product.unit.accumulate, (*a.shape[:-1], b.shape[-1])
        c = np.zeros(shape, form.dtype) if c is None else c
        if not c.size:
            return c.copy()
        if isinstance(product.unit, IeeeChain):
            operands = np.broadcast_arrays(np.moveaxis(a, -1, 0)[..., None], np.moveaxis(b, -2, 0)[..., None, :])
            return self.fold(specialise(_ieee_step, product.unit.scalar_step), c, *operands)
        tile = tiling(self.target, product)
        assert not isinstance(tile, str)
        rows, depth = tile
        if product.unit.zero_block_changes_c:  # Whole blocks of padding go first, where they are harmless.
            count = (-a.shape[-1] % depth) // product.unit.step * product.unit.step
            a, b = padded(a, -1, count, 0), padded(b, -2, count, 0)
        a, b, c = _in_whole_tiles(a, rows, depth), _in_whole_tiles(b.mT, TILE, depth), _in_whole_tiles(c, rows, TILE)
        batch, row, column = np.mgrid[: len(c), : c.shape[1] : rows, : c.shape[2] : TILE].reshape(3, -1)
        offsets = [
            np.ravel_multi_index(place, x.shape)
            for x, place in ((a, (batch, row, 0)), (b, (batch, column, 0)), (c, (batch, row, column)))
        ]
        arrays = [c, np.stack(offsets, 1), np.array([a.shape[2], c.shape[2]]), a, b]
        result = self._launch(programs.matmul_program(product, rows, depth), len(batch), arrays)
        result = result[:, : shape[-2], : shape[-1]].reshape(shape)
        if self.target.defines_nan or not form.is_float or product.unit.nan_code is None:
            return result
        if form != F32:
            return self.apply(itself, form, result)
        nan = np.array(product.unit.nan_code, np.uint32).view(np.int32)
        return self.apply(_with_nan, INT32, result.view(np.int32), nan).view(np.float32)


def _with_nan(code: Value, nan: Value) -> Value:
    """The codes of float32, with one code for every NaN."""
    return ((code & 0x7FFFFFFF) > 0x7F800000).select(nan, code)


def _in_whole_tiles(x: Array, rows: int, columns: int) -> Array:
    height, width = x.shape[-2:]
    whole = np.zeros((math.prod(x.shape[:-2]), height + -height % rows, width + -width % columns), x.dtype)
    whole[:, :height, :width] = x.reshape(-1, height, width)
    return whole
