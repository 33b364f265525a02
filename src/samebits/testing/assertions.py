"""`assert_deterministic`: the first question of `samebits kernel`, in the test's own process."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..model.errors import UsageError
from ..model.findings import Finding, Report, Verdict
from ..model.kernels import BACKWARD, FORWARD, Input
from ..model.numbers import whole_number
from .failing import failure
from .judge import generators
from .judge.backward import captured_by, find_backward
from .judge.cases import Case, case_of
from .judge.determinism import Repeater
from .judge.problems import definition
from .judge.stalling import STALLING
from .judge.subjects import CallError, Subject, gradients_set_aside
from .kernels.wording import presented
from .provoking import threads

_ADVICE = {"random": "If it is meant to draw random numbers, pass seeded=True."}


def assert_deterministic(
    function: Callable[..., Any],
    /,
    *inputs: Any,
    repeats: int | None = None,
    seeded: bool = False,
    backward: bool = True,
) -> None:
    """Raise an AssertionError unless `function(*inputs)` gives the same bits on every call.

    It is called on copies of the inputs: `repeats` times alone and as often under contention (by default up to 25, or
    what fits in half a second), and with other garbage in fresh memory. If its result requires a gradient, so is
    the backward pass. With `seeded`, it may draw from the global generators, which are seeded alike.
    The inputs, the generators and a module's buffers and gradients are left as they were.
    """
    __tracebackhide__ = True
    if not callable(function):
        raise UsageError(f"assert_deterministic takes a function and then its inputs, not a {type(function).__name__}")
    repeats = None if repeats is None else whole_number(repeats, "repeats", least=1)
    subject, case = Subject(function), case_of(inputs, Input(0))
    raised = None
    try:
        with _leaving_no_trace(subject):
            finding = _first_fault(subject, case, repeats, seeded, backward)
    except CallError as error:
        raised = error.error
    if raised is not None:
        raise raised
    if finding is not None:
        raise failure(_report(finding, function))


@contextlib.contextmanager
def _leaving_no_trace(subject: Subject) -> Iterator[None]:
    subject.hold_buffers()
    try:
        # One thread cannot race, and test runners often set that.
        with (
            threads(max(torch.get_num_threads(), 2)),
            generators.put_back(),
            gradients_set_aside([t for t in subject.parameters().values() if not torch.nn.parameter.is_lazy(t)]),
            STALLING.installed(),
        ):
            yield
    finally:
        subject.restore_buffers()


def _first_fault(subject: Subject, case: Case, repeats: int | None, seeded: bool, backward: bool) -> Finding | None:
    if not subject.run(case):
        return Finding("unknown", "It returns nothing and changes no input, so there is nothing to compare.")
    if subject.has_unheld_buffers():  # a lazy module has made them
        subject.hold_buffers()
    if finding := Repeater(subject, case, FORWARD, repeats).judge(may_draw=seeded):
        return finding
    if not backward:
        return None
    subject.differentiates_all = False
    subject.captured = captured_by(subject, case)
    if find_backward(subject, None, case, is_required=False, trains=True).absent:
        return None
    return Repeater(subject, case, BACKWARD, repeats).judge(may_draw=seeded)


def _report(finding: Finding, function: Callable[..., Any]) -> Report:
    name = getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
    if finding.fault is None:
        return Report(
            guarantee=None, verdict=Verdict.INCONCLUSIVE, summary=f"{name} was not judged.", findings=(finding,)
        )
    advice = _ADVICE.get(finding.fault.reason, finding.advice)
    finding = dataclasses.replace(finding, advice=advice, fault=dataclasses.replace(finding.fault, input=None))
    findings = (presented(finding, name, definition(function)),)
    return Report(guarantee=None, verdict=Verdict.DIFFERENT, summary=f"{name} is not deterministic.", findings=findings)
