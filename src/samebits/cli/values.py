"""The kinds of values that options take, so that every command reads and refuses them alike."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

import click

from ..model.errors import UsageError

_SECONDS_IN = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


def refuse(option: str, text: object, expected: str) -> NoReturn:
    raise UsageError(f"{option} {str(text)[:80]!r} is not {expected}")


class _Kind(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """`parse` gets the text and the option's name."""

    def __init__(self, name: str, parse: Callable[[str, str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self._parse(str(value), param.opts[0] if param else self.name)


def whole(least: int, most: float = math.inf) -> _Kind:
    def parse(text: str, option: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= int(text) <= most:
                return int(text)
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        refuse(option, text, f"a whole number {bounds}")

    return _Kind("whole number", parse)


def positive(most: float) -> _Kind:
    def parse(text: str, option: str) -> float:
        with contextlib.suppress(ValueError):
            if 0 < float(text) <= most:
                return float(text)
        refuse(option, text, f"a number above 0 and up to {most:,.0f}")

    return _Kind("number", parse)


def duration(most: float = math.inf) -> _Kind:
    return _Kind("duration", lambda text, option: parse_duration(text, option, most))


def parse_duration(text: str, option: str, most: float = math.inf) -> float:
    seconds = seconds_in(text)
    if seconds is None:
        with contextlib.suppress(ValueError):
            seconds = float(text)
    if seconds is None or not seconds > 0:
        refuse(option, text, "a duration; give positive numbers of seconds, or such as 5m and 2h")
    if seconds > most:
        refuse(option, text, f"a duration of at most {most:,.0f} seconds")
    return seconds


def seconds_in(text: str) -> float | None:
    """Of a number with a unit of time."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|m|min|h|d)", text.strip())
    return float(match[1]) * _SECONDS_IN[match[2]] if match else None


def parse_size(text: str, option: str) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *([KMGT]?)(?:I?B)?", text.strip().upper())
    if match is None:
        refuse(option, text, "a size, such as 500M or 2G")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def parse_names(given: str | Iterable[str], option: str, known: Collection[str]) -> tuple[str, ...]:
    """Names with commas between them, in the order given."""
    words = [word.strip() for text in ([given] if isinstance(given, str) else given) for word in text.split(",")]
    return tuple(parse_name(word, option, known) for word in dict.fromkeys(words) if word)


def parse_name(word: str, option: str, known: Collection[str]) -> str:
    if word not in known:
        *others, last = known
        raise UsageError(f"{option} takes {', '.join(others)} or {last}, but not {word[:80]!r}")
    return word


def _parse_device(text: str, option: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,9})?", text):
        refuse(option, text, "cpu, cuda or cuda:N")
    return text


def _parse_folder(text: str, option: str) -> str:
    if not os.path.isdir(text):
        refuse(option, text, "a folder that exists")
    return text


DEVICE, FOLDER = _Kind("device", _parse_device), _Kind("folder", _parse_folder)
STEPS, RUNS = whole(1, 2**31), whole(2)
