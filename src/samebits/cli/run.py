"""`samebits run`."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import click

from ..model.pins import PINS, parse_pins
from ..model.plan import PLAN_VARIABLE, RealJob, boot_file
from ..runs.claiming import claim_or_warn, has_content
from ..runs.environment import pinned_addresses, pinned_environment, require_program
from ..runs.real_job import exit_as, give_way, run_until_done, warn_at_end
from ..watch.telling import say
from . import values
from .options import TAKES_A_JOB, command_argument, pin_option, require_command
from .settings import load_settings


@click.command(context_settings=TAKES_A_JOB)
@click.option("--record", metavar="FILE", help="Record every step of every rank in FILE.")
@click.option("--steps", type=values.STEPS, metavar="N", help="End the job after N steps, with status 0.")
@pin_option
@command_argument
def run(command: tuple[str, ...], record: str | None, steps: int | None, **flags: Any) -> None:
    """Run the real job, with a record or with pins. Nothing is provoked or undone.

    COMMAND gets the terminal and the signals. Compare two records with `samebits diff`, or a new run with
    `samebits check --against FILE`.

    Exits with the job's own status, or with 2 for wrong usage.
    """
    pins = parse_pins(load_settings(flags).pin)  # the `steps` among the settings are those of a check
    require_command(command, "run --record run.rec")
    require_program(command[0], os.getcwd())
    if not pins and record is None and steps is None:
        say("neither --record nor --pin was given, so the command runs as it is.")
    for pin in pins:
        if caution := PINS[pin].caution:
            say(f"with the pin {pin}, {caution}.")
    if (record is not None or steps) and os.environ.get(PLAN_VARIABLE):
        say("a check is recording this command, so --record and --steps are left out.")
        record = steps = None
    with pinned_addresses(pins):
        target = "" if record is None else claim_or_warn(record, say)
        if steps:
            _run_for(steps, command, pins, target)
            return
        if os.path.isfile(target):
            warn_at_end(lambda: has_content(target), f"samebits: {_nothing_recorded(target)}")
        give_way(command, _environment(pins, RealJob(target, _launch()) if target else None))


def _run_for(steps: int, command: Sequence[str], pins: Sequence[str], record: str) -> None:
    with contextlib.ExitStack() as stack:
        signals = ""
        with contextlib.suppress(OSError):  # then each trainer exits by itself
            signals = stack.enter_context(tempfile.TemporaryDirectory(prefix="samebits-", ignore_cleanup_errors=True))
        status = run_until_done(command, _environment(pins, RealJob(record, _launch(), steps, signals)), signals)
    if status is None:
        say(f"the job was ended after step {steps}.")
        return
    if os.path.isfile(record) and not has_content(record):
        say(_nothing_recorded(record))
    exit_as(status)


def _environment(pins: Sequence[str], job: RealJob | None) -> dict[str, str]:
    if not pins and job is None:
        return dict(os.environ)
    return {**pinned_environment(pins, os.path.dirname(boot_file()), os.environ), **(job.variables() if job else {})}


def _nothing_recorded(record: str) -> str:
    return (
        f"nothing is recorded in {os.path.relpath(record)}. If the job does train and the disk has room, "
        "`samebits check -- COMMAND` tells why its steps are not seen."
    )


def _launch() -> str:
    return os.urandom(8).hex()
