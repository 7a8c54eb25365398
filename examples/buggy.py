"""A backend with a bug, for `emu fuzz` to find."""

import numpy as np

import emu


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    flushed = np.where(abs(a) < 2**-14, np.float16(0), a)
    return emu.matmul(flushed, b, target="v100")
