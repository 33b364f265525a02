"""`samebits diagnose`."""

from __future__ import annotations

import os
import re
import sys
import time
from datetime import datetime
from typing import Any

import click

from ..diagnose import DEFAULT_IDLE_MINUTES, DEFAULT_IDLE_PERCENT
from ..diagnose.answer import answer
from ..diagnose.catalogue import load_catalogue
from ..diagnose.gathering import Request, gather
from ..diagnose.metrics.idle import Idleness
from ..diagnose.metrics.prometheus import DEFAULT_TIMEOUT, Asking
from ..model.errors import UsageError
from . import values
from .options import report_options, signatures_option, store_option
from .output import publish, require_outputs
from .settings import load_settings

TOKEN_VARIABLE = "SAMEBITS_PROMETHEUS_TOKEN"
_MOST = 1e6


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@signatures_option
@click.option(
    "--since",
    metavar="TIME",
    help="For Prometheus: begin at TIME, as in 2026-03-01T12:00 or '90m ago'.  [default: 6h before the end]",
)
@click.option(
    "--until", metavar="TIME", help="For Prometheus: end at TIME.  [default: just after the job failed, or now]"
)
@click.option(
    "--label",
    multiple=True,
    metavar="NAME=VALUE",
    help="For Prometheus: read only series with this label. May be repeated.",
)
@click.option(
    "--token-file", metavar="FILE", help=f"For Prometheus: read a bearer token from FILE.  [default: ${TOKEN_VARIABLE}]"
)
@click.option(
    "--timeout",
    "patience",
    type=values.duration(_MOST),
    default=DEFAULT_TIMEOUT,
    metavar="SECONDS",
    help=f"For Prometheus: give up after this long without a reply.  [default: {DEFAULT_TIMEOUT:g}]",
)
@click.option(
    "--idle-percent",
    type=values.positive(_MOST),
    metavar="N",
    help=f"A GPU that is used under N percent is idle.  [default: {DEFAULT_IDLE_PERCENT:g}]",
)
@click.option(
    "--idle-minutes",
    type=values.positive(_MOST),
    metavar="N",
    help=f"Report a GPU that is idle for N minutes.  [default: {DEFAULT_IDLE_MINUTES:g}]",
)
@store_option
@report_options
def diagnose(
    sources: tuple[str, ...],
    since: str | None,
    until: str | None,
    label: tuple[str, ...],
    patience: float,
    **flags: Any,
) -> None:
    """Say why a job died, which rank or device was at fault, and what to do.

    A SOURCE is a file, a folder, - for standard input, or the URL of a Prometheus. It may hold job logs, kernel logs,
    flight recorder dumps, the output of nvidia-smi, DCGM metrics, or the records and events of samebits.

    Exits with 0 for healthy, 1 for faulty, 2 for wrong usage or unreadable input and 3 for inconclusive.
    """
    settings, now = load_settings(flags), time.time()
    require_outputs(settings, [*sources, *settings.signature_files, settings.token_file])
    start, end = _moment("--since", since, now), _moment("--until", until, now)
    if start is not None and start >= (end or now):
        raise UsageError(f"--since {since} must be before {f'--until {until}' if until else 'now'}")
    asking = Asking(start, end, _token(settings.token_file), dict(map(_label, label)), patience)
    request = Request(
        load_catalogue(settings.signature_files), asking, Idleness(settings.idle_percent, settings.idle_minutes)
    )
    report = answer(gather(sources, request))
    publish(report, settings)
    sys.exit(report.verdict.exit_status)


def _moment(option: str, text: str | None, now: float) -> float | None:
    if text is None:
        return None
    if (ago := values.seconds_in(text.removesuffix(" ago"))) is not None:
        moment = now - ago
    elif re.fullmatch(r"\d{10}(?:\.\d+)?", text):
        moment = float(text)
    else:
        try:
            moment = datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
        except (ValueError, OverflowError):
            moment = 0
    if moment <= 0:
        values.refuse(option, text, "a time, such as 2026-03-01T12:00, 90m, 6h or 2d ago, or seconds since 1970")
    return moment


def _label(text: str) -> tuple[str, str]:
    if (match := re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", text, re.DOTALL)) is None:
        values.refuse("--label", text, "NAME=VALUE, as in Hostname=node-12")
    return match[1], match[2]


def _token(path: str | None) -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "")
    if path is not None:
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                token = file.read(1 << 16)
        except OSError as error:
            raise UsageError(f"cannot read the token in {path}: {error.strerror}") from None
    if (path or token) and not re.fullmatch(r"[!-~]+", token.strip()):
        raise UsageError(f"{path or TOKEN_VARIABLE} must hold one token, of visible ASCII characters")
    return token.strip() or None
