"""The labelled facts that every renderer shows."""

from __future__ import annotations

import textwrap
import time
from collections.abc import Sequence

from ..model.findings import Device, Entry, Experiment, Finding, Kernel, Location, Report, Stack
from ..model.wording import count, duration, first_few, ranks_in_words

SHOWN_ENTRIES = 10
CHANGE_TITLE = "The change, in outline. Check again to prove it:"
_NAME_LENGTH = 100
_SAME_ADVICE = "A rare race, a later step or another machine can still differ. For more, raise --runs and --steps."
_STEP_SOURCES = {"backward": "found from backward passes", "marker": "marked by samebits.step()"}


def finding_facts(finding: Finding) -> list[tuple[str, str]]:
    ranks = finding.ranks or ()
    kernel = finding.kernel
    is_explained = finding.action or (finding.facts and (finding.step is not None or finding.cause != "unknown"))
    facts = {
        "cause": finding.cause if is_explained or finding.size or finding.fix or finding.ruled_out else None,
        "step": "0 (the initial weights)" if finding.step == 0 else finding.step,
        "op": finding.op,
        "module": finding.module,
        "rank" if len(ranks) == 1 else "ranks": ", ".join(map(str, ranks[:12])) + (", ..." if len(ranks) > 12 else ""),
        "size": finding.size and finding.size.summary,
        "kernel": kernel and kernel.name,
        "replay": kernel and _replay(kernel),
        "ruled out": finding.ruled_out and f"the runs still differ with the pins {', '.join(finding.ruled_out)}",
    }
    known = [(label, str(value)) for label, value in facts.items() if value]
    return [*known, *finding.facts, *_incident_facts(finding), *_entries(finding)]


def _incident_facts(finding: Finding) -> list[tuple[str, str]]:
    facts = {
        "node": finding.node,
        "GPU": first_few([_gpu(gpu, finding.node) for gpu in finding.gpus], 8),
        "XID": ", ".join(map(str, finding.xids)),
        "time": finding.time and clock(finding.time),
        "action": finding.action,
        "lost": f"{finding.gpu_hours:g} GPU-hours" if finding.gpu_hours else finding.lost and duration(finding.lost),
        "proof": finding.replayed and finding.replayed.summary,
    }
    return [(label, str(value)) for label, value in facts.items() if value]


def clock(moment: float, has_year: bool = True) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S" if has_year else "%b %d %H:%M:%S", time.localtime(moment))
    except (OverflowError, OSError, ValueError):
        return "no valid time"


def _gpu(gpu: Device, node: str | None) -> str:
    name = gpu.pci if gpu.index is None else f"{gpu.index} ({gpu.pci})" if gpu.pci else str(gpu.index)
    return f"{name or 'one'}{f' of {gpu.node}' * (gpu.node not in (None, node))}"


def place_name(location: Location) -> str:
    return location.file if location.is_evidence and not location.line else f"{location.file}:{location.line}"


def dedented(location: Location) -> list[tuple[int, str]]:
    lines = textwrap.dedent("\n".join(text.replace("\n", " ") for _, text in location.source)).split("\n")
    return [(number, text) for (number, _), text in zip(location.source, lines, strict=False)]


def stack_title(stack: Stack) -> str:
    return f"{ranks_in_words(stack.ranks).capitalize()}, {stack.state}:"


def entries_in_words(entries: Sequence[Entry]) -> list[str]:
    return [f"{_shortened(entry.name)}: {entry.summary}" for entry in entries]


def _entries(finding: Finding) -> list[tuple[str, str]]:
    texts = entries_in_words(finding.entries[:SHOWN_ENTRIES])
    if len(finding.entries) > SHOWN_ENTRIES:
        texts.append(f"and {len(finding.entries) - SHOWN_ENTRIES} more, which --json lists")
    label = "damaged" if finding.cause == "corruption" and finding.ranks is None else "differ"
    return [("" if number else label, text) for number, text in enumerate(texts)]


def _shortened(name: str) -> str:
    return name if len(name) <= _NAME_LENGTH else f"{name[: _NAME_LENGTH // 4]}...{name[-_NAME_LENGTH // 2 :]}"


def _replay(kernel: Kernel) -> str:
    results = f"{count(kernel.results, 'distinct result')} in {kernel.replays} replays of the same inputs"
    doubt = ", which does not exclude a race" * (kernel.results == 1)
    return f"{results}{doubt}; to repeat: python {kernel.reproducer}, or give that file to samebits kernel"


def fix_facts(finding: Finding) -> list[tuple[str, str]]:
    fix = finding.fix
    cost = None
    if fix is not None and fix.cost is not None:
        ratio = f"{fix.cost:.2f}x the step time"
        cost = f"Within the noise of these runs ({ratio})." if fix.cost_within_noise else f"{ratio}."
    facts = {"Fix": fix and fix.summary, "Cost": cost, "Next": finding.advice}
    return [(label, text) for label, text in facts.items() if text]


def changes(report: Report) -> list[tuple[str, ...]]:
    """Findings that have one cure show it once."""
    return list(dict.fromkeys(found.fix.change for found in report.findings if found.fix and found.fix.change))


def coverage_facts(report: Report) -> list[tuple[str, str]]:
    coverage = report.coverage
    if coverage is None:
        return list(report.facts)
    sources = [_STEP_SOURCES[source] for source in coverage.steps_from if source in _STEP_SOURCES]
    threads = " or ".join(map(str, coverage.threads)) + (" thread" if coverage.threads == (1,) else " threads")
    steps = count(report.steps, "step") + (f" ({', '.join(sources)})" if sources else "")
    parts = [count(coverage.runs, "run"), steps, count(coverage.ranks, "rank"), threads]
    facts = {
        "covers": ", ".join(parts) + (f", on {' and '.join(coverage.devices)}" if coverage.devices else ""),
        "compared": f"{count(coverage.tensors, 'tensor')} a step: loss, gradients, weights, buffers, optimizer state",
        "varied": ", ".join(coverage.provoked),
        "pinned": ", ".join(report.pins),
        **dict(report.facts),
    }
    return [(label, text) for label, text in facts.items() if text]


def caveat(report: Report) -> str | None:
    """What a good verdict leaves open."""
    is_good = report.verdict.exit_status == 0
    return report.caveat or (_SAME_ADVICE if is_good and report.coverage else None)


def proves_fix(experiment: Experiment, report: Report) -> bool:
    """A fix's pins include those that the user gave."""
    fixes = (finding.fix for finding in report.findings if finding.fix and finding.fix.proved)
    return experiment.outcome == "agreed" and any({*experiment.pins, *report.pins} == set(f.pins) for f in fixes)


def footer(report: Report) -> str | None:
    if report.folder is None:
        return None
    if report.job is not None:
        return f"Exit status {report.job.status}. The report and the events are in {report.folder}"
    whose = "its" if report.launches == 1 else "their"
    return f"{count(report.launches, 'launch', 'launches')}; {whose} output and files are in {report.folder}"
