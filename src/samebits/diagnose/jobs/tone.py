"""How grave a line sounds, whatever it is about."""

from __future__ import annotations

import re

from ..text.prefixes import Said, parse
from ..text.windows import LINE_BYTES

_WARNING = re.compile(
    r"\[?W\d{3,4} |(?!.*NCCL WARN)(?:.{0,200}?(?:Warning: |\bWARNING\b|\bwarning: |[Rr]etrying\b|NCCL INFO)"
    r"|.{0,40}?\b[WI] [\w/]+\.cc:\d|(?![\w.]+Error: ).*\b[Ff]alling back\b)"
)
_ALARM = re.compile(
    r"\b(?:ERROR|FATAL|CRITICAL|FAILED|[Aa]bort(?:ed|ing))\b|(?<!\b0 )\b[Ff]ailed\b(?!\W+0)|with errors?\b"
    r"|terminate called|(?:exit|return) ?(?:code|status)\W{1,3}[1-9]"
)
_LAST_LINES = 20


def is_warning(said: Said) -> bool:
    return _WARNING.match(said.body) is not None


def alarm_at_end(data: bytes) -> str | None:
    """Of a log, in words that no signature knows."""
    rows = (parse(row[:LINE_BYTES]) for row in reversed(data.splitlines()[-_LAST_LINES:]))
    return next((said.body.strip() for said in rows if _ALARM.search(said.body) and not is_warning(said)), None)
