import os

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
