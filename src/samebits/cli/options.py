"""The options and arguments that several commands have."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import click

from ..model.errors import UsageError
from ..model.pins import PINS

_PIN_NAMES = textwrap.fill(", ".join(PINS), 46, break_on_hyphens=False)  # click would break them at their hyphens
TAKES_A_JOB = {"allow_interspersed_args": False}  # what follows its first word belongs to the job

command_argument = click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
quiet_option = click.option(
    "--quiet", "-q", is_flag=True, default=None, help="Show neither progress nor a job's output."
)
store_option = click.option("--store", metavar="DIR", help="Where runs and reports are kept.  [default: .samebits]")
pin_option = click.option(
    "--pin", multiple=True, metavar="PINS", help=f"Pins with commas between them, or all. The pins:\n\n\b\n{_PIN_NAMES}"
)
signatures_option = click.option(
    "--signatures", multiple=True, metavar="FILE", help="A site's own signatures of failures, in TOML. May be repeated."
)


_REPORT_OPTIONS = (
    click.option("--json", is_flag=True, default=None, help="Print the report as JSON."),
    click.option("--html", metavar="FILE", help="Also write the report as a web page."),
    click.option("--junit", metavar="FILE", help="Also write the report as JUnit XML."),
    click.option(
        "--github/--no-github", default=None, help="Annotate the faulty line.  [default: within GitHub Actions]"
    ),
)


def report_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_REPORT_OPTIONS):
        command = option(command)
    return command


def require_command(command: Sequence[str], example: str) -> None:
    if not command or not command[0]:
        raise UsageError(f"give the training command after --, as in: samebits {example} -- python train.py")
