"""Measures each one-argument function on all 2^32 float32 inputs: `python -m benchmarks.accuracy [OP...]`.

The true values are numpy's and torch's, in float64. It takes about 20 minutes.
"""

import sys

import numpy as np
import torch

import emu

PIECE = 1 << 17


def _by_torch(function):
    return lambda x: function(torch.from_numpy(x)).numpy()


def _gated(gate):
    return lambda x: np.maximum(x, -1e300) * gate(x)


_sigmoid = _by_torch(torch.sigmoid)
TRUE_VALUES = {
    "exp": _by_torch(torch.exp),
    "exp2": _by_torch(torch.exp2),
    "log": _by_torch(torch.log),
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": _by_torch(torch.sin),
    "cos": _by_torch(torch.cos),
    "tanh": _by_torch(torch.tanh),
    "erf": _by_torch(torch.erf),
    "sigmoid": _sigmoid,
    "silu": _gated(_sigmoid),
    "gelu": _gated(lambda x: _by_torch(torch.erfc)(x * -(0.5**0.5)) / 2),
    "gelu_tanh": _gated(lambda x: _sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))),
}


def measure(name: str) -> tuple[float, int]:
    """The greatest error in ulps, and how many results are not the true value rounded."""
    worst, misrounded = 0.5, 0
    for start in range(0, 2**32, PIECE):
        x = (np.arange(PIECE, dtype=np.uint32) + np.uint32(start)).view(np.float32)
        actual = emu.gelu(x, approximate="tanh") if name == "gelu_tanh" else getattr(emu, name)(x)
        true = TRUE_VALUES[name](x.astype(np.float64))
        nearest = true.astype(np.float32)
        wrong = np.flatnonzero(
            (actual.view(np.uint32) != nearest.view(np.uint32)) & ~(np.isnan(actual) & np.isnan(nearest))
        )
        last_places = np.ldexp(1.0, np.maximum(np.frexp(true[wrong])[1] - 24, -149))
        errors = np.nan_to_num(abs(actual[wrong] - true[wrong]) / last_places, nan=np.inf)
        worst, misrounded = max(worst, errors.max(initial=0)), misrounded + wrong.size
    return worst, misrounded


if __name__ == "__main__":
    torch.set_num_threads(1)
    np.seterr(all="ignore")
    for op in sys.argv[1:] or TRUE_VALUES:
        print("| `{}` | {:.3f} | {:,} |".format(op, *measure(op)), flush=True)
