"""`samebits clean`."""

from __future__ import annotations

from typing import Any

import click

from ..check.session import open_store
from ..model.wording import count
from ..report.progress import ErrorStreamProgress
from .output import store_option
from .settings import load_settings


@click.command()
@store_option
def clean(**flags: Any) -> None:
    """Remove saved runs and reports. Originals that could not be put back are kept."""
    store = load_settings(flags).open_store()
    if not store.exists():
        click.echo(f"There is no store at {store.path}.")
        return
    with open_store(store, ErrorStreamProgress()):
        click.echo(f"Removed {count(store.clean(), 'saved check')}.")
    if store.originals.exists():
        click.echo(f"Originals that were not put back are still in {store.originals}.")
