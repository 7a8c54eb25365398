"""What many tests share: the recordings, inputs full of edge cases, and a bit comparison that does not use emu's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import emu
from emu.dtypes.formats import format_of
from emu.kernels.graph import kernel_of_op
from emu.kernels.registry import find_op
from emu.kernels.types import type_of

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("EMU_SHARED", ROOT.parent / "shared"))

_ABSENT = [pytest.param(None, marks=pytest.mark.skip(reason=f"the shared data is not at {SHARED}"))]


def shared_files(pattern):
    return sorted(SHARED.glob(pattern)) or _ABSENT


def recordings(kind):
    if not (index := SHARED / "recordings/index.json").exists():
        return _ABSENT
    entries = json.loads(index.read_text())
    for entry in json.loads((SHARED / "recordings/more/index.json").read_text()):
        entries.append(entry | {"file": f"more/{entry['file']}"})
    return [pytest.param(entry, id=entry["file"]) for entry in entries if entry["kind"] == kind]


def recorded_arrays(entry):
    with np.load(SHARED / "recordings" / entry["file"]) as archive:
        return dict(archive)


def reported_cases(*ops):
    if not (path := SHARED / "facts/reported-cases.json").exists():
        return _ABSENT
    return [pytest.param(case, id=case["id"]) for case in json.loads(path.read_text()) if case["op"] in ops]


def dtype(name):
    return format_of("f32" if str(name) == "tf32" else name).dtype


def tensor(values, name):
    return np.array(values, np.float64).astype(dtype(name))


def from_bits(codes, name):
    return np.asarray(codes).astype(f"u{dtype(name).itemsize}").view(dtype(name))


def bits(x):
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


def same_bits(actual, expected, *, any_nan=False):
    __tracebackhide__ = True
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wrong = bits(actual) != bits(expected)
    if any_nan:
        with np.errstate(invalid="ignore"):
            wrong &= ~(np.isnan(actual.astype(np.float64)) & np.isnan(expected.astype(np.float64)))
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        found = f"{int(bits(actual)[first]):#x} is not {int(bits(expected)[first]):#x}"
        pytest.fail(f"{wrong.sum()} of {wrong.size} differ; at {first}, {found}")


def on_backend(backend, op, *operands, target="ieee", **options):
    """One op through a kernel. An operand that is None is absent."""
    slots = find_op(op).slots
    given = dict(zip(slots, operands, strict=False)) | {name: options.pop(name) for name in slots if name in options}
    inputs = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
    kernel = kernel_of_op(op, given | {name: type_of(x) for name, x in inputs.items()}, options)
    results = tuple(emu.run(kernel, inputs, target=target, backend=backend).values())
    return results[0] if len(results) == 1 else results


def python(code, *, cwd=ROOT, **environment):
    """What a fresh interpreter prints."""
    paths = os.pathsep.join(map(str, (cwd, ROOT / "tests/helpers", ROOT, os.environ.get("PYTHONPATH", ROOT))))
    variables = os.environ | {"PYTHONPATH": paths} | {key: str(value) for key, value in environment.items()}
    done = subprocess.run([sys.executable, "-c", code], cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def all_codes(name):
    return from_bits(np.arange(2 ** format_of(name).bits), name)


def normal(rng, name, shape, scale=1.0):
    form = format_of(dtype(name))
    if not form.is_float:
        return rng.integers(int(form.least), int(form.largest), shape, f"{form.native[0]}8", True).astype(form.dtype)
    return np.clip(rng.standard_normal(shape) * scale, form.least, form.largest).astype(form.dtype)


def spread(rng, name, shape, low, high):
    """Random signs and short or full significands, with exponents from low to high, as far as the format has them."""
    form = format_of(dtype(name))
    low, high = (
        min(max(edge, form.lowest_exponent - form.fraction_bits), form.highest_exponent) for edge in (low, high)
    )
    significands = np.where(rng.random(shape) < 0.3, rng.choice([1, 1.5, 1.999999], shape), 1 + rng.random(shape))
    values = rng.choice([-1, 1], shape) * np.ldexp(significands, rng.integers(low, high, shape, endpoint=True))
    return np.clip(values, form.least, form.largest).astype(form.dtype)


def special_codes(name):
    form = format_of(dtype(name))
    normal_start = 1 << form.fraction_bits
    codes = [0, 1, normal_start - 1, normal_start, form.max_code, form.infinity_code or 0, form.nan_code or 0]
    return [code | sign for code in codes for sign in (0, form.sign_bit)] + [form.magnitude_mask]


def sprinkle(rng, x, codes, share):
    chosen = from_bits(rng.choice(np.array(codes, np.uint64), x.shape), x.dtype)
    return np.where(rng.random(x.shape) < share, bits(chosen), bits(x)).view(x.dtype)


def edgy(rng, name, shape):
    """Ordinary values, any code at all, and the format's special ones."""
    any_codes = rng.integers(0, 2 ** format_of(dtype(name)).bits, 200, np.uint64)
    return sprinkle(rng, sprinkle(rng, normal(rng, name, shape), any_codes, 0.3), special_codes(name), 0.25)


def reported_tensors(case):
    return {
        name: from_bits([int(code, 16) for code in x["bits"]], x["dtype"]).reshape(x["shape"])
        if "bits" in x
        else tensor(x["values"], x["dtype"]).reshape(x["shape"])
        for name, x in case["inputs"].items()
    }


def hex_codes(x):
    return [hex(code) for code in bits(x).ravel()]


def on_both(op, *operands, target="ieee", **options):
    """The op's result on arrays, once the slow twin has given the same bits through a kernel."""
    __tracebackhide__ = True
    results = getattr(emu, op)(*operands, **options, **({"target": target} if find_op(op).products else {}))
    twins = on_backend("reference", op, *operands, target=target, **options)
    for result, twin in zip(results, twins, strict=True) if isinstance(results, tuple) else [(results, twins)]:
        same_bits(result, twin)
    return results


def edge_rows(rng, name, shape):
    """An operand with K along its rows. Few rows have infinities or NaNs, so that most of a product stays finite."""
    if not format_of(dtype(name)).is_float:
        return normal(rng, name, shape)
    x = spread(rng, name, shape, -12, 3)
    x[5::16] = spread(rng, name, x[5::16].shape, -140, -10)
    x[6::32] = spread(rng, name, x[6::32].shape, -60, 60)
    x[7::32] = edgy(rng, name, x[7::32].shape)
    return x
