"""`samebits report`."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import click

from ..check.session import open_store
from ..model.errors import StoreBusyError, UsageError
from ..report.progress import ErrorStreamProgress
from ..runs.reports import read_report
from .options import report_options, store_option
from .output import require_outputs, show, write_page
from .settings import load_settings


@click.command()
@click.argument("identifier", required=False, metavar="[ID]")
@store_option
@report_options
def report(identifier: str | None, **flags: Any) -> None:
    """Show the saved report ID, or the latest, and make a web page of it. ID may also be a file made by --json.

    Exits with 0 for same or healthy, 1 for different or faulty, 2 for wrong usage or unreadable input and 3 for
    inconclusive.
    """
    settings = load_settings(flags)
    require_outputs(settings, [identifier])
    store, progress = settings.open_store(), ErrorStreamProgress()
    if store.has_writes_to_undo:
        with contextlib.suppress(StoreBusyError), open_store(store, progress):
            pass  # opening it puts back the files of a check that was killed
    if identifier is None or identifier.isdecimal():
        saved = store.load_report(identifier)
    elif os.path.exists(identifier) and not os.path.isdir(identifier):
        saved = read_report(Path(identifier))
    else:
        raise UsageError(f"there is no report {identifier}; give the number of a saved one, or a file made by --json")
    show(saved, settings)
    if store.exists() and not (settings.html or settings.json or settings.junit):
        with contextlib.suppress(OSError):  # the store may be another user's
            store.reports.mkdir(exist_ok=True)
            write_page(saved, page := store.reports / "report.html")
            progress.say(f"the page is in {os.path.relpath(page)}; --html FILE puts it elsewhere")
    sys.exit(saved.verdict.exit_status)
