"""The command line, with jobs that need no torch."""

import json
import re
import socket
import urllib.request

import pytest
from command_line import samebits, wait_until
from prometheus_client.parser import text_string_to_metric_families
from watched import events_in, finish, python, start_watch, watch

FAILS_ONCE = """
import os, time
if not os.path.exists("failed"):
    open("failed", "w")
    raise OSError("`touch pwned` $(touch pwned) <b>\\x1b[31m")
while os.path.exists("stay"):
    time.sleep(0.02)
"""


def test_without_restarts_the_status_is_the_jobs_own(tmp_path):
    assert watch(tmp_path, ["sh", "-c", "exit 7"], "--max-restarts", 0).status == 7
    killed = watch(tmp_path, ["sh", "-c", "kill -9 $$"], "--max-restarts", 0)
    assert (killed.status, killed.blame) == (137, [("killed", None, None)])


def test_a_command_without_steps_is_not_called_healthy_and_its_helpers_stay(tmp_path):
    watched = watch(tmp_path, ["sh", "-c", "echo printed; (until [ -e go ]; do sleep .05; done; touch stayed) >&- &"])
    assert (watched.status, watched.report["verdict"]) == (0, "inconclusive") and "printed" in watched.output
    (tmp_path / "go").touch()
    wait_until((tmp_path / "stayed").exists)


def test_the_budget_survives_a_requeue_but_not_an_edit(tmp_path):
    (tmp_path / "job.sh").write_text("echo >> launches; exit $(wc -l < launches)")
    launches = []
    for _ in range(2):
        watched = watch(tmp_path, ["sh", "job.sh"], "--max-restarts", 1)
        launches.append((watched.status, watched.report["launches"]))
    assert launches == [(86, 2), (86, 3)]
    assert watch(tmp_path, ["sh", "job.sh"], "--max-restarts", 0, "--job", "another").report["launches"] == 1
    (tmp_path / "job.sh").write_text("exit 0")
    assert watch(tmp_path, ["sh", "job.sh"]).findings == []
    assert "2 unfinished jobs" in samebits(tmp_path, "clean").stdout


def test_an_incident_is_told_as_events_metrics_and_to_the_users_command(tmp_path):
    (tmp_path / "stay").touch()
    options = "--events", "events.jsonl", "--metrics", 0, "--on-incident", "cat >> paged; exit 1", "--html", "page.html"
    watching = start_watch(tmp_path, python(FAILS_ONCE), *options)
    wait_until(lambda: sum(event["event"] == "launch" for event in events_in(tmp_path / "events.jsonl")) == 2)
    url = re.search(r"http://127\.0\.0\.1:\d+/metrics", watching.log.read_text())[0]
    text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode()
    samples = {(s.name, *s.labels.values()): s.value for f in text_string_to_metric_families(text) for s in f.samples}
    assert samples["samebits_restarts_total",] == samples["samebits_incidents_total", "user-code"] == 1
    assert samples["samebits_incidents_total", "hang"] == 0
    (tmp_path / "stay").unlink()
    watched = finish(watching)
    events = events_in(tmp_path / "events.jsonl")
    assert [event["event"] for event in events] == ["launch", "incident", "decision", "launch", "replay", "end"]
    assert events_in(tmp_path / "paged") == [events[1]] and events[1]["action"] == "restart"
    assert events == events_in(tmp_path / watched.report["folder"] / "events.jsonl")
    assert watched.status == 0 and not (tmp_path / "pwned").exists()
    assert "&lt;b&gt;" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--inject", "melt,step=3"], "kill,rank=1,step=20"),
        (["--inject", "kill,rank=one,step=3"], "is not FAULT"),
        (["--inject", "flip,step=3,during=save"], "only happen during a step"),
        (["--metrics", "99999"], "not PORT or HOST:PORT"),
        (["--events", "nowhere/events"], "folder that exists"),
        (["--hang-timeout", "nan"], "numbers of seconds"),
        (["--record", "mine.txt"], "not a samebits record"),
    ],
)
def test_bad_options_are_refused_before_the_job_starts(tmp_path, options, message):
    (tmp_path / "mine.txt").write_text("mine")
    result = samebits(tmp_path, "watch", *options, "--", "touch", "ran")
    assert result.returncode == 2 and message in result.stderr
    assert not (tmp_path / "ran").exists() and (tmp_path / "mine.txt").read_text() == "mine"
    assert not list(tmp_path.glob(".samebits/watch/*/ledger.json"))


def test_a_port_that_is_taken_is_an_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = samebits(tmp_path, "watch", "--metrics", taken.getsockname()[1], "--", "true")
    assert result.returncode == 2 and "cannot offer metrics" in result.stderr


@pytest.mark.parametrize(("content", "message"), [("{", "damaged"), (json.dumps({"format": 2}), "newer samebits")])
def test_a_ledger_that_cannot_be_read_is_named(tmp_path, content, message):
    watch(tmp_path, ["false"], "--max-restarts", 0)
    (ledger,) = tmp_path.glob(".samebits/watch/*/ledger.json")
    ledger.write_text(content)
    result = samebits(tmp_path, "watch", "--", "false")
    assert result.returncode == 2 and message in result.stderr and ledger.parent.name in result.stderr
