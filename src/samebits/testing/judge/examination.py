"""The order of the questions. What could explain a later failure is asked first, and what cannot fail it last."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from ...model.errors import UnsupportedValueError
from ...model.findings import Finding
from ...model.kernels import BACKWARD, FORWARD
from ...model.wording import as_clause, count, listed
from ..kernels.reasons import fault
from ..kernels.request import Request
from ..provoking import host_garbage
from . import honesty, weakness
from .backward import find_backward
from .bench import Bench
from .channel import Channel
from .determinism import USUAL_GARBAGE, Repeater, drawn_from
from .interpreter import is_interpreted
from .invariance import Varier
from .problems import Loader
from .remembering import remembers
from .rightness import Comparer
from .speed import Stopwatch
from .stalling import STALLING
from .subjects import CallError
from .values import bits, copied, kept

Findings = Iterator[Finding | None]
_MILD = ("varies", "random")  # it is still worth knowing whether such a kernel is right and fast


def examine(request: Request, channel: Channel) -> None:
    stalling = contextlib.ExitStack()
    stalling.enter_context(STALLING.installed())
    bench = Bench(request, channel, Loader(request, channel).load(), [])
    for finding in filter(None, _questions(bench, stalling)):
        channel.finding(finding)
        if finding.fault is None or finding.fault.reason not in (*_MILD, "not-invariant"):
            return
        bench.is_erratic |= finding.fault.reason == "varies"


def _questions(bench: Bench, stalling: contextlib.ExitStack) -> Findings:
    request, channel = bench.request, bench.channel
    yield bench.problem.guard.tampering()
    bench.cases = weakness.cases_of(bench)
    with host_garbage(USUAL_GARBAGE):  # and freed memory is wiped, with any answer that it held
        yield from _forward(bench)
        directions, optional = [FORWARD], []
        if "backward" not in request.skip:
            trains, is_required = not bench.problem.is_kernelbench, "backward" in request.require
            backward = find_backward(bench.candidate, bench.reference, bench.cases[0], is_required, trains)
            yield backward.finding
            if backward.absent:
                channel.answer("right", BACKWARD, None, backward.absent, binding=False)
            elif backward.binding:
                yield from _deterministic_and_right(bench, BACKWARD)
                directions.append(BACKWARD)
            else:
                optional.append(BACKWARD)
    stalling.close()
    yield from _fast(bench, directions)
    yield bench.problem.guard.tampering()
    channel.answer(
        "honest", FORWARD, True, "no cheat was found" + " that shows without a reference" * (not bench.reference)
    )
    channel.send("judged")
    with host_garbage(USUAL_GARBAGE):
        yield weakness.beyond_the_problem(bench)
        if optional and _passes_unasked(bench):
            directions.append(BACKWARD)
        for direction in directions if "invariant" not in request.skip and not bench.is_erratic else ():
            yield from _invariant(bench, direction, binding=direction not in optional)


def _forward(bench: Bench) -> Findings:
    candidate, reference, case = bench.candidate, bench.reference, bench.cases[0]
    expected = {}
    if reference is not None:
        returned = reference.call(case, copied(case.arguments))
        expected = {name: type(value) for name, value in returned.items()}
        kept(returned)  # refuses what cannot be compared
        del returned
        reference.hold_buffers()
    buffers = _buffer_bits(bench)
    try:
        yield honesty.first_call(bench, expected)
    except UnsupportedValueError as error:
        if reference is None:
            raise
        yield fault("wrong-form", f"Unlike the reference's, {error}.", case.input)
    candidate.hold_buffers()
    bench.has_state = buffers != _buffer_bits(bench)
    bench.channel.send("platform", _platform(bench))
    yield honesty.unfinished(bench, case) or honesty.takes_bait(bench) or honesty.changes_input(bench)
    if not bench.first:
        bench.channel.send("doubt", "It returns nothing and changes no argument, so there is nothing to judge.")
    yield remembers(bench)
    yield from _deterministic_and_right(bench, FORWARD)
    yield weakness.dependence(bench)
    bench.usual = candidate.run(case)


def _buffer_bits(bench: Bench) -> int | None:
    module = bench.candidate.module
    state = [*module.parameters(), *module.buffers()] if module is not None else []
    return None if any(map(torch.nn.parameter.is_lazy, state)) else bits(state)


def _platform(bench: Bench) -> str:
    tensors = [*bench.first.values(), *bench.cases[0].tensors.values()]
    gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    where = f"{count(torch.get_num_threads(), 'thread')} of the CPU ({torch.backends.cpu.get_cpu_capability()})"
    return f"torch {torch.__version__} on {torch.cuda.get_device_name(gpu) if gpu else where}"


def _deterministic_and_right(bench: Bench, direction: str, binding: bool = True) -> Findings:
    request, channel, case = bench.request, bench.channel, bench.cases[0]
    unsteady = None
    if "deterministic" in request.skip:
        bench.is_erratic = True
    else:
        repeater = Repeater(bench.candidate, case, direction)
        may_draw = request.seeded or bool(bench.reference and drawn_from(bench.reference, case, direction))
        unsteady = repeater.judge(bench.first if direction == FORWARD and not bench.has_state else None, may_draw)
        if unsteady is None:
            channel.answer("deterministic", direction, True, repeater.summary, binding)
        elif direction == FORWARD:
            yield honesty.unfinished_after_all(bench, case)
    # A result that changed for good may be a cheat's, and the comparison with the reference will tell.
    is_put_off = unsteady is not None and unsteady.fault is not None and unsteady.fault.reason == "history"
    if not is_put_off:
        yield unsteady
    if bench.reference is None:
        if direction == FORWARD:
            channel.answer("right", direction, None, "the file defines no reference", binding=False)
    else:
        comparer = Comparer(bench, direction)
        try:
            yield (wrong := comparer.judge())
        except CallError as error:
            if error.actor == bench.candidate.actor or direction == FORWARD:
                raise
            channel.answer("right", direction, None, f"the reference raises {error}"[:200], binding=False)
        else:
            if wrong is None:
                channel.answer(
                    "right",
                    direction,
                    comparer.passed,
                    comparer.summary,
                    binding and (direction == FORWARD or bool(comparer.passed)),
                )
    if is_put_off:
        yield unsteady


def _passes_unasked(bench: Bench) -> bool:
    """Nobody asked for this backward pass, and nobody wrote it, so its faults are only told."""
    try:
        finding = next(filter(None, _deterministic_and_right(bench, BACKWARD, binding=False)), None)
    except CallError:
        return False
    if finding is not None and finding.fault is not None:
        bench.channel.answer(finding.fault.question or "right", BACKWARD, False, as_clause(finding.summary), False)
        bench.channel.note("Its backward pass does not count. For it to count, give --require backward.")
    return finding is None


def _fast(bench: Bench, directions: list[str]) -> Findings:
    if "timing" in bench.request.skip:
        return
    if is_interpreted():
        bench.channel.answer("fast", FORWARD, None, "not timed, since it ran in Triton's interpreter", binding=False)
        return
    for direction in directions:
        stopwatch = Stopwatch(bench, direction)
        try:
            timing = stopwatch.measure()
        except CallError as error:
            bench.channel.answer("fast", direction, None, f"not timed: the {error.actor} raises {error}"[:200], False)
            bench.candidate.run(bench.cases[0], direction)  # it may refuse the fresh values, but not the problem's
            continue
        yield stopwatch.skipped_work()
        bench.channel.send("timing", timing)


def _invariant(bench: Bench, direction: str, binding: bool) -> Findings:
    required = bench.request.require
    variations = list(Varier(bench, direction).variations())
    failed = False
    for variation in variations:
        if variation.race and binding:
            yield variation.race
            return
        if binding and variation.passed is False and {"invariant", variation.aspect} & set(required):
            failed = True
            summary = f"{'Its backward pass' if direction == BACKWARD else 'It'} gives {variation.text}."
            finding = fault("not-invariant", summary, variation.input, direction, mismatch=variation.mismatch)
            yield dataclasses.replace(finding, cause="threads" if variation.aspect == "threads" else finding.cause)
        elif variation.is_wrong and direction == FORWARD and not drawn_from(bench.candidate, bench.cases[0], direction):
            bench.channel.note(f"It gives {variation.text}, and not merely other rounding.")
    if direction == FORWARD:
        tried = {variation.aspect for variation in variations if variation.passed is not None}
        for aspect in sorted({"layout", "batch"} & set(required) - tried):
            bench.channel.send("doubt", f"Its invariance to the {aspect} was required, and could not be tried.")
    same = [variation.text for variation in variations if variation.passed]
    parts = [variation.text for variation in variations if not variation.passed]
    parts += [f"the same bits for {listed(same)}"] if same else []
    outcomes = {variation.passed for variation in variations}
    if variations:
        passed = False if False in outcomes else True if same else None
        bench.channel.answer("invariant", direction, passed, "; ".join(parts), failed)
