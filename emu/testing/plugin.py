"""The pytest plugin. pytest loads it for every project, so it imports nothing heavy until a fixture is used."""

from collections.abc import Callable
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("emu")
    group.addoption(
        "--emu-target", action="append", metavar="T,...", help="The chips for the `target` fixture: by default ieee."
    )
    group.addoption("--emu-update", action="store_true", help="Have the `golden` fixture store what it is given.")


def pytest_configure(config: pytest.Config) -> None:
    given = config.getoption("--emu-target") or ["ieee"]
    names = list(dict.fromkeys(name.strip() for text in given for name in text.split(",") if name.strip()))
    if config.getoption("--emu-target"):
        from emu.errors import EmuError
        from emu.isa.target_file import find_target

        try:
            list(map(find_target, names or [""]))
        except EmuError as error:
            raise pytest.UsageError(f"--emu-target: {error}") from None

    class Targets:
        @pytest.fixture(params=names, scope="session")
        def target(self, request: pytest.FixtureRequest) -> str:
            """Each chip of --emu-target, by name."""
            return str(request.param)

    config.pluginmanager.register(Targets(), "emu-targets")


@pytest.fixture
def golden(request: pytest.FixtureRequest) -> Callable[..., None]:
    """golden(outputs, standard="bits", name=None, **limits) checks tensors against those that --emu-update stored."""
    from emu.testing.stored_goldens import StoredGoldens

    test: Any = request.node
    chip = request.getfixturevalue("target") if "target" in request.fixturenames else None
    folder, name = test.path.parent / "goldens" / test.path.stem, test.nodeid.partition("::")[2]
    return StoredGoldens(folder, name, chip, request.config.getoption("--emu-update"))
