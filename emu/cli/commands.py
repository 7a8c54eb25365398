"""The commands and their arguments. Each imports its work only when it runs, so that --help is quick."""

from typing import Annotated

from typer import Argument, Exit, Option, Typer

from emu.cli import terminal
from emu.cli.options import (
    BACKENDS,
    EXPLAINED_KERNEL,
    BackendOptions,
    Golden,
    InsteadOfOutputs,
    Json,
    KernelOptions,
    Outputs,
    Passes,
    Standard,
    Target,
    Targets,
    ThirdParty,
    spreading,
)
from emu.cli.probe_options import ProbeOptions
from emu.cli.suite_options import SuiteOptions
from emu.errors import InputError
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
@spreading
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
    passes: Passes = None,
    trace: Annotated[
        bool, Option("--trace", help="Show each op's range, its error, and where overflow begins.")
    ] = False,
    json: Json = False,
) -> None:
    """Run a kernel, and with several targets show how they differ."""
    from emu.cli.running import run

    run(source, target, backend, backend_options, out, save_inputs, passes or [], trace, json)


@app.command()
@spreading
def verify(
    source: KernelOptions,
    target: Target,
    outputs: Outputs = None,
    backend: InsteadOfOutputs = None,
    backend_options: BackendOptions = None,
    standard: Standard = "bits",
    golden: Golden = None,
    third_party: ThirdParty = None,
    passes: Passes = None,
    per_op: Annotated[
        bool, Option("--per-op", help="Run each op on the model's inputs to it; name the first that fails.")
    ] = False,
    bisect: Annotated[
        bool, Option("--bisect", help="Find that op by cutting the graph, which keeps the backend's fusions.")
    ] = False,
    out: Annotated[str, Option(metavar="DIR", help="Where those two write the op that fails.")] = "emu-failure",
    json: Json = False,
) -> None:
    """Check a device's outputs against the target's bits."""
    from emu.cli.checking import Criteria, verify

    criteria = Criteria(standard, golden, third_party)
    if not (per_op or bisect):
        return verify(source, target, outputs, backend, backend_options, criteria, passes or [], json)
    if outputs or not backend or (per_op and bisect):
        raise InputError("give one of --per-op and --bisect, with a --backend to run and no --outputs")
    from emu.cli.locating import locate

    locate(source, target, backend, backend_options, criteria, passes or [], bisect, out, json)


@app.command()
@spreading
def explain(
    source: KernelOptions,
    target: Target,
    outputs: Outputs = None,
    backend: InsteadOfOutputs = None,
    backend_options: BackendOptions = None,
    passes: Passes = None,
    out: Annotated[str, Option(metavar="FILE", help="Where the amended kernel goes.")] = EXPLAINED_KERNEL,
    picture: Annotated[
        str | None, Option(metavar="FILE", help="Draw where the errors lie: .png, .svg or .pdf.")
    ] = None,
    json: Json = False,
) -> None:
    """Search for the settings that give a device's bits."""
    from emu.cli.explaining import explain

    explain(source, target, outputs, backend, backend_options, passes or [], out, picture, json)


@app.command()
@spreading
def lower(
    source: KernelOptions,
    target: Targets,
    passes: Passes = None,
    out: Annotated[str | None, Option(metavar="FILE", help="Write the new kernel, as .toml or .json.")] = None,
    json: Json = False,
) -> None:
    """Rewrite a kernel as a compiler would, by default with legalize."""
    from emu.cli.lowering import lower

    lower(source, target, passes or ["legalize"], out, json)


@app.command()
@spreading
def accuracy(
    source: KernelOptions,
    target: Targets,
    precision: Annotated[
        list[str],
        Option(metavar="P...", help="f32, tf32, bf16, f16, fp8, int8, fp8-block, int4, mxfp8, mxfp4 or nvfp4."),
    ],
    out: Annotated[str | None, Option(metavar="FILE", help="Write the report, as .html or .json.")] = None,
    json: Json = False,
) -> None:
    """Measure how much accuracy a model loses on each chip and at each precision, and in which layers."""
    from emu.cli.accuracy import accuracy

    accuracy(source, target, precision, out, json)


@app.command()
def compare(
    actual: Annotated[str, Argument(metavar="ACTUAL", help="FILE, or FILE:DTYPE:SHAPE for a raw dump.")],
    expected: Annotated[str, Argument(metavar="EXPECTED", help="Likewise.")],
    standard: Standard = "bits",
    target: Annotated[str | None, Option(metavar="T", help="Count NaN payloads if this chip defines them.")] = None,
    third_party: Annotated[
        str | None, Option(metavar="FILE", help="Another implementation's results, for cross_check.")
    ] = None,
    json: Json = False,
) -> None:
    """Compare two tensor files."""
    from emu.cli.checking import compare

    compare(actual, expected, standard, target, third_party, json)


@app.command()
@spreading
def suite(options: SuiteOptions, json: Json = False) -> None:
    """Run tables of cases, or prepare their goldens."""
    from emu.cli.suite import suite

    suite(options, json)


@app.command()
@spreading
def fuzz(
    source: KernelOptions,
    target: Target,
    backend: Annotated[str, Option(metavar="B", help=BACKENDS)],
    backend_options: BackendOptions = None,
    standard: Standard = "bits",
    examples: Annotated[
        int | None, Option(metavar="N", min=1, help="The budget: 1,000 unless --seconds is given.")
    ] = None,
    seconds: Annotated[float | None, Option(metavar="S", help="A budget of time.")] = None,
    without: Annotated[
        list[str] | None,
        Option(metavar="KIND...", help="Keep nan, infinity, subnormal or negative_zero out of the inputs."),
    ] = None,
    out: Annotated[str, Option(metavar="DIR", help="Where a failure goes.")] = "emu-failure",
    json: Json = False,
) -> None:
    """Find an edge case on which a backend differs, and shrink it."""
    from emu.cli.fuzzing import fuzz

    fuzz(source, target, backend, backend_options, standard, examples, seconds, without or [], out, json)


@app.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    words: Annotated[list[str], Argument(metavar="SCRIPT [ARG...]", help="A Python file, and its own arguments.")],
    target: Target,
    module: Annotated[bool, Option("-m", help="SCRIPT is the name of a module, as in `python -m`.")] = False,
    strict: Annotated[bool, Option("--strict", help="Refuse a matrix product that is not emulated.")] = False,
    autotune: Annotated[str, Option(metavar="WHICH", help="first, all, or a configuration's index.")] = "first",
    races: Annotated[bool, Option("--races", help="Look for data races in kernels.")] = False,
) -> None:
    """Run a Python program that needs a GPU, with the target standing in for one."""
    from emu.cli.executing import execute

    execute(words, module, target, strict, autotune, races)


@app.command()
def replay(
    folders: Annotated[list[str], Argument(metavar="FOLDER...", help="What `emu.triton.record` wrote.")],
    target: Annotated[str | None, Option(metavar="T", help="By default, the chip that each launch ran on.")] = None,
    json: Json = False,
) -> None:
    """Run recorded launches again in the simulator, and compare every bit."""
    from emu.cli.replaying import replay

    replay(folders, target, json)


@app.command()
@spreading
def probe(options: ProbeOptions, json: Json = False) -> None:
    """Measure an unknown matrix unit, and write its target file."""
    from emu.cli.probing import probe

    probe(options, json)
