"""Is the kernel as close to the float64 reference as the reference is, on several seeds, scales and shapes?"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ...model.findings import Finding
from ...model.kernels import FORWARD, Trial
from ...model.wording import count, first_few, listed
from .accuracy import real64, rms
from .bench import Bench
from .cases import Case, awkward_shapes
from .determinism import drawn_from
from .explaining import Wrong, narrowing, times, wrong_form
from .interpreter import is_interpreted
from .oracle import Oracle
from .serial import serially
from .subjects import CallError
from .values import Results, bits, is_float

# Each is tried before the next in its row, which is for a reference that overflows.
_SCALES = ((2.0**7, 2.0**3), (2.0**-10, 2.0**-4))
_FLOAT16_SCALES = ((2.0**4, 2.0**2), (2.0**-4,))


@dataclass
class Comparer:
    bench: Bench
    direction: str
    trials: list[Trial] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)  # inputs on which the candidate raises
    uncompared: list[str] = field(default_factory=list)  # gradients that only the reference gives
    is_sharp: bool = False  # zeros would have failed somewhere
    has_float64: bool = False

    @functools.cached_property
    def _is_narrowed(self) -> bool:
        """The allowance for long sums is not for one that saves its time in a narrower type."""
        return narrowing(self.bench, self.direction) is not None

    def judge(self) -> Finding | None:
        for case in self.bench.cases:
            got = self.bench.candidate.run(case, self.direction)  # first, so that there is nothing to copy
            if finding := self.compare(self.bench.oracle(case, self.direction), got):
                return finding
        for oracle in self._further_oracles():
            try:
                got = self.bench.candidate.run(oracle.case, self.direction)
            except CallError as error:  # which is loud, and so misleads nobody
                self.refused.append(f"{oracle.case.input.summary} ({str(error).splitlines()[0][:100]})")
                continue
            if finding := self.compare(oracle, got):
                return finding
        return None

    def compare(self, oracle: Oracle, got: Results) -> Finding | None:
        got = oracle.completed(got)
        if finding := wrong_form(oracle, got):
            return finding
        distances = list(oracle.distances(got, self._is_narrowed))
        if not distances:
            return None
        worst = max(distances, key=lambda distance: distance.excess)
        if worst.mismatch and _may_be_other_draws(oracle, got, worst.name):
            self.bench.is_random = True
            return None
        if worst.mismatch and is_interpreted() and any(t.dtype is torch.bfloat16 for t in oracle.case.tensors.values()):
            summary = "Its result is wrong here, but Triton's interpreter cannot compute in bfloat16."
            return Finding("environment", summary, advice="Judge it on a machine with a GPU.")
        self.is_sharp |= not all(distance.is_blunt for distance in distances)
        self.has_float64 |= bool(oracle.truth)
        self.uncompared = [name.replace("the reference's ", "") for name in oracle.results if name not in got]
        error = round(worst.error, 2) if math.isfinite(worst.error) else None
        self.trials.append(Trial(oracle.case.input, self.direction, not worst.mismatch, error, worst.factor))
        self.bench.channel.send("trial", self.trials[-1])
        return Wrong(self.bench, oracle, got, worst).explained() if worst.mismatch else None

    def _further_oracles(self) -> Iterator[Oracle]:
        bench, case, skip = self.bench, self.bench.cases[0], self.bench.request.skip
        if case.scalable and "scales" not in skip and not bench.is_random:
            overflows = _overflows(bench.oracle(case, self.direction).results)
            for scales in _FLOAT16_SCALES if case.precision is torch.float16 else _SCALES:
                oracles = (bench.oracle_if_allowed(case.scaled(scale), self.direction) for scale in scales)
                if oracle := next((o for o in oracles if o and _overflows(o.results) <= overflows), None):
                    yield oracle
        shapes: Iterator[Case] = awkward_shapes(case) if "shapes" not in skip and not bench.is_random else iter(())
        yield from filter(None, (bench.oracle_if_allowed(shape, self.direction) for shape in shapes))

    @property
    def passed(self) -> bool | None:
        return True if self.is_sharp and not self.bench.is_random else None

    @property
    def summary(self) -> str:
        if self.bench.is_random:
            return "it draws other random numbers than the reference, so their results cannot be compared"
        if not self.trials:
            return "the reference gives nothing to compare" if self.direction == FORWARD else "no gradients to compare"
        if not self.is_sharp:
            return "the reference gives only zeros, NaN or rounding errors, which prove nothing"
        inputs = [trial.input for trial in self.trials]
        scales, shapes = sum(not 0.25 < i.scale < 4 for i in inputs), sum(bool(i.resized) for i in inputs)
        tried = [count(len(self.bench.cases), "seed"), count(scales, "other scale"), count(shapes, "awkward shape")]
        worst = max(self.trials, key=lambda trial: (trial.error or 0) / trial.factor)
        error = f"errs {times(worst.error or 0)} times as much as the reference, where {times(worst.factor)} is allowed"
        error = error if worst.error else "no error"
        text = f"{error}, on {listed([part for part in tried if not part.startswith('0')])}"
        text += "" if self.has_float64 else "; the reference does not run in float64"
        text += f"; it has nothing to match {first_few(self.uncompared, 2)}" if self.uncompared else ""
        return text + (f"; it raises for {first_few(self.refused, 1)}" if self.refused else "")


def _may_be_other_draws(oracle: Oracle, got: Results, name: str) -> bool:
    """The reference's result is random, and this one is distributed much like it."""
    reference, case, expected = oracle.reference, oracle.case, oracle.results[name]
    if bits(reference.run(case, oracle.direction, draws=1).get(name)) == bits(expected):
        return False
    if drawn_from(reference, case, oracle.direction) is None:  # it races instead
        return False
    ours, theirs = (real64(result).nan_to_num(0, 0, 0) for result in (got[name], expected))
    zeros, slack = (
        abs(float((ours == 0).double().mean() - (theirs == 0).double().mean())),
        8 / math.sqrt(theirs.numel()),
    )
    return zeros < slack / 2 and abs(rms(ours) - rms(theirs)) <= (0.25 + slack) * rms(theirs)


def _overflows(results: Results) -> int:
    """How many values are not finite, or so large that their squares would not be."""
    floats = [result for result in results.values() if is_float(result)]
    limits = [max(math.sqrt(torch.finfo(result.dtype).max), torch.finfo(torch.float16).max / 4) for result in floats]
    with serially(floats):
        return sum(int((~(real64(result).abs() < limit)).sum()) for result, limit in zip(floats, limits, strict=True))
