"""The experiments on one op. A difference counts against threads or batches only if both sides repeat themselves."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...fingerprints.values import Fingerprint, fingerprint
from ...model.survey import CURES, DOES_NOT_CURE, RAISES, SurveyedOp
from ..provoking import contention, deterministic_mode, threads
from .calls import Call, Subject

_CONFIRMING_RUNS, _SUSPICIOUS_RUNS = 4, 200
# Were deterministic mode no cure, so many strays would all fall outside it about once in 2 ** this many surveys.
_CONVINCING_STRAYS = 10
_MOST_ROUNDS, _PAIRS_IN_A_ROUND = 30, 10


@dataclass(frozen=True)
class Conditions:
    device: torch.device
    runs: int
    threads: int
    other_threads: Sequence[int]


class _Side(NamedTuple):
    """One of two settings that should give the same bits."""

    call: Call
    threads: int
    rows: slice | None = None  # that the call takes
    compared: slice | None = None  # of those that it gives

    def result(self) -> Fingerprint:
        with threads(self.threads) if self.threads != torch.get_num_threads() else contextlib.nullcontext():
            return fingerprint([result[self.compared] if self.compared else result for result in self.call()])


class _RaceError(Exception):
    """The same call gave other bits, which ends the other experiments: their differences would prove nothing."""

    def __init__(self, results: list[Fingerprint], side: _Side) -> None:
        self.results, self.side = results, side


def examine(subject: Subject, row: SurveyedOp, conditions: Conditions, tries_batches: bool) -> SurveyedOp:
    try:
        with threads(conditions.threads):
            call = subject.prepare()
            usual = _steady_result(_Side(call, conditions.threads), conditions.runs, conditions.device)
            with_threads = _varies_with_threads(call, usual, conditions) if conditions.other_threads else None
            with_batch = _varies_with_batch(subject, conditions) if tries_batches and subject.has_rows else None
            mode = RAISES if _under_deterministic_mode(subject, None) is None else None
    except _RaceError as race:
        with threads(race.side.threads):
            mode = _effect_of_deterministic_mode(subject, race.side.rows, conditions.device)
        runs, results = len(race.results), len(set(race.results))
        return replace(row, runs=runs, results=results, varies_between_runs=True, deterministic_mode=mode)
    row = replace(row, runs=conditions.runs, results=1, varies_between_runs=False, deterministic_mode=mode)
    return replace(row, varies_with_threads=with_threads, varies_with_batch=with_batch)


def _steady_result(side: _Side, runs: int, device: torch.device, earlier: Sequence[Fingerprint] = ()) -> Fingerprint:
    """Some races need their threads to run at once, and others need one of them held up."""
    with threads(side.threads):
        results = [*earlier, *(side.result() for _ in range(runs - runs // 2))]
        with contention([device]):
            results += [side.result() for _ in range(runs // 2)]
    if len(set(results)) > 1:
        raise _RaceError(results, side)
    return results[0]


def _confirm(seen: Sequence[tuple[_Side, Fingerprint]], device: torch.device) -> None:
    """On a busy machine a race can repeat itself many times. What deterministic mode removes is likely to be one."""
    runs = _CONFIRMING_RUNS if _differ_under_deterministic_mode([side for side, _ in seen]) else _SUSPICIOUS_RUNS
    for side, first in seen:
        _steady_result(side, runs, device, [first])


def _differ_under_deterministic_mode(sides: Sequence[_Side]) -> bool:
    with contextlib.suppress(RuntimeError), deterministic_mode(2):
        return sides[0].result() != sides[1].result()
    return False


def _varies_with_threads(call: Call, usual: Fingerprint, conditions: Conditions) -> bool:
    ours, others = _Side(call, conditions.threads), [_Side(call, count) for count in conditions.other_threads]
    for other in others:
        if (first := other.result()) != usual:
            _confirm([(other, first), (ours, usual)], conditions.device)
            return True
    return False


def _varies_with_batch(subject: Subject, conditions: Conditions) -> bool:
    size = subject.batch_size
    everything = slice(0, size)
    whole = subject.prepare(everything)
    results = whole()
    for rows in (slice(0, 1), slice(size // 2, size // 2 + 1), slice(size - 1, size), slice(size // 2, size)):
        part = _Side(subject.prepare(rows), conditions.threads, rows)
        if (alone := part.result()) != (together := fingerprint([result[rows] for result in results])):
            _confirm([(part, alone), (_Side(whole, conditions.threads, everything, rows), together)], conditions.device)
            return True
    return False


def _under_deterministic_mode(subject: Subject, rows: slice | None) -> Call | None:
    """None if the mode refuses the op. The forward pass is made under it too, since it may choose other kernels."""
    try:
        with deterministic_mode(2):
            call = subject.prepare(rows)
            call()
    except RuntimeError as error:
        if "deterministic" not in str(error).lower():
            raise
        return None
    return call


def _effect_of_deterministic_mode(subject: Subject, rows: slice | None, device: torch.device) -> str | None:
    """Runs with and without the mode take turns. None if the race is too rare for its absence to mean anything."""
    plain, held = subject.prepare(rows), _under_deterministic_mode(subject, rows)
    if held is None:
        return RAISES
    without: Counter[Fingerprint] = Counter()
    within = set()
    for turn in range(_MOST_ROUNDS):
        with contention([device]) if turn % 2 else contextlib.nullcontext():
            for _ in range(_PAIRS_IN_A_ROUND):
                without[fingerprint(plain())] += 1
                with deterministic_mode(2):
                    within.add(fingerprint(held()))
        if len(within) > 1:
            return DOES_NOT_CURE
        if without.total() - max(without.values()) >= _CONVINCING_STRAYS:
            return CURES
    return None
