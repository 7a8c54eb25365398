import json
import os
import shlex

import pytest

pytest.register_assert_rewrite("support")

IN_CI = os.environ.get("CI", "").lower() == "true"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _no_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _no_skip_in_ci((yield))


def _no_skip_in_ci(report):
    """CI has the recordings and every extra, so there only a lack of hardware excuses a test."""
    if IN_CI and report.skipped and "needs hardware" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"a test may not skip in CI: {report.longrepr}"
    return report


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, checks its exit status, and returns what it printed."""
    from emu.cli import main

    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        with pytest.raises(SystemExit) as caught:
            main(shlex.split(line))
        printed = capsys.readouterr()
        assert caught.value.code == status, printed.out + printed.err
        return json.loads(printed.out) if "--json" in line else printed.err if status > 1 else printed.out

    return run
