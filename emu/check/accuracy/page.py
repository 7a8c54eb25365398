"""The report as one HTML page. page.html.jinja is its template, and draws the charts from the positions given here."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jinja2

from emu.check.accuracy.runs import Run, cells, left_alone, remarks, share
from emu.host.text import printable
from emu.version import __version__

_MOST_DECADES = 12


class LogScale(NamedTuple):
    """Powers of ten from `low` to `high`."""

    low: int
    high: int

    @classmethod
    def over(cls, values: Iterable[float]) -> "LogScale":
        exponents = [math.log10(value) for value in values if 0 < value < math.inf] or [0.0]
        high = math.floor(max(exponents)) + 1
        return cls(max(math.floor(min(exponents)), high - _MOST_DECADES), high)

    def at(self, value: float) -> float:
        """From 0 to 1. Zero, infinity, and whatever else is off the scale lie at its ends."""
        exponent = math.log10(value) if value > 0 else -math.inf
        return min(max((exponent - self.low) / (self.high - self.low), 0), 1)

    @property
    def ticks(self) -> list[tuple[str, float]]:
        return [(f"1e{exponent}", self.at(10.0**exponent)) for exponent in range(self.low, self.high + 1)]


def _shown(value: Any) -> Any:
    if hasattr(value, "__html__"):  # A macro's result, whose own values have been through here.
        return value
    return printable(value) if isinstance(value, str) else round(value, 1) if isinstance(value, float) else value


def page(runs: list[Run]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(cells=cells, left_alone=left_alone, share=share, error=lambda value: f"{value:.2e}")
    measured = [run for run in runs if not run["unsupported"]]
    spreads = [run["relative_error_spread"] for run in measured]
    layers = [layer for run in measured for layer in run["layers"]]
    return environment.get_template("page.html.jinja").render(
        runs=runs,
        remarks=remarks(runs),
        version=__version__,
        output_scale=LogScale.over(
            [
                *(run["relative_error"] for run in measured),
                *(spread[key] for spread in spreads for key in ("p5", "p95")),
            ]
        ),
        layer_scale=LogScale.over(layer[key] for layer in layers for key in ("quantization_error", "arithmetic_error")),
    )
