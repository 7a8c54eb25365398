"""The options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Target = Annotated[str, Option("--target", metavar="T", help="A chip's name, or a target file. See `emu targets`.")]
Targets = Annotated[list[str], Option("--target", metavar="T...", help="Chips' names, or target files.")]
EXPLAINED_KERNEL = "emu-explained.toml"
STANDARDS = (
    "bits, ulp, allclose, rms, bound, mix_tolerance, stat_rel_err, close, cosine, requant, quant or cross_check, "
    "with any limits: ulp:max_ulp=2."
)
Standard = Annotated[str, Option("--standard", metavar="S", help=STANDARDS)]
Golden = Annotated[str | None, Option("--golden", metavar="G", help="What gives the golden: emu or float64.")]
ThirdParty = Annotated[
    str | None, Option("--third-party", metavar="B", help="The second backend of cross_check. By default torch.")
]
BACKENDS = "A name that `emu targets` lists, FILE.py:NAME or exec:PROGRAM."
InsteadOfOutputs = Annotated[str | None, Option("--backend", metavar="B", help=f"In place of --outputs. {BACKENDS}")]
BackendOptions = Annotated[
    list[str] | None, Option("--backend-option", metavar="KEY=VALUE...", help="Such as device=1 or engine=gpu.")
]
Passes = Annotated[
    list[str] | None,
    Option(
        "--pass",
        metavar="NAME...",
        help="legalize, to-f16, to-bf16, to-tf32, to-fp8 and its kin, fold-qdq, ocp-to-fnuz or fuse-scale-softmax.",
    ),
]
Outputs = Annotated[
    list[str] | None,
    Option("--outputs", metavar="SPEC...", help="The device's outputs: FILE, NAME=FILE or NAME=FILE:DTYPE:SHAPE."),
]


@dataclasses.dataclass(frozen=True)
class KernelOptions:
    kernel: Annotated[str, Argument(metavar="KERNEL", help="A kernel file, an ONNX model, or the name of one op.")]
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE...", help="An option of the op that KERNEL names.")
    ] = None
    inputs: Annotated[
        list[str] | None,
        Option(
            "--inputs",
            metavar="SPEC...",
            help="FILE, NAME=FILE, NAME=FILE:DTYPE:SHAPE, or to generate one NAME=DTYPE:SHAPE, such as a=bf16:Mx64.",
        ),
    ] = None
    dimensions: Annotated[
        list[str] | None, Option("--dim", metavar="NAME=N...", help="The length of a named dimension.")
    ] = None
    seed: Annotated[
        int | None, Option("--seed", metavar="N", help="Seeds the inputs that are not given: 0, or for fuzz a new one.")
    ] = None
    ranges: Annotated[
        list[str] | None, Option("--range", metavar="NAME=LO:HI...", help="Where a generated input lies.")
    ] = None

    def spelt(self) -> dict[str, Any]:
        """As options of a command line."""
        names = {"set": self.settings, "inputs": self.inputs, "dim": self.dimensions, "range": self.ranges}
        return names | {"seed": self.seed}


def spreading(command: Callable[..., None]) -> Callable[..., None]:
    """Spread the command's first parameter, a dataclass of options, into one parameter for each field."""
    kind = next(iter(inspect.signature(command).parameters.values())).annotation
    fields = inspect.signature(kind).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        command(kind(**{name: given.pop(name) for name in fields}), **given)

    listed = (*own, *fields.values()) if kind is KernelOptions else (*fields.values(), *own)
    parameters = [item.replace(kind=item.KEYWORD_ONLY) for item in listed]
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {item.name: item.annotation for item in parameters}
    return spread
