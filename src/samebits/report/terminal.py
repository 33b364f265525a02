"""The report on one screen."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from rich.text import Text

from ..model.findings import Finding, Location, Report, Verdict
from ..model.wording import printable
from .facts import (
    CHANGE_TITLE,
    caveat,
    changes,
    coverage_facts,
    dedented,
    finding_facts,
    fix_facts,
    footer,
    place_name,
    stack_title,
)

_STYLES = {0: "bold green", 1: "bold red", 3: "bold yellow"}  # by exit status
_CHANGE_STYLES = {"+": "green", "-": "red"}
_FURTHER_LOCATIONS, _SHOWN_STACKS, _SHOWN_FRAMES = 2, 8, 6
_TALLIED_FINDINGS = 5


def render_terminal(report: Report, width: int) -> Text:
    return Text("\n").join(_lines(report, width))


def _lines(report: Report, width: int) -> Iterator[Text]:
    yield from _labelled(f"{report.verdict.value}: ", _STYLES[report.verdict.exit_status], report.summary, width)
    if report.drift is not None:
        yield from _labelled("", "", report.drift.summary, width)
    shown = report.findings[:_TALLIED_FINDINGS] if report.tally else report.findings
    for number, finding in enumerate(shown, 1):
        if report.verdict in (Verdict.DIFFERENT, Verdict.FAULTY) or report.candidates:
            yield Text()
        yield from _finding(finding, f"{number}. " if len(report.findings) > 1 else "", width)
    if len(shown) < len(report.findings):
        yield from (Text(), Text(f"And {len(report.findings) - len(shown)} more, which --json and --html list."))
    for change in changes(report):
        yield from (Text(), Text(CHANGE_TITLE, "bold"))
        yield from (Text(f"  {printable(line)}", _CHANGE_STYLES.get(line[:1], "")) for line in change)
    if report.verdict in (Verdict.SAME, Verdict.HEALTHY) or report.job or report.tally or len(report.candidates) > 1:
        yield from _facts(coverage_facts(report), width)
        if left_open := caveat(report):
            yield Text()
            yield from _labelled("", "", left_open, width)
        elif report.notes:
            yield Text()
    for note in report.notes:
        yield from _labelled("Note: ", "bold yellow", note, width)
    if text := footer(report):
        yield Text(printable(text), "dim")


def _finding(finding: Finding, label: str, width: int) -> Iterator[Text]:
    yield from _labelled(label, "bold", finding.summary, width, "bold")
    yield from _facts(finding_facts(finding), width)
    if code := [location for location in finding.locations if not location.is_evidence]:
        yield from (Text(), _place(code[0]), *_source(code[0], width))
        yield from map(_place, code[1 : 1 + _FURTHER_LOCATIONS])
    for number, cited in enumerate(location for location in finding.locations if location.is_evidence):
        yield from [Text()] * (not number)
        yield _place(cited)
        for _, text in cited.source:
            yield from _labelled("    ", "", text, width)
    for stack in finding.stacks[:_SHOWN_STACKS]:
        yield from (Text(), Text(f"  {printable(stack_title(stack))}"))
        yield from (Text(f"    {printable(frame)}", "dim") for frame in stack.frames[:_SHOWN_FRAMES])
    if finding.output:
        yield from (Text(), Text("  The end of the job's output:", "dim"))
        yield from (Text.assemble(("  | ", "dim"), printable(line[:300])) for line in finding.output)
    if facts := fix_facts(finding):
        yield Text()
    for name, text in facts:
        yield from _labelled(f"{name + ':':6}", "bold", text, width)


def _source(location: Location, width: int) -> Iterator[Text]:
    digits = len(str(location.source[-1][0])) if location.source else 0
    for number, text in dedented(location):
        row = printable(f"{number:>{digits}} | {text}").rstrip()
        yield Text(f"  > {row}", "bold") if number == location.line else Text(f"    {row}"[:width], "dim")


def _place(location: Location) -> Text:
    note = f"  ({location.note})" if location.note else ""
    return Text.assemble("  ", (printable(place_name(location)), "cyan"), (printable(note), "dim"))


def _facts(facts: list[tuple[str, str]], width: int) -> Iterator[Text]:
    if facts:
        yield Text()
    for label, value in facts:
        yield from _labelled(f"  {label:{max(len(name) for name, _ in facts)}}  ", "dim", value, width)


def _labelled(label: str, label_style: str, text: str, width: int, style: str = "") -> Iterator[Text]:
    """Wrapped with a hanging indent. Paths and flags stay whole, so that they can be copied."""
    room = max(width - len(label), 20)
    lines = textwrap.wrap(printable(text), room, break_long_words=False, break_on_hyphens=False)
    for number, line in enumerate(lines):
        yield Text.assemble((" " * len(label) if number else label, label_style), (line, style))
