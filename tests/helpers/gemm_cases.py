"""Operands that take a matrix unit to its edges."""

import itertools

import numpy as np
from support import bits, dtype, edgy, from_bits, normal, special_codes, spread, sprinkle

from emu.dtypes.formats import F32, format_of
from emu.isa.families import parse_unit


def edge_products(rng, a_type, b_type, c_type, rows, depth, columns):
    """Yields (name, a, b, c)."""
    shapes = ((a_type, (rows, depth)), (b_type, (depth, columns)), (c_type, (rows, columns)))
    forms = [format_of(dtype(name)) for name, _ in shapes]

    def ranges(*spans):
        return [spread(rng, name, shape, *span) for (name, shape), span in zip(shapes, spans, strict=True)]

    def zeros(operands, share):
        return [
            sprinkle(rng, x, [0, form.sign_bit * form.has_negative_zero], share)
            for x, form in zip(operands, forms, strict=True)
        ]

    plain = [normal(rng, name, shape) for name, shape in shapes]
    yield "normal", *plain
    yield "any codes", *(edgy(rng, name, shape) for name, shape in shapes)
    if not forms[0].is_float:
        ends = [[form.max_code, form.sign_bit, form.max_code - 1] for form in forms]
        yield "extremes", *(sprinkle(rng, x, codes, 0.9) for x, codes in zip(plain, ends, strict=True))
        near_the_ends = rng.choice([-1, 1], plain[2].shape) * (
            forms[2].largest - rng.integers(0, 60_000, plain[2].shape)
        )
        yield "near overflow", *plain[:2], near_the_ends.astype(plain[2].dtype)
        return
    yield "a few special", *(sprinkle(rng, x, special_codes(x.dtype), 1 / depth) for x in plain)
    yield "exponent gaps", *ranges((-14, 7), (-14, 7), (-30, 20))
    yield "sparse gaps", *zeros(ranges((-20, 5), (-20, 5), (-45, 10)), 0.7)
    yield "whole range", *zeros(ranges(*[(-2000, 2000)] * 3), 0.6)
    yield "around the tiles' range", *zeros(ranges((-75, -20), (-55, 55), (-130, -60)), 0.5)
    yield "zeros", *zeros(plain, 1)
    lowest, highest = forms[2].lowest_exponent, forms[2].highest_exponent
    for name, top in (("underflow", lowest - 2), ("deep underflow", lowest - 12), ("overflow", highest)):
        halves = (top // 2 - 7, top // 2 + 1)
        yield name, *zeros(ranges(halves, halves, (top - 24, top)), 0.3)
    subnormals = [(form.lowest_exponent - form.fraction_bits, form.lowest_exponent + 1) for form in forms]
    yield "subnormal", *zeros(ranges(*subnormals), 0.3)
    yield "subnormal times large", *zeros(ranges(subnormals[0], (forms[1].highest_exponent - 12, 2000), (-30, 0)), 0.3)
    a, b, c = ranges((-6, 6), (-6, 6), (-40, 0))
    even = depth - depth % 2
    a[:, 1:even:2], b[1:even:2] = a[:, 0:even:2], (-b[0:even:2].astype(np.float64)).astype(b.dtype)
    yield "cancelling", a, b, c
    nudged = bits(a) ^ ((rng.random(a.shape) < 0.1) & (bits(a) & forms[0].magnitude_mask > 1))
    yield "nearly cancelling", nudged.view(a.dtype), b, c


def edge_block_scaled(rng, unit, a_type, b_type, rows, depth, columns):
    """Yields (a, b, scale_a, scale_b)."""
    groups = -(depth // -unit.scale_length)
    spans = [(-3, 3), (-20, 20), (-60, -35), (-75, -60), (-127, 127), (40, 70)]
    for (_, a, b, _), span in zip(
        edge_products(rng, a_type, b_type, "f32", rows, depth, columns), itertools.cycle(spans)
    ):
        shapes = ((rows, groups), (groups, columns))
        if unit.scale.name == "e8m0":
            scales = [from_bits(rng.integers(*span, shape, endpoint=True) + 127, "e8m0") for shape in shapes]
        else:
            scales = [edgy(rng, "e4m3", shape) for shape in shapes]
        yield a, b, *(sprinkle(rng, x, [0, 0xFF], 0.02) for x in scales)


def random_unit(rng):
    family = str(rng.choice(["T", "T", "T", "H", "E", "P", "R", "R2"]))
    operand = str(
        rng.choice(["e4m3", "e5m2"] if family == "H" else ["f16", "bf16", "tf32", "e4m3", "e5m2fnuz", "e2m1"])
    )
    length = int(2 ** rng.integers(0, 4) if family == "P" else rng.integers(1, 10) * {"H": 4, "R2": 2}.get(family, 1))
    fields = {"instruction": "x", "a": operand, "accumulate": "f32", "family": family, "block_length": length}
    if family in ("T", "H", "R", "R2"):
        fields["alignment_bits"] = int(rng.integers(1, 41))
    if family in ("T", "H"):
        half = rng.random() < 0.3
        fields["accumulate"], fields["rounding"] = (
            "f16" if half else "f32",
            str(rng.choice(["toward_zero", "nearest_even"])),
        )
        fields["exponent_floor"] = -int(rng.integers(0, 40 if half else 200))
        fields["result_bits"] = int(rng.integers(1, 11 if half else F32.fraction_bits + 1))
    return parse_unit(fields | ({"instruction_length": length * int(rng.integers(1, 4))} if family == "P" else {}))
