"""The options of `emu probe`."""

import dataclasses
from typing import Annotated

from typer import Option

from emu.cli.options import BACKENDS, BackendOptions


@dataclasses.dataclass(frozen=True)
class ProbeOptions:
    dtype: Annotated[str | None, Option(metavar="D", help="The operands' type: f16, bf16, tf32, e4m3 and so on.")] = (
        None
    )
    accumulate: Annotated[str, Option(metavar="D", help="The result's type: f32 or f16.")] = "f32"
    backend: Annotated[str | None, Option(metavar="B", help=f"The black box. {BACKENDS}")] = None
    backend_options: BackendOptions = None
    target: Annotated[str, Option(metavar="T", help="For a backend that needs to be told its chip.")] = "ieee"
    instruction: Annotated[str | None, Option(metavar="NAME", help="For a backend that has several.")] = None
    emit: Annotated[str | None, Option(metavar="DIR", help="Write the trials, to run on a chip elsewhere.")] = None
    results: Annotated[str | None, Option(metavar="DIR", help="Read that folder, with the chip's y.bin in it.")] = None
    without_c: Annotated[bool, Option("--without-c", help="The chip cannot start a sum from a given c.")] = False
    seed: Annotated[int, Option(metavar="N", help="Seeds the trials.")] = 0
    out: Annotated[str, Option(metavar="FILE", help="Where the target file goes.")] = "emu-probed.toml"
