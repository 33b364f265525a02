"""The right answer for one input of each kind that has made a parser fail."""

import contextlib
import json
import math
import pickle
import zipfile
import zlib
from pathlib import Path

import incidents as made
import pytest
from command_line import write
from fuzz.campaign import SAMPLES

from samebits.check.diff_records import diff_records
from samebits.checkpoint.reading.files import read_checkpoint
from samebits.cli.settings import load_settings
from samebits.diagnose.catalogue import load_catalogue
from samebits.diagnose.text.clocks import time_in, with_year
from samebits.model.errors import FormatError, UsageError
from samebits.model.pulses import Stepped
from samebits.model.recordings import FRAME_KEY
from samebits.model.records import Frame, encode_frame, encode_header
from samebits.model.traces import CHUNK_HEADER
from samebits.runs.reading import read_samples, read_trace
from samebits.runs.reports import read_report
from samebits.runs.store import Store
from samebits.watch.detectors.losses import Losses
from samebits.watch.history import Entry, History
from samebits.watch.kernel_log import dated
from samebits.watch.launchers import Torchrun


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_restart_is_not_taken_for_the_start_of_a_job_when_any_one_frame_is_lost():
    sound = SAMPLES / "2" / "restarted.rec"
    data = sound.read_bytes()
    for start in [start for start in range(len(data)) if data.startswith(FRAME_KEY, start)]:
        Path("damaged").write_bytes(data[:start] + b"?" + data[start + 1 :])
        with contextlib.suppress(FormatError):
            assert diff_records("damaged", str(sound)).verdict != "different", start


def test_frames_whose_check_alone_is_right():
    trace = encode_frame(Frame.TRACE, CHUNK_HEADER.pack(1, 2) + zlib.compress(b"{}" + bytes(40)))
    Path("record").write_bytes(encode_header() + trace + encode_frame(Frame.SAMPLES, b"[]"))
    for read in (read_trace, read_samples):
        with pytest.raises(FormatError, match="record is damaged"):
            read("record", 1)


def test_offsets_of_safetensors_that_are_no_whole_numbers():
    header = json.dumps({"a": {"dtype": "F32", "shape": [1], "data_offsets": [0.0, 4]}}).encode()
    Path("given").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(FormatError, match="given: it is cut off or damaged"):
        read_checkpoint("given")


@pytest.mark.parametrize("moment", [1.7e12, 1e300, math.nan])
def test_impossible_times(moment):
    report = json.loads((SAMPLES / "1" / "report-of-watch.json").read_text())
    report["findings"][0]["time"] = moment
    with pytest.raises(FormatError, match="impossible time"):
        read_report(write(Path("report"), json.dumps(report)))
    event = json.dumps({"format": 1, "event": "incident", **report["findings"][0]})
    assert [(finding.cause, finding.time) for finding in made.diagnose(".", events=event).findings] == [
        ("killed", None)
    ]
    query = made.saved_query({"metric": made.busy_node()[0]["metric"], "values": [[str(moment), "1"]]})
    with pytest.raises(UsageError, match="not in seconds since 1970"):
        made.diagnose(".", query=query)


def test_a_leap_day_near_a_century():
    leap_day = time_in("Feb 29 12:00:00")
    assert with_year(leap_day, [time_in("2099-03-01 12:00:00")]) == leap_day


def test_vast_negative_samples_are_not_known():
    vast = made.series("GPU_UTIL", made.gpu_labels(0, pod="a"), -1e308)
    assert made.diagnose(".", query=made.saved_query(vast)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [
        ('"mode": 33188', '"mode": 0'),
        ('"mode": 33188, ', ""),
        ('"mode": 33188', '"mode": 33188.5'),
        ('"blob": "5a"', '"blob": ""'),
        ('"modified": 1000000000', '"modified": 1e30'),
        ("best.pt", "best\\u0000"),
        ('"kind": "header"', '"kind": "heade"'),
        ('{"kind": "sealed"}', '"sealed"'),
    ],
)
def test_a_journal_that_makes_no_sense_costs_no_file(sound, damaged):
    (store := Store(Path(".samebits"), Path.cwd())).create()
    text = (SAMPLES / "1" / "journal.jsonl").read_text().replace(sound, damaged, 1)
    write(store.journal / "log.jsonl", text.replace("/project", str(Path.cwd())))
    original, written = write(store.journal / "5a.copy", "original"), write(Path("best.pt"), "run")
    with pytest.raises(FormatError, match=r"log\.jsonl is damaged"):
        store.recover()
    assert (original.read_text(), written.read_text()) == ("original", "run")


@pytest.mark.parametrize("line", ["steps = " + "9" * 5000, 'store = "a\\u0000"', 'keep = ["\\u0000"]'], ids=range(3))
def test_odd_toml(line):
    write(Path("pyproject.toml"), f"[tool.samebits]\n{line}")
    with pytest.raises(UsageError, match=r"pyproject\.toml"):
        load_settings({})
    with pytest.raises(UsageError, match=r"pyproject\.toml"):
        load_catalogue(["pyproject.toml"])


def test_a_store_in_the_home_of_nobody():
    with pytest.raises(UsageError, match="~nobody-here"):
        load_settings({"store": "~nobody-here/runs"}).open_store()


def test_a_damaged_loss_and_vast_options_of_torchrun_do_not_end_a_watch():
    assert Losses().take([Stepped(1, 0, 0.0, 0, 0, 0, (0, 0), 0, 0, 0, loss="0..5")], 1) is None
    torchrun = Torchrun.find(["torchrun", "--nnodes", "9" * 5000, "--node-rank", "9" * 5000, "train.py"], {})
    assert (torchrun.nodes, torchrun.node_rank) == (1, None)


def test_a_json_log_whose_host_is_no_text():
    rows = (json.dumps({"MESSAGE": row, "_HOSTNAME": {}}) for row in made.raised(made.NO_MEMORY, 1).splitlines())
    assert made.blame(made.diagnose(".", log="\n".join(rows))) == [("out-of-memory", [1], "fix-job")]


def test_groups_of_a_sites_pattern_that_catch_something_else():
    pattern = "(?P<pci>Fan) (?P<index>has) stopped"
    write(Path("site"), f'[[signature]]\nname = "fan"\nlog = "nvidia-smi"\ncause = "throttling"\npattern = "{pattern}"')
    (finding,) = made.diagnose(".", log="Fan has stopped\n", signatures=["site"]).findings
    assert (finding.cause, finding.gpus) == ("throttling", ())


def test_absent_ranks_of_a_sites_pattern_that_are_no_numbers():
    write(Path("site"), '[[signature]]\nname = "late"\nrole = "timeout"\npattern = "Gave up on (?P<absent>.*)"')
    (finding,) = made.diagnose(".", log="Gave up on the others\n", signatures=["site"]).findings
    assert "do not show which rank" in finding.summary


def test_two_checkpoints_in_one_archive_are_not_taken_for_the_last():
    with zipfile.ZipFile("given", "w") as archive:
        archive.writestr("first/", "")
        archive.writestr("first/version", "3")
        archive.writestr("second/data.pkl", pickle.dumps(2)), archive.writestr("third/data.pkl", pickle.dumps(3))
    with pytest.raises(FormatError, match="several checkpoints"):
        read_checkpoint("given")


def test_a_kernels_record_from_the_far_future():
    assert dated(b"3,912,%d,-;text" % 10**24) == b""


def test_a_step_that_the_history_cannot_hold_costs_no_other():
    history, sound = History(Path("steps")), Entry(1, 2, 3, 1, 0.0, False)
    history.put(0, sound), history.put(1, sound._replace(weights=2**64)), history.put(-1, sound)
    assert (history.get(0), history.end) == (sound, 1)
    history.close()
