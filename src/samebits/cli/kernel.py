"""`samebits kernel`."""

from __future__ import annotations

import ast
import os
import sys
from typing import Any

import click

from ..checkpoint.needs import require_torch
from ..model.errors import UsageError
from ..report.progress import ErrorStreamProgress
from ..testing.kernels.reports import judge_kernels
from ..testing.kernels.request import REQUIRABLE, SKIPPABLE, Request
from ..testing.kernels.running import DEFAULT_TIMEOUT, Limits, default_memory_limit
from . import values
from .options import quiet_option, report_options, store_option
from .output import publish, require_outputs
from .settings import load_settings

_LEAST_MEMORY = 256 << 20
_MOST = 1e9


@click.command()
@click.argument("candidates", nargs=-1, required=True, metavar="FILE.py:FUNCTION...")
@click.option("--problem", metavar="FILE", help="The file with the inputs and the reference, if that is another.")
@click.option(
    "--set",
    "constants",
    multiple=True,
    metavar="NAME=VALUE",
    help="Give a file's constant another value. May be repeated.",
)
@click.option("--require", multiple=True, metavar="WHAT", help=f"Also fail it for: {', '.join(REQUIRABLE)}.")
@click.option("--skip", multiple=True, metavar="WHAT", help=f"Leave out: {', '.join(SKIPPABLE)}.")
@click.option("--compile", is_flag=True, default=None, help="Also time the reference under torch.compile.")
@click.option(
    "--factor",
    type=values.positive(_MOST),
    metavar="N",
    help="Allow N times the reference's error.  [default: 8 to 512]",
)
@click.option("--seed", type=values.whole(0, 2**31), default=0, metavar="N", help="The first seed.  [default: 0]")
@click.option("--seeded", is_flag=True, help="Allow it to draw random numbers.")
@click.option(
    "--device",
    type=values.DEVICE,
    metavar="DEVICE",
    help="Run on cpu, cuda or cuda:N.  [default: where the inputs are; for KernelBench, a GPU]",
)
@click.option(
    "--timeout",
    "patience",
    type=values.duration(_MOST),
    default=DEFAULT_TIMEOUT,
    metavar="SECONDS",
    help=f"Give up on a call after this long, not counting compilation.  [default: {DEFAULT_TIMEOUT:g}]",
)
@click.option(
    "--memory",
    metavar="SIZE",
    help="How much a candidate's process may take.  [default: three quarters of what is free]",
)
@quiet_option
@store_option
@report_options
def kernel(
    candidates: tuple[str, ...],
    problem: str | None,
    constants: tuple[str, ...],
    seed: int,
    seeded: bool,
    device: str | None,
    patience: float,
    **flags: Any,
) -> None:
    """Judge whether a kernel is deterministic, invariant, right, honest and fast. Of several, rank those that pass.

    The file also defines inputs(), which returns the arguments as a tuple, and may define reference. KernelBench's
    files work as they are: samebits kernel solution.py --problem problem.py

    Each candidate has a process of its own, but that is no security sandbox: its code runs with your rights.

    Exits with 0 for healthy, 1 for faulty (any is), 2 for wrong usage or unreadable input and 3 for inconclusive.
    """
    settings = load_settings(flags)
    require = values.parse_names(settings.require, "--require", REQUIRABLE)
    skip = values.parse_names(settings.skip, "--skip", SKIPPABLE)
    if clash := next((word for word in require if word in skip or (word != "backward" and "invariant" in skip)), None):
        raise UsageError(f"{clash} cannot be both required and skipped")
    shared: dict[str, Any] = {"require": require, "skip": skip, "factor": settings.factor, "compile": settings.compile}
    shared |= {"problem": problem and _file(problem), "constants": dict(map(_constant, constants))}
    requests = [Request(*_split(text), seed=seed, seeded=seeded, device=device, **shared) for text in candidates]
    memory = default_memory_limit() if settings.memory is None else values.parse_size(str(settings.memory), "--memory")
    if memory < _LEAST_MEMORY and settings.memory is not None:
        raise UsageError(f"--memory {settings.memory} is less than torch itself needs; give a size such as 4G")
    require_outputs(settings, [file for request in requests for file in (request.file, request.problem)])
    require_torch("judging a kernel")
    report = judge_kernels(requests, Limits(patience, memory), ErrorStreamProgress(settings.quiet).say)
    publish(report, settings)
    sys.exit(report.verdict.exit_status)


def _split(text: str) -> tuple[str, str | None]:
    file, colon, function = text.rpartition(":")
    return (_file(text), None) if not colon or os.path.isfile(text) else (_file(file), function or None)


def _file(path: str) -> str:
    if not os.path.isfile(path):
        raise UsageError(
            f"{path} is a folder, not a Python file" if os.path.isdir(path) else f"there is no file {path}"
        )
    return path


def _constant(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    try:
        ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        name = ""
    if not name.isidentifier():
        values.refuse("--set", text, "a name and a Python literal, such as N=256 or 'shape=(8, 64)'")
    return name, value
