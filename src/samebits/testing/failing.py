"""A report as the failure of a test."""

from __future__ import annotations

from ..model.findings import Report
from ..report.terminal import render_terminal

_WIDTH = 100


class BitsDifferError(AssertionError):
    """Its text is the report as `samebits check` would print it, and `report` has the fields."""

    report: Report


def failure(report: Report) -> BitsDifferError:
    error = BitsDifferError(render_terminal(report, _WIDTH).plain)
    error.report = report
    return error
