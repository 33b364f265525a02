"""Works out from the flags and the settings which guarantee `samebits check` is asked for."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ..check.baseline.vary import VARIABLES
from ..check.session import GUARANTEES
from ..model.errors import UsageError
from .settings import Settings
from .values import parse_name, parse_names

_MOST_WORKERS = 4096
_BASELINES = ("against", "versus", "revisions", "vary")
_NEEDS = {
    "resume_with": "resume",
    "local": "replicas",
    "nproc": "world-size",
    **dict.fromkeys((*_BASELINES, "update"), "baseline"),
}
_CONFLICTS = (
    *(("vary", other) for other in ("against", "versus", "revisions")),
    *(("update", other) for other in ("versus", "revisions", "vary")),
    ("versus", "revisions"),
)


def asked_guarantee(settings: Settings, flags: Mapping[str, Any], command: Sequence[str] = ()) -> dict[str, Any]:
    """The fields of a request that say what to check. A baseline among the flags replaces that of the settings."""
    given = [name for name, value in flags.items() if value not in (None, ())]
    has_flag = any(name in _BASELINES for name in given)
    options = [name for name in (*_BASELINES, "update") if getattr(settings, name) not in (None, False)]
    options = [name for name in options if name in given or not has_flag]
    implied = (
        "baseline" if has_flag or "update" in given else settings.guarantee or ("baseline" if options else "rerun")
    )
    guarantee = parse_name(implied if flags["guarantee"] is None else flags["guarantee"], "--guarantee", GUARANTEES)
    for name in given:
        if _NEEDS.get(name, guarantee) != guarantee and (name, guarantee) != ("vary", "rerun"):
            raise UsageError(f"--{name.replace('_', '-')} needs --guarantee {_NEEDS[name]}")
    asked: dict[str, Any] = {
        "guarantee": guarantee,
        "resume_with": _words(settings.resume_with),
        "local": settings.local,
    }
    if guarantee == "world-size":
        _require_a_place_for_nproc(command)
        asked["nproc"] = _worker_counts(settings.nproc)
    return asked | _baseline(settings, options) if guarantee == "baseline" or has_flag else asked


def _baseline(settings: Settings, options: list[str]) -> dict[str, Any]:
    for first, second in _CONFLICTS:
        if first in options and second in options:
            raise UsageError(f"--{first} and --{second} cannot be used together")
    if "update" in options and "against" not in options:
        raise UsageError("--update needs --against RECORD")
    if not options:
        raise UsageError(
            "the guarantee baseline needs something to compare with: --against RECORD, --versus 'COMMAND', "
            f"--revisions OLD[..NEW] or --vary {','.join(VARIABLES)}"
        )
    asked = {name: getattr(settings, name) for name in options}
    if isinstance(asked.get("versus"), str):
        asked["versus"] = _words(asked["versus"])
    if "vary" in asked:
        asked["vary"] = [name for name in VARIABLES if name in parse_names(asked["vary"], "--vary", VARIABLES)]
    if empty := [name for name, value in asked.items() if not value]:
        raise UsageError(f"--{empty[0]} was given an empty value")
    return asked


def _worker_counts(given: str | tuple[int, ...]) -> list[int]:
    words = [word.strip() for word in given.split(",")] if isinstance(given, str) else list(map(str, given))
    if bad := [word for word in words if not (re.fullmatch("[0-9]{1,4}", word) and 0 < int(word) <= _MOST_WORKERS)]:
        raise UsageError(f"--nproc takes numbers from 1 to {_MOST_WORKERS} with commas, but not {bad[0][:80]!r}")
    counts = list(dict.fromkeys(map(int, words)))
    if len(counts) < 2:
        raise UsageError("--nproc needs at least two different numbers of workers to compare, as in --nproc 1,2,3")
    return counts


def _require_a_place_for_nproc(command: Sequence[str]) -> None:
    """A torchrun that is not told how many to start can be told through its environment."""
    text = " ".join(command)
    is_open = re.search(r"\btorchrun\b|torch\.distributed\.run", text) and "--nproc" not in text
    if "{nproc}" not in text and not is_open:
        raise UsageError(
            "write {nproc} where the command sets the number of workers, as in: samebits check --guarantee world-size "
            "-- torchrun --nproc-per-node {nproc} train.py"
        )


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"cannot split {text!r} into arguments: {str(error).lower()}") from None
