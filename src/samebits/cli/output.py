"""The options and the printing that every reporting command shares."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from rich.console import Console

from ..model.errors import UsageError
from ..model.findings import Report
from ..model.pins import PINS
from ..report.terminal import render_terminal

_MAX_WIDTH = 100

store_option = click.option("--store", metavar="DIR", help="Where runs and reports are kept.  [default: .samebits]")
pin_option = click.option(
    "--pin", multiple=True, metavar="PINS", help=f"Pins with commas between them, or all. The pins: {', '.join(PINS)}."
)
signatures_option = click.option(
    "--signatures", multiple=True, metavar="FILE", help="A site's own signatures of failures, in TOML. May be repeated."
)


def report_options(command: Callable[..., Any]) -> Callable[..., Any]:
    command = click.option("--html", metavar="FILE", help="Also write the report as a web page.")(command)
    return click.option("--json", is_flag=True, default=None, help="Print the report as JSON.")(command)


def require_html_folder(html: str | None) -> None:
    """Find out before the runs, not after them."""
    if html is not None and (Path(html).is_dir() or not Path(html).parent.is_dir()):
        raise UsageError(f"--html {html} must name a file in a folder that exists")


def show(report: Report, as_json: bool, html: str | None) -> None:
    if as_json:
        click.echo(report.to_json())
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        console = Console()
        console.print(render_terminal(report, min(console.width, _MAX_WIDTH)), soft_wrap=True)
    if html is not None:
        from ..report.html import render_html

        Path(html).write_text(render_html(report), encoding="utf-8", errors="replace")
