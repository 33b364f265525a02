"""Keeps track of what an attempt stores."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..model.findings import Finding
from ..model.pulses import Asking, Moved, Pulse, Restored, Saved, Saving
from ..model.wording import ranks_in_words
from .incidents import Incident, Kind
from .ledger import Ledger, Save
from .roster import Process

_REMEMBERED_SAVES = 1000
_NEXT_FILE_SECONDS = 1.0  # in which a script may go on to another file of the same checkpoint


@dataclass
class _Asked:
    """By the ranks, at one step."""

    to_checkpointer: set[int] = field(default_factory=set)
    unclean: set[int] = field(default_factory=set)


class Storing:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.asked, self.asked_at = -1, 0.0  # the latest step at which a rank has waited to save, and when
        self.durable: int | None = None  # the last step that a Checkpointer has written
        self._asked: dict[int, _Asked] = defaultdict(_Asked)
        self._new: list[Save] = []  # by the process's steps
        self._to_write: Counter[int] = Counter()
        self._writing: dict[Process, list[str]] = {}  # what scripts are writing, or have failed to
        self._active: dict[Process, tuple[int, float]] = {}
        self._cut_short: list[str] = []
        self._times: dict[int, tuple[float, float]] = {}  # of the saves that were heard of lately, by step

    @property
    def is_checkpointer_busy(self) -> bool:
        return any(self._to_write.values())

    def take(self, process: Process, pulse: Pulse, now: float) -> None:
        if isinstance(pulse, Saving | Saved) and pulse.by != "memory" and pulse.time:
            start, end = self._times.get(pulse.step, (pulse.time, pulse.time))
            self._times[pulse.step] = min(start, pulse.time), max(end, pulse.time)
        match pulse:
            case Restored(path=str(path)):
                self._new.append(Save(0, path, "memory" if pulse.is_in_memory else "checkpointer"))
            case Asking():
                self.asked, asked = max(self.asked, pulse.step), self._asked[pulse.step]
                self.asked_at = now
                asked.unclean |= set() if pulse.is_clean else {process.rank}
                if pulse.by == "script":
                    self._active[process] = pulse.step, now
                else:
                    asked.to_checkpointer.add(process.rank)
                    self._to_write[pulse.step] += pulse.by == "checkpointer"
            case Saving():
                self._new.append(Save(pulse.step, pulse.path, pulse.by))
                if pulse.by == "script":
                    self._writing.setdefault(process, []).append(pulse.path)
            case Saved(by="script"):
                self._active[process] = pulse.step, now
                if paths := self._writing.get(process):
                    path = paths.pop(0)
                    self._cut_short += [path] * pulse.has_failed
            case Saved(by="checkpointer"):
                self._to_write[pulse.step] -= 1
                self.durable = self.durable if pulse.has_failed else pulse.step
            case Moved():
                for save in (*self._ledger.saves, *self._new):
                    if save.path == pulse.source or save.path.startswith(pulse.source + os.sep):
                        save.path = pulse.target + save.path[len(pulse.source) :]

    def new_times(self) -> dict[int, tuple[float, float]]:
        times, self._times = self._times, {}
        return times

    def is_script_busy(self, now: float) -> bool:
        """Whether ending the job now could leave a checkpoint of the script's own half written."""
        return any(
            self._writing.get(process) or (process.step == step and now - since < _NEXT_FILE_SECONDS)
            for process, (step, since) in self._active.items()
            if not (process.is_gone or process.is_parked or process.stopped is not None)
        )

    def changed_before_save(self, groups: Sequence[Sequence[int]], offset: int) -> Incident | None:
        """After the last step there is no next one to show it. Rank 0 is left out: scripts do more with it."""
        for step, asked in self._asked.items():
            for group in groups if asked.unclean else ():
                odd = tuple(sorted(asked.unclean.intersection(group)))
                if len(odd) == 1 and odd != (0,) and len(group) > 2 and asked.to_checkpointer.issuperset(group):
                    summary = f"The weights of {ranks_in_words(odd)}, alone, changed between a step and its save."
                    finding = Finding("corruption", summary, offset + step + 1, odd)
                    return Incident(Kind.CORRUPTION, finding, True, f"replicas {odd}", trusted=offset + step)
        return None

    def note_in_ledger(self, offset: int, agreed: int) -> bool:
        """Returns whether there was anything new."""
        new, self._new = self._new, []
        saves = [*self._ledger.saves, *(replace(save, step=offset + save.step) for save in new)]
        if new:  # the latest at each path counts, wherever it was moved from
            latest = {save.path or save.step: save for save in saves}
            self._ledger.saves = sorted(latest.values(), key=lambda save: save.step)[-_REMEMBERED_SAVES:]
        for step in [step for step, asked in self._asked.items() if asked.unclean or step < agreed]:
            for save in self._ledger.saves if self._asked[step].unclean else ():
                save.is_clean &= save.step != offset + step
            if step < agreed:
                del self._asked[step]
        return bool(new)

    @property
    def unfinished(self) -> list[str]:
        """The files that a script was writing when it ended, or had failed to write."""
        return sorted({*self._cut_short, *(path for paths in self._writing.values() for path in paths)})
