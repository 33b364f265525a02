"""For a kernel: one more run, which captures the op's inputs, replays it and leaves a reproducer."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ..analysis.locations import relative_to
from ..analysis.origin import How
from ..model.errors import StoppedError
from ..model.findings import Finding, Kernel
from ..model.plan import Capture
from ..model.records import Record
from ..runs.launch import Launcher
from ..runs.reading import read_trace
from .locate import Traces


def with_replay(launcher: Launcher, finding: Finding, traces: Traces, notes: list[str]) -> Finding:
    origin, difference, plan = traces.origin, traces.difference, traces.runs[0].plan if traces.runs else None
    if origin is None or difference is None or plan is None or plan.window is None or origin.how is not How.KERNEL:
        return finding
    op = origin.op
    earlier = read_trace(difference.pair[0].path, op.step)[: op.index]
    call = sum((other.operator.name, other.step) == (op.operator.name, op.step) for other in earlier)
    capture = Capture(op.operator.name, op.step, call, difference.pair[0].rank)
    window = dataclasses.replace(plan.window, first=op.step, last=op.step, sources=False, capture=capture)
    try:
        launcher.require_budget()
    except StoppedError as error:
        notes.append(f"{op.operator.name} was not replayed, because {error}.")
        return finding
    run = launcher.launch(launcher.next_name("replay"), op.step, plan.variation, window, _has_replayed, plan.pins)
    replay = next((record.replay for record in run.records if record.replay), None)
    if replay is None or replay.error:
        notes.append(
            f"{op.operator.name} could not be replayed: {replay.error if replay else 'the run did not reach it'}."
        )
        return finding
    written = Path(run.plan.reproducer)
    target = launcher.folder / run.name.replace("replay", "reproducer").removesuffix(" 1").replace(" ", "_")
    for file in written.parent.glob(f"{written.stem}.*"):  # out of the run's folder, which may be pruned
        file.rename(target.with_suffix(file.suffix))
    reproducer = relative_to(f"{target}.py", plan.working_directory)
    return dataclasses.replace(finding, kernel=Kernel(replay.kernel, replay.replays, replay.results, reproducer))


def _has_replayed(records: Sequence[Record]) -> bool:
    return any(record.replay for record in records)
