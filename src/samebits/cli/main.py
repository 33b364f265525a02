"""The `samebits` program."""

from __future__ import annotations

import difflib
import importlib
import os

import click

from .. import __version__
from .exits import run_and_exit

_COMMANDS = {
    "check": "Run a training command twice; if its bits differ, find why and prove a fix.",
    "clean": "Remove saved runs and reports.",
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

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and (close := difflib.get_close_matches(args[0][:80], _COMMANDS, 1)):
            ctx.fail(f"No such command {args[0][:80]!r}. Did you mean {close[0]!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def samebits() -> None:
    """Find out whether a PyTorch training run gives the same bits twice, and where it does not.

    \b
    Start with:  samebits check -- python train.py

    Options may also stand in [tool.samebits] of pyproject.toml. SECONDS may have a unit, as in 5m or 2h.
    """


def main() -> None:
    if instruction := os.environ.get("_SAMEBITS_COMPLETE"):
        from .completing import answer

        if (text := answer(instruction, samebits, _COMMANDS)) is not None:
            click.echo(os.fsencode(text))
            return
    run_and_exit(samebits)
