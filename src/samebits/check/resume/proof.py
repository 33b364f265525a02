"""After a resume that differs: put the uninterrupted run's state back, piece by piece, until the bits agree."""

from __future__ import annotations

import dataclasses
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...analysis.gaps import gap_in
from ...analysis.resume.doubts import moved_gauges
from ...analysis.resume.joining import Comparison, rendezvous_of
from ...analysis.resume.losses import Loss, findings_for
from ...analysis.resume.uncured import uncured
from ...model.errors import StoppedError
from ...model.findings import Finding, Fix
from ...model.records import Kind
from ...model.resume import KEPT_STATE, Mending, Mismatch, Part
from ...model.runs import Ending, Run
from ...model.wording import as_clause
from ...runs.checkpointing import read_mismatches
from ..halving import fewest
from .trials import Trial, Trials

# What a checkpoint is expected to hold, likeliest first. The rest is tried only if these do not cure.
_USUAL = (
    *(Part.WEIGHTS, Part.BUFFERS, Part.OPTIMIZER, Part.SCHEDULER, Part.SCALER, Part.GENERATOR, Part.BUCKETS),
    *(Part.SETTINGS, Part.SAMPLER, Part.MODULE_ATTRIBUTE),
)
_DATA = (Part.BATCHES.value, Part.POSITION.value)
_FIXED_ONES = 4


class Proof:
    def __init__(self, trials: Trials, trial: Trial) -> None:
        self._trials, self._trial, self._resumption = trials, trial, trial.resumption
        self._checkpoint, self._plain = trial.checkpoint, trial.comparison
        self._mismatches: dict[str, Mismatch] = {}
        self._ranks: dict[str, set[int]] = defaultdict(set)
        self._idle: set[str] = set()  # remedies for state that differs between any two runs
        self._outcomes: dict[frozenset[str], Comparison | None] = {frozenset(): self._plain}  # None if the run failed
        self._mending = Mending(0, ())
        self._stopped = trial.stopped
        first_batch = self._resumption.first_batch
        self._behind = max(0, self._checkpoint.step + 1 - first_batch) if first_batch else 0
        self.notes: list[str] = []

    def findings(self) -> list[Finding]:
        try:
            return self._experiment()
        except StoppedError as error:
            self.notes.append(f"The search for the lost state stopped, because {error}.")
            return self._unproved()
        finally:
            for kept in self._trials.launcher.folder.glob(f"*/records/{KEPT_STATE}"):
                shutil.rmtree(kept, ignore_errors=True)

    def _experiment(self) -> list[Finding]:
        places = {rank: rendezvous_of(*ways) for rank, ways in self._trial.approaches().items()}
        ours, theirs = (tuple((rank, pair[side]) for rank, pair in places.items()) for side in (0, 1))
        keeper = self._trials.run_through(Mending(self._checkpoint.passes, ours))
        _require_whole(keeper)
        self._mending = Mending(self._resumption.passes_before, theirs, keeper.plan.records)
        comparing = Mending(self._checkpoint.passes, ours, keeper.plan.records)
        with self._trials.stopped_after(self._trial.wanted, comparing) as self._stopped:
            _require_whole(self._stopped)
            self._idle = {m.remedy for record in self._stopped.trainers for m in read_mismatches(record)}
            cure = next(filter(self._cures, self._candidates()), None)
            if cure is None:
                return self._unproved()
            cure = fewest(cure, self._cures)
            return self._proved(cure)

    def _candidates(self) -> Iterator[list[str]]:
        """Ever larger sets of remedies. The first run also shows which there are."""
        parts = (*_USUAL, *[Part.GRADIENTS] * self._checkpoint.in_accumulation)
        leave = (*self._idle, *self._unused_generators())
        outcome = self._run([part.value for part in parts], leave)
        by_part = sorted(
            self._mismatches.values(), key=lambda m: parts.index(m.part) if m.part in parts else len(parts)
        )
        usual = [m.remedy for m in by_part if m.part in parts and m.remedy not in leave]
        self._outcomes[frozenset(usual)] = outcome
        yield usual
        # A tensor or a container is likelier to matter than a number, which is often a sum for the log.
        rest = [m for m in by_part if m.remedy not in (*usual, *self._idle, *_DATA)]
        rest.sort(key=lambda m: (m.part is Part.GRADIENTS, ", not " in m.detail))
        own = [m.remedy for m in rest if not m.is_fixed]
        # What training has not changed may do harm, as the loaded checkpoint's own dict does.
        changed = [m.remedy for m in rest if not m.is_unchanged]
        data = [Part.BATCHES.value] * (Part.BATCHES.value in self._mismatches)
        if self._behind:
            self._note(Mismatch(Part.POSITION.value, Part.POSITION, "the data"), self._trials.through.lead.rank)
            data.append(Part.POSITION.value)
        yield [*usual, *own]
        yield [*usual, *changed]
        for remedy in data:
            yield [remedy, *usual]
            yield [remedy, *usual, *own]
            yield [remedy, *usual, *changed]
        # One of these may do harm where another cures, as the number of the first epoch does.
        for fixed in [m.remedy for m in rest if m.is_fixed][:_FIXED_ONES]:
            yield [fixed, *usual, *changed]

    def _unused_generators(self) -> list[str]:
        """Global ones from which no rank draws after the checkpoint."""
        states: dict[tuple[str, int], set[int]] = defaultdict(set)
        for record in self._trials.through.trainers:
            for step in (step for step in record.steps if step.number >= self._checkpoint.step):
                for slot, value in step.by_slot().items():
                    if slot.kind is Kind.GENERATOR:
                        states[slot.name, record.rank].add(value)
        used = {name for (name, _), seen in states.items() if len(seen) > 1}
        return [f"{name}:{Part.GENERATOR.value}:" for name, _ in states if name not in used]

    def _cures(self, remedies: Sequence[str]) -> bool:
        outcome = self._outcome(remedies)
        if outcome is None or outcome.found:
            return False
        if not outcome.overrun:
            return True
        # A loop whose data is put right may still count its steps in the old way.
        return (
            any(remedy in _DATA for remedy in remedies)
            and bool(self._plain.found)
            and outcome.last_step >= self._plain.step
        )

    def _outcome(self, remedies: Sequence[str]) -> Comparison | None:
        if frozenset(remedies) not in self._outcomes:
            self._outcomes[frozenset(remedies)] = self._run(remedies, ())
        return self._outcomes[frozenset(remedies)]

    def _run(self, put: Sequence[str], leave: Sequence[str]) -> Comparison | None:
        skipped = self._resumption.steps_before + self._behind * (Part.POSITION.value in put)
        mending = dataclasses.replace(self._mending, put=tuple(put), leave=tuple(leave), taken_back=skipped)
        steps = self._trials.steps - self._checkpoint.step + skipped
        run = self._trials.resume(self._stopped, "mended run", steps, mending)
        seen = [(mismatch, record.rank) for record in run.records for mismatch in read_mismatches(record)]
        for mismatch, rank in () if self._mismatches else seen:  # later runs show what their remedies have done
            self._note(mismatch, rank)
        if not seen or run.ending is not Ending.EXITED:  # then a failure is not the doing of a remedy
            _require_whole(run)
        comparison = self._trials.compare(run, self._checkpoint.step, skipped)
        return None if gap_in(run) and not comparison.found else comparison

    def _note(self, mismatch: Mismatch, rank: int) -> None:
        self._mismatches.setdefault(mismatch.remedy, mismatch)
        self._ranks[mismatch.remedy].add(rank)

    def _loss(self, remedy: str, without: Comparison | None) -> Loss:
        return Loss(self._mismatches[remedy], tuple(self._ranks[remedy]), without or self._plain)

    def _proved(self, cure: Sequence[str]) -> list[Finding]:
        for remedy in list(cure):
            if self._cures(others := [other for other in cure if other != remedy]):
                cure = others
        whole = self._outcome(cure)
        without = {remedy: self._outcome([other for other in cure if other != remedy]) for remedy in cure}
        if whole is None or not self._cures(cure) or None in without.values():  # a crash shows no need
            return self._unproved()
        losses = [self._loss(remedy, outcome) for remedy, outcome in without.items()]
        count = len(findings_for(losses, self._resumption, Fix("")))
        what = "this" if count == 1 else "both" if count == 2 else f"all {count}"
        steps = f"from step {self._checkpoint.step + 1} to {whole.last_step}"
        summary = f"Proved: with {what} put back, the resumed run agrees {steps}"
        summary += "." if count == 1 else ". With this one left out, it differs."
        return findings_for(losses, self._resumption, Fix(summary, proved=True, runs=1))

    def _unproved(self) -> list[Finding]:
        harmless = (*self._idle, *self._unused_generators(), *_DATA)
        losses = [self._loss(remedy, None) for remedy in self._mismatches if remedy not in harmless]
        moved = [entry for ways in self._trial.approaches().values() for entry in moved_gauges(*ways)]
        return uncured(losses if self._mismatches else None, self._plain, self._resumption, moved)


def _require_whole(run: Run) -> None:
    if gap := gap_in(run):
        raise StoppedError(as_clause(gap.summary))
