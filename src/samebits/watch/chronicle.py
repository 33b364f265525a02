"""Notes in the ledger what the job's time went into, for the report's timeline."""

from __future__ import annotations

from collections.abc import Mapping

from ..model.pictures import REPLAYING, SAVING, STARTING, TRAINING, Span
from .course import Course
from .history import History
from .ledger import Ledger

_MOST_SAVES, _MOST_OTHERS = 200, 300


class Chronicle:
    def __init__(self, ledger: Ledger, history: History) -> None:
        self._ledger, self._history = ledger, history
        self._open: dict[object, Span] = {}  # those that may still grow
        self._launched = 0.0

    def on_launch(self, now: float) -> None:
        self._open, self._launched = {}, now
        self._note(STARTING, Span(STARTING, now, now))

    def on_tick(self, course: Course, now: float) -> None:
        replay = course.replay
        if replay is None or not course.last:
            if list(self._open) == [STARTING]:
                self._note(STARTING, Span(STARTING, self._launched, now))
            return
        if STARTING in self._open:
            self._note(STARTING, Span(STARTING, self._launched, max(course.first_time, self._launched)))
            del self._open[STARTING]
        began, first, reached = course.first_time, replay.offset + 1, course.reached
        redone = min(replay.differed_at or replay.offset + replay.matched_steps, reached)
        if redone >= first and (entry := self._history.get(redone)):
            span = Span(REPLAYING, began, max(entry.time, began), (first, redone))
            self._note((REPLAYING, course.first_time), span)
            began, first = span.end, redone + 1
        if reached >= first:
            span = Span(TRAINING, began, max(course.last[0].time, began), (first, reached))
            self._note((TRAINING, course.first_time), span)

    def on_saves(self, times: Mapping[int, tuple[float, float]], offset: int) -> None:
        """By the step after which they were made. All ranks' parts of one save are one span."""
        for step, (start, end) in times.items():
            if known := self._open.get((SAVING, step)):
                start, end = min(start, known.start), max(end, known.end)
            self._note((SAVING, step), Span(SAVING, start, end, (offset + step, offset + step)))

    def _note(self, key: object, span: Span) -> None:
        known, spans = self._open.get(key), self._ledger.spans
        if known == span:
            return
        self._open[key] = span
        if known is None:
            spans.append(span)
            self._thin()
        else:
            self._ledger.spans = [span if other is known else other for other in spans]

    def _thin(self) -> None:
        """Of too many saves, those nearest to the one before go; of too many attempts, the oldest."""
        spans = self._ledger.spans
        saves, others = ([span for span in spans if (span.kind == SAVING) is wanted] for wanted in (True, False))
        if len(saves) > _MOST_SAVES:
            gone = saves[min(range(1, len(saves) - 1), key=lambda n: saves[n + 1].start - saves[n - 1].start)]
        elif len(others) > _MOST_OTHERS:
            gone = others[0]
        else:
            return
        spans.remove(gone)
        self._open = {key: span for key, span in self._open.items() if span is not gone}
        self._ledger.spans_left_out += 1
