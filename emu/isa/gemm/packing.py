"""Decoding a block of an operand into the layout that tiles read."""

from typing import NamedTuple

from emu.dtypes.formats import BF16, Format
from emu.dtypes.rounding import read_native, widen
from emu.host.lanes import Lanes
from emu.host.routine import Pointer, Routine, Variable, float_lanes
from emu.isa.gemm.tile import exponent_of, give_up, is_zero, outside
from emu.isa.traits import OPERAND_RANGE, Packing, Reading, Tiling
from emu.isa.units import Scaling, Unit

# The positions of the routine's arguments. It fills PADDED_ROWS rows of WIDTH elements, with +0 beyond the source.
SOURCE, ROW_STRIDE, STRIDE, ROWS, LENGTH, PADDED_ROWS, WIDTH, PITCH, VALUES, EXPONENTS = range(10)
# Only the routine of a block-scaled unit reads these. The source must start at the start of a group.
SCALES, SCALE_ROW_STRIDE, SCALE_STRIDE = range(10, 13)
ARGUMENTS = 13

# A packed exponent is shifted left by this, and its last bit says that the packed value is not the true one. A block
# whose greatest exponent has either low bit set cannot be computed by a tile.
FLAG_BITS = 2
_OF_ZERO = -1000
_OF_HUGE = 3000  # It wins even when its partner is zero.


class Style(NamedTuple):
    """All that a routine depends on, apart from the operand's format and side."""

    packing: Packing
    reading: Reading
    scaling: Scaling | None


def style_of(unit: Unit, tiling: Tiling) -> Style:
    return Style(tiling.packing, unit.reading, unit.scaling)


def _lanes(scaling: Scaling | None) -> int:
    """Enough to fill a register with 16-bit exponents, but not where a vector should lie within one scale's group."""
    return float_lanes() if scaling else 2 * float_lanes()


def build(routine: Routine, form: Format, style: Style, is_a: bool) -> None:
    """A row of a runs along K, and a row of b across the columns."""
    lanes, packing = _lanes(style.scaling), style.packing
    source, values = routine.pointer(SOURCE, "u8"), routine.pointer(VALUES, packing.type)
    exponents = routine.pointer(EXPONENTS, "i32" if is_a else "i16")
    row_stride, stride, rows, length, pitch = map(routine.integer, (ROW_STRIDE, STRIDE, ROWS, LENGTH, PITCH))
    width = routine.integer(WIDTH)

    def store(row: Lanes, start: Lanes, codes: Lanes, count: Lanes) -> None:
        scales = _load_scales(routine, style.scaling, is_a, row, start, count) if style.scaling else None
        value, exponent = packed(codes, form, style, is_a, scales)
        if exponent is not None:
            (exponents + row * pitch + start).store(exponent)
        (values + row * pitch + start).store(value)

    whole = stride.equals(form.dtype.itemsize).select(length & -lanes, 0)  # How much of a row takes plain loads.
    with routine.loop(routine.integer(PADDED_ROWS)) as row:
        first, plain = source + row * row_stride, (row < rows).select(whole, 0)
        with routine.loop(plain, lanes) as start:
            store(row, start, (first.view(form.code_type) + start).load(lanes), start.like(lanes))
        with routine.loop(width, lanes, plain) as start:
            count = (row < rows).select((length - start).at_most(lanes), 0)
            store(
                row, start, _load(routine, (first + start * stride).view(form.code_type), stride, count, lanes), count
            )


def packed(
    codes: Lanes, form: Format, style: Style, is_a: bool, scales: Lanes | None = None
) -> tuple[Lanes, Lanes | None]:
    """What a tile reads of a vector of codes: their values, and for an aligned tile their exponents."""
    value = read_native(codes, form).to("f32" if style.packing.kind == "wide" else style.packing.type)
    if style.reading.flushes_subnormals:
        value = (exponent_of(value) < form.lowest_exponent).select(0, value)
    if style.reading.flushes_as_float32:
        value = (exponent_of(value) < -126).select((value.view("u32") & 1 << 31).view("f32"), value)
    if style.packing.kind == "exact":
        return value, None
    if style.packing.kind == "ranged":
        return give_up(outside(value, OPERAND_RANGE), value), None
    if style.packing.kind == "wide":
        value, exponent = _wide(value, scales, form, style)
    elif form.bits <= 16 and style.reading == Reading() and scales is None:
        value, exponent = _aligned_in_16_bits(codes.to("u16").view("i16"), form, style.packing)
    else:
        value, exponent = _aligned(value, scales, form, style)
    exponent = exponent.to("i32")
    # Tiles add exponents as i16. a's is held twice in an i32, since broadcasting 32 bits costs less than 16.
    return value, (exponent << 16) | (exponent & 0xFFFF) if is_a else exponent.to("i16")


def _load(routine: Routine, first: Pointer, stride: Lanes, count: Lanes, lanes: int) -> Lanes:
    """A vector of `count` codes that lie `stride` bytes apart, and then zeros."""
    zeros = routine.constant(0, first.type, lanes)
    codes = Variable(zeros)
    in_one_piece = count.equals(lanes) & stride.equals(zeros.width // 8)
    with routine.when(in_one_piece):
        codes.set(first.load(lanes))
    with routine.when(~in_one_piece & (count > 0)):
        gathered = routine.scratch(lanes, first.type)
        gathered.store(zeros)
        with routine.loop(count) as index:
            (gathered + index).store((first.view("u8") + index * stride).view(first.type).load())
        codes.set(gathered.load(lanes))
    return codes.get()


def _load_scales(routine: Routine, scaling: Scaling, is_a: bool, row: Lanes, start: Lanes, count: Lanes) -> Lanes:
    """The float32 scale of each element of the vector at (row, start). A scale takes one byte."""
    lanes, form = _lanes(scaling), scaling.dtype
    scales, row_stride, stride = routine.pointer(SCALES, "u8"), *map(routine.integer, (SCALE_ROW_STRIDE, SCALE_STRIDE))

    def group_of(k: Lanes) -> Lanes:
        """k // group. Lanes have no integer division, and this is exact while both are at most a tile's depth."""
        return (k * ((1 << 16) // scaling.group + 1)) >> 16

    if not is_a:
        codes = _load(routine, scales + group_of(row) * row_stride + start * stride, stride, count, lanes)
    elif scaling.group % lanes == 0:  # The whole vector lies in one group.
        shared = Variable(routine.constant(0, "u8"))
        with routine.when(count > 0):
            shared.set((scales + row * row_stride + group_of(start) * stride).load())
        codes = shared.get().splat(lanes)
    else:
        gathered = routine.scratch(lanes, "u8")
        gathered.store(routine.constant(0, "u8", lanes))
        with routine.loop(count) as index:
            (gathered + index).store((scales + row * row_stride + group_of(start + index) * stride).load())
        codes = gathered.load(lanes)
    return widen(codes.to("u32") & form.magnitude_mask, form)  # A scale's sign is ignored.


def _wide(value: Lanes, scale: Lanes | None, form: Format, style: Style) -> tuple[Lanes, Lanes]:
    """The value times its scale, and its plain exponent."""
    exponent, scaled = exponent_of(value).at_least(style.reading.lowest_exponent(form)), value.to("f64")
    if scale is not None and style.scaling:
        exponent = exponent + exponent_of(scale).at_least(style.scaling.dtype.lowest_exponent)
        scaled = scaled * scale.to("f64")
    return scaled, is_zero(value).select(_OF_ZERO, exponent)


def _aligned(value: Lanes, scale: Lanes | None, form: Format, style: Style) -> tuple[Lanes, Lanes]:
    """The value times its scale, or zero if that is out of range, and its packed exponent."""
    exponent = exponent_of(value).at_least(style.reading.lowest_exponent(form))
    out_of_range = outside(value, style.packing.reach)
    if scale is not None and style.scaling:
        shift = exponent_of(scale).at_least(style.scaling.dtype.lowest_exponent)
        is_special = out_of_range | scale.is_nan()
        is_far = (abs(exponent_of(value) + shift) > OPERAND_RANGE) & ~value.equals(0) & (scale > 0)
        exponent = is_special.select(0, shift if style.reading.aligns_by_scale_alone else exponent + shift)
        out_of_range = is_special | is_far
        value = out_of_range.select(0, value) * scale
    return out_of_range.select(0, value), _packed_exponent(exponent, is_zero(value), out_of_range, style.packing)


def _aligned_in_16_bits(codes: Lanes, form: Format, packing: Packing) -> tuple[Lanes, Lanes]:
    """The same for a narrow type that is read plainly. A vector then holds twice as many, so it takes half the work."""
    magnitude = codes & form.magnitude_mask
    field, is_nothing = (magnitude >> form.fraction_bits).at_least(1), magnitude.equals(0)
    exponent = field - form.bias
    if form == BF16:
        out_of_range = (abs(exponent) > packing.reach) & ~is_nothing
        value = read_native(out_of_range.select(0, codes).view("u16"), BF16)
    else:  # All of its finite values are within reach.
        out_of_range = codes.equals(form.sign_bit) if form.specials == "negative_zero" else magnitude > form.max_code
        significand = out_of_range.select(0, magnitude - ((field - 1) << form.fraction_bits))
        sign = (codes << (16 - form.bits)) & -BF16.sign_bit
        last_place = ((exponent + (BF16.bias - form.fraction_bits)) << BF16.fraction_bits) | sign
        value = significand.to("i32").to("f32") * read_native(last_place.view("u16"), BF16)
        exponent = out_of_range.select(0, exponent)
    return value, _packed_exponent(exponent, is_nothing, out_of_range, packing)


def _packed_exponent(exponent: Lanes, is_nothing: Lanes, out_of_range: Lanes, packing: Packing) -> Lanes:
    """A value out of range is packed as zero, and flagged.

    That is right for a tiny one wherever its product would be cut to zero. So its exponent is raised by the width of
    the window: if it is still not its block's greatest, it was cut.
    """
    raised = (exponent + packing.window).at_least(1 - OPERAND_RANGE)
    flagged = ((exponent < 0).select(raised, _OF_HUGE) << FLAG_BITS) | 1
    return out_of_range.select(flagged, is_nothing.select(_OF_ZERO, exponent) << FLAG_BITS)
