"""Reads a report that was saved as JSON."""

from __future__ import annotations

import json
import zlib
from pathlib import Path

import msgspec

from ..model.errors import FormatError
from ..model.findings import REPORT_FORMAT, Report

MAX_REPORT_BYTES = 64 << 20


def read_report(path: Path) -> Report:
    with path.open("rb") as file:
        data = file.read(MAX_REPORT_BYTES + 1)
    try:
        if data.startswith(b"\x1f\x8b"):
            data = zlib.decompressobj(wbits=31).decompress(data, MAX_REPORT_BYTES + 1)
        if len(data) > MAX_REPORT_BYTES:
            raise FormatError(f"{path} is larger than {MAX_REPORT_BYTES >> 20} MiB, the limit for a report")
        fields = json.loads(data)
        if isinstance(fields, dict) and fields.get("format", 0) > REPORT_FORMAT:
            raise FormatError(f"{path} was written by a newer samebits; upgrade to read it")
        return msgspec.convert(fields, Report)
    except (ValueError, TypeError, RecursionError, OverflowError, zlib.error, msgspec.ValidationError) as error:
        raise FormatError(f"{path} is not a samebits report: {error}") from None
