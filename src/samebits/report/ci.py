"""The report for a CI system: JUnit XML, and GitHub's annotations."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from ..model.findings import Finding, Location, Report, Verdict
from ..model.wording import printable
from .facts import finding_facts, fix_facts, place_name
from .secrets import mask_report

_MOST_ANNOTATIONS = 10  # GitHub shows no more of one step
_NOT_XML = re.compile("[\ufffe\uffff]")


def render_junit(report: Report) -> str:
    """One test, named by the command, so that its name stays the same whether it passes or not."""
    report, status = mask_report(report), report.verdict.exit_status
    counts = {"tests": "1", "failures": str(int(status == 1)), "errors": str(int(status == 3)), "skipped": "0"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="samebits")
    case = ElementTree.SubElement(
        suite, "testcase", classname="samebits", name=_plain(report.command or report.guarantee or "report")
    )
    if status:
        first = report.findings[0] if report.findings else Finding("unknown", "")
        if place := _line_of_code(first):
            case.attrib |= {"file": _plain(_in_repository(place.file)), "line": str(place.line)}
        message = _plain(f"{report.verdict.value}: {report.summary} {first.summary}".strip())
        problem = ElementTree.SubElement(case, "failure" if status == 1 else "error", message=message)
        problem.set("type", _plain(first.cause))
        problem.text = "\n\n".join(_paragraph(_lines(finding)) for finding in report.findings)
    notes = [f"Note: {note}" for note in report.notes]
    said = [f"{report.verdict.value}: {report.summary}", *notes]
    ElementTree.SubElement(case, "system-out").text = _paragraph(said)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def render_annotations(report: Report) -> list[str]:
    """Workflow commands, one to a line. A finding with no line of the user's is shown on the run's summary."""
    report, commands = mask_report(report), []
    level = {0: "notice", 1: "error", 3: "warning"}[report.verdict.exit_status]
    if report.job is not None and report.job.status == 0 and report.verdict is Verdict.FAULTY:
        level = "warning"  # the step passes, as the job came through
    findings = report.findings or [Finding("", "")] * (level != "notice")
    for finding in findings[:_MOST_ANNOTATIONS]:
        place = _line_of_code(finding)
        properties = {"file": _in_repository(place.file), "line": str(place.line)} if place else {}
        properties["title"] = f"samebits: {report.verdict.value}" + f" ({finding.cause})" * bool(finding.cause)
        listed = ",".join(f"{key}={_escaped(_plain(value), '%:,')}" for key, value in properties.items())
        message = _paragraph([report.summary, *filter(None, _lines(finding))])
        commands.append(f"::{level} {listed}::" + _escaped(message, "%\n"))
    return commands


def _lines(finding: Finding) -> Iterator[str]:
    yield finding.summary
    yield from (f"{label}: {text}" if label else text for label, text in finding_facts(finding))
    for place in finding.locations[:3]:
        text = dict(place.source).get(place.line, "").strip()
        yield place_name(place) + f" ({place.note})" * bool(place.note) + f": {text}" * bool(text)
    yield from (f"{label}: {text}" for label, text in fix_facts(finding))


def _line_of_code(finding: Finding) -> Location | None:
    return next((place for place in finding.locations if not place.is_evidence and place.line > 0), None)


def _in_repository(file: str) -> str:
    """A report's paths start from the working directory, and a CI system's from the top of the checkout."""
    if "\0" in file:
        return file
    top, path = os.environ.get("GITHUB_WORKSPACE") or os.environ.get("CI_PROJECT_DIR"), os.path.realpath(file)
    if top and os.path.isfile(path) and path.startswith(os.path.join(os.path.realpath(top), "")):
        return os.path.relpath(path, os.path.realpath(top))
    return file


def _paragraph(lines: Iterator[str] | Sequence[str]) -> str:
    return "\n".join(map(_plain, lines))


def _plain(text: str) -> str:
    return _NOT_XML.sub("?", printable(text))


def _escaped(text: str, special: str) -> str:
    return "".join(f"%{ord(letter):02X}" if letter in special else letter for letter in text)
