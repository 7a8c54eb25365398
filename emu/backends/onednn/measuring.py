"""Finding, on this CPU, which settings give an implementation's bits for one shape of product."""

import numpy as np

from emu.backends.onednn.calls import Call, matmul_call
from emu.backends.onednn.implementations import Arithmetic
from emu.backends.onednn.library import Library
from emu.backends.onednn.worker import Worker
from emu.dtypes.cast import cast
from emu.dtypes.formats import F32, format_of
from emu.isa.target import Target
from emu.kernels.registry import ops

_FEWEST_OUTPUTS = 256
_PROMOTION_STEP = 32


def measured_arithmetic(
    library: Library | Worker, implementation: str, call: Call, target: Target, instruction: str
) -> Arithmetic | None:
    """oneDNN's order of summation follows the shape, the CPU and the threads, and not the values.

    So this runs the same problem on seeded values, whose sums show their order, and keeps the settings that give every
    bit of at least 256 outputs. `call` is a plain product into float32.
    """
    rng, form = np.random.default_rng(0), format_of(call.problem.source.dtype)
    candidates = [None, *range(_PROMOTION_STEP, call.depth, _PROMOTION_STEP)]
    for _ in range(-(_FEWEST_OUTPUTS // -call.result.size)):
        shapes = (call.buffers[name].tensor.shape for name in ("source", "weights"))
        a, b = (cast(rng.standard_normal(shape) * 2.0 ** rng.integers(-6, 6, shape), form) for shape in shapes)
        trial = matmul_call({"a": a, "b": b}, {"transpose_a": False, "transpose_b": False}, F32, False)
        library.execute(call.problem, implementation, trial.buffers)
        for rows in (np.s_[:1], np.s_[:]):  # One row rules out nearly all.
            candidates = [
                every
                for every in candidates
                if np.array_equal(
                    ops.matmul(a[..., rows, :], b, target=target, instruction=instruction, promote_every=every),
                    trial.result[..., rows, :],
                )
            ]
    return Arithmetic(instruction, candidates[0]) if candidates else None
