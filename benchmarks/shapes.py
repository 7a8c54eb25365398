"""Thin products, batches, extreme exponents, and a sweep over shapes. It draws the sweep in docs/pictures."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np

import emu
from benchmarks import timing
from benchmarks.timing import best_times, figure, heading, milliseconds, normal, ratio_row, row, threads

LENGTHS = (1, 4, 16, 64, 256, 1024, 4096)
LAYOUTS = tuple(itertools.product("CF", repeat=2))
LEAST_PRODUCTS, MOST_PRODUCTS = 10**6, 1 << 32
PICTURE = Path(__file__).parents[1] / "docs/pictures/shapes.png"

h100 = partial(emu.matmul, target="h100")


def main() -> None:
    with threads(1):
        thin_products()
        exponents()
    two_threads()
    with threads(1):
        sweep()


def narrow(x: np.ndarray, dtype: str = "bf16") -> np.ndarray:
    """It keeps the layout."""
    return x.astype(normal(dtype, 1).dtype)


def large_cases() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    weights = normal("f32", 4096, 4096)
    return {
        "1 x 4096 x 4096, transposed weights": (normal("f32", 1, 4096), weights.T),
        "1 x 4096 x 4096": (normal("f32", 1, 4096), weights),
        "4096 x 4096 x 1": (weights, normal("f32", 4096, 1)),
        "20,000 dots of length 64": (normal("f32", 20_000, 1, 64), normal("f32", 20_000, 64, 1, seed=1)),
    }


def thin_products() -> None:
    heading("Thin products on h100, on one thread", "Work", "Time", "Beside", "Ratio")
    cases = large_cases()
    for name, wide in cases.items():
        ratio_row(f"bf16, {name}", partial(h100, *map(narrow, wide)), "numpy", partial(np.matmul, *wide), rounds=10)
    name, wide = next(iter(cases.items()))
    for dtype, options in (("f16", {}), ("e4m3", {"promote_every": 128}), ("int8", {})):
        ours = partial(h100, *(narrow(x, dtype) for x in wide), **options)
        ratio_row(f"{dtype}{', promoted' * bool(options)}, {name}", ours, "numpy", partial(np.matmul, *wide))


def exponents() -> None:
    heading("Extreme exponents in bf16, 1024-cubed, on one thread", "Work", "Time", "Beside", "Ratio")
    codes = np.random.default_rng(0).integers(1 << 16, size=(2, 1024, 1024), dtype=np.uint16)
    codes[codes & 0x7F80 == 0x7F80] = 0
    cases = {
        f"scaled by 2^{power}": [normal("bf16", 1024, 1024, seed=seed, scale=2.0**power) for seed in (0, 1)]
        for power in (0, -70, 50)
    }
    plain = cases.pop("scaled by 2^0")
    cases["spread over every finite code"] = list(codes.view(plain[0].dtype))
    for target, (name, operands) in itertools.product(("h100", "mi300x"), cases.items()):
        ours, usual = (partial(emu.matmul, *own, target=target) for own in (operands, plain))
        ratio_row(f"{target}, {name}", ours, "normal data", usual, rounds=2)


def two_threads() -> None:
    heading(f"h100 bf16 on {timing.ALL_THREADS} threads", "Work", "Time", "On one", "Speed-up")
    square = {"2048-cubed": (normal("f32", 2048, 2048),) * 2}
    for name, wide in (square | large_cases()).items():
        work = partial(on_threads, work=partial(h100, *map(narrow, wide)))
        one, many = best_times(partial(work, 1), partial(work, timing.ALL_THREADS), repeats=1 if name in square else 5)
        row(name, milliseconds(many), milliseconds(one), figure(one / many))


def on_threads(count: int, work: partial) -> None:
    with timing.our_threads(count):
        work()


def ratio_at(rows: int, depth: int, columns: int, layout: tuple[str, str], values: np.ndarray) -> float:
    shapes = (rows, depth), (depth, columns)
    wide = [
        values[: m * n].reshape((m, n), order=order).copy("K") for (m, n), order in zip(shapes, layout, strict=True)
    ]
    rounds = int(np.clip(2e8 / (rows * depth * columns), 1, 8))
    calls = partial(h100, *map(narrow, wide)), partial(np.matmul, *wide)
    ours, theirs = best_times(*calls, rounds=rounds, repeats=2 if rounds > 1 else 1)
    return ours / theirs


def sweep() -> None:
    values, ratios = normal("f32", 4096 * 4096), {}
    for shape in itertools.product(LENGTHS, repeat=3):
        if LEAST_PRODUCTS <= np.prod(shape) < MOST_PRODUCTS:
            ratios |= {(*shape, layout): ratio_at(*shape, layout, values) for layout in LAYOUTS}
    square = min(ratios[1024, 1024, 1024, layout] for layout in LAYOUTS)
    heading("The sweep, h100 bf16 on one thread", "Cases", "The square's ratio", "Within 3 x that", "Median", "Worst")
    worst = max(ratios, key=ratios.__getitem__)
    within = sum(ratio <= 3 * square for ratio in ratios.values())
    median, place = float(np.median(list(ratios.values()))), " x ".join(map(str, worst[:3]))
    row(len(ratios), figure(square), within, figure(median), f"{figure(ratios[worst])}, at {place}")
    draw(ratios, square)


def draw(ratios: dict[tuple, float], square: float) -> None:
    from matplotlib.figure import Figure

    picture = Figure((15, 9.2), dpi=80, layout="constrained")
    picture.suptitle(f"h100 bf16 as a multiple of numpy's float32 time. Bold is above 3 x the square's {square:.1f}")
    grid, words = picture.subplots(len(LAYOUTS), len(LENGTHS), sharex=True, sharey=True), {"C": "rows", "F": "columns"}
    for axes, (layout, depth) in zip(grid.flat, itertools.product(LAYOUTS, LENGTHS), strict=True):
        cells = np.array([[ratios.get((m, depth, n, layout), np.nan) for n in LENGTHS] for m in LENGTHS])
        axes.imshow(cells, cmap="YlOrRd", vmin=0, vmax=6 * square, origin="lower")
        for (m, n), ratio in np.ndenumerate(cells):
            weight = "bold" if ratio > 3 * square else "normal"
            axes.text(n, m, "" if np.isnan(ratio) else f"{ratio:.0f}", ha="center", va="center", weight=weight, size=9)
        axes.set_xticks(range(len(LENGTHS)), map(str, LENGTHS), rotation=90)
        axes.set_yticks(range(len(LENGTHS)), map(str, LENGTHS))
        axes.set(title=f"K = {depth}", xlabel="N", ylabel=f"a by {words[layout[0]]}, b by {words[layout[1]]}\nM")
        axes.label_outer()
    picture.savefig(PICTURE)
