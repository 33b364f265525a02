"""`samebits completion`."""

from __future__ import annotations

import click

from .completing import SHELLS, script


@click.command()
@click.argument("shell", type=click.Choice(list(SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script with which a shell completes commands, options, guarantees, pins and files.

    \b
    In ~/.bashrc:                   eval "$(samebits completion bash)"
    In ~/.zshrc, after compinit:    eval "$(samebits completion zsh)"
    In ~/.config/fish/config.fish:  samebits completion fish | source
    """
    click.echo(script(shell, context.find_root().command))
