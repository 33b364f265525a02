"""Says why a run's evidence is incomplete. With a gap, the verdict can never be `same`."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Sequence

from ..model.findings import Finding, Location
from ..model.plan import PLAN_VARIABLE
from ..model.records import DECISIVE, PROBE_FAILED, Record, world_size_of
from ..model.runs import Ending, Run
from ..model.statuses import cause_of_status
from .compare import may_be_swapped, pair_trainers, tasks_overlap
from .locations import relative_to

_OUTPUT_LINES = 10
_CONTAINER = (
    "Run samebits inside the container, or mount the working directory at the same path and pass the probe's "
    f'variables: docker run -v "$PWD:$PWD" -w "$PWD" -e PYTHONPATH -e {PLAN_VARIABLE} ...'
)
_BATCH = "Put samebits inside the batch script: samebits check -- srun python train.py"
_REMOTE = "Run samebits on the other machine: ssh HOST 'cd DIR && samebits check -- python train.py'"
_OUT_OF_REACH = {
    **dict.fromkeys(("docker", "podman", "nerdctl"), _CONTAINER),
    **dict.fromkeys(("sbatch", "qsub", "bsub"), _BATCH),
    "ssh": _REMOTE,
    "kubectl": "Make samebits the pod's command: samebits check -- python train.py",
}
_WAY_IN = (
    f"The probe enters Python 3.10 or later through PYTHONPATH and {PLAN_VARIABLE}. If the command sets PYTHONPATH, "
    "add to it (PYTHONPATH=$PYTHONPATH:.); if it uses python -I or -E, install samebits in that Python. For a "
    "container, ssh or sbatch, run samebits on the inside."
)
_FREE_SPACE = "Free some space, or put the store on another disk with --store DIR."
_RANK_ERROR = re.compile(r"\[rank\d+\]: [\w.]*(Error|Exception)\b")
_FRAME = re.compile(r'(?:\[rank\d+\]: )?  (?:File "(.*)", line \d+|  )')
_NOT_THE_USERS = re.compile(r"-packages/|/lib/python3[^/]*/|^<|/samebits/probe/")


def out_of_reach(command: Sequence[str]) -> Finding | None:
    """A command that would start the real job where it can be neither seen, stopped nor undone."""
    program = os.path.basename(command[0])
    if program not in _OUT_OF_REACH or any(PLAN_VARIABLE in word for word in command):
        return None
    summary = f"The probe cannot follow a job through {program}, so the command was not started."
    return Finding("environment", summary, advice=_OUT_OF_REACH[program])


def full_disk(path: str) -> Finding:
    return Finding("storage", f"The disk is full: there is no space left in {path}.", advice=_FREE_SPACE)


def gap_in(run: Run) -> Finding | None:
    name, trainers = run.name.capitalize(), run.trainers
    done = max((record.last_step for record in trainers), default=0)
    when = f"after step {done}" if done else "before its first step"
    if run.ending is Ending.INTERRUPTED:
        return Finding("cancelled", f"{name} was interrupted {when}.")
    if run.ending is Ending.OUT_OF_TIME:
        summary = f"{name} was stopped {when}, because the check's time was up."
        return Finding("time-limit", summary, advice="Raise --max-time, or lower --steps.")
    gap = _failure(run, name, when) or _stall(run, name, when) or _missing_steps(run, name)
    if gap is not None and run.refused:
        path, reason = run.refused[0]
        advice = f"{_FREE_SPACE} If the job may really change that file, pass --keep with its path."
        return Finding("storage", f"{name} was refused a write to {path}: {reason}.", advice=advice, output=gap.output)
    return full_disk(run.plan.store) if gap is not None and run.disk_full else gap


def unordered_jobs(first: Run, second: Run) -> Finding | None:
    """Steps that cannot be paired, so that a difference between them would prove nothing."""
    trainers = [[record.trainer for record in run.trainers if record.trainer] for run in (first, second)]
    pairs = [pair for pair in pair_trainers(first.trainers, second.trainers) if tasks_overlap(pair)]
    if any(trainer.threaded for run in trainers for trainer in run) or (pairs and all(map(may_be_swapped, pairs))):
        summary = "Several threads of one process train side by side, and their steps came in another order or differ."
    elif any(sum(trainer.in_pool for trainer in run) > 1 for run in trainers):
        summary = "A pool's workers train, and either took their tasks in another order or differ."
    else:
        return None
    return Finding(
        "unknown", summary, advice="Check one of those jobs by itself, or let them take turns with --pin one-worker."
    )


def _failure(run: Run, name: str, when: str) -> Finding | None:
    errors = [error for record in run.records for error in record.errors]
    errors += [line.partition(PROBE_FAILED)[2] for line in run.output if PROBE_FAILED in line]
    if errors:
        advice = "This may be a fault in samebits. SAMEBITS_DEBUG=1 prints the traceback for a bug report."
        return Finding("unknown", f"The probe failed in {run.name}: {errors[0]}", advice=advice)
    if run.ending is not Ending.EXITED or run.status == 0:
        return None
    advice = "Make the command run through, then check again."
    if run.name != "run 1":
        advice = (
            "An earlier run did not fail. The job may need a file that was undone (see --keep), or read memory "
            "that it never wrote (set MALLOC_PERTURB_=0 to leave fresh memory alone)."
        )
    if run.status is not None and run.status > 0:
        summary = f"{name} failed with exit status {run.status} {when}."
        return Finding("crash", summary, advice=advice, output=_telling_lines(run))
    number = -(run.status or -signal.SIGKILL)
    summary = f"{name} was ended by signal {number} ({signal.strsignal(number)}) {when}."
    return Finding(cause_of_status(-number)[0], summary, advice=advice, output=_telling_lines(run))


def _stall(run: Run, name: str, when: str) -> Finding | None:
    if run.ending not in (Ending.IDLE, Ending.TIMED_OUT):
        return None
    probe = os.path.join(run.plan.store, "probe", "")
    own = [(file, line) for file, line in run.stack if not (_NOT_THE_USERS.search(file) or file.startswith(probe))]
    where = tuple(Location(relative_to(f, run.plan.working_directory), line, "it was here") for f, line in own[:1])
    if run.ending is Ending.IDLE:
        cause, summary = "hang", f"{name} hung {when}: it was idle, and made no step for {run.waited:.0f} s."
    else:
        cause, summary = (
            "time-limit",
            f"{name} was stopped {when}: no step came for {run.waited:.0f} s, so it may hang.",
        )
    advice = "If the job only needs longer, pass --timeout SECONDS."
    return Finding(cause, summary, locations=where, advice=advice, output=run.output[-_OUTPUT_LINES:])


def _missing_steps(run: Run, name: str) -> Finding | None:
    tail, trainers = run.output[-_OUTPUT_LINES:], run.trainers
    if run.ending is Ending.UNPROBED:
        return Finding("environment", "The command loaded torch in a Python that the probe is not in.", advice=_WAY_IN)
    if not run.records:
        summary = "The probe did not get into any Python process of the command."
        return Finding("environment", summary, advice=_WAY_IN, output=tail)
    if not any(record.imports_torch for record in run.records):
        advice = f"Check that this is the training command. {_WAY_IN}"
        return Finding(
            "unknown", "The command never imported torch, as far as the probe saw.", advice=advice, output=tail
        )
    if not any(record.last_step and _has_state(record) for record in trainers):
        summary = f"{name} imported torch, but made no training step: no optimizer stepped and no weight changed."
        advice = "If the script trains with neither an optimizer nor backward(), call samebits.step(weights) each step."
        return Finding("unknown", summary, advice=advice, output=tail)
    world_size = world_size_of(trainers)
    if missing := sorted(set(range(world_size)) - {record.rank for record in trainers} if world_size > 1 else ()):
        listed = ", ".join(map(str, missing[:8])) + (", ..." if len(missing) > 8 else "")
        summary = f"In {run.name}, {len(missing)} of {world_size} ranks never reported a step: {listed}."
        advice = "Every rank must train, be started by this command, and see the store on a shared file system."
        return Finding("unknown", summary, ranks=tuple(missing), advice=advice, output=tail)
    for record in trainers:
        if record.last_step < run.plan.steps and (record.path in run.cut_short or not _ended_well(record)):
            how = record.exit or "was cut off"
            summary = f"In {run.name}, rank {record.rank} {how} after step {record.last_step}."
            return Finding("crash", summary, ranks=(record.rank,), output=_telling_lines(run))
    return None


def _has_state(record: Record) -> bool:
    return any(slot.kind in DECISIVE for slot in record.steps[-1].slots)


def _ended_well(record: Record) -> bool:
    """A pool ends its workers with a signal as a matter of course."""
    return record.exit == "" or (record.exit is None and record.trainer is not None and record.trainer.in_pool)


def _telling_lines(run: Run) -> tuple[str, ...]:
    """The end of the output; but not other ranks' echoes of a failure, nor a launcher's long report of it."""
    output = _without_our_frames(run.output, os.path.join(run.plan.store, "probe", ""))
    after_first_error = (i + 1 for i, line in enumerate(output) if _RANK_ERROR.match(line))
    launcher_report = (i for i, line in enumerate(output) if "torch/distributed/elastic/" in line)
    end = next(after_first_error, 0) or next(launcher_report, 0) or len(output)
    return tuple(output[:end][-_OUTPUT_LINES:])


def _without_our_frames(output: Sequence[str], probe: str) -> list[str]:
    """Wrappers that only passed the call on would seem to be at fault. An innermost frame of ours may be, and stays."""
    kept: list[str] = []
    ours: list[str] = []
    for line in output:
        frame = _FRAME.match(line)
        if frame and frame[1]:
            ours = [line] if frame[1].startswith(probe) else []
            kept += [] if ours else [line]
        elif frame and ours:
            ours.append(line)
        else:
            kept += [*ours, line]
            ours = []
    return kept + ours
