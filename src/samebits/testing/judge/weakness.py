"""Is the problem too easy? A kernel can pass a weak one and still be of no use."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from ...model.findings import Finding
from ...model.kernels import FORWARD, Input
from ...model.wording import first_few
from ..kernels.reasons import fault
from .accuracy import real64, rms
from .bench import Bench
from .cases import Case, rearranged, with_both_signs
from .subjects import CallError
from .values import Results, Tensor, bits, first_difference, is_float, is_plain, kept

_SEEDS = 3
_HARDLY = 0.01  # of the result's size


def cases_of(bench: Bench) -> list[Case]:
    """Inputs that ignore the seed are changed a little instead, so that a learnt answer fails."""
    first, *others = (bench.problem.make(bench.request.seed + number) for number in range(_SEEDS))
    if any(first.contents != case.contents for case in others):
        return [first, *others]
    others = [rearranged(case, number) for number, case in enumerate(others, 1)]
    if first.scalable and "scales" not in bench.request.skip:
        others = [case.scaled(1 - number / 7) for number, case in enumerate(others, 1)]
    if first.contents != others[0].contents:
        bench.channel.note("inputs() gives the same under every seed, so other values were derived from those.")
    return [first, *others]


def dependence(bench: Bench) -> Finding | None:
    """Warns of a result that hardly depends on the inputs. Without a reference, a constant one is a fault."""
    first, *others = ((bench.reference or bench.candidate).run(case) for case in bench.cases)
    if bench.reference is None and first and all(is_float(t) and t.numel() and t.isnan().all() for t in first.values()):
        return Finding("unknown", "It gives only NaN, and without a reference that proves nothing.")
    inputs_differ = any(case.contents != bench.cases[0].contents for case in bench.cases[1:])
    if not inputs_differ:
        if bench.reference is not None:
            bench.channel.warn_of_weakness("inputs() gives the same under every seed.")
        return None
    change = max((_change(first[name], other.get(name)) for other in others for name in first), default=1.0)
    are_finite = all(is_float(result) and real64(result).isfinite().all() for result in first.values())
    if bench.reference is None and not change and are_finite and _ignores_signs_and_scale(bench, first):
        summary = "It returns the same whatever its inputs are: it ignores them, or remembers its first answer."
        return fault("ignores-input", summary, bench.cases[1].input)
    if change < _HARDLY:
        by = f"by only {change:.1g} of its size" if change else "not at all"
        bench.channel.warn_of_weakness(f"under other seeds the result changes {by}, so it says little about a kernel.")
    return None


def _ignores_signs_and_scale(bench: Bench, results: Results) -> bool:
    with contextlib.suppress(CallError):
        case = bench.cases[0]
        scaled = (bench.candidate.run(case.scaled(scale)) for scale in (-3.0, 1e-3, 1e3))
        return bool(case.scalable) and all(bits(other) == bits(results) for other in scaled)
    return False


def _change(result: Tensor, other: Tensor | None) -> float:
    if other is None or other.shape != result.shape:
        return 1.0
    ours, theirs = (real64(tensor).nan_to_num(0, 0, 0) for tensor in (result, other))
    return rms(ours - theirs) / (rms(ours) or 1.0)


def beyond_the_problem(bench: Bench) -> Finding | None:
    """Inputs and weights that the problem never gives. Being wrong for those is a fault only if nothing is computed."""
    if bench.reference is None or bench.is_random:
        return None
    case = with_both_signs(bench.cases[0])
    if case is not None and (got := _wrong_result(bench, case)) is not None:
        if bits(list(got.values())) in (bits([tensor]) for tensor in kept(case.tensors).values()):
            summary = "It skips the work and returns its input, which passes only while no value is negative."
            return fault("skips-work", summary, case.input, mismatch=first_difference(got, bench.reference.run(case)))
        bench.channel.warn_of_weakness("inputs() gives no negative value, and with some the kernel is wrong.")
    case = bench.cases[0]
    if constant := [name for name, t in case.tensors.items() if is_plain(t) and is_float(t) and _is_constant(t)]:
        varied = case.derived(lambda name, tensor: _varied(tensor) if name in constant else tensor)
        if _wrong_result(bench, varied) is not None:
            text = f"it has constants in {first_few(constant, 3)}, and with other values there the kernel is wrong."
            bench.channel.warn_of_weakness(text)
    with _other_constants(bench) as names:
        case = dataclasses.replace(case, input=Input(case.input.seed, case.input.arguments, change="other weights"))
        if names and _wrong_result(bench, case) is not None:
            text = f"it has constants in {first_few(names, 3)}, and the kernel ignores those weights or keeps a copy."
            bench.channel.warn_of_weakness(text)
    return None


def _wrong_result(bench: Bench, case: Case) -> Results | None:
    oracle = bench.oracle_if_allowed(case, FORWARD)
    with contextlib.suppress(CallError):
        if oracle is not None and not oracle.accepts(got := bench.candidate.run(case)):
            return got
    return None


@contextlib.contextmanager
def _other_constants(bench: Bench) -> Iterator[list[str]]:
    """As the weight and the bias of a norm are, until it has been trained."""
    assert bench.reference is not None
    ours, theirs = bench.candidate.parameters(), bench.reference.parameters()
    saved = {name: t.detach().clone() for name, t in theirs.items() if name in ours and _is_constant(t)}

    def assign(values: Results) -> None:
        with torch.no_grad():
            for name, value in values.items():
                ours[name].copy_(value)
                theirs[name].copy_(value)

    assign({name: _varied(value) for name, value in saved.items()})
    try:
        yield list(saved)
    finally:
        assign(saved)


def _is_constant(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and tensor.element_size() > 1 and bool((tensor == tensor.flatten()[0]).all())


def _varied(tensor: Tensor) -> Tensor:
    return tensor + torch.rand_like(tensor) / 2
