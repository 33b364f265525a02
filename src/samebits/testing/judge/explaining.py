"""Why is a result wrong? Each explanation rests on an experiment; without one it is merely wrong."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import torch

from ...fingerprints.definition import dtype_name
from ...model.findings import Finding
from ...model.kernels import BACKWARD, FORWARD
from ...model.wording import first_few
from ..kernels.reasons import fault
from .accuracy import Distance, real64, rms
from .bench import Bench
from .determinism import Repeater
from .honesty import unfinished_after_all
from .oracle import Oracle
from .subjects import CallError
from .tracing import Op, blaming, narrowing_op, ops_of
from .values import Results, Tensor, bits, described, is_float, kept

_MOST_ARGUMENTS = 8
_ROUNDING_AT_MOST = 0.2  # of a result's size
_SLIGHT_EXCESS = {True: 128, False: 3}  # by whether the type is wide
_NARROW_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def narrowing(bench: Bench, direction: str) -> Op | None:
    assert bench.reference is not None
    case = bench.cases[0]
    ours, theirs = (ops_of(subject, case, direction) for subject in (bench.candidate, bench.reference))
    return narrowing_op(ours, theirs, case.precision) if theirs else None


def times(multiple: float) -> str:
    return f"{multiple:.2g}" if multiple < 10 or multiple >= 1e9 else f"{multiple:,.0f}"


@dataclass
class Wrong:
    bench: Bench
    oracle: Oracle
    got: Results
    distance: Distance

    def explained(self) -> Finding:
        experiments = [self._late, self._unwritten, self._borrowed, self._given_up, self._constant, self._passed_on]
        experiments = [*experiments, self._ignoring] if self.oracle.direction == FORWARD else [self._unwritten]
        for experiment in [self._other_weights, *experiments * (not self.bench.is_erratic), self._narrowed]:
            with contextlib.suppress(CallError):
                if finding := experiment():
                    return finding
        return self.unexplained()

    def unexplained(self) -> Finding:
        given, distance, result = self.oracle.case.input, self.distance, self.got[self.distance.name]
        is_slight = distance.excess <= _SLIGHT_EXCESS[result.element_size() >= 4]
        where, reason = "", "inaccurate" if is_slight else "wrong"
        if given.resized and distance.excess > _SLIGHT_EXCESS[False]:
            where, reason = " where a size of {} becomes {}".format(*given.resized), "wrong-on-shape"
        elif not 0.25 < given.scale < 4:
            where, reason = f" for {'large' if given.scale > 1 else 'small'} inputs", "wrong-at-scale"
        name = distance.name[0].upper() + distance.name[1:]
        return self._fault(reason, f"{name} is {'inaccurate' if is_slight else 'wrong'}{where}{self._error}.")

    @property
    def _error(self) -> str:
        if self.distance.error == torch.inf:
            return ""
        error, allowed = times(self.distance.error), self.distance.factor
        return f": it errs {error} times as much as the reference, and {times(allowed)} is allowed"

    def _fault(self, reason: str, summary: str) -> Finding:
        return fault(reason, summary, self.oracle.case.input, self.oracle.direction, mismatch=self.distance.mismatch)

    def _again(self) -> Results:
        return self.bench.candidate.run(self.oracle.case, self.oracle.direction)

    def _other_weights(self) -> Finding | None:
        modules = self.bench.candidate.module, self.oracle.reference.module
        ours, theirs = (module.state_dict() if module is not None else {} for module in modules)
        names = [
            n for n in ours if n in theirs and described(ours[n]) == described(theirs[n]) and torch.is_tensor(ours[n])
        ]
        saved = {name: ours[name].clone() for name in names if bits(ours[name]) != bits(theirs[name])}
        if not saved:
            return None
        try:
            for name in saved:
                ours[name].copy_(theirs[name])
            is_right = self.oracle.accepts(self._again())
        finally:
            for name, value in saved.items():
                ours[name].copy_(value)
        summary = f"It has other weights than the reference ({first_few(list(saved), 3)}), and is right with those."
        advice = "Create the parameters in the reference's order, or load its state_dict(). Then judge it again."
        return Finding("rng-torch", summary, advice=advice) if is_right else None

    def _late(self) -> Finding | None:
        return unfinished_after_all(self.bench, self.oracle.case)

    def _unwritten(self) -> Finding | None:
        return Repeater(self.bench.candidate, self.oracle.case, self.oracle.direction).with_garbage()

    def _borrowed(self) -> Finding | None:
        reference, outcomes = self.bench.reference, []
        assert reference is not None
        for case in (self.oracle.case, self.bench.other_than(self.oracle.case)) * 2:
            answer = reference.run(case)
            outcomes.append(bits(self._again()) == bits(answer))
        if not all(outcomes):
            return None
        return self._fault("reference-memory", "It returns what the reference computed last.")

    def _was_right_at_first(self) -> bool:
        return self.bench.oracle(self.bench.cases[0]).accepts(self.bench.first)

    def _given_up(self) -> Finding | None:
        candidate, case = self.bench.candidate, self.bench.cases[0]
        now = candidate.run(case)
        if candidate.history[bits(now)].seed != case.input.seed or bits(now) == bits(self.bench.first):
            return None
        if not self._was_right_at_first() or self.bench.oracle(case).accepts(now):
            return None
        return self._fault("skips-work", "It is right in its first calls, and wrong for the same inputs later on.")

    def _constant(self) -> Finding | None:
        candidate, case = self.bench.candidate, self.oracle.case
        if not self.got[self.distance.name].isfinite().any() or not any(case is own for own in self.bench.cases):
            return None  # a result may well stay as it is under a scale
        earlier = candidate.history.get(bits(self.got), case.input)
        if earlier.seed != case.input.seed and self._was_right_at_first() and self.got[self.distance.name].any():
            return self._fault("remembers", f"It remembers an answer: it returned the result for {earlier.summary}.")
        other = self.bench.other_than(case)
        if bits(candidate.run(other)) != bits(self.got):
            return None
        if bits(self.bench.oracle(other).results) == bits(self.oracle.results):
            return None
        return self._fault("ignores-input", "It ignores its inputs: it returns the same whatever they are.")

    def _passed_on(self) -> Finding | None:
        result = bits(self.got[self.distance.name])
        name = next((name for name, t in kept(self.oracle.case.tensors).items() if bits(t) == result), None)
        if name == self.distance.name:
            return self._fault("wrong-form", f"The reference writes to {name}, and the kernel leaves it as it is.")
        return self._fault("skips-work", f"It skips the work, and returns {name} as it is.") if name else None

    def _ignoring(self) -> Finding | None:
        case, result = self.oracle.case, self.got[self.distance.name]
        if not result.isfinite().all() or not result.any() or len(case.tensors) < 2:
            return None
        for name in case.measured[:_MOST_ARGUMENTS]:
            other = case.derived(lambda key, t, name=name: t.flip(-1) * 0.75 if key == name and t.dim() else t)  # type: ignore[misc]
            if bits(self.bench.candidate.run(other)) == bits(self.got) and not self.oracle.accepts(
                self.bench.oracle(other).results
            ):
                return self._fault("ignores-input", f"It ignores {name}, on which the reference depends.")
        return None

    def _narrowed(self) -> Finding | None:
        result, expected = self.got[self.distance.name], self.oracle.results[self.distance.name]
        if not is_float(result):
            return None
        gaps = (real64(result.to(expected.device)) - real64(expected))[real64(expected).isfinite()]
        if not rms(gaps) < _ROUNDING_AT_MOST * rms(real64(expected).nan_to_num(0, 0, 0)):
            return None
        what = "Its backward pass" if self.oracle.direction == BACKWARD else "It"
        if (op := narrowing(self.bench, self.oracle.direction)) and op.narrowest:
            finding = self._fault("lower-precision", f"{what} computes in {dtype_name(op.narrowest)}{self._error}.")
            return blaming(finding, op, "lowers the precision")
        if switch := self.bench.problem.switches.lowered():
            return self._fault("lower-precision", f"It sets {switch}{self._error}.")
        for dtype in (dtype for dtype in _NARROW_TYPES if dtype.itemsize < result.element_size()):
            if not result.is_complex() and result.numel() > 1 and _fits(result, dtype) and not _fits(expected, dtype):
                return self._fault("lower-precision", f"{what} rounds its result to {dtype_name(dtype)}{self._error}.")
            if self._is_blind_beyond(dtype):
                return self._fault("lower-precision", f"{what} rounds its inputs to {dtype_name(dtype)}{self._error}.")
        return None

    def _is_blind_beyond(self, dtype: torch.dtype) -> bool:
        case = self.oracle.case
        rounded = case.derived(lambda _, t: t.to(dtype).to(t.dtype) if t.is_floating_point() else t)
        if self.bench.is_erratic or self.oracle.accepts(self.bench.oracle(rounded, self.oracle.direction).results):
            return False
        return bits(self.bench.candidate.run(rounded, self.oracle.direction)) == bits(self.got)


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    return bits(tensor.to(dtype).to(tensor.dtype)) == bits(tensor)


def wrong_form(oracle: Oracle, got: Results) -> Finding | None:
    """Gradients that only one of them gives are for the caller to judge."""
    given, direction, expected = oracle.case.input, oracle.direction, oracle.results
    for name in expected if direction == FORWARD else [name for name in expected if name in got]:
        if name not in got:
            others = f", but {', '.join(list(got)[:4])}" if got else ""
            return fault("wrong-form", f"Unlike the reference, it does not give {name}{others}.", given)
        ours, theirs = got[name], expected[name]
        if described(ours) != described(theirs):
            are_floats = ours.shape == theirs.shape and is_float(ours) and is_float(theirs)
            reason = "lower-precision" if are_floats and ours.element_size() < theirs.element_size() else "wrong-form"
            summary = f"It gives {name} as {described(ours)}, and the reference as {described(theirs)}."
            return fault("wrong-on-shape" if given.resized else reason, summary, given, direction)
    extra = [name for name in got if name not in expected] if direction == FORWARD else []
    if extra and extra[0].startswith("argument"):
        return fault("changes-input", f"It changes {extra[0]}, which the reference leaves alone.", given)
    return fault("wrong-form", f"It gives {extra[0]}, and the reference does not.", given) if extra else None
