"""The pages on formats and causes name all that the code has."""

import dataclasses
import re
import typing

from manual import ROOT, prose

from samebits.diagnose.evidence import ACTIONS
from samebits.model.findings import Report
from samebits.model.pins import PINS
from samebits.model.records import Frame
from samebits.testing.kernels.reasons import REASONS

SOURCE = ROOT / "src" / "samebits"


def named_in(page, heading=""):
    text = prose(f"docs/reference/{page}")
    text = text.partition(f"## {heading}\n")[2].partition("\n## ")[0] if heading else text
    return {word for span in re.findall(r"`([^`]+)`", text) for word in re.findall(r"[\w-]+", span)}


def fields_of(kind):
    if not dataclasses.is_dataclass(kind):
        return {name for part in typing.get_args(kind) for name in fields_of(part)}
    return {each for name, part in typing.get_type_hints(kind).items() for each in {name} | fields_of(part)}


def found_in(folder, pattern, files):
    found = {name for path in (SOURCE / folder).rglob(files) for name in re.findall(pattern, path.read_text())}
    assert len(found) > 5
    return found


def test_every_field_of_the_report_is_described():
    assert fields_of(Report) - named_in("formats.md") - named_in("reports.md") == set()


def test_every_frame_and_event_is_described():
    assert {frame.value.decode() for frame in Frame} - named_in("formats.md") == set()
    assert found_in("watch", r'\.(?:event|finding)\("(\w+)"', "*.py") - named_in("formats.md", "Events") == set()


def test_every_cause_and_action_is_described():
    causes = {each.cause for each in (*PINS.values(), *REASONS.values())}
    causes |= found_in("diagnose/data", r'(?m)^cause = "([\w-]+)"', "*.toml")
    causes |= found_in("", r'(?:\bFinding\(\s*|\bcause=)"([\w-]+)"', "*.py")
    assert causes - named_in("causes.md", "Every cause") == set()
    assert set(ACTIONS) - named_in("causes.md", "Actions") == set()
