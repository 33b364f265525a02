"""Reads the times in logs. One without a zone is local; one without a year is kept in 2000, until another has one."""

from __future__ import annotations

import calendar
import functools
import re
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone

_NO_YEAR = 2000  # a leap year
_DATED_FROM = datetime(_NO_YEAR + 2, 1, 1, tzinfo=timezone.utc).timestamp()
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_NAMED = "|".join(_MONTHS)
_CLOCK = r"(\d\d):(\d\d):(\d\d)(?:[.,](\d+))?"
_ISO = re.compile(rf"(20\d\d)[-/](\d\d)[-/](\d\d)[T_ ]{_CLOCK}(Z|[+-]\d\d:?\d\d)?")
_GLOG = re.compile(rf"\b[IWEF](20\d\d)?(\d\d?)(\d\d) {_CLOCK}")
_WORDY = re.compile(rf"\b({_NAMED}) +(\d\d?) (?:(20\d\d) )?{_CLOCK}(?: (20\d\d)\b)?")
_ANY_CLOCK = re.compile(r":\d\d:\d\d")


def time_in(text: str) -> float | None:
    """In seconds since 1970."""
    if not _ANY_CLOCK.search(text):
        return None
    if match := _ISO.search(text):
        year, month, day, hour, minute, second, fraction, zone = match.groups()
    elif match := _GLOG.search(text):
        (year, month, day, hour, minute, second, fraction), zone = match.groups(), None
    elif match := _WORDY.search(text):
        name, day, year, hour, minute, second, fraction, later_year = match.groups()
        year, month, zone = year or later_year, str(_MONTHS.index(name) + 1), None
    else:
        return None
    start = _start_of_hour(year, month, day, hour, zone)
    return None if start is None else start + 60 * int(minute) + float(f"{second}.{fraction or 0}")


@functools.lru_cache(maxsize=256)
def _start_of_hour(year: str | None, month: str, day: str, hour: str, zone: str | None) -> float | None:
    try:
        return datetime(int(year or _NO_YEAR), int(month), int(day), int(hour), tzinfo=_zone(zone)).timestamp()
    except ValueError:
        return None


def _zone(text: str | None) -> timezone | None:
    if text is None or text == "Z":
        return timezone.utc if text else None
    return timezone(timedelta(hours=int(text[:3]), minutes=int(text[0] + text[-2:])))


def has_year(time: float) -> bool:
    return time >= _DATED_FROM


def with_year(time: float, dates: Sequence[float]) -> float:
    """In the year that brings it nearest to one of these."""
    if has_year(time) or not dates:
        return time
    moment, years = datetime.fromtimestamp(time), _years_around(tuple(dates))
    is_leap_day = (moment.month, moment.day) == (2, 29)
    candidates = [moment.replace(year=year).timestamp() for year in years if not is_leap_day or calendar.isleap(year)]
    return min(candidates, key=lambda candidate: min(abs(candidate - date) for date in dates), default=time)


@functools.lru_cache(maxsize=16)
def _years_around(dates: tuple[float, ...]) -> list[int]:
    return sorted({datetime.fromtimestamp(date).year + shift for date in dates for shift in (-1, 0, 1)})
