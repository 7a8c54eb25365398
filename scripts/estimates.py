"""Shows on every float32 that gelu's estimate changes no bit: `python -m scripts.estimates [STEP]`.

It takes a few minutes, or less with a STEP between the codes. It exits with status 1 if a result differs.
"""

import sys

import numpy as np

from emu.dtypes.formats import F32
from emu.isa.formulas import ESTIMATES, Formula, Value, specialise
from emu.isa.tuned import TunedMachine

_AT_ONCE = 1 << 24


def _without_estimate(formula: Formula, x: Value) -> Value:
    return formula(x)


def differences(formula: Formula, step: int) -> int:
    machine, plain, count = TunedMachine(), specialise(_without_estimate, formula), 0
    for first in range(0, 1 << 32, _AT_ONCE):
        x = np.arange(first, first + _AT_ONCE, step, np.int64).astype(np.uint32).view(np.float32)
        quick, slow = (machine.apply(own, F32, x).view(np.uint32) for own in (formula, plain))
        count += int(np.count_nonzero(quick != slow))
    return count


if __name__ == "__main__":
    import emu.kernels.elementary  # noqa: F401, as it lists the estimates

    found = {formula.__name__: differences(formula, int(sys.argv[1]) if sys.argv[1:] else 1) for formula in ESTIMATES}
    print(f"results that differ: {found}")
    sys.exit(any(found.values()))
