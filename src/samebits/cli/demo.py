"""`samebits demo`."""

from __future__ import annotations

import dataclasses
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from ..check.request import Request
from ..check.session import run_check
from ..checkpoint.needs import require_torch
from ..model.findings import Verdict
from ..report.progress import ErrorStreamProgress
from ..runs.store import DEFAULT_NAME, Store
from .options import quiet_option, report_options
from .output import require_outputs, show
from .settings import Settings

_TRAINER = Path(__file__).parents[1] / "demo" / "train.py"


@click.command()
@quiet_option
@report_options
def demo(**flags: Any) -> None:
    """Check a small trainer that seeds torch and still does not reproduce.

    Exits with 0 when it has proved a fix, 2 for wrong usage and 3 for inconclusive.
    """
    require_torch("the demo")
    settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    require_outputs(settings)
    progress = ErrorStreamProgress(settings.quiet)
    progress.say("checking a small trainer, as `samebits check -- python train.py` would")
    with tempfile.TemporaryDirectory(prefix="samebits-demo-") as folder:
        shutil.copy(_TRAINER, folder)
        request = Request([sys.executable, "-W", "ignore:Failed to initialize NumPy", "train.py"], steps=20, runs=2)
        report = run_check(request, Store(Path(DEFAULT_NAME), Path(folder)), progress)
    show(dataclasses.replace(report, id=None, folder=None), settings)
    has_found_it = any(finding.fix and finding.fix.proved for finding in report.findings)
    sys.exit(0 if has_found_it else Verdict.INCONCLUSIVE.exit_status)
