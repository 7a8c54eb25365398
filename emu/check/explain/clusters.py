"""Where in a tensor its wrong elements gather."""

from pathlib import Path
from typing import Any

import numpy as np

from emu.check.error_map import LEVELS, as_matrix, error_map
from emu.dtypes.formats import Array
from emu.errors import located, needing
from emu.host.files import checked_destination, replacing

_TILES = (256, 128, 64, 32, 16, 8, 4, 2)
_MOST_SPANS = 6
_PICTURES = (".png", ".svg", ".pdf")


def clusters_of(shape: tuple[int, ...], failing: Array) -> list[dict[str, Any]]:
    """For each axis along which they are not spread evenly: `axis`, `indices` as spans, and `text`."""
    wrong, found = as_matrix(shape, failing).reshape(shape), []
    for axis, length in enumerate(shape):
        counts = wrong.sum(tuple(other for other in range(len(shape)) if other != axis))
        hit = np.flatnonzero(counts)
        # Few errors miss most rows by chance.
        is_chance = (len(hit) / length) ** min(failing.size - len(hit), 1000) > 0.01 and failing.size > 3
        noun = {1: "column", 2: "row"}.get(len(shape) - axis if len(shape) > 1 else 0, f"axis {axis}'s index")
        if len(hit) < length and ((pattern := _tile_pattern(hit, length, noun)) or not is_chance):
            spans = _spans(hit)
            listed = ", ".join(
                str(first) if first == last else f"{first} to {last}" for first, last in spans[:_MOST_SPANS]
            )
            plural = "s" * (len(hit) > 1 and "axis" not in noun)
            text = f"only in {noun}{plural} {listed}{', ...' * (len(spans) > _MOST_SPANS)}"
            found.append({"axis": axis, "indices": spans[:1000], "text": f"{text}: {pattern}" if pattern else text})
    return found


def _spans(indices: Array) -> list[tuple[int, int]]:
    return [(int(run[0]), int(run[-1])) for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)]


def _tile_pattern(hit: Array, length: int, noun: str) -> str | None:
    for tile in _TILES[::-1]:
        places, tiles = np.unique(hit % tile), len(np.unique(hit // tile))
        if (
            tiles >= max(2, 0.75 * (length // tile))
            and len(places) <= tile // 2
            and len(hit) >= 0.75 * tiles * len(places)
        ):
            if places.tolist() in ([0], [tile - 1], [0, tile - 1]) and tile > 2:
                edge = {(0,): "first", (tile - 1,): "last"}.get(tuple(places.tolist()), "first and last")
                return f"a tile edge, the {edge} {noun} of each tile of {tile}"
            if len(_spans(places)) == 1 and length >= 3 * tile:
                return f"at {' to '.join(map(str, dict.fromkeys(_spans(places)[0])))} in each tile of {tile}"
    fitting = [tile for tile in _TILES[:-2] if hit[0] and hit[0] == length - length % tile and hit[-1] == length - 1]
    return f"a tile edge, the last and partial tile of {' or '.join(map(str, fitting[::-1]))}" if fitting else None


def check_picture(path: Path) -> None:
    checked_destination(path, _PICTURES)
    needing("plot", "matplotlib", "a picture")


def draw(path: Path, title: str, shape: tuple[int, ...], layers: dict[str, Array]) -> None:
    """One map for each set of flat positions."""
    check_picture(path)
    figure = needing("plot", "matplotlib.figure", "a picture").Figure((5 * len(layers) + 1, 4.6), layout="constrained")
    colours = needing("plot", "matplotlib", "a picture").colormaps["Reds"].with_extremes(under="#eef1f4")
    panels = figure.subplots(1, len(layers), squeeze=False)[0]
    for panel, (label, positions) in zip(panels, layers.items(), strict=True):
        found = error_map(shape, positions)
        shares = np.array([list(map(int, row)) for row in found.cells]) / LEVELS
        extent = (-0.5, shares.shape[1] * found.cell_columns - 0.5, len(shares) * found.cell_rows - 0.5, -0.5)
        shades = np.where(shares > 0, 0.3 + 0.7 * shares, -1)
        image = panel.imshow(shades, colours, vmin=0, vmax=1, extent=extent, aspect="auto", interpolation="nearest")
        panel.set(title=f"{label}: {positions.size:,}", xlabel="column", ylabel="row")
        panel.locator_params(integer=True)
    bar = figure.colorbar(image, ax=panels, ticks=[0.3, 0.65, 1], label="share of a cell's elements")
    bar.ax.set(ylim=(0.3, 1), yticklabels=["few", "half", "all"])
    figure.suptitle(title, parse_math=False)
    with located(path), replacing(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=110)
