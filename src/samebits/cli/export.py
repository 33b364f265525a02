"""`samebits export`."""

from __future__ import annotations

import click

from ..checkpoint.needs import require_torch


@click.command()
@click.argument("checkpoint")
@click.argument("file")
@click.option("--name", default="model", metavar="NAME", help="The model's name in the Checkpointer.  [default: model]")
def export(checkpoint: str, file: str, name: str) -> None:
    """Write the weights of a Checkpointer's CHECKPOINT to a new safetensors FILE, whole and verified.

    CHECKPOINT may also be a Checkpointer's folder, whose newest checkpoint is then meant.

    Exits with 0, or with 2 for wrong usage or unreadable input.
    """
    require_torch("exporting a checkpoint")
    from ..checkpoint.export import export_safetensors

    click.echo(f"Wrote {name} as of step {export_safetensors(checkpoint, file, name)} to {file}.")
