"""The commands and their arguments. Each imports its work only when it runs, so that --help is quick."""

from typing import Annotated

from typer import Argument, Exit, Option, Typer

from emu.cli import terminal
from emu.cli.options import (
    BACKENDS,
    BackendOptions,
    Json,
    KernelOptions,
    Outputs,
    Standard,
    Target,
    Targets,
    takes_kernel,
)
from emu.version import __version__

app = Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="Exit status: 0 passed, 1 the numbers differ, 2 bad input or usage, 3 a backend or device failed.",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        terminal.show(f"emu {__version__}")
        raise Exit


@app.callback()
def _program(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Compute on a CPU the very bits that an ML accelerator computes. Start with `emu demo`."""


@app.command()
def demo(json: Json = False) -> None:
    """Show how chips differ, and a bug that allclose misses."""
    from emu.cli.demo import demo

    demo(json)


@app.command()
def targets(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="A target, to list its units.")] = None,
    toml: Annotated[bool, Option("--toml", help="Print it as a target file, to start your own chip from.")] = False,
    json: Json = False,
) -> None:
    """List the chips, or one chip's units and their evidence."""
    from emu.cli.listing import list_targets

    list_targets(name, toml, json)


@app.command()
@takes_kernel
def run(
    source: KernelOptions,
    target: Targets,
    backend: Annotated[str, Option(metavar="B", help=BACKENDS)] = "emu",
    backend_options: BackendOptions = None,
    out: Annotated[
        str | None,
        Option(metavar="FILE", help="Write the outputs. Several targets each get FILE with their name in it."),
    ] = None,
    save_inputs: Annotated[
        str | None, Option(metavar="FILE", help="Write the inputs, generated ones too, to give them to a device.")
    ] = None,
    json: Json = False,
) -> None:
    """Run a kernel, and with several targets show how they differ."""
    from emu.cli.running import run

    run(source, target, backend, backend_options, out, save_inputs, json)


@app.command()
@takes_kernel
def verify(
    source: KernelOptions,
    target: Target,
    outputs: Outputs = None,
    backend: Annotated[str | None, Option(metavar="B", help=f"In place of --outputs. {BACKENDS}")] = None,
    backend_options: BackendOptions = None,
    standard: Standard = "bits",
    json: Json = False,
) -> None:
    """Check a device's outputs against the target's bits."""
    from emu.cli.checking import verify

    verify(source, target, outputs, backend, backend_options, standard, json)


@app.command()
def compare(
    actual: Annotated[str, Argument(metavar="ACTUAL", help="FILE, or FILE:DTYPE:SHAPE for a raw dump.")],
    expected: Annotated[str, Argument(metavar="EXPECTED", help="Likewise.")],
    standard: Standard = "bits",
    target: Annotated[str | None, Option(metavar="T", help="Count NaN payloads if this chip defines them.")] = None,
    json: Json = False,
) -> None:
    """Compare two tensor files."""
    from emu.cli.checking import compare

    compare(actual, expected, standard, target, json)
