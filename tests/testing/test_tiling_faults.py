"""`fuzz` reaches the sizes at which a tiled kernel goes wrong."""

import numpy as np
import pytest

import emu

KERNEL = emu.kernel(a=("bf16", ["B", "H", "M", "K"]), b=("bf16", ["B", "H", "K", "N"]))(lambda a, b: a @ b)


def right(a, b):
    return emu.matmul(a, b, target="h100")


def losing(where):
    """`where(shape)` is the part of the result that is never written."""

    def faulty(a, b):
        y = right(a, b)
        y[where(y.shape)] = 0
        return y

    return faulty


def past_whole(length, tile):
    """A short last tile, once there has been a whole one."""
    return slice(length - length % tile if length > tile else length, None)


FAULTS = {
    "rows past 128": losing(lambda shape: np.s_[:, :, 128:]),
    "the third tile of 256 rows": losing(lambda shape: np.s_[:, :, 512:]),
    "the last tile of 64 rows, if it is short": losing(lambda shape: np.s_[:, :, past_whole(shape[2], 64)]),
    "columns past 256": losing(lambda shape: np.s_[..., 256:]),
    "the last column, at whole tiles of 128": losing(lambda shape: np.s_[..., shape[3] - (shape[3] % 128 == 0) :]),
    "the second tile of both": losing(lambda shape: np.s_[..., 32:, 32:]),
    "batches past 64": losing(lambda shape: np.s_[64:]),
    "heads past 32": losing(lambda shape: np.s_[:, 32:]),
    "K past two tiles of 256": lambda a, b: right(a[..., :512], b[..., :512, :]),
    "a stale third tile of K": lambda a, b: right(a[..., np.arange(a.shape[-1]) % 256], b),
}


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 20), marks=pytest.mark.long)], ids=str)
@pytest.mark.parametrize("name", FAULTS)
def test_a_tiling_fault_is_found(name, seeds, monkeypatch):
    monkeypatch.setattr("emu.testing.fuzzing._LEAST_SECONDS_TO_SHRINK", 0)
    for seed in seeds:
        found = emu.testing.fuzz(KERNEL, FAULTS[name], target="h100", seed=seed)
        assert (found.passed, found.error) == (False, None), seed


def test_the_sizes_are_reported():
    found = emu.testing.fuzz(KERNEL, right, target="h100", seed=0)
    assert found.passed and all(least == 1 and greatest > 512 for least, greatest in found.sizes.values())
    assert f"sizes reached: B 1 to {found.sizes['B'][1]}, H 1 to" in str(found)
