"""The `emu` command: it parses arguments and prints results."""

from emu.cli.entry import main

__all__ = ["main"]
