"""Reads a report that was saved as JSON."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ..model.errors import FormatError
from ..model.findings import REPORT_FORMAT, Report
from ..model.numbers import is_time

MAX_REPORT_BYTES = 64 << 20
_MAX_DIGITS = 300  # so that each number can be a float


def read_report(path: Path) -> Report:
    with path.open("rb") as file:
        data = file.read(MAX_REPORT_BYTES + 1)
    try:
        if data.startswith(b"\x1f\x8b"):
            data = zlib.decompressobj(wbits=31).decompress(data, MAX_REPORT_BYTES + 1)
        if len(data) > MAX_REPORT_BYTES:
            raise FormatError(f"{path} is larger than {MAX_REPORT_BYTES >> 20} MiB, the limit for a report")
        return parse_report(data, str(path))
    except (ValueError, zlib.error) as error:
        raise FormatError(f"{path} is not a samebits report: {error}") from None


def parse_report(data: bytes, name: str) -> Report:
    """Raises ValueError if it is none."""
    try:
        fields = json.loads(data, parse_int=_whole_number)
        if isinstance(fields, dict) and fields.get("format", 0) > REPORT_FORMAT:
            raise FormatError(f"{name} was written by a newer samebits; upgrade to read it")
        report = msgspec.convert(fields, Report)
    except (TypeError, RecursionError, OverflowError, msgspec.ValidationError) as error:
        raise ValueError(str(error)[:200]) from None
    if not all(is_time(moment) for moment in _times(report) if moment is not None):
        raise ValueError("it holds an impossible time")
    return report


def _whole_number(text: str) -> int:
    if len(text) > _MAX_DIGITS:
        raise ValueError(f"it holds a number of over {_MAX_DIGITS} digits")
    return int(text)


def _times(report: Report) -> Iterator[float | None]:
    yield from (finding.time for finding in report.findings)
    if report.pictures is not None:
        yield from (event.time for event in report.pictures.events)
        yield from (moment for span in report.pictures.spans for moment in (span.start, span.end))
