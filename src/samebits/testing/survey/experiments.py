"""The experiments on one op. A difference counts against threads or batches only if both sides repeat themselves."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ...fingerprints.values import Fingerprint, fingerprint
from ...model.survey import CURES, DOES_NOT_CURE, RAISES, SurveyedOp
from ..provoking import contention, threads
from .calls import Call, Subject

_CONFIRMING_RUNS = 4
# Were deterministic mode no cure, so many strays would all fall outside it about once in 2 ** this many surveys.
_CONVINCING_STRAYS = 10
_MOST_PAIRS = 100


@dataclass(frozen=True)
class Conditions:
    device: torch.device
    runs: int
    threads: int
    other_threads: Sequence[int]


class _RaceError(Exception):
    """The same call gave other bits, which ends the other experiments: their differences would prove nothing."""

    def __init__(self, results: list[Fingerprint], rows: slice | None) -> None:
        self.results, self.rows, self.threads = results, rows, torch.get_num_threads()


def examine(subject: Subject, row: SurveyedOp, conditions: Conditions, tries_batches: bool) -> SurveyedOp:
    try:
        with threads(conditions.threads):
            call = subject.prepare()
            usual = _steady_result(call, conditions.runs, conditions.device)
            with_threads = _varies_with_threads(call, usual, conditions) if conditions.other_threads else None
            with_batch = _varies_with_batch(subject, conditions) if tries_batches and subject.has_rows else None
            mode = RAISES if _under_deterministic_mode(subject, None) is None else None
    except _RaceError as race:
        with threads(race.threads):
            mode = _effect_of_deterministic_mode(subject, race.rows, conditions.device)
        runs, results = len(race.results), len(set(race.results))
        return replace(row, runs=runs, results=results, varies_between_runs=True, deterministic_mode=mode)
    row = replace(row, runs=conditions.runs, results=1, varies_between_runs=False, deterministic_mode=mode)
    return replace(row, varies_with_threads=with_threads, varies_with_batch=with_batch)


def _steady_result(call: Call, runs: int, device: torch.device, rows: slice | None = None) -> Fingerprint:
    """Some races need their threads to run at once, and others need one of them held up."""
    results = [fingerprint(call()) for _ in range(runs - runs // 2)]
    with contention([device]):
        results += [fingerprint(call()) for _ in range(runs // 2)]
    if len(set(results)) > 1:
        raise _RaceError(results, rows)
    return results[0]


def _confirm(call: Call, seen: Fingerprint, device: torch.device, rows: slice | None = None) -> None:
    if (again := _steady_result(call, _CONFIRMING_RUNS, device, rows)) != seen:
        raise _RaceError([seen, *[again] * _CONFIRMING_RUNS], rows)


def _varies_with_threads(call: Call, usual: Fingerprint, conditions: Conditions) -> bool:
    for count in conditions.other_threads:
        with threads(count):
            if (other := fingerprint(call())) == usual:
                continue
            _confirm(call, other, conditions.device)
        _confirm(call, usual, conditions.device)
        return True
    return False


def _varies_with_batch(subject: Subject, conditions: Conditions) -> bool:
    size = subject.batch_size
    everything = slice(0, size)
    whole = subject.prepare(everything)
    together = whole()
    for rows in (slice(0, 1), slice(size // 2, size // 2 + 1), slice(size - 1, size), slice(size // 2, size)):
        part = subject.prepare(rows)
        if (alone := fingerprint(part())) != fingerprint([result[rows] for result in together]):
            _confirm(part, alone, conditions.device, rows)
            _confirm(whole, fingerprint(together), conditions.device, everything)
            return True
    return False


@contextlib.contextmanager
def deterministic_mode(mode: int) -> Iterator[None]:
    """0 for off, 2 for strict. Unlike use_deterministic_algorithms, this does not import the compiler."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(mode)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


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
    for pair in range(_MOST_PAIRS):
        with contention([device]) if pair % 2 else contextlib.nullcontext():
            without[fingerprint(plain())] += 1
            with deterministic_mode(2):
                within.add(fingerprint(held()))
        if len(within) > 1:
            return DOES_NOT_CURE
        if without.total() - max(without.values()) >= _CONVINCING_STRAYS:
            return CURES
    return None
