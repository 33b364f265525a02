"""`samebits check`."""

from __future__ import annotations

import sys
from typing import Any

import click

from ..check.request import LAUNCHES_FOR_THE_CAUSE, Request
from ..check.session import GUARANTEES, run_check
from ..model.errors import UsageError
from ..model.pins import parse_pins
from ..report.progress import ErrorStreamProgress
from ..runs.supervision import Patience
from . import values
from .guarantees import asked_guarantee
from .options import (
    TAKES_A_JOB,
    command_argument,
    pin_option,
    quiet_option,
    report_options,
    require_command,
    store_option,
)
from .output import publish, require_outputs
from .settings import load_settings


@click.command(context_settings=TAKES_A_JOB)
@click.option("--guarantee", metavar="NAME", help=f"What to check: {', '.join(GUARANTEES)}.  [default: rerun]")
@click.option(
    "--resume-with",
    metavar="'ARGS'",
    help="Arguments that make COMMAND resume, such as '--resume {checkpoint}'. Not needed if it resumes by itself.",
)
@click.option("--against", metavar="RECORD", help="Compare with this record, as made by --update or run --record.")
@click.option("--update", is_flag=True, default=None, help="Make RECORD, or accept a change by replacing it.")
@click.option(
    "--versus", metavar="'OLD COMMAND'", help="Compare with this command, and trace to the first op that differs."
)
@click.option(
    "--revisions",
    metavar="OLD[..NEW]",
    help="Compare COMMAND in two git revisions. Without NEW, that is the working tree.",
)
@click.option(
    "--vary",
    multiple=True,
    metavar="WHAT",
    help="Compare with a run on other threads, another isa, or both: threads,isa.",
)
@click.option(
    "--local",
    multiple=True,
    metavar="NAME",
    help="With --guarantee replicas: each rank has its own NAME, such as 'head.*'. May be repeated.",
)
@click.option(
    "--nproc", metavar="N,N,...", help="With --guarantee world-size: the numbers of workers.  [default: 1,2,3]"
)
@click.option("--steps", type=values.STEPS, metavar="N", help="Stop each run after N steps.  [default: 20]")
@click.option("--runs", type=values.RUNS, metavar="N", help="How many runs must agree.  [default: 2]")
@pin_option
@click.option(
    "--max-launches",
    type=values.RUNS,
    metavar="N",
    help=f"Start COMMAND at most N times.  [default: {LAUNCHES_FOR_THE_CAUSE} more than --runs]",
)
@click.option(
    "--max-time",
    type=values.duration(),
    metavar="SECONDS",
    help="Stop after this long, and report what is known.",
)
@click.option(
    "--timeout",
    type=values.duration(),
    metavar="SECONDS",
    help="Give up after this long without a step.  [default: 600, or 60 if the job is idle]",
)
@click.option("--keep", multiple=True, metavar="PATH", help="Do not undo writes under PATH. May be repeated.")
@store_option
@click.option("--store-limit", metavar="SIZE", help="How much the store may keep.  [default: 2G]")
@quiet_option
@report_options
@command_argument
def check(command: tuple[str, ...], **flags: Any) -> None:
    """Run COMMAND and compare its loss, gradients, weights, buffers and optimizer state at every step.
    If they differ, find the line and the cause. The files that it changes are put back.

    \b
    The guarantees:
      rerun       A second run gives the same bits. If not, a fix is proved.
      resume      A run that was stopped and resumed equals one that was not.
      baseline    The run equals a record (--against), another program
                  (--versus, --revisions), or itself on another CPU (--vary).
      replicas    Ranks that should hold the same weights do.
      world-size  The bits are the same on any number of workers (--nproc).

    \b
    In COMMAND, --versus and --resume-with:
      {out}             becomes a fresh folder for each run, which a resumed
                        run shares with the stopped one.
    In COMMAND, with --guarantee world-size:
      {nproc}           becomes the number of workers.
    In --resume-with:
      {checkpoint}      becomes the checkpoint to resume from,
      {checkpoint_dir}  and the folder that holds it.

    Exits with 0 for same, 1 for different, 2 for wrong usage or unreadable input and 3 for inconclusive.
    """
    settings = load_settings(flags)
    require_command(command, "check")
    asked = asked_guarantee(settings, flags, command)
    if settings.max_launches is not None and settings.max_launches < settings.runs:
        raise UsageError(f"--max-launches {settings.max_launches} is too few for --runs {settings.runs}")
    require_outputs(settings, [*command, settings.against])
    patience = Patience() if settings.timeout is None else Patience(settings.timeout, settings.timeout)
    pins, limits = parse_pins(settings.pin), (settings.max_launches, settings.max_time)
    request = Request(command, settings.steps, settings.runs, patience, settings.keep, pins, *limits, **asked)
    report = run_check(request, settings.open_store(), ErrorStreamProgress(settings.quiet))
    publish(report, settings)
    sys.exit(report.verdict.exit_status)
