"""Tells a change of the program from a change of the platform, by what two runs' signatures show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..model.findings import Finding
from ..model.platforms import Platform, Program
from ..model.records import Record
from ..model.wording import as_facts, count, listed
from .compare import edits_in_names, pair_trainers
from .explain import describe_slot
from .origin import How

_LATE_STEP = 100
_RANDOM = "random numbers"
# Another of these seldom changes bits without the battery showing it.
_MINOR = frozenset({"CPU", "python", "libc"})
_OF_THE_CODE = (How.OTHER_OP.value, How.ONLY_ONE.value, How.NUMBER.value)
_TRACE_IT = "samebits check --revisions OLD_COMMIT -- COMMAND"


@dataclass(frozen=True)
class Changes:
    """From a first run to a second. Each entry is a clause."""

    program: tuple[str, ...]
    settings: tuple[str, ...]
    threads: str | None
    platform: tuple[str, ...]
    minor: tuple[str, ...]
    rounding: tuple[str, ...]  # the battery's ops whose results differ
    ops_compared: int

    @property
    def clauses(self) -> list[str]:
        rounding = [f"other bits in the test of {listed(self.rounding)}"] if self.rounding else []
        return [*self.program, *self.settings, *filter(None, [self.threads]), *self.platform, *self.minor, *rounding]

    @property
    def facts(self) -> tuple[tuple[str, str], ...]:
        battery = f"all {self.ops_compared} test ops give the same bits" if self.ops_compared else ""
        if self.rounding:
            battery = f"other bits in {listed(self.rounding, 8)}"
        rows = {
            "program": "; ".join(self.program) or "the same source files, arguments and pins",
            "settings": "; ".join(self.settings),
            "platform": "; ".join(filter(None, [self.threads, *self.platform, *self.minor]))
            or "the same versions, hardware and thread count",
            "signature": battery,
        }
        return as_facts(rows)


def changes_between(first: Platform, second: Platform) -> Changes:
    facts = _changed({**first.hardware, **first.versions}, {**second.hardware, **second.versions})
    variables = dict.fromkeys([*first.variables, *second.variables], "unset")
    if first.program.pins == second.program.pins:  # pins set some
        facts |= _changed(variables | first.variables, variables | second.variables)
    if (devices := [" and ".join(sorted(side.signature)) for side in (first, second)])[0] != devices[1]:
        facts["devices"] = f"devices {devices[0]}, then {devices[1]}"
    ours, theirs = (_by_op(side) if first.battery == second.battery else {} for side in (first, second))
    return Changes(
        program=tuple(_program_changes(first.program, second.program)),
        settings=tuple(_changed(first.settings, second.settings).values()),
        threads=f"{count(first.threads, 'thread')}, then {second.threads}" if first.threads != second.threads else None,
        platform=tuple(text for name, text in facts.items() if name not in _MINOR),
        minor=tuple(text for name, text in facts.items() if name in _MINOR),
        rounding=tuple(_changed(ours, theirs)),
        ops_compared=len(ours.keys() & theirs.keys()),
    )


def explain_change(
    first: Platform | None, second: Platform | None, finding: Finding, *, input_differs: bool = False
) -> Finding:
    """`finding` says where two runs differ; this adds why. `input_differs` is whether their batches do, too."""
    if first is None or second is None:
        why = "A record without a signature cannot tell a change of the code from one of the platform."
        return replace(finding, cause="unknown", summary=f"{finding.summary} {why}")
    changes = changes_between(first, second)
    cause, why, advice = _judge(changes, input_differs)
    if cause == "code-change" and (finding.step or 0) > _LATE_STEP:
        advice = (
            f"To find the first op that differs, resume from a checkpoint before step {finding.step}: "
            "samebits check --against RECORD --revisions OLD_COMMIT --steps N -- COMMAND_THAT_RESUMES"
        )
    summary, facts = f"{why} {finding.summary}", (*finding.facts, *changes.facts)
    return replace(finding, cause=cause, summary=summary, facts=facts, advice=advice)


def explain_edit(first: Platform | None, second: Platform | None, finding: Finding) -> Finding:
    """As `explain_change`, for two programs that were run here and traced. Their origin can tell more."""
    changes = changes_between(first or Platform(), second or Platform())
    has_moved = bool(changes.platform or (changes.rounding and not changes.settings))
    if finding.origin == How.KERNEL.value and has_moved != bool(changes.threads):
        cause = "platform" if has_moved else "threads"
    elif has_moved or changes.threads:
        is_the_codes = changes.program and finding.origin in _OF_THE_CODE and not changes.platform
        cause = "code-change" if is_the_codes else _judge(changes, input_differs=False)[0]
    else:
        cause = "code-change"
    facts = (("changed", "; ".join(changes.clauses)),) if changes.clauses else ()
    return replace(finding, cause=cause, facts=facts)


def _judge(changes: Changes, input_differs: bool) -> tuple[str, str, str]:
    """The cause, the reason for it, and what to do."""
    # A switch such as the matmul precision changes the battery's results too.
    rounding = () if changes.settings and not (changes.platform or changes.minor) else changes.rounding
    has_moved = bool(rounding or changes.platform)
    if changes.program and (has_moved or changes.threads):
        what = _how_it_rounds(rounding) if rounding else "so did the platform" if has_moved else "so did the threads"
        advice = f"Change one thing at a time. To compare the old and the new code on this machine: {_TRACE_IT}"
        return "unknown", f"The program changed, and {what}, so either may be the cause.", advice
    if changes.program:
        why = f"The program changed ({listed(changes.program)}), and the platform shows no change in rounding."
        return "code-change", why, f"To find the first op that differs, and its line: {_TRACE_IT}"
    # Rounding seldom reaches a batch, but a generator or a library that prepares data does.
    if input_differs and not (_RANDOM in rounding or changes.platform):
        advice = "Look for data or configuration files that changed, and for the order of a directory listing."
        return "unknown", "The program is the same as far as it is recorded, but it was given other input.", advice
    if has_moved:
        why = _how_it_rounds(rounding) if rounding else f"the platform is not ({listed(changes.platform)})"
        advice = (
            "Keep a record for each kind of machine and each set of versions. To see which ops depend on the CPU: "
            "samebits check --vary threads,isa -- COMMAND"
        )
        return "platform", f"The program is the same, but {why}.", advice
    if changes.threads:
        advice = "Use one thread count everywhere: set OMP_NUM_THREADS, or call torch.set_num_threads()."
        return "threads", f"The program is the same, but the thread count is not: {changes.threads}.", advice
    if changes.settings:
        why = f"The source files are the same, but torch's settings are not ({listed(changes.settings)})."
        return "unknown", why, "Find the configuration or the variable that chooses this setting."
    why = "Neither the program nor the platform changed, as far as they are recorded."
    if changes.minor:
        why = f"The program is the same. The platform is not ({listed(changes.minor)}), but no test op shows it."
    advice = (
        "Look for what is not recorded: data and configuration files, environment variables, other libraries, the "
        "date, and the order of a directory. Make sure that the job repeats itself: samebits check --runs 4 -- COMMAND"
    )
    return "unknown", why, advice


def _how_it_rounds(ops: Sequence[str]) -> str:
    rounded = [op for op in ops if not op.endswith(_RANDOM)]
    if not rounded:
        return "this machine draws other random numbers from the same seed"
    return f"this machine's {listed(rounded)} round{'s' * (len(rounded) == 1 and rounded[0][-1] != 's')} differently"


def _program_changes(first: Program, second: Program) -> list[str]:
    """A file that only one run had loaded is no evidence: what loads it would have changed too."""
    files = list(_changed(first.sources, second.sources))
    changes = [f"edits in {listed(files)}"] if files else []
    if first.main != second.main and first.sources.get(first.main) != second.sources.get(second.main):
        changes.append(f"{second.main or 'no script'} in place of {first.main or 'no script'}")
    if first.arguments and second.arguments and first.arguments != second.arguments:
        changes.append("other arguments")
    if first.pins != second.pins:
        changes.append(f"pins {','.join(first.pins) or 'none'}, then {','.join(second.pins) or 'none'}")
    return changes


def _changed(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, str]:
    common = (name for name in first if name in second)
    return {name: f"{name} {first[name]}, then {second[name]}" for name in common if first[name] != second[name]}


def _by_op(platform: Platform) -> dict[str, str]:
    return {
        op if device == "cpu" else f"{device} {op}": value
        for device, ops in platform.signature.items()
        for op, value in ops.items()
    }


def despite(first: Platform | None, second: Platform | None) -> tuple[tuple[str, str], ...]:
    """For runs that agree: the changes that their bits have survived, as a report's facts."""
    changes = changes_between(first, second).clauses if first and second else []
    return (("despite", "; ".join(changes)),) if changes else ()


def notes_on_names(first: Sequence[Record], second: Sequence[Record]) -> list[str]:
    """For runs that agree: what an edit has done to their tensors all the same."""
    renamed, extra = edits_in_names(pair_trainers(first, second)[0])
    notes = []
    if renamed:
        notes.append(
            f"Some tensors have new names, and were matched by their bits: {listed([s.name for s in renamed])}."
        )
    if extra:
        notes.append(f"Only one side has {listed(list(map(describe_slot, extra)))}, which could not be compared.")
    return notes
