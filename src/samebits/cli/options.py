"""What the commands that start jobs or judge ops declare alike. The options of reports are in output.py."""

from __future__ import annotations

from collections.abc import Sequence

import click

from ..model.errors import UsageError

TAKES_A_JOB = {"allow_interspersed_args": False}  # what follows its first word belongs to the job

command_argument = click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
quiet_option = click.option(
    "--quiet", "-q", is_flag=True, default=None, help="Show neither progress nor a job's output."
)


def require_command(command: Sequence[str], example: str) -> None:
    if not command or not command[0]:
        raise UsageError(f"give the training command after --, as in: samebits {example} -- python train.py")
