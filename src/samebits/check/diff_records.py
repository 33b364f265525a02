"""`samebits diff` for two records."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..analysis import explain
from ..analysis.baseline import despite, explain_change, notes_on_names
from ..analysis.compare import Difference, may_be_swapped, steps_compared, tasks_overlap
from ..analysis.figures import drift
from ..model.errors import UsageError
from ..model.findings import Coverage, Entry, Finding, Report, Verdict
from ..model.records import DECISIVE, Kind, Slot, world_size_of
from ..model.wording import listed, ranks_in_words, where_in_words
from ..runs.recording import OpenRecording, open_both
from ..runs.streams import Stream
from .parting import StreamPair, earliest_differences, pair_streams
from .recorded_pairs import pictures_of_recordings

Sides = tuple[OpenRecording, OpenRecording]

_EXAMPLES = 8


def diff_records(first: str, second: str) -> Report:
    with open_both(first, second) as sides:
        return _compare(sides)


def _compare(sides: Sides) -> Report:
    names = f"{sides[0].path} and {sides[1].path}"
    notes = (*sides[0].notes, *sides[1].notes)
    summary = f"{names} could not be compared."
    report = Report(guarantee="baseline", verdict=Verdict.INCONCLUSIVE, summary=summary, notes=notes)
    for side in sides:
        if not any(map(_has_trained, side.streams)):
            advice = "To find out why no step was seen, put the job's command after: samebits check --"
            return replace(report, findings=(Finding("unknown", f"{side.path} holds no whole step.", advice=advice),))
    _require_one_world_size(sides)
    pairs = pair_streams(sides[0].streams, sides[1].streams)
    steps, gaps = _steps_compared(pairs), list(_gaps(sides, pairs))
    report = replace(report, steps=steps, coverage=_coverage(pairs) if pairs else None)
    if found := earliest_differences(pairs):
        if unordered := _unordered(sides, found):
            return replace(report, findings=(unordered,))
        summary = f"{names} differ {where_in_words(found[0].step)}."
        ends = tuple(stream.with_steps(steps, steps) for stream in pairs[0])
        apart = (
            drift((ends[0], ends[1]), [(0, {})] * 2) if steps > found[0].step and all(e.steps for e in ends) else None
        )
        findings, notes = (_finding(found, len(pairs)),), (*notes, *(gap.summary for gap in gaps))
        report = replace(report, pictures=pictures_of_recordings(pairs, found[0], (sides[0].path, sides[1].path)))
        return replace(report, verdict=Verdict.DIFFERENT, summary=summary, findings=findings, notes=notes, drift=apart)
    covered = f"steps 1 to {steps}" if steps > 1 else "step 1"
    if gaps or not steps:
        agreeing = f"{names} agree in {covered}, but could not be compared in full."
        return replace(report, summary=agreeing if steps else summary, findings=tuple(gaps[:1]))
    early = [stream.with_steps(1, 1) for stream in pairs[0]]
    return replace(
        report,
        verdict=Verdict.SAME,
        summary=f"{names} hold the same bits in {covered}.",
        notes=(*notes, *(notes_on_names(early[:1], early[1:]) if all(record.steps for record in early) else ())),
        facts=despite(early[0].platform, early[1].platform),
        caveat=_caveat(sides, steps),
    )


def _has_trained(stream: Stream) -> bool:
    return stream.last_step > 0 and any(slot.kind in DECISIVE for slot in stream.step(stream.last_step).slots)


def _world_size(side: OpenRecording) -> int:
    return world_size_of(stream.record for stream in side.streams)


def _require_one_world_size(sides: Sides) -> None:
    ours, theirs = map(_world_size, sides)
    if ours != theirs:
        raise UsageError(
            f"{sides[0].path} is of world size {ours}, and {sides[1].path} of world size {theirs}. "
            "Records are compared rank by rank, so record both jobs with the same number of ranks."
        )


def _steps_compared(pairs: Sequence[StreamPair]) -> int:
    """How far every rank was compared."""
    furthest: dict[int, int] = defaultdict(int)
    for ours, theirs in pairs:
        steps = min(ours.last_step, theirs.last_step)
        if tasks_overlap([ours.record, theirs.record]):
            steps = steps_compared([ours.with_steps(0, sys.maxsize)], [theirs.with_steps(0, sys.maxsize)])
        furthest[ours.record.rank] = max(furthest[ours.record.rank], steps)
    return min(furthest.values(), default=0)


def _gaps(sides: Sides, pairs: Sequence[StreamPair]) -> Iterator[Finding]:
    """What keeps the verdict from being `same`."""
    for side in sides:
        if side.damage is not None:
            yield Finding("storage", f"{side.path} is damaged.", advice="Use another copy, or record the job again.")
        size, ranks = _world_size(side), {stream.record.rank for stream in side.streams}
        if size > 1 and len(ranks) < size:
            missing = tuple(rank for rank in range(min(size, 1 << 20)) if rank not in ranks)
            summary = f"{side.path} lacks {len(missing)} of {size} ranks: {listed(list(map(str, missing)), _EXAMPLES)}."
            advice = "If each node wrote to a disk of its own, join the files: cat node0.rec node1.rec > all.rec"
            yield Finding("unknown", summary, ranks=missing, advice=advice)
        if failed := next((stream.record for stream in side.streams if stream.record.errors), None):
            summary = f"In {side.path}, the probe of rank {failed.rank} failed with {failed.errors[0]}."
            yield Finding("unknown", summary, advice="The job's output has the whole message.")
    if [stream.checks for stream in sides[0].resumed] != [stream.checks for stream in sides[1].resumed]:
        summary = "The steps after a restart are counted from 1 again, so they were not compared."
        yield Finding("crash", summary, advice="Compare the two jobs' checkpoints: samebits diff A B")
    if not len(pairs) == len(sides[0].streams) == len(sides[1].streams):
        counts = [f"{len(side.streams)} in {side.path}" for side in sides]
        yield Finding("unknown", f"The number of processes that trained is {counts[0]}, but {counts[1]}.")
    if gap := next(filter(None, (_other_length(pair, len(pairs) > 1) for pair in pairs)), None):
        yield gap


def _other_length(pair: StreamPair, has_ranks: bool) -> Finding | None:
    shorter, longer = sorted(pair, key=lambda stream: stream.last_step)
    if shorter.last_step == longer.last_step or shorter.is_stopped:
        return None
    record = shorter.record
    how = "is cut off" if shorter.is_cut_off else f"ends, as its job {record.exit}," if record.exit else "ends"
    summary = (
        f"{f'Rank {record.rank} of ' * has_ranks}{record.path} {how} after step {shorter.last_step}, "
        f"but {longer.record.path} goes on to step {longer.last_step}."
    )
    advice = "To compare only the start of a job, record it with samebits run --steps N."
    return Finding("crash" if record.exit else "unknown", summary, advice=advice)


def _unordered(sides: Sides, found: Sequence[Difference]) -> Finding | None:
    """Steps that cannot be paired, so that a difference between them proves nothing."""
    trainers = [[stream.record.trainer for stream in side.streams if stream.record.trainer] for side in sides]
    if (
        any(trainer.threaded for side in trainers for trainer in side)
        or any(sum(trainer.in_pool for trainer in side) > 1 for side in trainers)
        or all(tasks_overlap(difference.pair) and may_be_swapped(difference.pair) for difference in found)
    ):
        summary = "Threads or a pool's workers train side by side, and either took turns in another order or differ."
        return Finding("unknown", summary, advice="Record one of those jobs by itself, or add --pin one-worker.")
    return None


def _finding(found: Sequence[Difference], trainers: int) -> Finding:
    # Gradients spread a difference within its step, so a rank whose loss differs tells the most.
    found = sorted(found, key=lambda difference: all(slot.kind is not Kind.LOSS for slot in difference.slots))
    first, ranks = found[0], tuple(sorted({difference.rank for difference in found}))
    finding = explain.from_records(found, trainers, explain.measure(first))
    where: dict[Slot, list[int]] = defaultdict(list)
    for difference in found:
        for slot in difference.slots:
            where[slot].append(difference.rank)
    entries = tuple(_entry(slot, sorted(at), trainers) for slot, at in where.items())
    finding = replace(finding, ranks=finding.ranks or (ranks if len(found) < trainers else None), entries=entries)
    input_differs = first.differs_in(Kind.BATCH)
    finding = explain_change(first.pair[0].platform, first.pair[1].platform, finding, input_differs=input_differs)
    resumed = "A job that resumed from a checkpoint counts its steps from 1 again. " * (first.step == 0)
    return replace(finding, advice=f"{resumed}{finding.advice or ''}".strip() or None)


def _entry(slot: Slot, ranks: Sequence[int], trainers: int) -> Entry:
    summary = f"on {ranks_in_words(ranks, _EXAMPLES)}"
    if len(ranks) == trainers:
        summary = "other bits" if trainers == 1 else "on every rank"
    return Entry(slot.key, summary, tuple(ranks))


def _coverage(pairs: Sequence[StreamPair]) -> Coverage:
    streams = [stream for pair in pairs for stream in pair]
    trainers = [stream.record.trainer for stream in streams if stream.record.trainer]
    lead = pairs[0][0]
    return Coverage(
        runs=2,
        ranks=len({(trainer.rank, trainer.worker) for trainer in trainers[::2]}),
        threads=tuple(sorted({channel.threads for stream in streams for channel in stream.channels.values()})),
        tensors=sum(slot.kind in DECISIVE for slot in lead.step(lead.last_step).slots),
        devices=tuple(sorted({device for trainer in trainers for device in trainer.devices})),
        steps_from=tuple(sorted({trainer.steps_from for trainer in trainers})),
        provoked=(),
    )


def _caveat(sides: Sides, steps: int) -> str:
    streams = [stream for side in sides for stream in side.streams]
    if all(stream.has_ended for stream in streams):
        return "That is the whole of both jobs."
    longer = max(sides, key=lambda side: side.streams[0].last_step)
    if (last := longer.streams[0].last_step) > min(side.streams[0].last_step for side in sides):
        return f"{longer.path} goes on to step {last}. Steps after {steps} were not compared."
    if cut := [side.path for side in sides if any(stream.is_cut_off for stream in side.streams)]:
        return f"{listed(cut)} {'are' if cut[1:] else 'is'} cut off after that, so later steps can still differ."
    return "The records end there, so later steps can still differ."
