"""Reads how a process ended, and names the cause of a status."""

from __future__ import annotations

import re
import signal

from ...model.findings import Location
from ..text.clocks import time_in
from ..text.prefixes import Said
from ..text.windows import Line
from .signs import Exit

# Linux's numbers, wherever the log is read.
SIGNALS = {
    1: "SIGHUP", 2: "SIGINT", 3: "SIGQUIT", 4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 9: "SIGKILL",
    10: "SIGUSR1", 11: "SIGSEGV", 12: "SIGUSR2", 13: "SIGPIPE", 14: "SIGALRM", 15: "SIGTERM", 24: "SIGXCPU",
}  # fmt: skip
_NUMBERS = {name: number for number, name in SIGNALS.items()} | {
    "Killed": 9, "Segmentation fault": 11, "Bus error": 7, "Aborted": 6, "Illegal instruction": 4,
    "Floating point exception": 8, "Terminated": 15,
}  # fmt: skip
_SENT_BY_OTHERS = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT", "SIGUSR1", "SIGUSR2")
_SUMMARY = re.compile(r"rank +: (?P<rank>\d{1,7}) \(local_rank: (?P<local>\d{1,7})|host +: (?P<host>\S+)|time +: ")


def signal_name(number: int) -> str:
    return SIGNALS.get(number) or next((s.name for s in signal.Signals if s == number), f"signal {number}")


def signal_number(text: str) -> int:
    return int(text[:3]) if text.isdecimal() else _NUMBERS.get(text, 0)


def cause_of_status(status: int, after_oom_kill: bool = False) -> tuple[str, str]:
    """With a clause that says what happened."""
    if status >= 0:
        return "crash", f"exited with status {status}"
    name = signal_name(-status)
    if name == "SIGKILL" and after_oom_kill:
        return "out-of-memory", "was killed by the kernel for lack of memory"
    if name == "SIGXCPU":
        return "time-limit", "used up its processor time"
    return ("killed", f"was killed by {name}") if name in _SENT_BY_OTHERS else ("crash", f"died of {name}")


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
