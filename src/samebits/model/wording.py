"""Small phrases that findings, notes and reports have in common."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def listed(names: Sequence[str], most: int = 4) -> str:
    """As in "a, b and c". Of `most` places, the last says how many more there are."""
    *first, last = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    return f"{', '.join(first)} and {last}" if first else last


def first_few(names: Sequence[str], shown: int) -> str:
    """As in "a, b, c", or "a, b and 5 more"."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def as_clause(sentence: str) -> str:
    """To follow a "because"."""
    return sentence[0].lower() + sentence[1:].rstrip(".")


def capitalised(text: str) -> str:
    """Unlike str.capitalize(), it leaves the names within as they are."""
    return text[:1].upper() + text[1:]


def where_in_words(step: int, offset: int = 0) -> str:
    """`offset` counts the steps before a resume."""
    if step:
        return f"at step {step + offset}"
    return f"from the weights of step {offset} on" if offset else "from the initial weights on"


def ranks_in_words(ranks: Sequence[int], most: int = 4) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(list(map(str, ranks)), most)}"


def as_facts(rows: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """Labels with their texts, without those that have none."""
    return tuple((label, text) for label, text in rows.items() if text)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def printable(text: str) -> str:
    """The user's text as text, without escape codes."""
    return _UNPRINTABLE.sub("?", text.expandtabs(4))
