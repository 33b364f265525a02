"""`samebits report`."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import click

from ..check.session import open_store
from ..model.errors import StoreBusyError
from ..report.progress import ErrorStreamProgress
from .output import report_options, require_html_folder, show, store_option
from .settings import load_settings


@click.command()
@click.argument("identifier", required=False, metavar="[ID]")
@store_option
@report_options
def report(identifier: str | None, **flags: Any) -> None:
    """Show the saved report ID, or the latest. Exits as its check did."""
    settings = load_settings(flags)
    require_html_folder(settings.html)
    store = settings.open_store()
    if store.has_writes_to_undo:
        with contextlib.suppress(StoreBusyError), open_store(store, ErrorStreamProgress()):
            pass  # opening it puts back the files of a check that was killed
    saved = store.load_report(identifier)
    show(saved, settings.json, settings.html)
    sys.exit(saved.verdict.exit_status)
