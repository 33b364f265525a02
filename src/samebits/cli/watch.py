"""`samebits watch`."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

import click

from ..diagnose.catalogue import load_catalogue
from ..model.files import require_place
from ..model.pins import parse_pins
from ..model.plan import PLAN_VARIABLE
from ..model.pulses import WATCH_VARIABLE
from ..runs.environment import pinned_addresses, require_program
from ..runs.real_job import give_way
from ..watch import session
from ..watch.drills import FAULTS, parse_drill
from ..watch.kernel_log import DEFAULT_KERNEL_LOG
from ..watch.loop import Options
from ..watch.node import Work
from ..watch.telling import say
from . import values
from .options import (
    TAKES_A_JOB,
    command_argument,
    pin_option,
    report_options,
    require_command,
    signatures_option,
    store_option,
)
from .output import publish, require_outputs
from .settings import load_settings


@click.command(context_settings=TAKES_A_JOB)
@click.option(
    "--max-restarts",
    type=values.whole(0),
    metavar="N",
    help=f"Restart the job at most N times within a day.  [default: {Options.max_restarts}]",
)
@click.option(
    "--hang-timeout",
    type=values.duration(),
    metavar="SECONDS",
    help=f"Restart a job that shows no sign of life for this long.  [default: {Options.hang_timeout}]",
)
@click.option("--record", metavar="FILE", help="Record every step of every rank in FILE, through all restarts.")
@click.option("--replay", is_flag=True, default=None, help="After a NaN or a loss spike, restart and redo that step.")
@click.option(
    "--grace",
    type=values.duration(),
    metavar="SECONDS",
    help=f"After SIGTERM or SIGUSR1, how long the job has to begin a save.  [default: {Options.grace}]",
)
@click.option("--no-replicas", is_flag=True, default=None, help="Do not compare the ranks' weights with each other.")
@click.option(
    "--on-incident", metavar="'COMMAND'", help="Run this in a shell for each incident, with its JSON as input."
)
@click.option("--events", metavar="FILE", help="Append the events to FILE, as JSON lines.")
@click.option("--metrics", metavar="[HOST:]PORT", help="Offer Prometheus metrics; without HOST, on localhost.")
@click.option("--exclude-file", metavar="FILE", help="Add an unfit node's name to FILE, and exit to be requeued.")
@click.option(
    "--job", metavar="NAME", help="Keep this job's restarts apart from those of others with the same COMMAND."
)
@click.option(
    "--leader", metavar="HOST[:PORT]", help="Where the nodes' watches meet.  [default: by torchrun's options]"
)
@click.option(
    "--inject",
    multiple=True,
    metavar="FAULT,rank=R,step=N",
    help=f"Inject a fault, as a drill: {', '.join(FAULTS)}. May be repeated.",
)
@click.option(
    "--kernel-log", metavar="FILE", help=f"Where to look for faults of GPUs.  [default: {DEFAULT_KERNEL_LOG}]"
)
@signatures_option
@pin_option
@store_option
@report_options
@command_argument
def watch(command: tuple[str, ...], record: str | None, job: str | None, inject: tuple[str, ...], **flags: Any) -> None:
    """Run the real job, and see it through crashes, hangs, corruption and preemption.

    Steps that a restart does again are compared with the first time.

    Exits with the job's own status, with 2 for wrong usage, or with 86 when it has given up: do not requeue.
    """
    settings, drills = load_settings(flags), tuple(map(parse_drill, inject))
    require_command(command, "watch")
    require_program(command[0], os.getcwd())
    require_outputs(settings, [*command, record, settings.events])
    for option, file in (("--events", settings.events), ("--exclude-file", settings.exclude_file)):
        if file:
            require_place(option, file)
    if os.environ.get(PLAN_VARIABLE) or os.environ.get(WATCH_VARIABLE):
        say("another samebits is observing this command, so it runs as it is.")
        give_way(command, os.environ)
    if settings.kernel_log is not None and not os.access(settings.kernel_log, os.R_OK):
        say(f"the kernel log {settings.kernel_log} cannot be read, so faults of GPUs may go unnamed.")
    pins, catalogue = parse_pins(settings.pin), load_catalogue(settings.signature_files)
    limits = settings.max_restarts, settings.hang_timeout, settings.grace
    request = session.Request(
        Work(command, pins, record, 2 if settings.json else None, settings.kernel_log or DEFAULT_KERNEL_LOG, catalogue),
        Options(*limits, settings.replay, drills, settings.exclude_file, not settings.no_replicas, catalogue),
        job,
        settings.leader,
        settings.events,
        settings.on_incident,
        settings.metrics,
    )
    with pinned_addresses(pins):
        status, report = session.watch(request, settings.open_store())
    if report is not None:
        with contextlib.suppress(OSError):  # the scheduler must get the status even if the log is gone
            publish(report, settings)
    sys.exit(status)
