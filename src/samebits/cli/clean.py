"""`samebits clean`."""

from __future__ import annotations

from typing import Any

import click

from ..check.session import open_store
from ..checkpoint.stored.memory import sweep
from ..model.wording import count
from ..report.progress import ErrorStreamProgress
from ..watch.ledger import clean_jobs
from .options import store_option
from .settings import load_settings


@click.command()
@store_option
def clean(**flags: Any) -> None:
    """Remove saved runs and reports, and snapshots in shared memory that no job can use any more.

    Originals that could not be put back are kept.

    Exits with 0, or with 2 for wrong usage.
    """
    store = load_settings(flags).open_store()
    if ranks := sweep():
        click.echo(f"Removed the abandoned snapshots of {count(ranks, 'rank')} from shared memory.")
    if not store.exists():
        click.echo(f"There is no store at {store.path}.")
        return
    with open_store(store, ErrorStreamProgress()):
        click.echo(f"Removed {count(store.clean(), 'saved check')}.")
    if jobs := clean_jobs(store.watched):
        click.echo(f"Removed the budget and history of {count(jobs, 'unfinished job')}.")
    if store.set_aside.exists():
        click.echo(f"Checkpoints that a watch has set aside are still in {store.set_aside}.")
    if store.originals.exists():
        click.echo(f"Originals that were not put back are still in {store.originals}.")
