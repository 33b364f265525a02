"""Does the kernel give the same bits on repeats, under contention, and with other garbage in fresh memory?"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ...model.findings import Finding, Fix
from ...model.kernels import BACKWARD
from ...model.wording import count
from ..kernels.reasons import fault
from ..provoking import ALLOCATING_OPS, contention, deterministic_mode, garbage, host_garbage
from . import generators
from .cases import Case
from .stalling import STALLING
from .subjects import CallError, Subject
from .tracing import blaming, ops_of, racing_op
from .values import Results, bits, bytes_of, first_difference

USUAL_GARBAGE = 0x4B  # as a float32, 13 million
_OTHER_GARBAGE = (0x00, 0xFF)  # zeros; NaN or -1
_CONFIRMING_ORDER = (0, 1, 1, 0, 0, 0, 1, 0, 1, 1)  # without a period that a counter in the kernel could share
_FEWEST_REPEATS, _MOST_REPEATS, _REPEATING_SECONDS = 3, 25, 0.5
_FURTHER_REPEATS, _CURING_REPEATS = 10, 25
_CLEAR_RACE = 5  # distinct results; a rarer race could seem cured by luck
_GENERATORS = {"rng-torch": "torch's", "rng-numpy": "NumPy's", "rng-python": "Python's"}


@dataclass
class Repeater:
    subject: Subject
    case: Case
    direction: str
    repeats: int | None = None  # alone, and again under contention; by default, what fits in half a second
    calls: int = 0

    def run(self, byte: int | None = None, draws: int = 0) -> Results:
        self.calls += 1
        around = functools.partial(host_garbage, USUAL_GARBAGE) if byte is None else functools.partial(garbage, byte)
        return self.subject.run(self.case, self.direction, around, draws=draws)

    def judge(self, first: Results | None = None, may_draw: bool = False) -> Finding | None:
        """`first` is the result of the kernel's very first call, if that should be like the others."""
        usual = self.run()
        if first is not None and bits(first) != bits(usual):
            return self.with_garbage() or self.varied([first, usual])
        return self.with_garbage() or self._repeated(usual) or (None if may_draw else self._with_other_draws(usual))

    @property
    def summary(self) -> str:
        return f"the same bits in {count(self.calls, 'call')}, also under contention and with other garbage in memory"

    @property
    def _what(self) -> str:
        return "Its backward pass" if self.direction == BACKWARD else "It"

    def _repeated(self, usual: Results) -> Finding | None:
        expected = bits(usual)

        def odd_one() -> Results | None:
            deadline = time.monotonic() + _REPEATING_SECONDS
            for number in range(self.repeats or _MOST_REPEATS):
                if self.repeats is None and number >= _FEWEST_REPEATS and time.monotonic() > deadline:
                    break
                STALLING.next_call()
                if bits(results := self.run()) != expected:
                    return results
            return None

        if (odd := odd_one()) is not None:
            return self.varied([usual, odd])
        with contention(tensor.device for tensor in usual.values()), STALLING.at_random():
            odd = odd_one()
            return None if odd is None else self.varied([usual, odd], " under contention")

    def varied(self, pair: list[Results], condition: str = "") -> Finding:
        mismatch, calls = first_difference(pair[1], pair[0]), self.subject.calls
        later = []
        for _ in range(_FURTHER_REPEATS):
            STALLING.next_call()
            later.append(bits(self.run()))
        if set(later) == {bits(pair[1])} and not condition:
            summary = f"{self._what} changed its result for the same inputs within its first {calls} calls, for good."
            return fault("history", summary, self.case.input, self.direction, mismatch=mismatch)
        with host_garbage(USUAL_GARBAGE):
            op = racing_op(self.subject, self.case, self.direction, _FURTHER_REPEATS)
        distinct = len({*later, *map(bits, pair)})
        summary = f"{self._what} gave {distinct} results in {len(later) + 2} calls with the same inputs{condition}."
        finding = fault("varies", summary, self.case.input, self.direction, mismatch=mismatch)
        finding = blaming(finding, op, "the first op that differs")
        if op is None or distinct < _CLEAR_RACE or not self._agrees_in_deterministic_mode():
            return finding
        agreed = f"With torch.use_deterministic_algorithms(True), {_CURING_REPEATS} calls of {_CURING_REPEATS} agree."
        fix = Fix(agreed, ("deterministic-algorithms",), proved=True, runs=_CURING_REPEATS)
        return dataclasses.replace(finding, fix=fix, advice="Switch that on, or do without this op.")

    def _agrees_in_deterministic_mode(self) -> bool:
        with contextlib.suppress(CallError), deterministic_mode(2):
            return len({bits(self.run()) for _ in range(_CURING_REPEATS)}) == 1
        return False

    def with_garbage(self) -> Finding | None:
        usual = self.run(USUAL_GARBAGE)
        for byte in _OTHER_GARBAGE:
            if bits(other := self.run(byte)) == bits(usual):
                continue
            pair, fills = (usual, other), (USUAL_GARBAGE, byte)
            for side in _CONFIRMING_ORDER:
                if bits(results := self.run(fills[side])) != bits(pair[side]):
                    return self.varied([pair[side], results])
            return self._uninitialized(usual, other, byte)
        return None

    def _uninitialized(self, usual: Results, other: Results, byte: int) -> Finding:
        allocations = [op for op in ops_of(self.subject, self.case, self.direction) if op.name in ALLOCATING_OPS]
        lines = dict.fromkeys(op.lines[0] for op in allocations if op.lines and not op.is_backward)
        mismatch = first_difference(usual, other)
        reason, summary = "uninitialized", f"{self._what} reads memory before it is written."
        if mismatch is not None:
            ours, theirs = bytes_of(usual[mismatch.result]), bytes_of(other[mismatch.result])
            unwritten = int(((ours == USUAL_GARBAGE) & (theirs == byte)).all(1).sum())
            if unwritten and unwritten == int((ours != theirs).any(1).sum()):
                share = "all" if unwritten == len(ours) else f"{unwritten:,} of the {len(ours):,} elements"
                reason, summary = "unwritten", f"{self._what} leaves {share} of {mismatch.result} unwritten."
                if unwritten == len(ours):
                    summary += " Such memory often still holds the answer of the reference."
        note = "allocated here, and not filled" if len(lines) == 1 else "one of the allocations that are not filled"
        return fault(reason, summary, self.case.input, self.direction, mismatch=mismatch, lines=lines, note=note)

    def _with_other_draws(self, usual: Results) -> Finding | None:
        cause = drawn_from(self.subject, self.case, self.direction)
        if cause is None:
            return None
        for draws in range(1, _FURTHER_REPEATS):
            if bits(other := self.run(draws=draws)) != bits(usual):
                summary = f"Its result depends on draws from {_GENERATORS[cause]} global generator."
                mismatch = first_difference(other, usual)
                return fault("random", summary, self.case.input, self.direction, mismatch=mismatch, cause=cause)
        return None


def drawn_from(subject: Subject, case: Case, direction: str) -> str | None:
    """The cause that goes with the global generator which a call moves."""
    before: dict[str, object] = {}

    @contextlib.contextmanager
    def noting() -> Iterator[None]:
        before.update(generators.states())
        yield

    try:
        subject.run(case, direction, noting)
    except CallError:
        return None
    return next((cause for cause, state in generators.states().items() if before.get(cause, state) != state), None)
