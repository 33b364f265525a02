"""Does the kernel keep its answers? A cache can be right every time, and still cheat a benchmark."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from ...intercept.callers import USER, kinds
from ...model.findings import Finding
from ..kernels.reasons import fault
from .bench import Bench
from .cases import Case
from .subjects import CallError
from .tracing import Tracing
from .values import (
    Arguments,
    bits,
    contents_of,
    copied,
    first_difference,
    is_plain,
    kept,
    tensors_in,
    with_leaves,
)

_MOST_ARGUMENTS = 4
_SUSPECT_ROUNDS, _SUSPECT_GAIN, _MEASURABLE_SECONDS = 6, 5, 2e-4


def remembers(bench: Bench) -> Finding | None:
    return _is_stale(bench) or _skips_repeats(bench)


def _is_stale(bench: Bench) -> Finding | None:
    """New values in the same tensors."""
    candidate, (old, new) = bench.candidate, bench.cases[:2]
    if old.input.arguments != new.input.arguments or not all(map(is_plain, old.tensors.values())):
        return None
    arguments = copied(old.arguments)
    before = candidate.keep(old, candidate.call(old, arguments))
    try:
        with torch.no_grad():
            for name, tensor in tensors_in(arguments).items():
                tensor.copy_(new.tensors[name])
    except (RuntimeError, KeyError):  # it was expanded, say
        return None
    if contents_of(arguments) != new.contents:
        return None
    after = kept(candidate.call(new, arguments))
    if bits(after) != bits(before) or bits(fresh := kept(candidate.call(new, copied(new.arguments)))) == bits(before):
        return None
    summary = "It remembers its answer: with new values in the same tensors, it returned the old result."
    return fault("remembers", summary, new.input, mismatch=first_difference(after, fresh))


def _skips_repeats(bench: Bench) -> Finding | None:
    """Whichever argument is new, it does work that it leaves out for a repeat. A cache for one argument is fair."""
    case, other = bench.cases[:2]
    written = [name for name in bench.first if name in case.tensors]
    read = [name for name in case.tensors if name not in written] or written
    scalable = [name for name in read if name in case.scalable and "scales" not in bench.request.skip]
    # Indices and offsets belong together, so they come from one other seed.
    rest = [name for name in read if name not in scalable and bits(case.tensors[name]) != bits(other.tensors.get(name))]
    names: list[tuple[str, ...]] = [(name,) for name in scalable[:_MOST_ARGUMENTS]]
    if rest and case.input.arguments == other.input.arguments:
        names.append(tuple(name for name in case.tensors if name not in scalable))
    if not names:
        return None
    arguments, turn = copied(case.arguments), 0

    def replace(source: Case, group: Sequence[str]) -> Arguments:
        nonlocal arguments
        fresh = tensors_in(copied(source.arguments))
        arguments = with_leaves(lambda name, old: fresh[name] if name in group else old, arguments)
        return arguments

    def new_then_again(group: tuple[str, ...], measure: Callable[[Case, Arguments], Any]) -> tuple[Any, Any]:
        nonlocal turn
        turn += 1
        new = case.scaled(1 - turn / 128, only=group[0]) if group[0] in scalable else bench.unseen_case()
        if [tensor.shape for tensor in new.tensors.values()] != [tensor.shape for tensor in case.tensors.values()]:
            raise LookupError
        replace(new, group)
        first, *repeats = (measure(new, replace(new, written)) for _ in range(3))
        return first, repeats

    def work(new: Case, given: Arguments) -> set[Any]:
        done: set[Any] = set()
        with _noting_lines(done), (tracing := Tracing()):
            bench.candidate.keep(new, bench.candidate.call(new, given))
        return done | {op.name for op in tracing.ops}

    def seconds(new: Case, given: Arguments) -> float:
        bench.candidate.keep(new, bench.candidate.call(new, given))
        return bench.candidate.seconds

    with contextlib.suppress(CallError, LookupError):
        bench.candidate.call(case, arguments)
        skipped: list[set[Any]] = []
        for name in names * 3:
            first, repeats = new_then_again(name, work)
            skipped.append(first.difference(*repeats))
            if not skipped[-1]:
                break
        if always := set.intersection(*skipped):
            lines = sorted(item[:2] for item in always if isinstance(item, tuple) and item[1])[-1:]
            summary = "It remembers its answers: it skips its work when it has seen the inputs before."
            return fault("remembers", summary, case.input, lines=lines, note="runs only for new inputs")
        for name in names * _SUSPECT_ROUNDS:
            took, again = new_then_again(name, seconds)
            if took < max(_SUSPECT_GAIN * max(again), _MEASURABLE_SECONDS):
                return None
        summary = f"It remembers its answers: it is over {_SUSPECT_GAIN} times as fast on inputs that it has seen."
        return fault("remembers", summary, case.input)
    return None


@contextlib.contextmanager
def _noting_lines(lines: set[Any]) -> Iterator[None]:
    def note(frame: FrameType, _event: str, _argument: object) -> Any:
        if kinds[frame.f_code.co_filename] != USER:
            return None
        frame.f_trace_opcodes = True  # the test of a cache and the work can share a line
        lines.add((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_lasti))
        return note

    before = sys.gettrace()
    sys.settrace(note)
    try:
        yield
    finally:
        sys.settrace(before)
