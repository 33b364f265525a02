"""`samebits kernel`."""

from __future__ import annotations

import ast
import math
import os
import re
import sys
from typing import Any

import click

from ..checkpoint.needs import require_torch
from ..model.errors import UsageError
from ..report.progress import ErrorStreamProgress
from ..testing.kernels.reports import judge_kernels
from ..testing.kernels.request import REQUIRABLE, SKIPPABLE, Request
from ..testing.kernels.running import DEFAULT_TIMEOUT, Limits, default_memory_limit
from .output import publish, report_options, require_outputs, store_option
from .settings import load_settings, parse_size

_LEAST_MEMORY = 256 << 20
_POSITIVE = click.FloatRange(0, 1e9, min_open=True)


@click.command()
@click.argument("candidates", nargs=-1, required=True, metavar="FILE.py:FUNCTION...")
@click.option("--problem", metavar="FILE", help="The file with the inputs and the reference, if that is another.")
@click.option("--set", "constants", multiple=True, metavar="NAME=VALUE", help="Another value for a file's constant.")
@click.option("--require", multiple=True, metavar="WHAT", help=f"Also fail it for: {', '.join(REQUIRABLE)}.")
@click.option("--skip", multiple=True, metavar="WHAT", help=f"Leave out: {', '.join(SKIPPABLE)}.")
@click.option("--compile", "compiled", is_flag=True, default=None, help="Also time the reference under torch.compile.")
@click.option("--factor", type=_POSITIVE, metavar="N", help="Allow N times the reference's error.  [default: 8 to 512]")
@click.option("--seed", type=click.IntRange(0, 2**31), default=0, metavar="N", help="The first seed.  [default: 0]")
@click.option("--seeded", is_flag=True, help="It is meant to draw random numbers.")
@click.option("--device", metavar="DEVICE", help="Move inputs and modules there.  [default for KernelBench: a GPU]")
@click.option(
    "--timeout",
    "patience",
    type=_POSITIVE,
    default=DEFAULT_TIMEOUT,
    metavar="SECONDS",
    help=f"For one call, without compiling.  [default: {DEFAULT_TIMEOUT:g}]",
)
@click.option("--memory", metavar="SIZE", help="For a candidate's process.  [default: three quarters of what is free]")
@click.option("--quiet", is_flag=True, default=None, help="Show no progress.")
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

    Exits with 0 for healthy, 1 if any is faulty, 2 for unreadable input and 3 for inconclusive.
    """
    settings = load_settings({"compile": flags.pop("compiled"), **flags})
    if math.isnan(patience + (settings.factor or 0)):
        raise UsageError("--timeout and --factor must be numbers")
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise UsageError(f"--device {device} must be cpu, cuda or such as cuda:1")
    require, skip = _choices("--require", settings.require, REQUIRABLE), _choices("--skip", settings.skip, SKIPPABLE)
    if clash := next((word for word in require if word in skip or (word != "backward" and "invariant" in skip)), None):
        raise UsageError(f"{clash} cannot be both required and skipped")
    shared: dict[str, Any] = {"require": require, "skip": skip, "factor": settings.factor, "compile": settings.compile}
    shared |= {"problem": problem and _file(problem), "constants": dict(map(_constant, constants))}
    requests = [Request(*_split(text), seed=seed, seeded=seeded, device=device, **shared) for text in candidates]
    memory = default_memory_limit() if settings.memory is None else parse_size(str(settings.memory), "--memory")
    if memory < _LEAST_MEMORY and settings.memory is not None:
        raise UsageError(f"--memory {settings.memory} is less than torch itself needs; give a size such as 4G")
    require_outputs(settings, [file for request in requests for file in (request.file, request.problem)])
    require_torch("judging a kernel")
    say = (lambda _: None) if settings.quiet else ErrorStreamProgress().say
    report = judge_kernels(requests, Limits(patience, memory), say)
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


def _choices(option: str, given: str | tuple[str, ...], known: tuple[str, ...]) -> tuple[str, ...]:
    words = [word.strip() for text in ([given] if isinstance(given, str) else given) for word in text.split(",")]
    if unknown := [word for word in words if word and word not in known]:
        raise UsageError(f"{option} takes {', '.join(known)}, and not {unknown[0][:80]!r}")
    return tuple(filter(None, words))


def _constant(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    try:
        ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        name = ""
    if not name.isidentifier():
        raise UsageError(f"--set {text[:80]} must be a name and a Python literal, such as N=256 or 'shape=(8, 64)'")
    return name, value
