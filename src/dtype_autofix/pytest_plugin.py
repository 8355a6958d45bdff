"""Lists the repairs that each test relied on, and adds advice to a failure. It imports no torch.

What it finds travels on the reports, so that it also arrives from the workers of pytest-xdist.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from dtype_autofix.core import events, registry
from dtype_autofix.output.text import printable

_TITLE = "dtype-autofix"
_pending: dict[events.Fault, str] = {}
_by_test: dict[str, dict[str, None]] = {}


def pytest_configure(config: Any) -> None:
    events.fault_subscribers.append(_collect)
    config.add_cleanup(lambda: events.fault_subscribers.remove(_collect))


def _collect(fault: events.Fault) -> None:
    if (kind := fault.without_detail) not in _pending:
        _pending[kind] = printable(fault.describe())


def _take_pending(report: Any) -> None:
    if _pending:
        report.dtype_autofix = list(_pending.values())
        _pending.clear()


@pytest.hookimpl(hookwrapper=True)  # type: ignore[untyped-decorator]
def pytest_make_collect_report() -> Generator[None, Any, None]:
    _take_pending((yield).get_result())


@pytest.hookimpl(hookwrapper=True)  # type: ignore[untyped-decorator]
def pytest_runtest_makereport(call: Any) -> Generator[None, Any, None]:
    report = (yield).get_result()
    _take_pending(report)
    if report.failed and call.excinfo and hasattr(report.longrepr, "addsection"):
        from dtype_autofix.advice import lines
        from dtype_autofix.intercept.guard import guarded

        if registry.current_settings().mode != "off":
            advice = guarded("the advice", lines.advice_for, call.excinfo.value)
            if advice and isinstance(advice, list):
                report.longrepr.addsection(_TITLE, "\n".join(advice))


def pytest_runtest_logreport(report: Any) -> None:
    if notices := getattr(report, "dtype_autofix", None):
        _by_test.setdefault(report.nodeid, {}).update(dict.fromkeys(notices))


def pytest_collectreport(report: Any) -> None:
    pytest_runtest_logreport(report)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if _by_test:
        terminalreporter.section(f"{_TITLE}: the repairs that these tests relied on")
    for test, notices in _by_test.items():
        terminalreporter.line(printable(test))
        for notice in notices:
            terminalreporter.line(f"  {events.PREFIX} {notice}")
    _by_test.clear()
