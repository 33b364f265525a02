"""Reads a scrape, and Prometheus's answer to a query."""

from __future__ import annotations

import contextlib
import re
from array import array
from collections.abc import Iterable

import msgspec

from ...model.errors import FormatError
from ..text.patterns import Pattern
from ..text.windows import Window, bounds
from .series import MAX_SAMPLES, METRICS, NEWER_NAMES, Metrics

MAX_QUERY_BYTES = 64 << 20
_SCRAPED = re.compile(rb"(?m)^[ \t]*(?:# (?:HELP|TYPE) DCGM_|DCGM_\w+(?:\{.*\})? +[-+\dN])")
_SAMPLE = re.compile(rb"\s*(\w+(?:\{.*\})?) +(\S+)(?: +(\d+(?:\.\d+)?))?\s*")
_LABEL = re.compile(r'\b(\w+)="((?:[^"\\]|\\.)*)"')
_MILLISECONDS_FROM = 1e11


class _Result(msgspec.Struct):
    metric: dict[str, str] = {}
    value: tuple[float, float] | None = None
    values: list[tuple[float, float]] = []


class _Data(msgspec.Struct):
    result: list[msgspec.Raw] = []


class _Answer(msgspec.Struct):
    status: str
    data: _Data = msgspec.field(default_factory=_Data)
    error: str = ""
    warnings: list[str] = []


def is_scrape(head: bytes) -> bool:
    return b"DCGM_" in head and _SCRAPED.search(head) is not None


def is_query(head: bytes) -> bool:
    return head.lstrip().startswith(b"{") and re.search(rb'"(?:resultType|errorType)"', head) is not None


def read_scrape(windows: Iterable[Window], source: str, metrics: Metrics) -> None:
    """Several scrapes may follow each other. Without times, the last counts."""
    wanted = Pattern.any_of([rf"^[ \t]*(?:{'|'.join([*METRICS, *NEWER_NAMES.values()])})[{{ ]"])
    found: dict[bytes, tuple[int, array[float], array[float]]] = {}
    size = 0
    for window in windows:
        data, number, counted = window.data, window.number, window.start
        for place in wanted.places(data, window.start, min(window.end + 100, len(data))):
            start, end = bounds(data, place)
            is_cut_off = window.is_last and end == len(data) and b"}" not in data[start:end]
            if place >= window.end or is_cut_off or (match := _SAMPLE.fullmatch(data, start, end)) is None:
                continue
            number, counted = number + data.count(b"\n", counted, place), place
            with contextlib.suppress(ValueError):
                value, time = float(match[2]), float(match[3] or 0)
                if match[1] not in found or not time:
                    size += 100 * (match[1] not in found)
                    found[match[1]] = number, array("d"), array("d")
                found[match[1]][1].append(time / 1000 if time > _MILLISECONDS_FROM else time)
                found[match[1]][2].append(value)
                size += 2 * bool(time)
        if size > MAX_SAMPLES:
            raise FormatError(f"{source} has too many samples; keep a shorter time or fewer nodes")
    while found:
        name, (number, times, values) = found.popitem()
        text = name.decode(errors="replace")
        labels = dict(_LABEL.findall(text)) | {"__name__": text.partition("{")[0]}
        ordered = sorted(zip(times, values, strict=True))
        metrics.add(labels, [time for time, _ in ordered], [value for _, value in ordered], source, number)


def read_query(data: bytes, source: str, metrics: Metrics, name: str | None = None) -> list[str]:
    """`name` is the metric's, where a function has dropped it. Returns the server's warnings."""
    try:
        answer = msgspec.json.decode(data, type=_Answer)
        if answer.status != "success":
            raise FormatError(f"{source} holds an error of Prometheus: {answer.error[:300]}")
        for raw in answer.data.result:
            text = bytes(raw).replace(b'"+Inf"]', b'"inf"]')  # the one number of Prometheus that msgspec refuses
            result = msgspec.json.decode(text, type=_Result, strict=False)
            points = sorted(result.values) or ([result.value] if result.value else [])
            labels = result.metric | ({"__name__": name} if name else {})
            line = 0 if name else data.count(b"\n", 0, data.find(bytes(raw)[:300])) + 1 if len(data) < 1 << 20 else 0
            metrics.add(labels, [time for time, _ in points], [value for _, value in points], source, line)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise FormatError(f"{source} is cut off, or is no answer of Prometheus: {error}") from None
    return answer.warnings
