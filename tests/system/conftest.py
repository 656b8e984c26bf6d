"""These tests need the services of scripts/testbed: left out without it, never skipped in it."""

from pathlib import Path

import pytest

from tests.system.browser import browser, page, phone, serve  # noqa: F401

HERE = Path(__file__).parent
IN_TESTBED = Path("/run/testbed").exists()
ADVICE = "tests/system needs real services; run `scripts/test --system` as root"
LEFT_OUT = pytest.StashKey[bool]()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    system = [item for item in items if item.path.is_relative_to(HERE)]
    if IN_TESTBED or not system:
        return
    if len(system) == len(items):
        raise pytest.UsageError(ADVICE)
    items[:] = [item for item in items if not item.path.is_relative_to(HERE)]
    config.hook.pytest_deselected(items=system)
    config.stash[LEFT_OUT] = True


def pytest_terminal_summary(terminalreporter, config):
    if LEFT_OUT in config.stash:
        terminalreporter.write_line(f"Left out: {ADVICE}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_skip((yield))


def refuse_skip(report):
    """Only the shared data, which is no part of a clone, may be missing."""
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1]
        if "shared data" not in reason:
            report.outcome, report.longrepr = "failed", f"a system test may not skip ({reason})"
    return report
