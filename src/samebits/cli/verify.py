"""`samebits verify`."""

from __future__ import annotations

import sys
from typing import Any

import click

from ..checkpoint.needs import require_torch
from .options import report_options, store_option
from .output import publish, require_outputs
from .settings import load_settings


@click.command()
@click.argument("directory")
@store_option
@report_options
def verify(directory: str, **flags: Any) -> None:
    """Read every checkpoint that a Checkpointer has saved in DIRECTORY, and name each damaged tensor and file.

    DIRECTORY may also be one checkpoint, or a URL such as s3://bucket/run.

    Exits with 0 for healthy, 1 for faulty (any is damaged), 2 for wrong usage or unreadable input and 3 for
    inconclusive (there is no checkpoint).
    """
    settings = load_settings(flags)
    require_outputs(settings)
    require_torch("verifying checkpoints")
    from ..checkpoint.verify import verify_checkpoints

    report = verify_checkpoints(directory)
    publish(report, settings)
    sys.exit(report.verdict.exit_status)
