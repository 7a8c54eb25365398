"""The subroutines of `mma.sync` and `wgmma`: from a warp's fragments to a unit's tuned tile, and back.

A warp computes 16 rows, 8 columns at a time. The tile takes the product transposed, so that the 16 rows are one
vector. In a fragment, lane 4g + t holds parts of row g or g + 8 of a, of column g of b, and of those rows of c.
"""

import math
from typing import NamedTuple

from emu.dtypes.formats import Format
from emu.dtypes.rounding import read_native, widen
from emu.host.lanes import Lanes, joined
from emu.host.routine import Index, Pointer, Routine, Variable, float_lanes
from emu.isa.gemm import general, packing, tile
from emu.isa.scalar.conversions import to_codes
from emu.isa.selection import Product
from emu.isa.traits import Geometry, Tiling
from emu.isa.units import Unit
from emu.ptx.addressing import Access
from emu.ptx.state import LANES, Space, Words, Worker, lane_numbers, worker_of
from emu.ptx.transfers import deinterleaved, interleaved, read_lanes, transposed_8x8

ROWS, COLUMNS = 16, 8


class Source(NamedTuple):
    """How a `wgmma` reads an operand."""

    is_negated: bool
    is_transposed: bool  # In shared memory K is the slow axis, and not the fast one.


class Scales(NamedTuple):
    """A word for each of the 16 rows of a and of the 8 columns of b. Its bytes are the scales along K, lowest first."""

    a: Lanes
    b: Lanes
    is_packed: bool  # Whether the elements that they scale lie two to a byte.


def mma(routine: Routine, product: Product, b_count: int, general_loop: Lanes, *registers: Lanes) -> list[Lanes]:
    """`registers` are those of a, of b and of c. a has twice as many as b."""
    return _mma(routine, product, b_count, general_loop, None, list(registers))


def scaled_mma(
    routine: Routine, product: Product, is_packed: bool, general_loop: Lanes, *registers: Lanes
) -> list[Lanes]:
    """After `mma`'s registers come three each for the scales of a and b: the data, its first byte, and whose."""
    a_data, a_byte, a_pair, b_data, b_byte, b_thread = registers[-6:]
    a_quads, b_quads = (
        deinterleaved(data >> ((byte & 3) << 3), 4) for data, byte in ((a_data, a_byte), (b_data, b_byte))
    )
    # Of each four lanes, one pair gives rows g and g + 8, and one lane gives column g.
    is_second_pair, thread = (a_pair & 1).splat(ROWS) > 0, (b_thread & 3).splat(COLUMNS)
    a_words, b_words = is_second_pair.select(joined(a_quads[2:]), joined(a_quads[:2])), b_quads[0]
    for t in (1, 2, 3):
        b_words = thread.equals(t).select(b_quads[t], b_words)
    return _mma(routine, product, 2, general_loop, Scales(a_words, b_words, is_packed), list(registers[:-6]))


def _mma(
    routine: Routine, product: Product, b_count: int, general_loop: Lanes, scales: Scales | None, registers: list[Lanes]
) -> list[Lanes]:
    a, b, c = registers[: 2 * b_count], registers[2 * b_count : 3 * b_count], registers[3 * b_count :]
    a_words = _words_of_fragment(a)
    # Four neighbouring lanes of each register are a piece of a column.
    b_words = b[0] if b_count == 1 else b[0].shuffle(_alternating_fours(LANES), b[1])
    if scales and scales.is_packed:
        a_words = [half for word in a_words for half in _one_to_a_byte(word)]
        b_words = interleaved(_one_to_a_byte(b_words))
    return _Rows(routine, product, general_loop, a_words, scales).times(b_words, c)


def _one_to_a_byte(words: Lanes) -> list[Lanes]:
    """Each word's eight 4-bit codes as two words."""
    halves = [words & 0xFFFF, words >> 16]
    in_pairs = [(half | (half << 8)) & 0x00FF00FF for half in halves]
    return [(pairs | (pairs << 4)) & 0x0F0F0F0F for pairs in in_pairs]


def wgmma(
    routine: Routine,
    product: Product,
    sources: tuple[Source, Source],
    general_loop: Lanes,
    site: Lanes,
    columns: Lanes,
    active: Lanes,
    b_descriptor: Lanes,
    *a: Lanes,
) -> list[Lanes]:
    """One warp's part, onto the worker's ACCUMULATORS. `a` is four registers, or a descriptor."""
    worker, (a_source, b_source) = worker_of(routine), sources
    with routine.when(active.any()):
        if len(a) == 4:
            a_words = _words_of_fragment(list(a))
        else:
            first_row = (worker[Worker.TURN] & 3) * ROWS
            place = _read_shared(routine, a_source, site, a[0], first_row, first_row + ROWS)
            a_words = deinterleaved(joined([_eight_rows(place, half, a_source) for half in (0, 1)]), 8)
        rows = _Rows(routine, product, general_loop, [_signed(x, product.a, a_source) for x in a_words])
        count = 2 if product.unit.accumulate.bits == 16 else 4  # Registers for each 8 columns.
        sixteen = Variable(columns.like(0))
        with routine.loop(columns, COLUMNS) as column:
            with routine.when((column & 8).equals(0)):
                sixteen.set(_read_shared(routine, b_source, site, b_descriptor, column, columns).address())
            b_words = _signed(_eight_rows(routine.at(sixteen.get()), (column >> 3) & 1, b_source), product.b, b_source)
            first = worker.at(Worker.ACCUMULATORS) + (column >> 3) * (count * LANES)
            places = [first + position * LANES for position in range(count)]
            for place, result in zip(places, rows.times(b_words, [x.load(LANES) for x in places]), strict=True):
                place.store(result)
    return []


def _read_shared(routine: Routine, source: Source, site: Lanes, descriptor: Lanes, first: Lanes, end: Lanes) -> Pointer:
    """Sixteen rows of a or columns of b, from `first` but not past `end`, as 32 pieces of 16 bytes."""

    def field(position: int, bits: int) -> Lanes:
        return ((descriptor >> position) & ((1 << bits) - 1)).to("u32").splat(LANES)

    start, leading, stride = (field(position, 14) << 4 for position in (0, 16, 32))
    swizzle = (4 - field(62, 2)) & 3  # A row of the pattern has 16 << swizzle bytes.
    is_swizzled, in_a_row = swizzle > 0, (swizzle.like(1) << swizzle) - 1
    lane = lane_numbers(routine)
    eight = (first >> 3).to("u32").splat(LANES) + (lane >> 4)  # Which group of eight rows.
    if source.is_transposed:  # A piece is one k of eight rows.
        across = ((eight & in_a_row) << 4) + (eight >> swizzle) * is_swizzled.select(leading, stride)
        along = ((lane & 7) << (swizzle + 4)) + ((lane >> 3) & 1) * is_swizzled.select(stride, leading)
    else:  # A piece is half of a row.
        across = eight * stride + (((lane >> 1) & 7) << (swizzle + 4))
        along = (lane & 1) * is_swizzled.select(16, leading)
    addresses = start + across + along
    addresses = addresses ^ ((((addresses >> 7) - field(49, 3)) & in_a_row) << 4)
    return read_lanes(
        routine, Access(Space.SHARED, 16, False), site, addresses, eight < (end >> 3).to("u32").splat(LANES)
    )


def _eight_rows(pieces: Pointer, half: Lanes | int, source: Source) -> Lanes:
    """Of what `_read_shared` gave: eight words of K for each row in turn."""
    words = pieces.view("u32") + half * 64
    if not source.is_transposed:
        return words.load(64)
    low_k, high_k = (transposed_8x8((words + offset).load(LANES)) for offset in (0, LANES))
    return low_k.shuffle(_alternating_fours(LANES), high_k)


def _alternating_fours(count: int) -> list[int]:
    """The shuffle that takes four lanes of one vector, then four of the other, and so on."""
    return [start + side + lane for start in range(0, count, 4) for side in (0, count) for lane in range(4)]


def _signed(words: Lanes, form: Format, source: Source) -> Lanes:
    if not source.is_negated:
        return words
    return (words.view(form.code_type) ^ (form.sign_bit << form.padding_bits)).view("u32")


def _words_of_fragment(registers: list[Lanes]) -> list[Lanes]:
    """For each word along K, a vector of the 16 rows."""
    pairs = zip(registers[0::2], registers[1::2], strict=True)
    return [word for upper, lower in pairs for word in deinterleaved(joined([upper, lower]), 4)]


def _elements(words: Lanes, form: Format) -> list[Lanes]:
    """The codes in each word, lowest first."""
    bits = 8 * form.dtype.itemsize
    return [(words >> shift).to(form.code_type) for shift in range(0, 32, bits)]


class _Rows:
    """Sixteen rows of a, packed for the tile."""

    def __init__(
        self, routine: Routine, product: Product, general_loop: Lanes, words: list[Lanes], scales: Scales | None = None
    ) -> None:
        self._routine, self._product, self._general_loop, self._scales = routine, product, general_loop, scales
        self._tiling = product.unit.tiling(product.b, product.a)
        self._words = routine.scratch(ROWS * len(words), "u32")
        for position, word in enumerate(words):
            (self._words + position * ROWS).store(word)
        self._word_count = len(words)
        codes = [code for word in words for code in _elements(word, product.a)]
        self._depth = len(codes)
        self._packed = self._pack(codes, product.a, is_broadcast=False)

    def times(self, b_words: Lanes, c: list[Lanes]) -> list[Lanes]:
        """The registers of a @ b + c, for the words of eight columns of b, one column after another."""
        routine, form = self._routine, self._product.unit.accumulate
        starts, sums = (routine.scratch(ROWS * COLUMNS, form.native) for _ in range(2))
        b_codes = routine.scratch(b_words.count, "u32")
        b_codes.store(b_words)
        for column, start in enumerate(_columns_of_fragment(c, form)):
            (starts + column * ROWS).store(start)
            (sums + column * ROWS).store(start if self._tiling else start.like(math.nan))
        self._run_tile(b_codes.view(self._product.b.code_type), sums)
        if form.is_float:
            with routine.when(has_nan(sums)):
                self._recompute_nans(b_codes, starts, sums)
        return _fragment_of_columns([(sums + column * ROWS).load(ROWS) for column in range(COLUMNS)], form)

    def _pack(self, vectors: list[Lanes], form: Format, *, is_broadcast: bool) -> list[Pointer]:
        """Where their values and their exponents lie."""
        if self._tiling is None:
            return []
        count, style = vectors[0].count, packing.style_of(self._product.unit, self._tiling)
        values = self._routine.scratch(count * len(vectors), self._tiling.packing.type)
        exponents = self._routine.scratch(count * len(vectors), "i32" if is_broadcast else "i16")
        for position, codes in enumerate(vectors):
            scales = self._scales_of(position, is_broadcast)
            value, exponent = packing.packed(codes, form, style, is_broadcast, scales)
            (values + position * count).store(value)
            if exponent is not None:
                (exponents + position * count).store(exponent)
        return [values, exponents]

    def _scales_of(self, position: int, is_of_b: bool) -> Lanes | None:
        """The values that scale one of `_pack`'s vectors: one k of all rows of a, or 16 along K of a column of b."""
        scaling = self._product.unit.scaling
        if self._scales is None or scaling is None:
            return None
        column, k = divmod(16 * position, self._depth) if is_of_b else (0, position)
        words = self._scales.b.shuffle([column] * 16) if is_of_b else self._scales.a
        return widen((words >> (k // scaling.group * 8)) & scaling.dtype.magnitude_mask, scaling.dtype)

    def _run_tile(self, b_codes: Pointer, sums: Pointer) -> None:
        if self._tiling is None:
            return
        vectors = [(b_codes + start).load(16) for start in range(0, COLUMNS * self._depth, 16)]
        packed_b = self._pack(vectors, self._product.b, is_broadcast=True)
        run_tile(self._routine, self._product.unit, self._tiling, self._depth, [*packed_b, *self._packed, sums])

    def _recompute_nans(self, b_codes: Pointer, starts: Pointer, sums: Pointer) -> None:
        routine, product = self._routine, self._product
        a_codes = routine.scratch(ROWS * self._depth, product.a.code_type)
        words = [(self._words + position * ROWS).load(ROWS) for position in range(self._word_count)]
        for k, codes in enumerate(code for word in words for code in _elements(word, product.a)):
            (a_codes + k * ROWS).store(codes)
        size = product.a.dtype.itemsize
        matrices = [(general.A_AT, a_codes, size, ROWS * size), (general.B_AT, b_codes, size, self._depth * size)]
        if self._scales:
            a_scales, b_scales = routine.scratch(ROWS, "u32"), routine.scratch(COLUMNS, "u32")
            a_scales.store(self._scales.a)
            b_scales.store(self._scales.b)
            matrices += [(general.A_SCALES_AT, a_scales, 4, 1), (general.B_SCALES_AT, b_scales, 1, 4)]
        recompute_nans(routine, self._general_loop, self._depth, matrices, starts, sums)


def run_tile(routine: Routine, unit: Unit, tiling: Tiling, depth: int, places: list[Pointer]) -> None:
    """`places` are those of b's packed values and exponents, of a's, and of the sums, one column after another."""
    block = routine.scratch(8, "i64")
    arguments = Words(block)
    positions = tile.A_VALUES, tile.A_EXPONENTS, tile.B_VALUES, tile.B_EXPONENTS, tile.SUMS
    at_once = COLUMNS if float_lanes() == ROWS else 2  # As many columns as the CPU has registers for.
    with routine.loop(COLUMNS, at_once) as column:
        offsets: tuple[Index, ...] = column * depth, column * depth, 0, 0, column * ROWS
        for position, place, offset in zip(positions, places, offsets, strict=True):
            arguments[position] = (place + offset).address()
        arguments[tile.SUMS_STRIDE], arguments[tile.LENGTH] = ROWS, depth
        tiling.build(Routine(routine.builder, block.value), unit, Geometry(at_once, vectors=1, lanes=ROWS, pitch=depth))


def has_nan(sums: Pointer) -> Lanes:
    """Whether a tile's sums may hold one."""
    return sum(((sums + column * ROWS).load(ROWS) for column in range(1, COLUMNS)), sums.load(ROWS)).is_nan().any()


def recompute_nans(
    routine: Routine,
    general_loop: Lanes,
    depth: int,
    operands: list[tuple[int, Pointer, int, int]],
    starts: Pointer,
    sums: Pointer,
) -> None:
    """A tile leaves NaN where its assumptions fail. The general loop makes none, and gives the device's NaN.

    Each of `operands` has its position among that loop's arguments, its place, and its row and column strides.
    """
    block = routine.scratch(general.ARGUMENTS, "i64")
    block.clear(8 * general.ARGUMENTS)
    arguments = Words(block)
    arguments[general.ROWS], arguments[general.COLUMNS], arguments[general.DEPTH] = ROWS, COLUMNS, depth
    accumulators = (general.C_AT, starts, 4, ROWS * 4), (general.RESULT_AT, sums, 4, ROWS * 4)
    for position, place, row_stride, column_stride in (*operands, *accumulators):
        arguments[position], arguments[position + 1] = place.address(), row_stride
        arguments[position + 2] = column_stride
    routine.call(general_loop, block)


def _columns_of_fragment(registers: list[Lanes], form: Format) -> list[Lanes]:
    """Lane 4g + t holds columns 2t and 2t + 1: of row g, and then of row g + 8."""
    if form.bits == 16:
        registers = [code for register in registers for code in _elements(register, form)]
    values = [read_native(register, form) for register in registers]
    even, odd = (deinterleaved(joined([values[side], values[side + 2]]), 4) for side in (0, 1))
    return [column for pair in zip(even, odd, strict=True) for column in pair]


def _fragment_of_columns(columns: list[Lanes], form: Format) -> list[Lanes]:
    even, odd = (interleaved(columns[side::2]) for side in (0, 1))
    values = [both.shuffle(range(start, start + LANES)) for start in (0, LANES) for both in (even, odd)]
    if form.bits == 32:
        return [value.view("u32") for value in values]
    codes = [to_codes(value, form).to("u32") for value in values]
    return [low | (high << 16) for low, high in zip(codes[0::2], codes[1::2], strict=True)]
