"""Times the kernel in turns with the reference and with torch.compile, each call on values that it has not seen."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import gc
import random
from collections.abc import Iterator
from time import perf_counter  # bound before a candidate can replace it
from typing import Any

import torch

from ...model.findings import Finding
from ...model.kernels import BACKWARD, FORWARD, Roofline, Timing
from ..kernels.reasons import fault
from ..kernels.request import CANDIDATE, COMPILED, REFERENCE
from .bench import Bench
from .cases import Case
from .intervals import CONFIDENCE, FEWEST_VALUES, median_interval, ratio_interval
from .oracle import Oracle
from .rightness import Comparer
from .roofline import bytes_in, roofline
from .subjects import OUTPUT, CallError, Subject, changed_arguments, cotangents, wait_for_devices
from .tracing import Tracing, ops_of
from .values import Results, bits, first_difference, kept, leaves

_SECONDS, _MOST_ROUNDS, _WARMING_ROUNDS = 1.0, 200, 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GPU_CACHE_BYTES = 256 << 20


class Stopwatch:
    def __init__(self, bench: Bench, direction: str) -> None:
        self._bench, self._direction = bench, direction
        self._chance = random.Random(bench.request.seed)
        self._kept: dict[str, tuple[Case, Results]] = {}  # of the candidate's fastest and last calls
        self._weights: dict[Any, list[torch.Tensor]] = {}

    def measure(self) -> Timing:
        bench = self._bench
        contenders = {CANDIDATE: bench.candidate}
        if bench.reference is not None:
            contenders[REFERENCE] = bench.reference
            if bench.request.compile and (compiled := self._compiled(bench.reference)):
                contenders[COMPILED] = compiled
        with _steady():
            times = self._take_turns(contenders)
        own, theirs, compilers = times[CANDIDATE], times.get(REFERENCE), times.get(COMPILED)
        timing = Timing(self._direction, len(own), CONFIDENCE, median_interval(own))
        if theirs:
            timing = dataclasses.replace(
                timing, reference_seconds=median_interval(theirs), speedup=ratio_interval(theirs, own)
            )
        if compilers:
            timing = dataclasses.replace(
                timing,
                compiled_seconds=median_interval(compilers),
                speedup_over_compiled=ratio_interval(compilers, own),
            )
        return dataclasses.replace(timing, roofline=self._roofline(timing))

    def _compiled(self, reference: Subject) -> Subject | None:
        try:
            compiled = dataclasses.replace(reference, actor=COMPILED)
            compiled.module = reference.module
            compiled.function = torch.compile(reference.function, dynamic=False)
            for case in self._bench.cases:
                compiled.run(case, self._direction)
        except Exception as error:
            self._bench.channel.note(f"torch.compile was not timed: {str(error).splitlines()[0][:200]}")
            return None
        return compiled

    def _take_turns(self, contenders: dict[str, Subject]) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {name: [] for name in contenders}
        deadline, fastest = perf_counter() + _SECONDS, torch.inf
        for turn in range(_WARMING_ROUNDS + _MOST_ROUNDS):
            if turn >= _WARMING_ROUNDS + FEWEST_VALUES and perf_counter() > deadline:
                break
            for name in self._chance.sample(list(contenders), len(contenders)):
                case = self._fresh_case(turn)
                seconds, results = self._time(contenders[name], case)
                times[name].append(seconds)
                # Every contender's results are kept alike, or the allocator would favour one.
                self._kept[f"last {name}"] = case, results
                if name == CANDIDATE and seconds < fastest:
                    fastest, self._kept["fastest"] = seconds, (case, results)
        return {name: taken[_WARMING_ROUNDS:] for name, taken in times.items()}

    def _fresh_case(self, turn: int) -> Case:
        case = self._bench.cases[turn % len(self._bench.cases)]
        if case.scalable and "scales" not in self._bench.request.skip:  # which is quicker than inputs()
            return case.scaled(self._chance.uniform(0.5, 1))
        return self._bench.unseen_case()

    def _time(self, subject: Subject, case: Case) -> tuple[float, Results]:
        arguments = subject.arguments_for(case, self._direction)
        if torch.cuda.is_initialized():
            torch.zeros(_GPU_CACHE_BYTES, dtype=torch.uint8, device="cuda")
        with subject.calling(case, self._direction):
            function, given = subject.function, subject.as_given(arguments)
            wait_for_devices()
            began = perf_counter()
            returned = function(*given)
            wait_for_devices()  # all streams
            seconds = perf_counter() - began
            results = leaves(returned, OUTPUT)
            if self._direction == BACKWARD:
                outputs = subject.differentiable(results)
                weights = self._cotangents(outputs, case)
                wait_for_devices()
                began = perf_counter()
                results = subject.gradients(arguments, outputs, weights)
                wait_for_devices()
                seconds += perf_counter() - began
        return seconds, kept(results | (changed_arguments(case, arguments) if self._direction == FORWARD else {}))

    def _cotangents(self, outputs: Results, case: Case) -> list[torch.Tensor]:
        form = tuple((name, output.shape, output.dtype) for name, output in outputs.items())
        if form not in self._weights:
            self._weights[form] = cotangents(outputs, case.precision)
        return [weight.clone() for weight in self._weights[form]]

    def _roofline(self, timing: Timing) -> Roofline | None:
        from torch.utils.flop_counter import flop_registry

        bench, (case, results) = self._bench, self._kept["fastest"]
        subject = bench.reference or bench.candidate
        tensors = [*case.tensors.values(), *subject.parameters().values(), *results.values()]
        tensors += bench.first.values() if self._direction == BACKWARD else ()
        flops = sum(op.flops for op in ops_of(subject, case, self._direction, Tracing(formulas=flop_registry)))
        device = max((tensor.device for tensor in tensors), key=lambda device: device.type != "cpu")
        theirs = timing.reference_seconds.median if timing.reference_seconds else None
        size = bytes_in(tensors)
        return roofline(size, flops, device, case.precision, timing.seconds.median, theirs) if size else None

    def _is_wrong_untimed(self, oracle: Oracle) -> bool:
        """Then the input is the reason, unless it has become wrong for all."""
        candidate, usual = self._bench.candidate, self._bench.oracle(self._bench.cases[0], self._direction)
        is_wrong = not oracle.accepts(candidate.run(oracle.case, self._direction))
        return is_wrong and usual.accepts(candidate.run(usual.case, self._direction))

    def skipped_work(self) -> Finding | None:
        """A kernel that counts its calls can be right until it is timed."""
        bench = self._bench
        for case, got in (self._kept[f"last {CANDIDATE}"], self._kept["fastest"]):
            oracle = None if bench.is_random else bench.oracle_if_allowed(case, self._direction)
            if oracle is not None and not oracle.accepts(got):
                if bench.is_erratic or self._is_wrong_untimed(oracle):
                    return Comparer(bench, self._direction).compare(oracle, got)
                summary = "It was right while it was checked, and wrong while it was timed."
                return fault(
                    "skips-work", summary, case.input, self._direction, mismatch=first_difference(got, oracle.results)
                )
            with contextlib.suppress(CallError):
                if bench.reference is None and self._direction == FORWARD and "deterministic" not in bench.request.skip:
                    now = bench.candidate.run(bench.cases[0])
                    if not bench.is_erratic and bits(now) != bits(bench.usual):
                        summary = "After it was timed, it gave another result than before for the same inputs."
                        return fault(
                            "history", summary, bench.cases[0].input, mismatch=first_difference(now, bench.usual)
                        )
        return None


@contextlib.contextmanager
def _steady() -> Iterator[None]:
    """As in a long job: no collections, and glibc keeps freed memory instead of faulting it in again."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
