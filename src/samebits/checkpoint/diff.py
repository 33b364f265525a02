"""`samebits diff` for two checkpoints."""

from __future__ import annotations

import collections
import fnmatch
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..model.findings import Entry, Finding, Report, Verdict
from ..model.wording import count, first_few
from ..report.facts import SHOWN_ENTRIES
from .comparing.bookkeeping import bookkeeping_key, is_annotation, is_bookkeeping, without_folders_in_keys
from .comparing.names import enclosing_keys, tied_names
from .comparing.values import Undecided, are_equal_values, compare
from .needs import require_torch
from .reading.files import Checkpoint, read_checkpoint
from .reading.regions import Region
from .reading.tensors import StoredTensor
from .reading.values import NO_KEYS, Leaves, joined

_NAMED_IN_A_NOTE = 6
_ABSENT = object()


@dataclass
class _Tally:
    """Each name of either checkpoint ends up in one of these."""

    same: list[Any] = field(default_factory=list)
    tensors: list[Entry] = field(default_factory=list)
    lacking: list[Entry] = field(default_factory=list)
    values: list[Entry] = field(default_factory=list)
    undecided: list[Entry] = field(default_factory=list)
    bookkeeping: list[str] = field(default_factory=list)
    annotations: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    @property
    def same_tensors(self) -> list[StoredTensor]:
        return [value for value in self.same if isinstance(value, StoredTensor)]


def diff_checkpoints(first: str, second: str, ignore: Sequence[str] = ()) -> Report:
    """`ignore` has shell patterns for the names to leave out, with all that is under them."""
    sides = read_checkpoint(first), read_checkpoint(second)
    require_torch("comparing checkpoints")
    ours, theirs = (without_folders_in_keys(side.leaves) for side in sides)
    keys = enclosing_keys(ours, theirs)
    ours, theirs = (
        {joined(key, n): v for n, v in side.items()} for key, side in zip(keys, (ours, theirs), strict=True)
    )
    tally = _tally(ours, theirs, sides, ignore)
    verdict, summary, findings = _verdict(tally)
    formats = dict.fromkeys(", ".join(side.formats) for side in sides)
    notes = list(_notes(tally, sides, keys, verdict))
    if idle := [pattern for pattern in ignore if not any(_covers(pattern, name) for name in tally.ignored)]:
        notes.append(f"--ignore {_some(idle)} matches nothing. Give names as this report shows them.")
    return Report(
        guarantee="baseline",
        verdict=verdict,
        summary=f"{first} and {second} {summary}.",
        findings=findings,
        notes=tuple(notes),
        facts=(("compared", _compared(tally)), ("formats", " against ".join(formats))),
    )


def _tally(ours: Leaves, theirs: Leaves, sides: tuple[Checkpoint, Checkpoint], ignore: Sequence[str]) -> _Tally:
    tally = _Tally()
    has_headers = any("safetensors" in format for side in sides for format in side.formats)
    tied = tied_names(ours, theirs) | tied_names(theirs, ours)
    for name in ours | theirs:
        left, right, shown = ours.get(name, _ABSENT), theirs.get(name, _ABSENT), name or "(the whole file)"
        has_tensor = isinstance(left, StoredTensor) or isinstance(right, StoredTensor)
        if any(_covers(pattern, name) for pattern in ignore):
            tally.ignored.append(name)
        elif has_headers and not has_tensor and is_annotation(name):
            tally.annotations += [] if are_equal_values(left, right) else [name]
        elif not has_tensor and is_bookkeeping(name):
            tally.bookkeeping += [] if are_equal_values(left, right) else [name]
        elif left is _ABSENT or right is _ABSENT:
            value, holder, other = (right, *sides[::-1]) if left is _ABSENT else (left, *sides)
            if isinstance(value, Region):
                tally.undecided.append(Entry(shown, f"a file of an unknown format, only in {holder.path}"))
            elif value is not NO_KEYS or holder.formats == other.formats:  # DCP does not save an empty dict
                twin = tied.get(name)
                tally.lacking.append(Entry(shown, f"only in {holder.path}" + f", tied to {twin}" * bool(twin)))
        elif (outcome := compare(shown, left, right)) is None:
            tally.same.append(left)
        elif isinstance(outcome, Undecided):
            tally.undecided.append(Entry(shown, outcome.reason))
        else:
            (tally.tensors if has_tensor else tally.values).append(outcome)
    return tally


def _covers(pattern: str, name: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def _verdict(tally: _Tally) -> tuple[Verdict, str, tuple[Finding, ...]]:
    if findings := tuple(_differences(tally)):
        return Verdict.DIFFERENT, "hold different states", findings
    if tally.undecided:
        summary = f"Nothing else differs, but {count(len(tally.undecided), 'item')} could not be compared."
        advice = "Leave out what is no part of the state with --ignore NAME, or give the files one pair at a time."
        finding = Finding("unknown", summary, entries=tuple(tally.undecided), advice=advice)
        return Verdict.INCONCLUSIVE, "could not be compared in full", (finding,)
    if all(value in (NO_KEYS, (), None) for value in tally.same):
        return Verdict.INCONCLUSIVE, "hold nothing to compare", (Finding("unknown", "No tensor or value was found."),)
    return Verdict.SAME, "hold the same state, bit for bit", ()


def _differences(tally: _Tally) -> Iterator[Finding]:
    compared = len(tally.same_tensors) + len(tally.tensors)
    kinds = [
        (tally.tensors, f"{len(tally.tensors)} of {count(compared, 'tensor')} {_differ(tally.tensors)}."),
        (tally.lacking, f"{count(len(tally.lacking), 'key is', 'keys are')} in only one of them."),
        (tally.values, f"{count(len(tally.values), 'other value')} {_differ(tally.values)}."),
    ]
    lead, advice = "", "To find the step and the line at which two runs part: samebits check -- COMMAND"
    if not tally.tensors:
        lead = f"Every tensor that both hold is the same ({compared:,}), but " if compared else ""
        advice = "If these are no part of the state, leave them out with --ignore NAME."
    for entries, summary in kinds:
        if entries:
            facts = _overview(entries, entries is tally.tensors) if len(entries) > SHOWN_ENTRIES else ()
            yield Finding("unknown", lead + summary, entries=tuple(entries), advice=advice or None, facts=facts)
            lead = advice = ""


def _differ(entries: Sequence[Entry]) -> str:
    return "differs" if len(entries) == 1 else "differ"


def _overview(entries: Sequence[Entry], are_tensors: bool) -> tuple[tuple[str, str], ...]:
    groups = collections.Counter(entry.name.partition(".")[0] for entry in entries)
    facts = [("where", _some([f"{number} under {key}" for key, number in groups.most_common()]))]
    if floats := [entry for entry in entries if are_tensors and "ULP" in entry.summary]:
        furthest = max(floats, key=lambda entry: entry.ulps or 0)
        facts.append(("furthest", f"{furthest.name}: {furthest.summary}"))
    return tuple(facts)


def _compared(tally: _Tally) -> str:
    tensors = tally.same_tensors
    elements = sum(tensor.elements for tensor in tensors)
    others = count(len(tally.same) - len(tensors), "other value")
    return f"{count(len(tensors), 'tensor')} of {elements:,} element{'s' * (elements != 1)}, and {others}"


def _notes(tally: _Tally, sides: Sequence[Checkpoint], keys: Sequence[str], verdict: Verdict) -> Iterator[str]:
    for side, other, key in zip(sides, sides[::-1], keys, strict=True):
        if key:
            yield f"{side.path} was compared with what {other.path} holds under the key {key}."
        if side.skipped:
            yield f"Not read in {side.path}, as hidden folders or data of an earlier save: {_some(side.skipped)}."
    if shards := sum(tensor.shard is not None for tensor in tally.same_tensors):
        yield f"torch.save kept one rank's shard of {count(shards, 'DTensor')}. Compare the other ranks' files too."
    if tally.undecided and verdict is Verdict.DIFFERENT:
        yield f"Not compared: {_some([f'{entry.name} ({entry.summary})' for entry in tally.undecided])}."
    if tally.bookkeeping:
        shown = _some(list(dict.fromkeys(map(bookkeeping_key, tally.bookkeeping))))
        yield f"Paths, times and versions in a framework's bookkeeping differ, and do not count: {shown}."
    if tally.annotations:
        shown = _some(list(dict.fromkeys(map(bookkeeping_key, tally.annotations))))
        yield f"The text in the safetensors header differs, and does not count: {shown}."
    if tally.ignored:
        yield f"Left out by --ignore: {_some(tally.ignored)}."


def _some(texts: Sequence[str]) -> str:
    return first_few(texts, _NAMED_IN_A_NOTE)
