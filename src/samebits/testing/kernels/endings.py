"""A process that raised, crashed or passed a limit, as a finding. Only the candidate's own code makes it a fault."""

from __future__ import annotations

import dataclasses
import re
import signal

from ...intercept.callers import USER, kinds
from ...model.errors import UsageError
from ...model.findings import Finding, Location
from ...model.kernels import BACKWARD, FORWARD
from ...model.wording import duration
from .events import Activity, Line, Raised
from .reasons import fault
from .request import CANDIDATE, JUDGE, LOADING, Request
from .running import Ending, Limits

_FRAME = re.compile(r'^  File "(.+)", line (\d+) in ', re.M)
_NO_MEMORY = re.compile(r"^(Out[Oo]f|_Array)?MemoryError|can't allocate memory|std::bad_alloc|out of memory")
_BAD_ACCESS = re.compile(r"illegal memory access|misaligned address|illegal instruction|device-side assert")
_MISSING = re.compile(r"^ModuleNotFoundError|CUDA_HOME|Ninja is required|0 active drivers")
_OUTPUT_LINES = 8
_SMALLER = "Give the problem smaller sizes, as with --set NAME=VALUE, or raise --timeout or --memory."


def is_fault(finding: Finding) -> bool:
    return finding.fault is not None


def of_error(error: Raised, request: Request) -> Finding:
    first, *rest = error.message.strip().splitlines() or [""]
    text = f"{error.kind}: {first[:300]}".removesuffix(": ")
    whole = f"{error.kind}: {error.message}"
    if _NO_MEMORY.search(whole):
        finding = _blamed(error, "out-of-memory", f"ran out of memory ({text})", error.lines)
    elif error.actor == JUDGE:
        finding = Finding(
            "unknown", f"samebits could not judge it: {text}", advice="Please report this, with the file."
        )
    elif error.actor != CANDIDATE or (error.doing == LOADING and not request.problem):
        place = next((f" at {file}:{line}" for file, line in error.lines), "")
        what = {LOADING: f"loading {request.problem or request.file}", "inputs()": "inputs()"}
        raise UsageError(f"{what.get(error.doing, 'the reference')} raises{place}: {text}")
    elif error.wants_gpu or _MISSING.search(whole):
        advice = f"Judge it on a machine with {'a GPU' if error.wants_gpu else 'what it needs'}."
        places = tuple(Location(*line) for line in error.lines)
        finding = Finding("environment", f"It cannot run here: {text}", locations=places, advice=advice)
    else:
        reason = "crash" if error.kind == "SystemExit" or _BAD_ACCESS.search(whole) else "raises"
        finding = _blamed(error, reason, f"raises {text}", error.lines)
    return dataclasses.replace(finding, output=tuple(line for line in rest if line.strip())[-_OUTPUT_LINES:])


def of_death(ending: Ending, limits: Limits) -> Finding:
    activity, lines = ending.account.activity, _users_lines(ending.stacks)
    if ending.exceeded == "time":
        finding = _blamed(activity, "hang", f"did not return within {duration(ending.waited)}", lines)
    elif ending.exceeded == "memory":
        finding = _blamed(activity, "out-of-memory", f"took more than {limits.memory / 2**30:.3g} GiB", lines)
    elif ending.status == -signal.SIGKILL:
        advice = f"If the machine ran out of memory: {_SMALLER}"
        finding = Finding("killed", "Its process was killed from outside, with SIGKILL.", advice=advice)
    else:
        if activity.actor == JUDGE and activity.doing != LOADING:  # a wild write shows only when memory is next used
            activity = dataclasses.replace(activity, actor=CANDIDATE)
        finding = _blamed(activity, "crash", _how(ending.status), lines)
    return dataclasses.replace(finding, output=tuple(ending.output.strip().splitlines()[-_OUTPUT_LINES:]))


def _how(status: int) -> str:
    if status >= 0:
        return f"ended the process, with status {status}"
    return f"crashed with {signal.Signals(-status).name if -status in set(signal.Signals) else f'signal {-status}'}"


def _blamed(activity: Activity, reason: str, what: str, lines: tuple[Line, ...]) -> Finding:
    if activity.actor != CANDIDATE:
        who = "The judging" if activity.actor == JUDGE else f"The {activity.actor}"
        cause = "time-limit" if reason == "hang" else reason
        locations = tuple(Location(*line) for line in lines)
        return Finding(cause, f"{who} {what}.", locations=locations, advice=None if reason == "crash" else _SMALLER)
    who = {LOADING: "While it is loaded, it", BACKWARD: "Its backward pass"}.get(activity.doing, "It")
    direction = BACKWARD if activity.doing == BACKWARD else FORWARD
    return fault(reason, f"{who} {what.rstrip('.')}.", activity.input, direction, lines=lines)


def _users_lines(stacks: str) -> tuple[Line, ...]:
    """Those of the thread that crashed come first."""
    threads = sorted(stacks.split("\n\n"), key=lambda text: "Current thread" not in text)
    frames = ((file, int(line)) for text in threads for file, line in _FRAME.findall(text))
    return tuple(line for line in frames if kinds[line[0]] == USER and not _is_library(line[0]))[:4]


def _is_library(file: str) -> bool:
    """The host has not imported torch, so it cannot tell torch's files by that."""
    return "/torch/" in file
