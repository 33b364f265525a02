"""What any release has stored still opens. The samples are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from command_line import write

from samebits import fingerprint
from samebits.model.errors import FormatError
from samebits.model.records import Kind
from samebits.runs.reading import read_record, read_samples, read_trace
from samebits.runs.recording import read_recording
from samebits.runs.store import Store
from samebits.watch.ledger import JobFolder

SAMPLES = Path(__file__).parent / "1"
RECORD = SAMPLES / "traced.record"


def test_a_record_of_format_1():
    record = read_record(str(RECORD))
    assert ([step.number for step in record.steps], record.trainer.steps_from, record.exit) == (
        [0, 1, 2],
        "optimizer",
        "",
    )
    assert record.steps[1].loss == 2.0
    assert record.steps[1].by_slot()[Kind.WEIGHT, "weight"] == fingerprint(torch.full((1, 2), 0.5)).value
    assert read_samples(str(RECORD), 2) == {"gradient:bias": [2.0]}
    (product,) = (op for op in read_trace(str(RECORD), 1) if op.operator.name == "aten.addmm")
    assert (product.site.lines[0][:2], product.site.module, len(product.inputs)) == (
        ("/project/train.py", 6),
        "Linear",
        3,
    )


def test_a_recording_of_format_2():
    recording = read_recording(SAMPLES.with_name("2") / "two-ranks.rec")
    assert ([record.rank for record in recording.trainers], recording.last_step, recording.cut_off) == (
        [0, 1],
        3,
        False,
    )
    assert recording.platform.versions["torch"].startswith("2.13") and recording.platform.signature["cpu"]["matmul"]
    steps = recording.trainers[1].steps
    assert steps[0].by_slot()[Kind.WEIGHT, "weight"] == fingerprint(torch.ones(1, 2)).value
    assert (steps[1].loss, steps[3].by_slot()[Kind.OPTIMIZER, "bias/step"]) == (
        5.0,
        fingerprint(torch.tensor(3.0)).value,
    )


def test_a_record_cut_off_anywhere_reads_up_to_its_last_whole_step(tmp_path):
    data, whole = RECORD.read_bytes(), read_record(str(RECORD)).steps
    counts = []
    for size in range(len(data) + 1):
        (tmp_path / "cut").write_bytes(data[:size])
        steps = read_record(str(tmp_path / "cut")).steps
        assert [step.fingerprints for step in steps] == [step.fingerprints for step in whole[: len(steps)]]
        counts.append(len(steps))
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2, 3}


@pytest.mark.parametrize(("position", "message"), [(0, "not a samebits record"), (9, "newer"), (30, "damaged")])
def test_a_changed_record_is_refused(tmp_path, position, message):
    data = bytearray(RECORD.read_bytes())
    data[position] ^= 1
    (tmp_path / "changed").write_bytes(data)
    with pytest.raises(FormatError, match=message):
        read_record(str(tmp_path / "changed"))


@pytest.fixture
def store(tmp_path):
    store = Store(Path(".samebits"), tmp_path)
    store.create()
    return store


@pytest.mark.parametrize(
    "name",
    [
        *("report.json", "report-with-fix.json", "report-of-resume.json", "report-of-kernel.json"),
        *(f"report-with-pictures-of-{command}.json" for command in ("check", "diff", "watch", "diagnose", "kernel")),
    ],
)
def test_a_report_of_format_1_keeps_every_field(store, name):
    shutil.copy(SAMPLES / name, store.new_check() / "report.json")
    stored = json.loads((SAMPLES / name).read_text())
    assert only_fields_of(stored, json.loads(store.load_report(None).to_json())) == stored


def only_fields_of(old, new):
    if isinstance(old, dict):
        return {key: only_fields_of(value, new[key]) for key, value in old.items()}
    return [only_fields_of(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 2}', "newer"), ("[1]", "not a"), ("[" * 10**5, "not a")], ids=range(3)
)
def test_a_bad_report_is_refused(store, text, message):
    write(store.new_check() / "report.json", text)
    with pytest.raises(FormatError, match=message):
        store.load_report(None)


def test_a_cut_off_journal_of_format_1_is_undone(store, tmp_path):
    write(store.journal / "log.jsonl", (SAMPLES / "journal.jsonl").read_text().replace("/project", str(tmp_path)))
    write(store.journal / "5a.copy", "original")
    for name in ("best.pt", "new.txt"):
        write(tmp_path / name, "run")
    store.recover()
    assert ((tmp_path / "best.pt").read_text(), (tmp_path / "new.txt").exists()) == ("original", False)


def test_the_report_of_a_diagnosis(tmp_path):
    store = Store(tmp_path / "store", tmp_path)
    store.create()
    shutil.copy(SAMPLES / "report-of-diagnose.json", store.new_check() / "report.json")
    (finding,) = store.load_report(None).findings
    assert (finding.xids, finding.ranks, finding.locations[0].is_evidence) == ((79,), (13,), True)


def test_what_a_watch_has_stored(tmp_path):
    shutil.copytree(SAMPLES / "watched-job", tmp_path / "job")
    folder = JobFolder(tmp_path, "job")
    assert [incident.finding.cause for incident in folder.ledger.incidents] == ["killed", "cancelled"]
    assert (folder.history.end, folder.history.get(12).world_size) == (18, 3)
    folder.close()
    recording = read_recording(SAMPLES.with_name("2") / "restarted.rec")
    assert [[step.number for step in record.steps] for record in recording.trainers] == [list(range(18))] * 3
    store = Store(tmp_path / "store", tmp_path)
    store.create()
    shutil.copy(SAMPLES / "report-of-watch.json", store.new_check() / "report.json")
    report = store.load_report(None)
    assert (report.job.status, report.findings[0].replayed.last) == (143, 12)
