"""`samebits demo`."""

from __future__ import annotations

import dataclasses
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path

import click

from ..check.request import Request
from ..check.session import run_check
from ..model.errors import UsageError
from ..model.findings import Verdict
from ..report.progress import ErrorStreamProgress
from ..runs.store import DEFAULT_NAME, Store
from .output import report_options, require_html_folder, show

_TRAINER = Path(__file__).parents[1] / "demo" / "train.py"


@click.command()
@report_options
def demo(json: bool | None, html: str | None) -> None:
    """Check a small trainer that seeds torch and still does not reproduce. Exits with 0 on proving a fix."""
    if importlib.util.find_spec("torch") is None:
        raise UsageError("the demo needs PyTorch in this environment: pip install torch")
    require_html_folder(html)
    progress = ErrorStreamProgress()
    progress.say("checking a small trainer, as `samebits check -- python train.py` would")
    with tempfile.TemporaryDirectory(prefix="samebits-demo-") as folder:
        shutil.copy(_TRAINER, folder)
        request = Request([sys.executable, "-W", "ignore:Failed to initialize NumPy", "train.py"], steps=20, runs=2)
        report = run_check(request, Store(Path(DEFAULT_NAME), Path(folder)), progress)
    show(dataclasses.replace(report, id=None, folder=None), bool(json), html)
    has_found_it = any(finding.fix and finding.fix.proved for finding in report.findings)
    sys.exit(0 if has_found_it else Verdict.INCONCLUSIVE.exit_status)
