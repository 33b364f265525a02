"""`samebits diff`."""

from __future__ import annotations

import sys
from typing import Any

import click

from ..check.diff_records import diff_records
from ..model.errors import FormatError, UsageError
from ..model.findings import Report
from ..runs.opening import is_record
from .options import report_options, store_option
from .output import publish, require_outputs
from .settings import load_settings


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.option(
    "--ignore",
    multiple=True,
    metavar="NAME",
    help="For checkpoints: leave out this key or file, such as 'config.*_dir'. May be repeated.",
)
@store_option
@report_options
def diff(first: str, second: str, ignore: tuple[str, ...], **flags: Any) -> None:
    """Compare two records, or two checkpoints, by their content.

    For records, which `samebits run --record` makes, it gives the first step that differs, with its tensors and
    ranks. For checkpoints it gives the size of each difference.

    Exits with 0 for same, 1 for different, 2 for wrong usage or unreadable input and 3 for inconclusive.
    """
    settings = load_settings(flags)
    require_outputs(settings, [first, second])
    report = _compare(first, second, ignore)
    publish(report, settings)
    sys.exit(report.verdict.exit_status)


def _compare(first: str, second: str, ignore: tuple[str, ...]) -> Report:
    kinds = is_record(first), is_record(second)
    if not any(kinds):
        from ..checkpoint.diff import diff_checkpoints

        return diff_checkpoints(first, second, ignore)
    if not all(kinds):
        record, other = (first, second) if kinds[0] else (second, first)
        raise FormatError(f"{other} is not a samebits record, but {record} is; give two records, or two checkpoints")
    if ignore:
        raise UsageError("--ignore is for checkpoints, and these are records")
    return diff_records(first, second)
