"""`samebits survey`."""

from __future__ import annotations

import itertools
import os
import sys
from typing import Any

import click

from ..checkpoint.needs import require_torch
from ..model.pins import PINS_VARIABLE
from ..model.platforms import usable_cores
from ..model.wording import count
from ..report.progress import ErrorStreamProgress
from . import values
from .options import quiet_option, report_options, store_option
from .output import publish, require_outputs
from .settings import load_settings


@click.command()
@click.argument("filters", nargs=-1, metavar="[NAME]...")
@click.option(
    "--device", type=values.DEVICE, default="cpu", metavar="DEVICE", help="Run on cpu, cuda or cuda:N.  [default: cpu]"
)
@click.option(
    "--runs", type=values.RUNS, default=12, metavar="N", help="How many runs of each op must agree.  [default: 12]"
)
@click.option("--list", "only_list", is_flag=True, help="Name the ops, and run none.")
@quiet_option
@store_option
@report_options
def survey(filters: tuple[str, ...], device: str, runs: int, only_list: bool, **flags: Any) -> None:
    """Run PyTorch's ops, forward and backward, and list those that vary between runs, thread counts or batch sizes.

    Each NAME is a group such as norms, a part of an op's name, or a pattern such as 'conv?d'.

    Exits with 0 for same (none was seen to vary), 1 for different, 2 for wrong usage and 3 for inconclusive (some
    could not be run).
    """
    settings = load_settings(flags)
    require_outputs(settings)
    require_torch("the survey")
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # else a thread spins while the one it waits for has no core
    from ..testing.survey import catalogue, reporting, running

    groups = {group: list(ops) for group, ops in itertools.groupby(catalogue.select(filters), lambda op: op.group)}
    if only_list:
        click.echo("\n".join(f"{group:12} {op.name}" for group, ops in groups.items() for op in ops))
        return
    conditions, rows = running.conditions_for(device, runs), []
    progress = ErrorStreamProgress(settings.quiet)
    for number, (group, ops) in enumerate(groups.items(), 1):
        progress.say(f"{group}: {count(len(ops), 'op')} (group {number} of {len(groups)})")
        rows += running.survey(ops, conditions)
    threads = [conditions.threads, *conditions.other_threads]
    report = reporting.report_of(rows, running.describe(conditions), runs, threads, _notes(device))
    publish(report, settings)
    sys.exit(report.verdict.exit_status)


def _notes(device: str) -> list[str]:
    notes = []
    if pins := os.environ.get(PINS_VARIABLE):
        notes.append(f"These pins were in force: {pins}.")
    if device == "cpu" and usable_cores() == 1:
        notes.append("This process has one core, on which most races do not show.")
    return notes
