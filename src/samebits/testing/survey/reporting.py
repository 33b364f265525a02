"""Makes the survey's report of its rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...model.findings import Finding, Report, Verdict
from ...model.survey import BACKWARD, CURES, DOES_NOT_CURE, FORWARD, RAISES, SurveyedOp
from ...model.wording import count, first_few, listed

_MODE = {
    CURES: "deterministic mode cures it",
    RAISES: "deterministic mode raises",
    DOES_NOT_CURE: "deterministic mode does not cure it",
    None: "too rare to tell what deterministic mode does",
}
_LISTED = {True: "", False: "; not in torch's list", None: ""}
_CAVEAT = (
    "Not seen to vary does not mean deterministic: a rare race, another shape, dtype or layout, or another machine "
    "can still differ."
)


def report_of(
    rows: Sequence[SurveyedOp], setting: str, runs: int, threads: Sequence[int], notes: Sequence[str]
) -> Report:
    failed = [row for row in rows if row.error]
    findings = tuple(_findings(rows, threads))
    surveyed = _ops([row for row in rows if not row.error])
    if failed:
        names = first_few([f"{row.name} {row.direction}" for row in failed], 6)
        notes = [*notes, f"Could not be run: {names}. The first said: {failed[0].error}"]
    racing = {row.name for row in rows if row.varies_between_runs}
    if refused := [row.name for row in rows if row.deterministic_mode == RAISES and row.name not in racing]:
        notes = [*notes, f"Not seen to race, but deterministic mode raises: {', '.join(dict.fromkeys(refused))}."]
    if findings:
        summary = f"{_ops([row for row in rows if row.varies])} of {count(surveyed, 'op')} varied, with {setting}."
        notes = [*notes, f"Each was run {runs} times. {_CAVEAT}"]
    else:
        summary = f"None of {count(surveyed, 'op')} was seen to vary, with {setting}."
    verdict = Verdict.DIFFERENT if findings else Verdict.INCONCLUSIVE if failed else Verdict.SAME
    facts = {
        "runs": f"{runs} of each, half of them beside busy threads",
        "threads": listed([str(number) for number in sorted(threads)], 5),
        "batches": f"compared for {count(_ops([row for row in rows if row.varies_with_batch is not None]), 'op')}",
    }
    return Report(
        guarantee=None,
        verdict=verdict,
        summary=summary if surveyed else f"No op could be run, with {setting}.",
        findings=findings,
        notes=tuple(notes),
        facts=tuple(facts.items()),
        caveat=_CAVEAT if verdict is Verdict.SAME else None,
        ops=tuple(rows),
    )


def _findings(rows: Sequence[SurveyedOp], threads: Sequence[int]) -> Iterator[Finding]:
    if racing := [row for row in rows if row.varies_between_runs]:
        facts = tuple((r.name, f"{r.direction}: {_MODE[r.deterministic_mode]}{_LISTED[r.listed]}") for r in racing)
        summary = f"{count(_ops(racing), 'op')} varied between runs on the same inputs."
        yield Finding("kernel", summary, facts=facts, advice="Run `samebits check` to see whether your job meets one.")
    if by_threads := [row for row in rows if row.varies_with_threads]:
        counts = listed([str(number) for number in sorted(threads)], 5)
        summary = f"{count(_ops(by_threads), 'op')} varied between {counts} threads."
        yield Finding("threads", summary, facts=_by_direction(by_threads))
    if by_batch := [row for row in rows if row.varies_with_batch]:
        summary = f"{count(_ops(by_batch), 'op')} gave a row other bits in a batch of another size."
        yield Finding("kernel", summary, facts=_by_direction(by_batch))


def _ops(rows: Sequence[SurveyedOp]) -> int:
    return len({row.name for row in rows})


def _by_direction(rows: Sequence[SurveyedOp]) -> tuple[tuple[str, str], ...]:
    directions: dict[str, str] = {}
    for row in rows:
        directions[row.name] = "both" if row.name in directions else row.direction
    names = {way: [name for name in directions if directions[name] == way] for way in (FORWARD, BACKWARD, "both")}
    return tuple((way, ", ".join(some)) for way, some in names.items() if some)
