"""Hashes of every op's kernel, of the fuzzer's seeded inputs for it, and of its results on those.

tests/kernels/op_digests.json is what this prints when the first release is on PYTHONPATH.
"""

import hashlib
import json
import math

import numpy as np
from op_examples import EXAMPLES, example_kernel

import emu
from emu.check.edge_products import pick
from emu.testing.generator import Generator
from emu.testing.op_templates import template_kernel

DRAWS = 12
NARROW_STEPS = {
    f"{op} in {form}": (op, ("x=f32:5x40", {"intermediate": form}))
    for op in ("softmax", "layer_norm", "rms_norm")
    for form in ("f16", "bf16")
}


def kernel_of(case):
    if case in NARROW_STEPS:
        return example_kernel(*NARROW_STEPS[case])
    op, _, variant = case.partition(" ")
    return template_kernel(op, None, {}) if variant == "of any length" else example_kernel(op)


def lengths_as_first_released(generator, rng):
    """The fuzzer now draws longer ones too, and these are what the digests were made with."""
    for attempt in range(2000):
        factor = pick(rng, (1, 2, 16, 32, 128)) if attempt else 1
        chosen = {name: pick(rng, generator.choices(name)) * pick(rng, (1, factor)) for name in generator.free}
        if typed := generator.types(chosen):
            size = max(math.prod(typed[0][name].lengths) for name in generator.kernel.inputs)
            if size <= 1 << 16 << attempt // 20:
                return chosen
    raise AssertionError("no lengths fit")


def digests(case):
    kernel, target = kernel_of(case), emu.targets()["h100"]
    generator, rng = Generator(kernel, target, {}, {}, {}), np.random.default_rng(0)
    drawn, results = hashlib.sha256(), hashlib.sha256()
    for _ in range(DRAWS):
        inputs = generator.example(rng, lengths_as_first_released(generator, rng))
        try:
            outputs = emu.run(kernel, inputs, target=target)
        except emu.EmuError:  # Such as a NaN for a type that has none.
            outputs = {}
        for digest, tensors in ((drawn, inputs), (results, outputs)):
            for name, x in tensors.items():
                digest.update(f"{name} {x.dtype} {x.shape}".encode() + x.tobytes())
    return f"kernel {kernel.digest()[:16]}, inputs {drawn.hexdigest()[:16]}, results {results.hexdigest()[:16]}"


if __name__ == "__main__":
    cases = [*EXAMPLES, *(f"{op} of any length" for op in EXAMPLES), *NARROW_STEPS]
    print(json.dumps({case: digests(case) for case in sorted(cases)}, indent=0))
