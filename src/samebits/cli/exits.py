"""Runs the program so that its exit status can be trusted: 1 is a verdict, and never Ctrl-C, a pipe or a bug."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import traceback
from typing import Any, NoReturn, TextIO

import click

from ..model.errors import SamebitsError
from ..model.wording import printable

USAGE_STATUS, INCONCLUSIVE_STATUS = 2, 3


def run_and_exit(program: click.Command) -> NoReturn:
    sys.stdout, sys.stderr = _outlasting_its_reader(sys.stdout), _outlasting_its_reader(sys.stderr)
    try:
        sys.exit(program.main(prog_name="samebits", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(USAGE_STATUS)
    except (SamebitsError, OSError) as error:
        _exit(USAGE_STATUS, "Error: " + "\n".join(map(printable, _message_of(error).split("\n"))))
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error.__cause__ if isinstance(error, click.Abort) else error, KeyboardInterrupt):
            _exit(INCONCLUSIVE_STATUS, "samebits: interrupted before the work was done.")
        _exit(INCONCLUSIVE_STATUS, f"{traceback.format_exc()}samebits: this is a bug in samebits, and no verdict.")


def _message_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"cannot use {error.filename}: {error.strerror}"
    return str(error)


def _exit(status: int, message: str) -> NoReturn:
    with contextlib.suppress(OSError):  # the log may be on the disk that is full
        click.echo(message, err=True)
    sys.exit(status)


class _Output(io.FileIO):
    """A full disk is an error once. Python tries again as it exits, and would then replace our status with 120."""

    _has_failed = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self._has_failed or isinstance(error, BrokenPipeError):
                return len(data)
            self._has_failed = True
            raise


def _outlasting_its_reader(stream: TextIO | None) -> TextIO:
    """After `| head` has seen enough, the files of --html and --junit are still written, and the verdict returned."""
    if stream is None:
        return open(os.devnull, "w")
    if id(stream) not in map(id, (sys.__stdout__, sys.__stderr__)):  # or a caller's own
        return stream
    output = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(output, stream.encoding, stream.errors, line_buffering=True)
