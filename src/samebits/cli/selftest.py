"""`samebits selftest`."""

from __future__ import annotations

import sys
from typing import Any

import click

from ..watch.self_test import report_of_self_test, run_self_test
from . import values
from .options import report_options, store_option
from .output import publish, require_outputs
from .settings import load_settings


@click.command()
@click.option(
    "--disk",
    multiple=True,
    type=values.FOLDER,
    metavar="DIR",
    help="Test the disk of this folder. May be repeated.  [default: the temporary folder]",
)
@store_option
@report_options
def selftest(disk: tuple[str, ...], **flags: Any) -> None:
    """Test this node in a few seconds: computations with known answers, memory, disk, and the health of its GPUs.

    Exits with 0 for healthy, 1 for faulty, 2 for wrong usage and 3 for inconclusive.
    """
    settings = load_settings(flags)
    require_outputs(settings)
    report = report_of_self_test(run_self_test(folders=disk))
    publish(report, settings)
    sys.exit(report.verdict.exit_status)
