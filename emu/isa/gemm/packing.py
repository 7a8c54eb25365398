"""Decoding a block of an operand into the layout that tiles read."""

from typing import Literal, NamedTuple

from emu.dtypes.formats import Format
from emu.dtypes.rounding import read_native, widen
from emu.host.lanes import Lanes
from emu.host.routine import Routine, Variable, float_lanes
from emu.isa.gemm.tile import OPERAND_RANGE, exponent_of, give_up, outside

# The positions of the routine's arguments. It fills PADDED_ROWS rows of WIDTH elements, with +0 beyond the source.
SOURCE, ROW_STRIDE, STRIDE, ROWS, LENGTH, PADDED_ROWS, WIDTH, PITCH, VALUES, EXPONENTS = range(10)
ARGUMENTS = 10

# A packed exponent is shifted left by this, and its last bit says that the packed value is not the true one. A block
# whose greatest exponent has either low bit set cannot be computed by a tile.
FLAG_BITS = 2
_OF_ZERO = -1000
_OF_HUGE = 3000  # It wins even when its partner is zero.


class Style(NamedTuple):
    # exact: every value. ranged: NaN for a value out of range. flushed: as ranged, after subnormals become +0.
    # aligned: values and exponents.
    kind: Literal["exact", "ranged", "flushed", "aligned"]
    type: str = "f32"
    lowest_exponent: int | None = None  # In place of the format's own.
    window: int = 0  # How far below the greatest exponent a term can still count.
    scale: Format | None = None  # The type of the scale in each word's high byte.
    aligns_by_scale_alone: bool = False


def build(routine: Routine, form: Format, style: Style, is_a: bool) -> None:
    lanes, word = float_lanes(), "u16" if style.scale else form.code_type
    size = int(word[1:]) // 8
    source, values = routine.pointer(SOURCE, "u8"), routine.pointer(VALUES, style.type)
    exponents = routine.pointer(EXPONENTS, "i32" if is_a else "i16")
    row_stride, stride, rows, length, pitch = map(routine.integer, (ROW_STRIDE, STRIDE, ROWS, LENGTH, PITCH))
    zeros = routine.constant(0, word, lanes)
    codes = Variable(zeros)
    with routine.loop(routine.integer(PADDED_ROWS)) as row, routine.loop(routine.integer(WIDTH), lanes) as start:
        first, place = source + row * row_stride + start * stride, row * pitch + start
        count = (row < rows).select((length - start).at_most(lanes), 0)
        in_one_piece = count.equals(lanes) & stride.equals(size)
        with routine.when(in_one_piece):
            codes.set(first.view(word).load(lanes))
        with routine.when(~in_one_piece):
            gathered = (values + place).view(word)
            gathered.store(zeros)
            with routine.loop(count) as index:
                (gathered + index).store((first + index * stride).view(word).load())
            codes.set(gathered.load(lanes))
        value = read_native(codes.get().to(form.code_type), form).to(style.type)
        if style.kind == "aligned":
            value, exponent = _aligned(value, codes.get(), form, style)
            (exponents + place).store(exponent << 16 | exponent & 0xFFFF if is_a else exponent.to("i16"))
        elif style.kind != "exact":
            if style.kind == "flushed":
                value = (exponent_of(value) < form.lowest_exponent).select(0, value)
            value = give_up(outside(value, OPERAND_RANGE), value)
        (values + place).store(value)


def _aligned(value: Lanes, word: Lanes, form: Format, style: Style) -> tuple[Lanes, Lanes]:
    """A value out of range becomes zero. That is right for a tiny one wherever its product would be cut to zero.

    So its exponent is raised by the width of the window: if it is still not the greatest of its block, it was cut.
    """
    exponent = exponent_of(value).at_least(style.lowest_exponent or form.lowest_exponent)
    out_of_range = outside(value, OPERAND_RANGE)
    if style.scale:
        scale = widen((word >> 8 & style.scale.magnitude_mask).to("u32"), style.scale)
        shift = exponent_of(scale).at_least(style.scale.lowest_exponent)
        is_special = out_of_range | scale.is_nan()
        is_far = (abs(exponent_of(value) + shift) > OPERAND_RANGE) & ~value.equals(0) & (scale > 0)
        exponent = is_special.select(0, shift if style.aligns_by_scale_alone else exponent + shift)
        out_of_range = is_special | is_far
        value = out_of_range.select(0, value) * scale
    raised = (exponent + style.window).at_least(1 - OPERAND_RANGE)
    flagged = (exponent < 0).select(raised, _OF_HUGE) << FLAG_BITS | 1
    plain = (value.view("u32") << 1).equals(0).select(_OF_ZERO, exponent) << FLAG_BITS
    return out_of_range.select(0, value), out_of_range.select(flagged, plain)
