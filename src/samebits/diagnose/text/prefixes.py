"""Parts a line into what launchers, containers and log daemons have put before it, and what was said."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from .clocks import time_in

_HOST = r"[A-Za-z][\w.-]{0,100}"
_ISO = r"20\d\d-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_SYSLOG = rf"(?:[A-Z][a-z]{{2}} [ \d]\d \d\d:\d\d:\d\d(?:\.\d+)?|{_ISO}|\[ *\d+\.\d+\])"
_PREFIX = re.compile(
    "|".join((
        r"\[rank(?P<rank>\d{1,7})\]: ?",
        r"(?: {0,5}(?P<label>\d{1,7}): ?(?!\d\d:)|\[(?:default|\d+,)(?P<local>\d{1,7})\](?:<std(?:out|err)>)?: ?)",
        rf"{_SYSLOG} (?P<logger>[\w.-]{{1,100}}) (?P<program>kernel|[\w./@()-]{{1,60}}(?=\[))(?:\[\d+\])?: ",
        rf"\[?{_ISO}\]?:? (?:std(?:out|err) [FP] )?|\[\d\d:\d\d:\d\d\] ",
        rf"\[pod/(?P<pod>{_HOST})/[\w.-]+\] |(?P<service>{_HOST}) +\| ",
        r"\(\w+ pid=\d+(?:, ip=[\d.]+)?\) ",
        r"(?P<host>(?:[a-z][a-z_.-]{0,60}\d[a-z\d_.-]{0,60}|\d{1,3}(?:\.\d{1,3}){3})): ",  # pdsh
    ))
)  # fmt: skip
_MOST_PREFIXES = 6
_NCCL_SPEAKER = re.compile(r"([\w.-]{1,100}):(\d{1,9}):\d+ \[\d+\] ")
_LEAD_LENGTH = 60  # of a message, in which its own logger may have put the time


@dataclass
class Said:
    text: str  # the whole line
    body: str
    rank: int | None = None
    label: int | None = None  # a task's number or a local rank, which may or may not be the rank
    host: str | None = None
    program: str | None = None  # as syslog names it
    logged: float | None = None  # the time that a JSON log gives

    @property
    def speaker(self) -> tuple[int | None, int | None, str | None]:
        return self.rank, self.label, self.host

    @property
    def time(self) -> float | None:
        return self.logged or time_in(self.text[: len(self.text) - len(self.body) + _LEAD_LENGTH])


def parse(data: bytes) -> Said:
    text = data.decode(errors="replace").lstrip("\ufeff")
    said = _from_json(text) or Said(text, text)
    text, position = said.text, 0
    for _ in range(_MOST_PREFIXES):
        if (match := _PREFIX.match(text, position)) is None:
            break
        position = match.end()
        if match.lastgroup is not None:
            said.rank = int(match["rank"]) if match["rank"] else said.rank
            if number := match["label"] or match["local"]:
                said.label = int(number)
            said.host = match["logger"] or match["pod"] or match["host"] or said.host
            said.program = match["program"] or said.program
    said.body = text[position:].rstrip()
    if "NCCL " in text and (match := _NCCL_SPEAKER.search(said.body[:200])):
        said.host = match[1]
    return said


def _from_json(text: str) -> Said | None:
    """A line of Docker's log file, or of `journalctl -o json`."""
    if not text.startswith("{"):
        return None
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return None
    message = next((fields[key] for key in ("log", "MESSAGE", "message") if isinstance(fields.get(key), str)), None)
    if message is None:
        return None
    message = message.rstrip().rpartition("\r")[2]
    host, program, micro = (fields.get(key) for key in ("_HOSTNAME", "SYSLOG_IDENTIFIER", "__REALTIME_TIMESTAMP"))
    time = int(micro) / 1e6 if re.fullmatch(r"\d{16}", str(micro)) else time_in(str(fields.get("time")))
    host, program = (value if isinstance(value, str) else None for value in (host, program))
    return Said(message, message, host=host, program=program, logged=time)
