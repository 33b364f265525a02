"""Recordings, and where two of them part. No process is started."""

import gzip
import math
import random
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.analysis.compare import differences
from samebits.check.diff_records import diff_records
from samebits.cli.diff import _compare
from samebits.model.errors import FormatError, SamebitsError, UsageError
from samebits.model.recordings import HEADER, StreamEncoder
from samebits.model.records import Frame, Kind, Process, Record, Slot, Step, Trainer
from samebits.runs.claiming import claim
from samebits.runs.reading import read_record
from samebits.runs.recording import read_recording, write_recording

NAMES = (
    (Kind.LOSS, ("loss",)),
    (Kind.GRADIENT, ("a", "b")),
    (Kind.WEIGHT, ("a", "b")),
    (Kind.OPTIMIZER, ("a/step", "b/step")),
    (Kind.COMPANION, ("average",)),
    (Kind.BATCH, ("batch",)),
    (Kind.GENERATOR, ("python",)),
)
SLOTS = tuple(Slot(kind, name) for kind, names in NAMES for name in names)
PROCESS = Process("", 1, 0, 0.0, "3.11")


def trainer(rank=0, world=1):
    return Trainer(rank, world, (), "2.13", ("cpu",), "avx2", "optimizer", 0, None)


def values(number, changed=()):
    found = [1000 * number + place for place in range(len(SLOTS))]
    found[5], found[9] = found[6], 7
    return [value + 500 * (slot.key in changed) for slot, value in zip(SLOTS, found, strict=True)]


def blocks(steps, rank=0, world=1, changes=None, end=Frame.EXIT, launch="one", after=0):
    """What a trainer appends, write by write."""
    encoder = StreamEncoder()
    start = HEADER + encoder.json(Frame.LAUNCH, launch) + encoder.json(Frame.PROCESS, asdict(PROCESS))
    written = [start + encoder.json(Frame.TRAINER, asdict(trainer(rank, world)))]
    written += [
        encoder.step(n, NAMES, values(after + n, (changes or {}).get(n, ())), n / 3, 1) for n in range(steps + 1)
    ]
    return [*written, encoder.json(end, "") if end else b""]


def interleaved(*streams):
    return [block for turn in zip(*streams, strict=True) for block in turn]


@pytest.fixture
def diff(tmp_path):
    def compare(first, second):
        for name, written in (("a", first), ("b", second)):
            (tmp_path / name).write_bytes(b"".join(written))
        return diff_records(str(tmp_path / "a"), str(tmp_path / "b"))

    return compare


def outcome(report):
    return report.verdict.value, report.steps


def test_the_first_step_is_given_with_its_tensors_and_ranks(diff):
    changes = {0: {9: ["weight:a"]}, 2: {7: ["loss:loss", "gradient:b"]}, 3: {7: ["gradient:b"]}}
    ours = interleaved(*(blocks(10, rank, 4) for rank in range(4)))
    theirs = [block for rank in (3, 1, 0, 2) for block in blocks(10, rank, 4, changes.get(rank))]
    (finding,) = diff(ours, theirs).findings
    assert (finding.step, finding.ranks) == (7, (2,))
    assert [(entry.name, entry.ranks) for entry in finding.entries] == [("loss:loss", (2,)), ("gradient:b", (2, 3))]


@settings(max_examples=60)
@given(
    st.dictionaries(st.integers(0, 6), st.sets(st.sampled_from([slot.key for slot in SLOTS]), max_size=2), max_size=3)
)
def test_it_agrees_with_a_check_on_what_differs(tmp_path_factory, changes):
    folder = tmp_path_factory.mktemp("agree")
    records = []
    for name, changed in (("a", {}), ("b", changes)):
        steps = [Step(n, SLOTS, values(n, changed.get(n, ()))) for n in range(7)]
        records.append([Record(name, PROCESS, True, trainer(), steps, "")])
        write_recording(folder / name, records[-1])
    report = diff_records(str(folder / "a"), str(folder / "b"))
    expected = [difference.step for difference in differences(*records, edited=True)]
    assert ([finding.step for finding in report.findings], report.verdict.value == "same") == (expected, not expected)


def test_renamed_tensors_are_no_difference_until_their_bits_are(tmp_path):
    renamed = tuple(slot._replace(name=f"body.{slot.name}") if slot.kind is Kind.WEIGHT else slot for slot in SLOTS)
    for name, slots, bad in (("a", SLOTS, None), ("b", renamed, None), ("c", renamed, 4)):
        steps = [Step(n, slots, values(n, ["weight:a"] * (n == bad))) for n in range(7)]
        write_recording(tmp_path / name, [Record(name, PROCESS, True, trainer(), steps, "")])
    assert outcome(diff_records(str(tmp_path / "a"), str(tmp_path / "b"))) == ("same", 6)
    assert diff_records(str(tmp_path / "a"), str(tmp_path / "c")).findings[0].step == 4


@pytest.mark.parametrize(
    ("shorter", "expected", "words"),
    [
        (blocks(5, end=Frame.STOP), ("same", 5), "goes on to step 9"),
        (blocks(5), ("inconclusive", 5), "ends after step 5"),
        (blocks(5, end=None), ("inconclusive", 5), "cut off after step 5"),
        (blocks(9, end=None), ("same", 9), "cut off"),
        (blocks(0), ("inconclusive", 0), "no whole step"),
        ([HEADER], ("inconclusive", 0), "no whole step"),
        (blocks(5, changes={3: ["weight:a"]}, end=None), ("different", 5), "cut off after step 5"),
        (blocks(5, end=None) + blocks(9), ("same", 9), "started afresh"),
        (blocks(5, end=None) + blocks(5, after=4), ("inconclusive", 5), "restarted"),
        (blocks(9) + blocks(3, after=20), ("inconclusive", 9), "number of processes"),
    ],
    ids=range(10),
)
def test_missing_evidence_is_named(diff, shorter, expected, words):
    for report in (diff(blocks(9), shorter), diff(shorter, blocks(9))):
        assert outcome(report) == expected
        assert words in report.to_json()


def test_a_rank_that_both_lack_is_missing_all_the_same(diff):
    report = diff(blocks(4, 0, 2), blocks(4, 0, 2))
    assert (outcome(report), report.findings[0].ranks) == (("inconclusive", 4), (1,))


def test_another_world_size_and_two_runs_in_one_file_are_refused(diff):
    with pytest.raises(UsageError, match=r"world size 1, .* world size 2"):
        diff(blocks(3), blocks(3, 0, 2) + blocks(3, 1, 2))
    with pytest.raises(FormatError, match="several runs"):
        diff(blocks(3), blocks(3, end=None) + blocks(3, launch="two"))


def test_a_recording_cut_off_anywhere_reads_up_to_its_last_whole_step(tmp_path):
    written = blocks(4)
    data, ends = b"".join(written), [len(b"".join(written[: n + 2])) for n in range(5)]
    for size in range(8, len(data), 3):
        (tmp_path / "cut").write_bytes(data[:size])
        recording = read_recording(tmp_path / "cut")
        found = [list(step.fingerprints) for record in recording.trainers for step in record.steps]
        assert found == [values(n) for n, end in enumerate(ends) if end <= size]
        assert recording.cut_off == bool(found)


def test_half_a_block_costs_only_its_own_rank(tmp_path):
    killed, other = blocks(6, 0, 2, end=None), blocks(6, 1, 2)
    killed[5:] = [killed[5][:20]] + [b""] * (len(killed) - 6)
    (tmp_path / "torn").write_bytes(b"".join(interleaved(killed, other)))
    recording = read_recording(tmp_path / "torn")
    assert ([record.last_step for record in recording.trainers], recording.cut_off) == ([3, 6], True)


def test_no_changed_byte_passes_as_same_or_as_different(diff):
    data = b"".join(blocks(3)[:-1])
    for position in range(0, len(data), 7):
        changed = bytearray(data)
        changed[position] ^= 0x10
        try:
            assert diff([data], [changed]).verdict.value == "inconclusive"
        except FormatError as error:
            assert position < len(HEADER) or "damaged" in str(error)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_second_process_scans_a_large_recording_alike(diff, monkeypatch):
    monkeypatch.setattr("samebits.runs.scanning._WORTH_A_PROCESS_BYTES", 0)
    assert diff(blocks(3000), blocks(3000, changes={2500: ["weight:b"]})).findings[0].step == 2500
    with pytest.raises(FormatError, match="/b is damaged"):
        diff(blocks(3), [*blocks(3), StreamEncoder().frame(Frame.CHANNEL, b"{}")])


def test_gzip_reads_alike_even_cut_off(diff):
    packed = gzip.compress(b"".join(blocks(300)))
    assert outcome(diff([packed], blocks(300))) == ("same", 300)
    verdict, steps = outcome(diff([packed[: len(packed) // 2]], blocks(300)))
    assert verdict == "inconclusive" and 0 < steps < 300


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"step,loss\n", "not a samebits record"), (b"", "not a samebits record"), (b"samebits\x09\0\0\0", "newer")],
)
def test_what_is_no_record_is_named(tmp_path, content, message):
    (tmp_path / "a").write_bytes(b"".join(blocks(2)))
    (tmp_path / "b").write_bytes(content)
    with pytest.raises(SamebitsError, match=f"/b .*{message}"):
        _compare(str(tmp_path / "a"), str(tmp_path / "b"), ())


def test_the_records_of_a_check_open_too(tmp_path):
    sample = Path(__file__).parents[1] / "formats/1/traced.record"
    write_recording(tmp_path / "copy", [read_record(str(sample))])
    assert outcome(diff_records(str(sample), str(tmp_path / "copy"))) == ("same", 2)
    assert outcome(diff_records(str(sample.parent), str(sample))) == ("same", 2)


def test_steps_come_back_as_they_were_written(tmp_path):
    draw, steps = random.Random(0), []
    for number in range(300):  # more layouts than the encoder remembers
        slots = tuple(slot for slot in SLOTS if draw.random() < 0.7)
        loss = draw.choice([0.5, 0.1, math.inf, 1e300])
        task = draw.choice([None, ("task", number)])
        steps.append(
            Step(number, slots, [draw.choice([1, 2**64 - 1]) for _ in slots], loss, draw.choice([1, 2]), 0, task)
        )
    write_recording(tmp_path / "a", [Record("a", PROCESS, True, trainer(), steps)])
    (record,) = read_recording(tmp_path / "a").trainers
    assert [replace(step, fingerprints=list(step.fingerprints)) for step in record.steps] == steps


def test_an_earlier_run_is_moved_aside_and_other_files_are_left_alone(tmp_path):
    path, old = tmp_path / "new/run.rec", b"".join(blocks(2))
    assert (claim(str(path)), claim(str(path)), path.read_bytes()) == (None, None, HEADER)
    for number in (1, 2):
        path.write_bytes(old)
        assert (claim(str(path)), claim(str(path))) == (f"{path}.{number}", None)
        assert (Path(f"{path}.{number}").read_bytes(), path.read_bytes()) == (old, HEADER)
    path.write_text("my notes")
    with pytest.raises(UsageError, match="not a samebits record"):
        claim(str(path))
    assert path.read_text() == "my notes"
