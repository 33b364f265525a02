"""Shows on one machine whether the bits survive another thread count or instruction set."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from ...analysis.baseline import changes_between
from ...analysis.origin import How
from ...model.findings import Finding, Report, Verdict
from ...model.runs import Run
from ...model.wording import count, listed, where_in_words
from ...runs.launch import Launcher, Setup
from ..arms import Arm, repeat, require_same_ranks, start
from ..locate import explain_traced
from ..reports import inconclusive, report_of
from ..request import Request
from .duel import Duel, settle

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# MKL picks its kernels by the CPU's maker too. Its compatible ones stand for another maker's.
_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_CBWR": "COMPATIBLE"}
_NO_AVX = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}


@dataclass(frozen=True)
class _Variable:
    cause: str
    trials: Callable[[Run], Iterator[tuple[str, Mapping[str, str]]]]  # each with its name, given the plain run
    effect: Callable[[Run, Run], str | None]  # what was really different in a varied run
    advice: Callable[[Run, Arm], str]
    no_effect: Finding


def _threads_of(run: Run) -> list[int]:
    return sorted({step.threads for record in run.trainers for step in record.steps if step.number})


def _other_thread_counts(plain: Run) -> Iterator[tuple[str, Mapping[str, str]]]:
    """Some kernels split their work only among more than two. MKL would cut a count down to the cores."""
    usual = _threads_of(plain)[-1]
    for threads in (2 if usual == 1 else 1, 4 if usual < 4 else usual - 1):
        yield count(threads, "thread"), {**dict.fromkeys(_THREAD_VARIABLES, str(threads)), "MKL_DYNAMIC": "FALSE"}


def _effect_on_threads(plain: Run, varied: Run) -> str | None:
    before, after = _threads_of(plain), _threads_of(varied)
    return f"{count(after[-1], 'thread')} in place of {before[-1]}" if before != after else None


def _advice_on_threads(plain: Run, _varied: Arm) -> str:
    return (
        f"Torch takes its thread count from the machine. Fix it: call torch.set_num_threads({_threads_of(plain)[-1]}) "
        "at the start, or set OMP_NUM_THREADS alike everywhere. --pin one-thread also does, at the cost of speed."
    )


def _other_instruction_sets(plain: Run) -> Iterator[tuple[str, Mapping[str, str]]]:
    """What the user has set travels with the job, and is left alone."""
    has_avx2 = plain.lead.platform and plain.lead.platform.hardware.get("instruction set") in ("AVX2", "AVX512")
    trials = {"another CPU's AVX2 kernels": _AVX2} if has_avx2 else {}
    if "ATEN_CPU_CAPABILITY" not in os.environ:
        trials["kernels without vector instructions"] = _NO_AVX
    for name, variables in trials.items():
        if free := {key: value for key, value in variables.items() if key not in os.environ}:
            yield name, free


def _effect_on_kernels(plain: Run, varied: Run) -> str | None:
    before, after = plain.lead.platform, varied.lead.platform
    rounding = changes_between(before, after).rounding if before and after else ()
    return f"kernels that give other bits in {listed(rounding, 8)}" if rounding else None


def _advice_on_kernels(plain: Run, varied: Arm) -> str:
    variables = " ".join(f"{name}={value}" for name, value in varied.setup.variables.items())
    return (
        "Keep a record for each kind of CPU. Or make all x86 machines take the same kernels, which can be much "
        f"slower: export {variables}"
    )


VARIABLES = {
    "threads": _Variable(
        "threads",
        _other_thread_counts,
        _effect_on_threads,
        _advice_on_threads,
        Finding(
            "unknown",
            "The thread count could not be varied: the script, its command or a pin sets its own.",
            advice="If that count is a constant, it moves with the job, and there is nothing to check. If it comes "
            "from the machine, as os.cpu_count() does, compare two counts with --versus.",
        ),
    ),
    "isa": _Variable(
        "platform",
        _other_instruction_sets,
        _effect_on_kernels,
        _advice_on_kernels,
        Finding(
            "unknown",
            f"The instruction set could not be varied: this CPU has no other kernels, or {listed(list(_AVX2))} are "
            "set already.",
            advice="Make a record here, and check --against it on the other machine.",
        ),
    ),
}


def check_variations(launcher: Launcher, request: Request) -> Report:
    plain = Arm("the job as it is", "plain")
    start(launcher, plain, request.steps, 0)
    agreed: list[tuple[str, Arm]] = []
    different: list[Report] = []
    gaps: list[Finding] = []
    for name in request.vary:
        outcomes = list(_vary(launcher, request, plain, name))
        agreed += [(effect, arm) for effect, arm, report in outcomes if report is None]
        different += [report for _, _, report in outcomes if report is not None]
        gaps += [] if outcomes else [VARIABLES[name].no_effect]
    survived = listed([effect for effect, _ in agreed]) if agreed else ""
    notes = [f"The bits were the same with {survived}."] * bool(agreed)
    if different:
        findings = tuple(report.findings[0] for report in different)
        summary, notes = " ".join(report.summary for report in different), notes + [gap.summary for gap in gaps]
        apart = different[0].drift if len(different) == 1 else None
        return replace(different[0], summary=summary, findings=findings, notes=tuple(notes), drift=apart)
    if request.runs > 2 and (rerun := repeat(launcher, plain, request.runs)).verdict is not Verdict.SAME:
        return rerun
    runs = [*plain.runs, *(arm.run for _, arm in agreed)]
    if gaps:
        summary = "Not everything that was asked for could be varied."
        return replace(inconclusive(gaps[0], runs), summary=summary, findings=tuple(gaps), notes=tuple(notes))
    report = report_of(Verdict.SAME, f"The bits were the same with {survived}.", runs)
    caveat = "Only the CPU's work was varied. Another GPU, other library versions or a later step can still differ."
    return replace(report, caveat=caveat)


def _vary(launcher: Launcher, request: Request, plain: Arm, name: str) -> Iterator[tuple[str, Arm, Report | None]]:
    """The trials that took effect, up to the first that changed the bits."""
    variable, base = VARIABLES[name], str(launcher.store.working_directory)
    for number, (trial, variables) in enumerate(variable.trials(plain.run), 1):
        varied = Arm(trial, f"{name}-{number}", Setup(variables=variables, signs=True))
        require_same_ranks(plain.run.trainers, start(launcher, varied, request.steps, 1).trainers, (plain.name, trial))
        effect = variable.effect(plain.run, varied.run)

        def name_cause(finding: Finding, varied: Arm = varied, effect: str | None = effect) -> Finding:
            if effect is None:  # the variables reached something other than torch
                return finding
            summary = finding.summary
            if finding.origin in (How.KERNEL.value, How.RANDOM.value):
                verb = "rounds differently" if finding.origin == How.KERNEL.value else "draws other numbers"
                summary = f"{finding.op} {verb} with {varied.name}, given the same inputs."
            facts, advice = (("varied", effect),), variable.advice(plain.run, varied)
            return replace(finding, cause=variable.cause, summary=summary, facts=facts, advice=advice)

        locate = functools.partial(explain_traced, base=base, names=(plain.name, varied.name))
        duel = Duel(plain, varied, locate, name_cause)
        if (step := duel.step) is not None:
            summary = f"With {trial}, the run differs {where_in_words(step)}."
            yield trial, varied, settle(launcher, duel, summary, request.runs)
            return
        if effect is not None:
            yield trial, varied, None
        elif name == "threads":  # another count would be ignored too
            return
