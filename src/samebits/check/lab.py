"""The runs that have been made with each set of pins, and the making of more."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..analysis import luck
from ..analysis.compare import differences, pair_trainers
from ..analysis.figures import Price, price, step_time
from ..analysis.gaps import gap_in
from ..analysis.suspects import Suspect, suspects_in
from ..model.errors import PinRefusedError, StoppedError
from ..model.findings import Experiment
from ..model.pins import PINS, SAFE_PINS, fixes_hash_seed, in_order
from ..model.runs import Ending, Run
from ..runs.launch import Launcher
from .evidence import gather, is_on_gpu
from .locate import WHOLE_RUN_UP_TO, Traces, has_parted_from, trace_like, trace_pair
from .search import Outcome

_CONTROL_RUNS = 3


@dataclass
class Trial:
    """All that is known about one set of pins."""

    runs: list[Run] = field(default_factory=list)  # untraced; all but the last agree
    differed: bool = False
    failure: str | None = None
    traces: Traces | None = None
    suspects: list[Suspect] | None = None

    @property
    def is_refuted(self) -> bool:
        return self.differed or bool(self.traces and self.traces.found)

    @property
    def all_runs(self) -> list[Run]:
        return [*self.runs, *(self.traces.runs if self.traces else ())]


class Lab:
    def __init__(self, launcher: Launcher, runs: Sequence[Run], step: int, fewest_runs: int) -> None:
        """`runs` are those of the verdict, whose first and last differ at `step`."""
        self._launcher, self._step, self._fewest_runs = launcher, step, fewest_runs
        self._first, self._steps = runs[0], runs[0].plan.steps
        self._controls: list[Run] = []  # further runs without pins
        self._trials: dict[tuple[str, ...], Trial] = defaultdict(Trial, {(): Trial(list(runs), differed=True)})

    def trial(self, pins: Iterable[str]) -> Trial:
        return self._trials[in_order(pins)]

    def trials(self) -> dict[tuple[str, ...], Trial]:
        return {pins: trial for pins, trial in self._trials.items() if trial.all_runs or trial.failure}

    def experiments(self) -> tuple[Experiment, ...]:
        return tuple(
            Experiment(pins, len(trial.all_runs) + bool(trial.failure), _outcome(trial).value)
            for pins, trial in self.trials().items()
            if _outcome(trial) is not Outcome.AGREED or len(trial.all_runs) > 1
        )

    def attempt(self, pins: Sequence[str], runs: int) -> Outcome:
        trial = self.trial(pins)
        while len(trial.runs) < runs and _outcome(trial) is Outcome.AGREED:
            self._launcher.require_budget(1 if trial.runs else 2)
            self._run_once_more(trial, pins)
        return _outcome(trial)

    def _run_once_more(self, trial: Trial, pins: Sequence[str]) -> None:
        launcher, reference = self._launcher, next(iter(trial.runs), None)
        variation = launcher.variation(len(trial.runs), pins)
        enough = has_parted_from(reference) if reference else lambda _: False
        try:
            run = launcher.launch(launcher.next_name("trial"), self._steps, variation, None, enough, pins)
        except PinRefusedError as error:
            trial.failure = str(error)
            return
        trial.differed = bool(reference and differences(reference.trainers, run.trainers))
        if not trial.differed:
            if run.ending in (Ending.INTERRUPTED, Ending.OUT_OF_TIME):
                launcher.require_budget()
            trial.failure = gap.summary if (gap := gap_in(run)) else self._why_no_test(run)
            trial.differed = bool(reference and not trial.failure and _lengths(reference) != _lengths(run))
        if not trial.failure:
            trial.runs.append(run)

    def _why_no_test(self, run: Run) -> str | None:
        """Runs that stop before the fault, or drown it in NaN, agree for no good reason."""
        if len(run.trainers) != len(self._first.trainers):
            return f"{len(run.trainers)} processes trained, not {len(self._first.trainers)}."
        for ours, theirs in pair_trainers(self._first.trainers, run.trainers):
            if theirs.last_step < min(self._step, *(min(_lengths(plain)) for plain in self.trial(()).runs)):
                return f"The run ended after step {theirs.last_step}, before the difference."
            if math.isfinite(ours.steps[-1].loss) and not any(math.isfinite(step.loss) for step in theirs.steps):
                return "The loss was not finite."
        return None

    def comes_again(self) -> bool:
        """Whether runs differ even without the first, which may have filled a cache. If not, any pin would pass."""
        plain = self.trial(())
        for number in range(_CONTROL_RUNS + 1):
            later = [*plain.all_runs[1:], *self._controls]
            if any(not _agree(later[0], run) for run in later[1:]):
                return True
            if number < _CONTROL_RUNS:
                self._launcher.require_budget()
                name, variation = self._launcher.next_name("control run"), self._launcher.variation(number)
                run = self._launcher.launch(name, self._steps, variation)
                self._controls += [] if gap_in(run) else [run]
        return False

    def is_needed(self, pin: str, others: Sequence[str]) -> bool:
        trial = self.trial(others)
        if not trial.all_runs and not trial.failure and self._steps <= WHOLE_RUN_UP_TO and self._has_step_fault():
            # If they differ, these two runs also show where.
            trial.traces = trace_pair(self._launcher, self._steps, others, vary_memory=pin == "zero-memory")
            if len(trial.traces.runs) == 2:
                return trial.is_refuted
            trial.traces = None
        elif trial.traces and not trial.runs:
            return trial.is_refuted
        return self.attempt(others, 2) is not Outcome.AGREED

    def _has_step_fault(self) -> bool:
        runs = self.trial(()).runs
        return bool(differences(runs[0].trainers, runs[-1].trainers))

    def traces(self, pins: Sequence[str]) -> Traces:
        """Where runs with these pins part."""
        trial = self.trial(pins)
        if trial.differed and (trial.traces is None or not (trial.traces.found or trial.suspects is not None)):
            first, second = trial.runs[0], trial.runs[-1]
            trial.traces = trace_like(self._launcher, first, second, differences(first.trainers, second.trainers))
            trial.suspects = suspects_in(gather(trial.traces, trial.runs))
        return trial.traces or Traces(trouble="the runs did not differ")

    def suspects(self, pins: Sequence[str]) -> list[Suspect]:
        trial, traces = self.trial(pins), self.traces(pins)
        if trial.suspects is None:
            trial.suspects = suspects_in(gather(traces, trial.runs))
        return [suspect for suspect in trial.suspects if suspect.pin not in self._launcher.pins]

    def could_help(self) -> list[str]:
        on_gpu = is_on_gpu(self._first)
        pins = [*SAFE_PINS, "strict-algorithms", "one-thread", "addresses"]
        return [pin for pin in pins if (on_gpu or not PINS[pin].on_gpu) and pin not in self._launcher.pins]

    def runs_needed(self, pins: Sequence[str]) -> int:
        needed = [self._fewest_runs]
        for pin in pins:
            sizes = self.results_without(pin, pins)
            is_suspected = any(s.pin == pin and s.is_linked for t in self._trials.values() for s in t.suspects or ())
            needed.append(luck.runs_needed(max(sizes, default=1) - 1, sum(sizes[1:]), is_suspected))
        return max(needed)

    def results_without(self, pin: str, pins: Sequence[str]) -> list[int]:
        """How many runs gave each result, largest first, when of these pins only `pin` was missing."""
        groups: list[list[Run]] = []
        others = [other for other in pins if other != pin]
        for run in (*self.trial(others).all_runs, *(() if others else self._controls)):
            group = next((group for group in groups if _agree(group[0], run)), None)
            if group is None:
                groups.append([run])
            elif not run.cut_short and not any(_was_bound_to_agree(pin, run, other) for other in group):
                group.append(run)
        return sorted(map(len, groups), reverse=True)

    def price(self, pins: Sequence[str]) -> Price | None:
        plain = self.trial(()).runs
        if "zero-memory" in pins:  # the plain runs paid for filling memory too, so they would hide the cost
            plain = []
            with contextlib.suppress(StoppedError):
                self._launcher.require_budget()
                unfilled = dataclasses.replace(self._launcher.variation(0), memory_byte=None)
                plain = [self._launcher.launch("timed run", self._steps, unfilled)]
        return price(_step_times(self.trial(pins).runs), _step_times(plain))


def _outcome(trial: Trial) -> Outcome:
    return Outcome.DIFFERED if trial.is_refuted else Outcome.FAILED if trial.failure else Outcome.AGREED


def _lengths(run: Run) -> list[int]:
    return sorted(record.last_step for record in run.trainers)


def _agree(first: Run, second: Run) -> bool:
    ended = first.plan.steps == second.plan.steps and not (first.cut_short or second.cut_short)
    return not differences(first.trainers, second.trainers) and not (ended and _lengths(first) != _lengths(second))


def _was_bound_to_agree(pin: str, first: Run, second: Run) -> bool:
    """Two runs that we gave the same hash seed say nothing on how often hash seeds give the same result."""
    ours, theirs = first.plan.variation, second.plan.variation
    if fixes_hash_seed([pin]):
        return ours.hash_seed is not None and ours.hash_seed == theirs.hash_seed
    return pin == "zero-memory" and ours.memory_byte is not None and ours.memory_byte == theirs.memory_byte


def _step_times(runs: Sequence[Run]) -> list[float]:
    times = (step_time(run.lead) for run in runs if run.trainers)
    return [time for time in times if time]
