"""Finds a loss that is not finite, or that leaps far beyond all recent ones."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean, median

from ...model.findings import Finding
from ...model.pulses import Stepped
from ...model.wording import ranks_in_words
from ..incidents import Incident, Kind

_WINDOW, _LEAST_STEPS = 500, 10
_NEAR = 50  # steps that show what the loss has come down to
_BEYOND_RECENT = 4  # times the most that a recent loss was above the usual
_JITTERS, _DOUBT = 4, 80  # times the usual factor from one step to the next; and so many more, over the steps seen
_CONVERGED = 20  # times less than the first losses. Then one hard batch is many times the usual
_ADVICE = "With --replay, the step is done again, which tells the data or the code from the hardware."


class Losses:
    def __init__(self, first: float | None = None) -> None:
        """`first` is the level at which the job began, if that was in an earlier attempt."""
        self.first = first
        self._excesses: deque[float] = deque(maxlen=_WINDOW)
        self._near: deque[float] = deque(maxlen=_NEAR)
        self._finite_steps = _WINDOW

    def take(self, row: Sequence[Stepped], step: int) -> Incident | None:
        try:
            losses = {pulse.rank: float(pulse.loss) for pulse in row if pulse.loss is not None}
        except ValueError:  # a damaged pulse must not end the watch
            return None
        if not losses:
            return None
        if broken := [rank for rank, loss in losses.items() if not math.isfinite(loss)]:
            is_news, self._finite_steps = self._finite_steps >= _WINDOW, 0
            whose = f" of {ranks_in_words(broken)}" * (len(broken) < len(losses))
            return _incident(f"The loss{whose} is {losses[broken[0]]}.", step, broken, losses) if is_news else None
        self._finite_steps += 1
        mean, incident = sum(loss / len(losses) for loss in losses.values()), None
        usual = median(self._near) if self._near else mean
        if len(self._near) >= _LEAST_STEPS:
            self.first = usual if self.first is None else self.first
            if mean > max(self._near) and mean > (bar := self._bar(usual, self.first)):
                high = [rank for rank, loss in losses.items() if loss > bar]
                incident = _incident(f"The loss leapt from about {usual:.4g} to {mean:.4g}.", step, high, losses)
        self._excesses.append(max(mean - usual, 0))
        self._near.append(mean)
        return incident

    def _bar(self, usual: float, first: float) -> float:
        is_early = len(self._near) < _NEAR  # then there is little to say how far it strays upwards
        scatter = max(*self._excesses, (usual - min(self._near)) * is_early)
        progress = (first - usual) / (2 if first > _CONVERGED * usual else 4)
        bar = usual + max(_BEYOND_RECENT * scatter, progress, abs(usual) / 2)
        if min(self._near) <= 0:
            return bar
        jitter = fmean(abs(math.log(after) - math.log(before)) for before, after in itertools.pairwise(self._near))
        return max(bar, usual * math.exp(min(jitter * (_JITTERS + _DOUBT / len(self._excesses)), 100)))


def _incident(summary: str, step: int, ranks: list[int], losses: dict[int, float]) -> Incident:
    blamed = tuple(ranks) if 0 < len(ranks) < len(losses) or len(losses) == 1 else None
    return Incident(Kind.LOSS, Finding("unknown", summary, step, blamed, advice=_ADVICE), signature=f"loss {step}")
