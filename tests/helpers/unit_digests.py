"""A digest of what each matrix unit returns on edge inputs. It uses public names only, so any release can run it.

`python unit_digests.py` prints them. tests/isa/unit_digests.json is what the first release printed.
"""

import hashlib
import json

import numpy as np

import emu

ROWS, COLUMNS = 6, 19
SCHEDULES = [
    {},
    {"split_k": {"count": 2, "assign": "interleaved"}},
    {"split_k": {"count": 3, "reduce": "cublaslt"}},
]
PROMOTED = {"promote_every": 64, "split_k": {"count": 2, "partials": "bf16"}}


def noise(seed, shape, dtype=np.uint64):
    """Random bits that no version of numpy can change."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(size), dtype).reshape(shape)


def operand(seed, form, shape, style):
    """`style` is "any" code, or the range of exponents about 0. Its second entry is the share of zeros, in eighths."""
    exponents, zeros = style
    bits = noise(seed, shape)
    codes = bits >> np.uint64(64 - form.bits)
    if form.is_float and exponents != "any":
        low, high = (min(max(end + form.bias, 0), (form.max_code >> form.fraction_bits)) for end in exponents)
        fields = np.uint64(low) + noise(f"{seed} exponents", shape) % np.uint64(high - low + 1)
        sign_and_fraction = np.uint64(form.sign_bit | (1 << form.fraction_bits) - 1)
        codes = codes & sign_and_fraction | fields << np.uint64(form.fraction_bits)
        codes = np.where(codes & np.uint64(form.magnitude_mask) > form.max_code, 0, codes)
    codes = np.where(bits % np.uint64(8) < zeros, 0, codes) << np.uint64(form.padding_bits)
    return codes.astype(form.code_dtype).view(form.dtype)


STYLES = [((-2, 2), 0), ((-14, 7), 3), ((-75, -45), 4), ((-2000, -120), 2), ((40, 66), 6), ("any", 7), ("any", 0)]
SCALE_STYLES = [((-3, 3), 0), ((-20, 20), 0), ((-75, -35), 0), ((-127, 127), 0), ((20, 60), 0), ("any", 1), ("any", 0)]


def results(target, unit, a_type, b_type):
    depth = 3 * unit.step + 5 if unit.step > 1 else 13
    options = {"target": target, "instruction": unit.instruction, "accumulate": unit.accumulate.name}
    schedules = SCHEDULES + ([PROMOTED] if unit.accumulate.is_float and unit.accumulate.bits <= 32 else [])
    for number, (style, scale_style) in enumerate(zip(STYLES, SCALE_STYLES, strict=True)):
        a = operand(f"a{number}", a_type, (2, ROWS, depth), style)
        b = operand(f"b{number}", b_type, (depth, COLUMNS), style)
        for schedule in schedules:
            if unit.scale:
                groups = -(depth // -unit.scale_length)
                scale_a = operand(f"scale_a{number}", unit.scale, (2, ROWS, groups), scale_style)
                scale_b = operand(f"scale_b{number}", unit.scale, (groups, COLUMNS), scale_style)
                yield emu.scaled_matmul(a, b, scale_a, scale_b, group=unit.scale_length, **options, **schedule)
            else:
                precision = {"input_precision": "tf32"} if a_type.name == "tf32" else {}
                c = operand(f"c{number}", unit.accumulate, (2, ROWS, COLUMNS), style)
                yield emu.matmul(a, b, None if schedule is PROMOTED else c, **options, **precision, **schedule)


def with_the_first_releases_nan(y):
    """It gave 0x7FFFFFFF where an MI300X gives 0xFFC00000."""
    codes = y.view(np.uint32)
    return np.where(codes == 0xFFC00000, np.uint32(0x7FFFFFFF), codes) if y.dtype == np.float32 else y


def digests(name):
    """By unit. Each covers all its types on both sides, and `ieee` stands for the chains that every target has."""
    target, by_unit = emu.targets()[name], {}
    for unit in target.all_units if name == "ieee" else target.units:
        digest = hashlib.sha256(json.dumps(unit.arithmetic(), default=str).encode())
        for a_type, b_type in zip(unit.a, unit.b[::-1], strict=True):
            for y in results(target, unit, a_type, b_type):
                digest.update(with_the_first_releases_nan(y).tobytes() if name == "mi300x" else y.tobytes())
        by_unit[f"{unit.instruction}: {unit.operands_text()} into {unit.accumulate}"] = digest.hexdigest()[:16]
    return by_unit


if __name__ == "__main__":
    print(json.dumps({name: digests(name) for name in emu.targets()}, indent=1))
