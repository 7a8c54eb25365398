"""A failure as files, and the command that runs it again."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from emu.dtypes.files import save_tensors
from emu.dtypes.formats import Array
from emu.host.files import make_folder
from emu.kernels.graph import Kernel


def save_case(folder: Path, kernel: Kernel, inputs: Mapping[str, Array]) -> list[str]:
    """Returns the arguments that name the files."""
    kernel_file, inputs_file = make_folder(folder) / "kernel.toml", folder / "inputs.safetensors"
    kernel.save(kernel_file)
    save_tensors(inputs_file, inputs)
    return [as_argument(kernel_file), "--inputs", as_argument(inputs_file)]


def as_argument(path: Path | str) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def command_line(command: str, *arguments: str, **options: Any) -> str:
    """For a shell. An option that is None or False is left out, and a list repeats it."""
    words = ["emu", command, *arguments]
    for key, given in options.items():
        flag = f"--{key.replace('_', '-')}"
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    return shlex.join(words)
