"""What the user should know about their files after a check."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..analysis.locations import relative_to
from ..journal.undo import Outcome
from ..model.wording import first_few

_LISTED = 3


def recovery_notes(outcome: Outcome, base: str) -> list[str]:
    restored = f" Put back: {_some(outcome.restored, base)}." if outcome.restored else ""
    return [f"The last check was killed, so its writes were undone now.{restored}", *file_notes([outcome], True, base)]


def file_notes(outcomes: Sequence[Outcome], guarded: bool, base: str) -> list[str]:
    conflicts = [
        (path, "was changed by someone else, so it was left as it is", kept)
        for o in outcomes
        for path, kept in o.conflicts.items()
    ]
    failures = [
        (path, f"could not be put back ({why})", kept) for o in outcomes for path, (why, kept) in o.failures.items()
    ]
    troubles = sorted(dict.fromkeys(failures + conflicts), key=lambda trouble: trouble[2] is None)
    notes = [
        f"{relative_to(path, base)} {what}." + (f" Its original is {relative_to(kept, base)}." if kept else "")
        for path, what, kept in troubles[:_LISTED]
    ]
    if len(troubles) > _LISTED:
        notes.append(
            f"The same goes for {len(troubles) - _LISTED} more files; originals are in the store's originals/."
        )
    if refused := [path for outcome in outcomes for path in outcome.refused]:
        notes.append(f"Writes were refused because the originals could not be kept: {_some(refused, base)}.")
    if downloads := [path for outcome in outcomes for path in outcome.downloads]:
        notes.append(f"Downloads were left in place: {_some(downloads, base)}.")
    if discarded := [path for outcome in outcomes for path in outcome.discarded]:
        notes.append(f"There was no room in the store for what the runs wrote to {_some(discarded, base)}.")
    if not guarded:
        notes.append(
            "System calls were not guarded here, so only Python's writes were undone, not a shell's or C code's."
        )
    return notes


def _some(paths: Iterable[str], base: str) -> str:
    names = [relative_to(path, base) for path in dict.fromkeys(paths)]
    return first_few(names, _LISTED)
