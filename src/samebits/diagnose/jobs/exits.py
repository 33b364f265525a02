"""Reads how a process ended, from its launcher's line in a log."""

from __future__ import annotations

import re

from ...model.findings import Location
from ...model.statuses import SIGNALS
from ..text.clocks import time_in
from ..text.prefixes import Said
from ..text.windows import Line
from .signs import Exit

_NUMBERS = {name: number for number, name in SIGNALS.items()} | {
    "Killed": 9, "Segmentation fault": 11, "Bus error": 7, "Aborted": 6, "Illegal instruction": 4,
    "Floating point exception": 8, "Terminated": 15, "Hangup": 1, "Interrupt": 2, "User defined signal 1": 10,
    "User defined signal 2": 12, "CPU time limit exceeded": 24,
}  # fmt: skip
_SUMMARY = re.compile(r"rank +: (?P<rank>\d{1,7}) \(local_rank: (?P<local>\d{1,7})|host +: (?P<host>\S+)|time +: ")


def signal_number(text: str) -> int:
    return int(text[:3]) if text.isdecimal() else _NUMBERS.get(text, 0)


def number_in(fields: dict[str, str], name: str) -> int | None:
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text := fields.get(name, "")) else None


def read_exit(line: Line, said: Said, fields: dict[str, str], cited: Location) -> Exit:
    status = -signal_number(fields["signal"]) if "signal" in fields else number_in(fields, "status") or 0
    time = said.time
    if "exitcode  :" in said.body:  # torchrun's summary, whose other fields stand above
        rows = [data.decode(errors="replace") for _, data in line.before(3)]
        for match in filter(None, map(_SUMMARY.search, rows)):
            fields = {name: value for name, value in match.groupdict().items() if value} | fields
            time = time or time_in(match.string[match.start() :])
    rank, local, task, pid = (number_in(fields, name) for name in ("rank", "local", "task", "pid"))
    return Exit(_as_signal(status or 1), cited, time, rank, local, task, fields.get("host") or said.host, pid)


def _as_signal(status: int) -> int:
    """As a shell reports its child's, and as one reports a Python that has passed its child's on to sys.exit."""
    for number in (status - 128, 256 - status):
        if number in (4, 6, 7, 8, 9, 11, 15):
            return -number
    return status
