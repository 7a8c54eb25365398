"""The steps of FlashAttention 2 and 3. docs/libraries.md states them, and says how they are known."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from emu.dtypes.formats import BF16, F16, F32, Array, format_of
from emu.errors import InputError
from emu.isa.formulas import Value, plus, specialise, times
from emu.isa.machine import Machine
from emu.isa.scalar import approximations
from emu.isa.selection import Product
from emu.kernels.elementary import LOG2_E
from emu.kernels.op import scalar
from emu.kernels.types import TensorType

Style = Literal["flash2", "flash3", "flash2-torch"]

KEY_TILES = (None, 32, 64, 128, 256)  # Those that other chips and builds use.
_WIDEST_HEAD = 256
# For heads up to each width, the keys in a tile: without a causal mask, and with one.
_FLASH2_TILES = {64: (128, 128), 256: (64, 64)}
_FLASH3_TILES = {64: (192, 128), 96: (144, 144), 128: (176, 128), 192: (112, 112), 256: (80, 80)}
_THREADS, _COLUMNS = 4, 8  # Of each 8 keys, each of a row's 4 threads holds 2.


def source(style: str | None) -> str | None:
    if style == "flash2-torch":
        return (
            "PyTorch's build of FlashAttention 2; it equals the recorded calls of an H100 that did not split the keys"
        )
    return style and f"the source of FlashAttention {style[-1]}; no recording"


def check(
    style: str | None,
    key_tile: int | None,
    q: TensorType,
    mask: TensorType | None,
    scale: float | None,
    has_own_order: bool,
) -> None:
    if style is None:
        if key_tile:
            raise InputError("key_tile is for a style. Without one, give block")
        return
    width = q.shape[-1] if q.rank else 0
    problems = {
        f"it takes f16 or bf16, but q is {q}": q.dtype not in (F16, BF16),
        f"its heads are at most {_WIDEST_HEAD} wide, but q is {q}": isinstance(width, int) and width > _WIDEST_HEAD,
        "it takes `causal`, and no mask": mask is not None,
        "its scale must be above 0": scale is not None and not scale > 0,
        "it has its own block, order, lanes and promotion": has_own_order,
        f"its key_tile must be a multiple of {_COLUMNS}": bool((key_tile or 0) % _COLUMNS),
    }
    if problem := next((text for text, is_so in problems.items() if is_so), None):
        raise InputError(f"style={style!r} does not suit this: {problem}. With no style, attention takes it")


def key_tile_of(style: str, width: int, is_causal: bool) -> int:
    tiles = _FLASH3_TILES if style == "flash3" else _FLASH2_TILES
    return next(pair for widest, pair in tiles.items() if width <= widest)[is_causal]


def _greater(greatest: Value, score: Value) -> Value:
    return greatest.at_least(score)


def _kept(score: Value, keep: Value) -> Value:
    return keep.select(score, -math.inf)


def _or_zero(greatest: Value) -> Value:
    return greatest.equals(-math.inf).select(0, greatest)


def _factor(is_fast: bool, before: Value, now: Value, scale: Value) -> Value:
    return approximations.ex2((before - _or_zero(now)) * scale, is_fast)


def _weight(is_fast: bool, score: Value, greatest: Value, scale: Value) -> Value:
    offset = _or_zero(greatest) * scale
    return approximations.ex2(score.fma(scale, -offset) if is_fast else score * scale - offset, is_fast)


def _first_pair(total: Value, factor: Value, even: Value, odd: Value) -> Value:
    return total.fma(factor, even) + odd


def _next_pair(total: Value, even: Value, odd: Value) -> Value:
    return total + even + odd


def _reciprocal(is_fast: bool, zero_if_masked: bool, total: Value) -> Value:
    reciprocal = approximations.rcp(total, True) if is_fast else 1 / total
    return total.equals(0).select(0 if zero_if_masked else math.nan, reciprocal)


@dataclass(frozen=True)
class Steps:
    """Arrays have the queries last, so that each step runs along them."""

    machine: Machine
    product: Product
    style: str
    key_tile: int
    scale: float
    zero_if_masked: bool

    def attend(self, q: Array, k: Array, v: Array, diagonal: int | None) -> Array:
        """In float32. Query i sees the keys up to i + diagonal."""
        machine, batch, queries, keys = self.machine, q.shape[:-2], q.shape[-2], k.shape[-2]
        is_fast = self.style != "flash2-torch"  # PyTorch builds it without fast math, and with the exponent unfused.
        scale, by_columns = scalar(self.scale * LOG2_E, F32), np.ascontiguousarray(q.mT)
        greatest = np.full((*batch, 1, queries), -math.inf, np.float32)
        totals, weighted = (np.zeros((*batch, rows, queries), np.float32) for rows in (_THREADS, v.shape[-1]))
        for start in reversed(range(0, keys, self.key_tile)):
            seeing = 0 if diagonal is None else max(start - diagonal, 0)
            if seeing >= queries:
                continue
            tile, live = np.s_[..., start : start + self.key_tile, :], np.s_[..., seeing:]
            scores = machine.chain(self.product, k[tile], by_columns[live], None)
            if diagonal is not None:
                keep = ~np.tri(scores.shape[-2], scores.shape[-1], start - diagonal - seeing - 1, bool)
                scores = machine.apply(_kept, F32, scores, keep, reuse=True)
            now = machine.fold(_greater, greatest[live][..., 0, :], np.moveaxis(scores, -2, 0))[..., None, :]
            factor = machine.apply(specialise(_factor, is_fast), F32, greatest[live], now, scale)
            p = machine.apply(specialise(_weight, is_fast), F32, scores, now, scale, reuse=True)
            totals[live], greatest[live] = self._added(totals[live], factor, p), now
            carried = machine.apply(times, F32, weighted[live], factor)
            weighted[live] = machine.chain(self.product, v[tile].mT, machine.convert(p, format_of(v.dtype)), carried)
        total = machine.butterfly(plus, np.moveaxis(totals, -2, 0))[..., None, :]
        reciprocal = machine.apply(specialise(_reciprocal, is_fast, self.zero_if_masked), F32, total)
        return machine.apply(times, F32, weighted, reciprocal, reuse=True).mT

    def _added(self, totals: Array, factor: Array, p: Array) -> Array:
        """Each thread's rescaled total, plus its own weights in order."""
        if spare := -p.shape[-2] % _COLUMNS:
            p = np.concatenate([p, np.zeros((*p.shape[:-2], spare, p.shape[-1]), p.dtype)], -2)
        pairs = np.moveaxis(p.reshape(*p.shape[:-2], p.shape[-2] // _COLUMNS, _THREADS, 2, p.shape[-1]), -4, 0)
        even, odd = pairs[..., 0, :], pairs[..., 1, :]
        totals = self.machine.apply(_first_pair, F32, totals, factor, even[0], odd[0])
        return self.machine.fold(_next_pair, totals, even[1:], odd[1:])
