import bz2
import gzip
import json
import lzma
import random
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from command_line import LOOP, SAMEBITS, samebits, write
from hypothesis import given, settings
from hypothesis import strategies as st
from incidents import (
    GLOO_LOST,
    NO_MEMORY,
    blame,
    busy_node,
    cited,
    diagnose,
    dmesg,
    raised,
    saved_query,
    scrape,
    steps,
    timed_out,
    torchrun_ends,
    xid,
)  # fmt: skip

from samebits.diagnose.catalogue import load_catalogue
from samebits.diagnose.text import scanning, sources
from samebits.model.errors import UsageError

LOG = steps() + raised(GLOO_LOST, 0) + raised("ValueError: naïve", 2, 57) + torchrun_ends(0, 1)
FORMATS = Path(__file__).parents[1] / "formats"
JUNK = random.Random(0).randbytes(5000).replace(b"\n", b"")


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


ENCODINGS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip twice": lambda text: gzip.compress(gzip.compress(text.encode())),
    "gzip without its end": lambda text: gzip.compress(text.encode())[:-6],
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
}
DRESSES = ENCODINGS | {
    "CR": lambda text: text.replace("\n", "\r"),
    "pasted": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
    "colours": lambda text: re.sub(r"\w+Error|line \d+|rank\d", "\x1b[1;35m\\g<0>\x1b[0m", text),
    "progress bars": each_line(lambda line: f"\r 40%|████    | 4/10 [00:01<00:02]\r\x1b[K{line}"),
    "srun": each_line(lambda line: f" 0: {line}"),
    "pdsh": each_line(lambda line: f"node-1: {line}"),
    "CRI": each_line(lambda line: f"2026-03-09T12:00:00.123456789Z stderr F {line}"),
    "kubectl": each_line(lambda line: f"[pod/trainer-0/main] {line}"),
    "compose": each_line(lambda line: f"trainer-1  | {line}"),
    "Docker": each_line(lambda line: json.dumps({"log": f"{line}\n", "time": "2026-03-09T12:00:00.1Z"})),
    "journal": each_line(lambda line: f"Mar 09 12:00:00 node-1 run.sh[77]: {line}"),
    "cut off": lambda text: text[: text.index("Root Cause") + 4],
    "junk": lambda text: JUNK + b"\0" * 999 + text.encode() + JUNK,
}


@pytest.mark.parametrize("dress", DRESSES)
def test_a_log_as_people_have_it_gives_the_clean_ones_answer(tmp_path, dress):
    (finding,) = diagnose(tmp_path, a=DRESSES[dress](LOG)).findings
    assert (finding.summary, finding.locations[0].line) == ("Rank 2 raised ValueError: naïve.", 57)
    assert cited(finding) == [("a", 26)]


@pytest.mark.parametrize("dress", ENCODINGS)
def test_so_do_the_other_kinds(tmp_path, dress):
    for text in dmesg(), scrape(*busy_node()), saved_query(*busy_node()):
        assert diagnose(tmp_path, a=ENCODINGS[dress](text)).verdict == ("inconclusive" if "end" in dress else "healthy")


def test_a_prefix_that_is_not_known(tmp_path):
    log = each_line(lambda line: f"worker<7> INFO >> {line}")(raised("KeyError: 'x'"))
    assert blame(diagnose(tmp_path, a=log)) == [("user-code", None, "fix-job")]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(-len(LOG), 0), st.sampled_from([0, 64 << 10]))
def test_the_answer_is_the_same_wherever_a_piece_ends(tmp_path_factory, shift, margin):
    filler = "x" * (sources.PIECE_BYTES - margin + shift)
    log = filler + DRESSES["colours"](LOG) + "y" * 300_000
    (finding,) = diagnose(tmp_path_factory.mktemp("log"), a=log).findings
    assert (finding.ranks, finding.locations[0].line, cited(finding)) == ((2,), 57, [("a", 26)])


def test_a_line_of_100_mb_takes_little_memory(tmp_path):
    with gzip.open(tmp_path / "log", "wb", compresslevel=1) as file:
        file.writelines([*[b"0.25, " * (1 << 20)] * 17, b"\n", raised(NO_MEMORY).encode()])
    tracemalloc.start()
    report = diagnose(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cited(report.findings[0]) == [("log", 9)] and peak < 20 << 20


def test_a_flood_hides_no_other_line(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "FLOOD_LINES", 100)
    flood = dmesg(*[(0, xid(13, details="x" * 1500))] * 2500)
    report = diagnose(tmp_path, a=flood + dmesg((900, xid(79))) + flood)
    assert report.findings[0].xids == (79,) and "lines of XID 13" in report.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"Dear all,\nthe cluster is down.\n", "is of no kind"),
        (JUNK, "is binary data"),
        (b"PK\3\4" + JUNK, "unpack it first"),
        (b"\x1f\x8b" + JUNK, "is damaged"),
        (b"\x80\x02}q\0.", "It was not loaded"),
        (saved_query().encode(), "none of the DCGM metrics"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_empty_or_not_known_is_never_healthy(tmp_path, content, message):
    for report in diagnose(tmp_path, a=content), diagnose(tmp_path, a=content, b=dmesg()):
        assert (report.verdict, report.findings[0].cause) == ("inconclusive", "unknown")
        assert message in report.findings[0].summary


@settings(max_examples=120, deadline=None, derandomize=True)
@given(st.data())
def test_no_damage_gives_a_traceback(tmp_path_factory, data):
    samples = LOG + timed_out([0, 1]), dmesg((0, xid(79))), scrape(*busy_node()), saved_query(*busy_node(minutes=2))
    text = bytearray(data.draw(st.sampled_from(samples)).encode())
    for _ in range(5):
        place, size = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 9))
        text[place : place + size] = data.draw(
            st.binary(max_size=4) | st.sampled_from([b"9" * 30, b"-", b"\n", b"1e999"])
        )
    try:
        json.loads(diagnose(tmp_path_factory.mktemp("log"), a=bytes(text)).to_json())
    except UsageError as error:
        assert "Prometheus" in str(error)


def test_the_command(tmp_path):
    log = raised("ValueError: <b>\x1b]0;title\x07\x9b2J\x08\u202e", 2).encode()
    piped = subprocess.run(
        [*SAMEBITS, "diagnose", "-", "--html=page"], cwd=tmp_path, input=gzip.compress(log), capture_output=True
    )
    shown = piped.stdout.decode()
    assert piped.returncode == 1 and "standard input:8" in shown and "> 41 | loss = model(batch)" in shown
    assert shown.replace("\n", "").isprintable() and "<b>\x1b" not in (tmp_path / "page").read_text()
    assert "&lt;b&gt;" in (tmp_path / "page").read_text()
    assert {path.name for path in tmp_path.iterdir()} == {"page", ".samebits"}
    missing = samebits(tmp_path, "diagnose", "no\x1b[2Jfile")
    assert (missing.returncode, missing.stderr) == (2, "Error: cannot read no?[2Jfile: No such file or directory\n")
    (tmp_path / "empty").mkdir()
    assert samebits(tmp_path, "diagnose", "empty").returncode == 3


def test_a_sites_signatures_come_first(tmp_path):
    site = tmp_path / "site.toml"
    site.write_text(
        "[[signature]]\nname = 'quota'\npattern = 'vault: lease \\d+ expired'\ncause = 'storage'\nadvice = 'Call us.'\n"
        "[[signature]]\nname = 'retry'\npattern = 'FlakyError'\nrole = 'harmless'\n"
        "[[xid]]\ncodes = [43]\nsays = 'is ours to replace'\naction = 'exclude-node'\n"
    )
    log = raised("FlakyError: again") + raised("OSError: vault: lease 7 expired")
    report = diagnose(tmp_path, signatures=[str(site)], a=log, b=dmesg((0, xid(43))))
    assert blame(report) == [("storage", None, "fix-job"), ("gpu-fault", None, "exclude-node")]
    assert report.findings[0].advice == "Call us."


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("pattern = '(?<=a)b'", "is not a regular expression"),
        ("pattern = 'a*'", "matches every line"),
        ("pattern = 'a'\ncause = 'gremlins'", "gremlins"),
        ("pattern = 'a'\npatern = 'b'", "patern"),
        ("pattern = ", "not valid"),
    ],
)
def test_a_bad_signature_is_named(tmp_path, fields, message):
    (tmp_path / "site.toml").write_text(f"[[signature]]\nname = 'x'\n{fields}\n")
    with pytest.raises(UsageError, match=message):
        load_catalogue([str(tmp_path / "site.toml")])


def test_the_events_and_the_report_of_a_watch_count_once(tmp_path):
    shutil.copy(FORMATS / "1" / "watched-job" / "events.jsonl", tmp_path)
    expected = [("cancelled", None, "restart"), ("killed", [1], "restart")]
    report = diagnose(tmp_path)
    assert blame(report) == expected and cited(report.findings[1]) == [("events.jsonl", 4)]
    shutil.copy(tmp_path / "events.jsonl", tmp_path / "copy")
    assert blame(diagnose(tmp_path)) == expected
    assert diagnose(tmp_path, a=(FORMATS / "1" / "report-of-watch.json").read_bytes()).verdict == "faulty"
    assert diagnose(tmp_path, a=(tmp_path / "copy").read_bytes()[:250]).verdict == "inconclusive"


def test_a_record_says_how_its_job_ended(tmp_path):
    whole = (FORMATS / "2" / "two-ranks.rec").read_bytes()
    assert diagnose(tmp_path, a=gzip.compress(whole)).verdict == "healthy"
    assert diagnose(tmp_path, a=whole[:-60]).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("ending", "cause", "step"),
    [("{}['label']", "user-code", 3), ("train(2, scale=float('nan'))", "unknown", 3)],
    ids=["error", "nan"],
)
def test_the_record_of_a_failed_job_gives_the_step(tmp_path, ending, cause, step):
    write(tmp_path / "train.py", LOOP, f"train(2)\n{ending}")
    samebits(tmp_path, "run", "--record", "job.rec", "--", sys.executable, "train.py")
    (finding,) = diagnose(tmp_path, a=(tmp_path / "job.rec").read_bytes()).findings
    assert (finding.cause, finding.step, finding.action) == (cause, step, "fix-job")
