"""Finds the first rank to fail, which is seldom the first to complain."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Sequence

from ...diagnose.jobs.errors import brief
from ...model.findings import Finding
from ...model.pulses import Raised
from ...model.statuses import cause_of_status
from ...model.wording import ranks_in_words
from ..incidents import Incident, Kind, locations_of
from ..roster import Process, Roster
from .hangs import stacks_of

_STATUS_SECONDS = 0.3  # for a parent to tell how its child ended
_CULPRIT_SECONDS = 3.0  # for the rank that the others complain of to own up
_HEAD_START = 0.5  # a death is noticed later than an exception is
_FOLLOW_UPS = (-signal.SIGTERM, -signal.SIGABRT)  # what launchers and NCCL's watchdog do to the survivors
_ADVICE = {
    "out-of-memory": "If it comes again, lower the batch size or the loader's workers, or give the job more memory.",
    "user-code": "If it comes again, fix the script. The whole traceback is in the job's output.",
    "environment": "Check the job's installation and settings.",
    "storage": "Check the disk that the job reads and writes.",
}


def first_failure(roster: Roster, now: float, status: int | None, offset: int | None) -> Incident | None:
    """`status` is the command's, once it has ended. Until then, only the failure of a rank of several counts."""
    ended = sorted((p for p in roster.has_ended if roster.is_rank(p)), key=lambda process: process.end_time)
    failed = [process for process in ended if _has_failed(process)]
    if status is None:
        if not any(_dooms_the_job(process) for process in failed):
            return None
        if any(p.is_gone and p.status is None and now - (p.ended or 0) < _STATUS_SECONDS for p in ended):
            return None
    elif not status and not any(_is_beyond_doubt(process) and process.begun.is_member for process in failed):
        return None  # else a shell has hidden it, as `| tee` does
    if culprits := _culprits(ended, failed):
        return _of_culprits(culprits, failed, status, offset)
    if not failed:
        return _of_command(roster, status or 0, offset)
    if status is None and now - min(process.ended or 0 for process in failed) < _CULPRIT_SECONDS:
        return None
    return _of_complaints(roster, failed, offset)


def _error_of(process: Process) -> Raised | None:
    raised = process.raised
    return raised if raised and (raised.is_fatal or (process.is_gone and process.status != 0)) else None


def _has_failed(process: Process) -> bool:
    return bool(process.status) or _error_of(process) is not None


def _is_beyond_doubt(process: Process) -> bool:
    """A mere status may be a word to the script that has started it, and SIGTERM that script's own wish."""
    return _error_of(process) is not None or ((process.status or 0) < 0 and process.status != -signal.SIGTERM)


def _dooms_the_job(process: Process) -> bool:
    if process.is_torchruns and (process.status or 0) > 0:
        return process.begun.is_member
    return (
        process.begun.is_member and (process.is_torchruns or process.begun.world_size > 1) and _is_beyond_doubt(process)
    )


def _complains(process: Process) -> bool:
    return _error_of(process) is not None and process.error_kind.role in ("echo", "timeout")


def _first_line(error: Raised) -> str:
    return brief(error.printed.splitlines()[0])


def _culprits(ended: Sequence[Process], failed: Sequence[Process]) -> list[Process]:
    """The first to fail by itself, with those that failed in the very same way."""
    first = failed[0] if failed else None
    own = [p for p in failed if not _complains(p) and (p.status not in _FOLLOW_UPS or _error_of(p) or p is first)]
    if own:
        earliest = min(own, key=lambda p: p.end_time - _HEAD_START * (p.status == -signal.SIGKILL and not p.raised))
        is_together = earliest.raised is not None or (earliest.status or 0) > 0
        alike = (p for p in own if _signature(p) == _signature(earliest))
        return [p for p in alike if is_together or abs(p.end_time - earliest.end_time) < _HEAD_START]
    left = [p for p in ended if p.begun.is_member and not _has_failed(p)]
    return [p for p in left if p.status is None or (first and p.end_time < first.end_time + _HEAD_START)][:1]


def _signature(process: Process) -> str:
    error = _error_of(process)
    return f"{error.kind} {error.lines[:1]}" if error else f"status {process.status}"


def _of_culprits(
    culprits: Sequence[Process], failed: Sequence[Process], status: int | None, offset: int | None
) -> Incident:
    first, ranks = culprits[0], sorted(process.rank for process in culprits)
    own_status = _as_signal(status) if first.status is None and first.begun.world_size == 1 else first.status
    cause: str
    if error := _error_of(first):
        cause, what = first.error_kind.cause, f"raised {_first_line(error)}"
        cause = "out-of-memory" if cause in ("killed", "unknown") and first.after_oom_kill else cause
    elif own_status:
        cause, what = cause_of_status(own_status, first.after_oom_kill)
    elif first.status == 0:
        cause, what = "user-code", "exited with status 0 while the others still needed it"
    else:
        cause, what = "out-of-memory" if first.after_oom_kill else "unknown", "ended without a word"
    what = what.replace("was ", "were ", 1) if len(ranks) > 1 and not error else what
    finding = Finding(
        cause,
        f"{ranks_in_words(ranks).capitalize()} {what.rstrip('.')}.",
        _step_of(first, offset),
        tuple(ranks),
        locations=locations_of(error.lines, "raised here") if error else (),
        advice=(error and cause == first.error_kind.cause and first.error_kind.advice) or _ADVICE.get(cause),
        facts=_echoes(process for process in failed if process not in culprits),
    )
    return Incident(Kind.FAILURE, finding, True, _signature(first))


def _of_complaints(roster: Roster, failed: Sequence[Process], offset: int | None) -> Incident:
    """Nobody has failed by itself, so the rank at fault is one that has no error."""
    first = next(filter(_error_of, failed), None)
    silent = [p for p in roster.ranks.values() if not _complains(p) and not (p.still and p.still.doing == "waiting")]
    is_hang = first is not None and first.error_kind.role == "timeout"
    ranks = tuple(sorted(p.rank for p in silent)) if is_hang and 0 < 2 * len(silent) <= len(roster.ranks) else None
    if ranks:
        summary = f"The others timed out waiting for {ranks_in_words(ranks)}."
    else:
        summary = "The ranks lost touch with each other, and none was seen to fail first."
    lines = silent[0].still.lines if ranks and silent[0].still else ()
    finding = Finding(
        "hang" if is_hang else "unknown",
        summary,
        _step_of(failed[0], offset),
        ranks,
        locations=locations_of(lines, "it is here"),
        facts=_echoes(failed),
        stacks=stacks_of(roster.ranks.values()) if is_hang else (),
    )
    return Incident(Kind.HANG if is_hang else Kind.FAILURE, finding, True, "complaints")


def _of_command(roster: Roster, status: int, offset: int | None) -> Incident:
    """No rank has failed: it was a launcher, or a script before it began to train."""
    errors = ((error, process.error_kind) for process in roster.has_ended if (error := _error_of(process)))
    error, kind = min(errors, key=lambda pair: pair[0].time, default=(None, None))
    cause: str
    if error and kind:
        cause, what = kind.cause, f"raised {_first_line(error)}"
    else:
        cause, what = cause_of_status(_as_signal(status), any(p.after_oom_kill for p in roster.has_ended))
    step = max((_step_of(process, offset) or 0 for process in roster.ranks.values()), default=0) or None
    lines = locations_of(error.lines, "raised here") if error else ()
    finding = Finding(cause, f"The command {what.rstrip('.')}.", step, locations=lines, advice=_ADVICE.get(cause))
    return Incident(Kind.FAILURE, finding, True, f"command {error.kind if error else status}")


def _as_signal(status: int | None) -> int:
    """As a shell reports its child's."""
    return 128 - status if status and 128 < status < 128 + signal.SIGSYS else status or 0


def _step_of(process: Process, offset: int | None) -> int | None:
    """The one that it was making."""
    return None if offset is None or not process.begun.is_member else offset + process.step + 1


def _echoes(processes: Iterable[Process]) -> tuple[tuple[str, str], ...]:
    complaining = sorted(filter(_complains, processes), key=lambda process: process.rank)
    if not complaining or (error := _error_of(complaining[0])) is None:
        return ()
    ranks = ranks_in_words([process.rank for process in complaining])
    return (("echoes", f"{ranks} only complained: {_first_line(error).partition('. ')[0]}"),)
