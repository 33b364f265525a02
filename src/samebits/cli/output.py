"""Keeps a command's report, prints it, and writes the files that were asked for."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import click

from ..model.errors import UsageError
from ..model.files import require_place
from ..model.findings import Report
from ..report.secrets import with_command
from .settings import Settings

_MAX_WIDTH = 100


def require_outputs(settings: Settings, inputs: Iterable[str | None] = ()) -> None:
    """Find out before the work, not after it, that a file cannot be written, or is one of those that we read."""
    taken = {os.path.realpath(path): "a file that this command uses" for path in inputs if path and "\0" not in path}
    for option, file in (("--html", settings.html), ("--junit", settings.junit)):
        if file is None:
            continue
        require_place(option, file)
        if not os.access(file if os.path.exists(file) else os.path.dirname(file) or ".", os.W_OK):
            raise UsageError(f"{option} {file} cannot be written")
        if what := taken.get(os.path.realpath(file)):
            raise UsageError(f"{option} {file} would overwrite {what}")
        taken[os.path.realpath(file)] = f"the file of {option}"


def publish(report: Report, settings: Settings) -> None:
    """Keep a new report, with the command that made it, and show it."""
    report = with_command(report, ["samebits", *sys.argv[1:]])
    settings.open_store().keep_report(report)
    show(report, settings)


def show(report: Report, settings: Settings) -> None:
    if settings.json:
        click.echo(report.to_json())
    else:
        from rich.console import Console

        from ..report.terminal import render_terminal

        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        console = Console()
        console.print(render_terminal(report, min(console.width, _MAX_WIDTH)), soft_wrap=True)
    if os.environ.get("GITHUB_ACTIONS") == "true" if settings.github is None else settings.github:
        from ..report.ci import render_annotations

        for command in render_annotations(report):
            click.echo(command, err=True)  # the runner reads both streams, and --json needs the other for itself
    if settings.junit is not None:
        from ..report.ci import render_junit

        Path(settings.junit).write_text(render_junit(report), encoding="utf-8")
    if settings.html is not None:
        write_page(report, Path(settings.html))


def write_page(report: Report, path: Path) -> None:
    from ..report.html import render_html

    path.write_text(render_html(report), encoding="utf-8", errors="replace")
