"""`--samebits-update`. Under xdist the workers write, and their reports carry the news to the terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .fixture import Baselines

__tracebackhide__ = True

_PROPERTY = "samebits baseline"
UNCHANGED = "unchanged"


class Updater:
    def __init__(self) -> None:
        self._passed: dict[str, bool] = {}
        self._news: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":  # there are several with subtests
            self._passed[report.nodeid] = self._passed.get(report.nodeid, True) and report.passed
        elif report.when == "teardown":
            self._news += [str(text) for name, text in report.user_properties if name == _PROPERTY]
        else:
            self._passed.pop(report.nodeid, None)

    def finish(self, item: pytest.Item, baselines: Baselines) -> None:
        """What a failing test has computed is no baseline."""
        for line in baselines.store(has_passed=self._passed.get(item.nodeid, False)):
            item.user_properties.append((_PROPERTY, line))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("samebits baselines")
        changes = sorted(line for line in self._news if line != UNCHANGED)
        for line in changes:
            terminalreporter.line(line)
        if unchanged := len(self._news) - len(changes):
            terminalreporter.line(f"{unchanged} unchanged")
        if any(line.startswith(("written", "changed")) for line in changes):
            terminalreporter.line("Run again without --samebits-update to see that the bits repeat, then commit.")
        elif not self._news:
            terminalreporter.line("Nothing was written: no test came as far as a check of samebits_baseline.")
