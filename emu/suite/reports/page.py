"""Results as one HTML page that needs no other file and runs no script."""

import base64
import html
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from emu.check.error_map import LEVELS
from emu.suite.journal import Entry
from emu.suite.results import Summary, is_failure
from emu.suite.tables.sheets import column_key
from emu.version import __version__

_OPEN_FAILURES = 20
_MAP_WIDTH, _MAP_HEIGHT = 384, 240
_COLOURS = [(232, 236, 240), *((250 - 12 * level, 160 - 20 * level, 90 - 8 * level) for level in range(LEVELS))]
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,"><title>emu suite: {title}</title><style>
body {{ font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 72rem; margin: 0 auto;
  padding: 1rem 1.5rem; overflow-wrap: anywhere }}
h1 {{ font-size: 1.5rem }} h2 {{ font-size: 1.15rem; margin-top: 2rem }}
.good {{ color: #17692e }} .bad {{ color: #b3261e }} .quiet, figcaption {{ color: #59636e }}
details {{ border: 1px solid #d1d9e0; border-radius: 6px; margin: .6rem 0; padding: .5rem .9rem }}
summary {{ cursor: pointer }} p {{ margin: .5rem 0; white-space: pre-wrap }}
pre {{ background: #f6f8fa; padding: .6rem; white-space: pre-wrap; font-size: 13px }}
.figures {{ display: flex; flex-wrap: wrap; gap: .5rem 3rem }} figure {{ margin: .5rem 0; max-width: 100% }}
figcaption {{ font-size: 13px; max-width: 26rem; margin-bottom: .3rem }}
img {{ image-rendering: pixelated; border: 1px solid #d1d9e0; max-width: 100% }}
table {{ border-collapse: collapse }} th, td {{ text-align: left; padding: .15rem .8rem .15rem 0; vertical-align: top }}
.number {{ text-align: right; white-space: nowrap }} .bar {{ background: #4a76b8; height: .8rem; margin-top: .3rem }}
.wide {{ overflow-x: auto }} .cases {{ width: 100%; min-width: 48rem }} .cases td {{ border-top: 1px solid #e5e9ed }}
.cases td:not(:last-child), .cases th {{ overflow-wrap: normal }} .cases td:first-child {{ overflow-wrap: anywhere }}
</style></head><body>
"""


def _text(value: Any) -> str:
    return html.escape("" if value is None else f"{value:,}" if isinstance(value, int) else str(value))


def write(file: TextIO, entries: Callable[[], Iterator[Entry]], summary: Summary, headings: list[str]) -> None:
    headline, failures = _text(summary.headline()), sum(n for key, n in summary.counts.items() if is_failure(key))
    file.write(_HEAD.format(title=headline))
    file.write(f'<h1 class="{"bad" if summary.exit_status else "good"}">{headline}</h1>\n<ul class="quiet">')
    remarks = [*summary.remarks(), f"emu {__version__}, {summary.seconds:.1f} s"]
    file.write("".join(f"<li>{_text(remark)}</li>" for remark in remarks) + "</ul>\n")
    if failures:
        file.write(f"<h2>Failures ({failures:,})</h2>\n")
        failed = (entry for entry in entries() if is_failure(entry["result"]["precision_status"]))
        for position, entry in enumerate(failed):
            file.write(_failure(entry, position < _OPEN_FAILURES))
    if others := summary.counts.total() - failures:
        file.write(f'<h2>Other cases ({others:,})</h2>\n<div class="wide"><table class="cases"><tr>')
        file.write('<th>Case<th>Op<th>Target<th>Status<th>Standard<th class="number">Max ULP<th>Remarks</tr>\n')
        file.writelines(_row(entry) for entry in entries() if not is_failure(entry["result"]["precision_status"]))
        file.write("</table></div>\n")
    file.write("</body></html>\n")


def _op(entry: Entry) -> str:
    cells = {column_key(heading): text for heading, text in entry["cells"].items()}
    return _text(cells.get("api_name") or cells.get("op_name"))


def _row(entry: Entry) -> str:
    result = {key: _text(value) for key, value in entry["result"].items()}
    colour = "quiet" if result["precision_status"] == "UNSUPPORTED" else "good"
    timing = result["wall_mean_us"] and f"{result['wall_mean_us']} \u00b5s a call"
    remarks = "; ".join(filter(None, [result["message"], result["warnings"], timing]))
    return (
        f"<tr><td>{result['testcase_name']}<td>{_op(entry)}<td>{result['target']}"
        f'<td class="{colour}">{result["precision_status"]}<td>{result["standard"]}'
        f'<td class="number">{result["max_ulp"]}<td>{remarks}</tr>\n'
    )


def _failure(entry: Entry, is_open: bool) -> str:
    result = {key: _text(value) for key, value in entry["result"].items()}
    facts = [f"{key} {result[key]}" for key in ("standard", "golden", "evidence", "backend", "device") if result[key]]
    parts = [
        f"<details{' open' * is_open}><summary><b>{result['testcase_name']}</b> "
        f'<span class="bad">{result["precision_status"]}</span> '
        f'<span class="quiet">{result["failure"]}, {_op(entry)} on {result["target"]}</span></summary>',
        f"<p>{result['message']}</p>",
        f'<p class="quiet">{"; ".join(filter(None, [", ".join(facts), result["warnings"]]))}</p>',
        *(_tensor(tensor) for tensor in entry["tensors"] if not tensor["passed"]),
        f"<pre>{result['reproduce']}</pre>",
        f'<p class="quiet">Its files are in {result["files"]}</p>' * bool(result["files"]),
    ]
    return "".join(parts) + "</details>\n"


def _tensor(tensor: dict[str, Any]) -> str:
    places = "\n".join(f"{tensor['name']}: {line.strip()}" for line in tensor["text"][1:3] if " at [" in line)
    most = max(tensor["histogram"].values())
    bars = "".join(
        f'<tr><td class="number">{_text(label)}<td class="number">{count:,}'
        f'<td><div class="bar" style="width:{max(round(160 * count / most), 2)}px"></div></tr>'
        for label, count in tensor["histogram"].items()
    )
    histogram = f"<figure><figcaption>Elements by distance in ULPs</figcaption><table>{bars}</table></figure>"
    return f'<pre>{_text(places)}</pre><div class="figures">{histogram}{_map(tensor["map"])}</div>'


def _map(found: dict[str, Any]) -> str:
    height, width = len(found["cells"]), len(found["cells"][0])
    zoom = max(min(_MAP_WIDTH // width, _MAP_HEIGHT // height, 24), 1)
    cell = (found["cell_rows"], found["cell_columns"])
    scale = "" if cell == (1, 1) else ", {} \u00d7 {} to a cell. Darker cells have more".format(*cell)
    caption = f"Failing elements, in {found['rows']:,} rows \u00d7 {found['columns']:,} columns{scale}"
    source = "data:image/png;base64," + base64.b64encode(_png(found["cells"])).decode()
    size = f'width="{width * zoom}" height="{max(height * zoom, 16)}"'
    return f'<figure><figcaption>{caption}</figcaption><img alt="A map of the errors" {size} src="{source}"></figure>'


def _png(cells: list[str]) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", len(cells[0]), len(cells), 8, 3, 0, 0, 0)
    pixels = zlib.compress(b"".join(bytes([0, *map(int, row)]) for row in cells))
    chunks = (b"IHDR", header), (b"PLTE", b"".join(map(bytes, _COLOURS))), (b"IDAT", pixels), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*pair) for pair in chunks)
