"""The `samebits` program."""

from __future__ import annotations

import importlib
import os
import sys

import click

from .. import __version__
from ..model.errors import SamebitsError
from ..model.wording import printable

USAGE_STATUS = 2

_COMMANDS = {
    "check": "Run a training command twice; if its bits differ, find why and prove a fix.",
    "clean": "Remove saved runs.",
    "completion": "Print the script for completion in bash, zsh or fish.",
    "demo": "Find and fix the bug in a small bundled trainer.",
    "diagnose": "Say from its logs why a job died, and what to do.",
    "diff": "Compare two records, or two checkpoints.",
    "export": "Write a checkpoint's weights to a safetensors file.",
    "kernel": "Judge a kernel: is it deterministic, right, honest and fast?",
    "report": "Show a saved report again.",
    "run": "Run the real job, with a record or with pins.",
    "selftest": "Test this node's processors, memory, disk and GPUs before a job.",
    "survey": "List PyTorch's ops whose bits vary on this machine.",
    "verify": "Find damage in the checkpoints of a Checkpointer.",
    "watch": "Run the real job, and see it through crashes, hangs and corruption.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f".{cmd_name}", __package__), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def samebits() -> None:
    """Find out whether a PyTorch training run gives the same bits twice, and where it does not.

    \b
    Start with:  samebits check -- python train.py
    """


def main() -> None:
    if instruction := os.environ.get("_SAMEBITS_COMPLETE"):
        from .completing import answer

        if (text := answer(instruction, samebits, _COMMANDS)) is not None:
            click.echo(os.fsencode(text))
            return
    try:
        samebits(prog_name="samebits")
    except (SamebitsError, OSError) as error:
        click.echo("Error: " + "\n".join(map(printable, str(error).split("\n"))), err=True)
        sys.exit(USAGE_STATUS)
