"""From the argument list to the exit status."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import typer

from emu.cli import terminal
from emu.cli.commands import app
from emu.errors import EmuError
from emu.host import progress


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if arguments is None:
        # Importing makes objects that all stay, and collecting among them is a tenth of a small run.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    group: Any = typer.main.get_command(app)
    if arguments and arguments[0] in group.commands:
        arguments[1:] = _one_value_per_option(group.commands[arguments[0]], arguments[1:])
    try:
        with progress.reporting_to(terminal.Progress()):
            group.main(arguments, prog_name="emu")
    except (EmuError, MemoryError) as error:
        message = str(error) or "the machine ran out of memory"
        status = getattr(error, "exit_status", 2)
        terminal.say(f"error: {message}")
        if "--json" in arguments:
            terminal.show_json({"error": message, "exit_status": status})
        sys.exit(status)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    sys.exit(0)


def _one_value_per_option(command: Any, arguments: list[str]) -> list[str]:
    """Spell `--target a b` as `--target a --target b`, which is what the parser reads."""
    options = {name: item for item in command.params for name in item.opts if name.startswith("-")}
    groups: list[list[str]] = []
    for position, word in enumerate(arguments):
        last = options.get(groups[-1][0]) if groups else None
        if word == "--":
            groups.append(arguments[position:])
            break
        if last and not last.is_flag and (len(groups[-1]) == 1 or (last.multiple and not word.startswith("-"))):
            groups[-1].append(word)
        else:
            groups.append([word])
    needs_argument = any(item.required and item.param_type_name == "argument" for item in command.params)
    if needs_argument and all(group[0] in options or group[0].startswith("--") for group in groups):
        # In `--target h100 kernel.toml`, the last word is not a target.
        groups += [[group.pop()] for group in [group for group in groups if len(group) > 2 and group[0] != "--"][:1]]
    spelled: list[str] = []
    for name, *values in groups:
        spelled += [word for value in values for word in (name, value)] if values and name != "--" else [name, *values]
    return spelled
