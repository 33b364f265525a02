"""All commands take, refuse and word the same things alike, and none exits with a verdict that it has not reached."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from command_line import SAMEBITS, write
from command_line import samebits as run_samebits

from samebits.cli.main import samebits
from samebits.cli.settings import load_settings
from samebits.cli.values import parse_duration
from samebits.model.errors import UsageError
from samebits.model.findings import Report, Verdict
from samebits.watch.meeting import find_meeting
from samebits.watch.summary import GAVE_UP
from samebits.watch.telling import Teller

ROOT = click.Context(samebits)
COMMANDS = {name: samebits.get_command(ROOT, name) for name in samebits.list_commands(ROOT)}
OPTIONS = [(name, each) for name, command in COMMANDS.items() for each in command.params if each.opts[0][0] == "-"]


def test_an_option_has_one_spelling_in_all_commands():
    spellings = {}
    for name, option in OPTIONS:
        spelling = option.opts, option.metavar, option.is_flag, option.type.name
        assert spellings.setdefault(option.opts[0], spelling) == spelling, name
        assert option.help and (option.is_flag or option.metavar), (name, option.name)


def test_each_command_that_reports_says_how_it_exits():
    for name in {name for name, option in OPTIONS if option.name in ("json", "record")}:
        assert "Exits with" in COMMANDS[name].help, name
    assert f"with {GAVE_UP} when" in COMMANDS["watch"].help


@pytest.mark.parametrize("value", ["x", "nan", "-1", ""])
def test_a_bad_number_is_refused_in_the_same_words(value):
    numeric = [(name, option.opts[0]) for name, option in OPTIONS if option.metavar in ("N", "SECONDS")]
    assert len(numeric) > 10
    for name, flag in numeric:
        with pytest.raises(UsageError, match=f"^{flag} '{value}' is not a (whole number|number|duration)"):
            COMMANDS[name].make_context(name, [f"{flag}={value}", "argument"])


def test_durations_may_have_units(tmp_path, monkeypatch):
    texts = ["90", "1e2", "inf", "1.5s", "5m", "5 min", "2h", "1d"]
    assert [parse_duration(text, "--grace") for text in texts] == [90, 100, float("inf"), 1.5, 300, 300, 7200, 86400]
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "pyproject.toml", '[tool.samebits]\nhang-timeout = "10m"\ngrace = 7\n')
    assert (load_settings({}).hang_timeout, load_settings({}).grace) == (600, 7)
    write(tmp_path / "pyproject.toml", '[tool.samebits]\ngrace = "soon"\n')
    with pytest.raises(UsageError, match="grace 'soon' is not a duration"):
        load_settings({})


@pytest.mark.parametrize("command", ["check", "run", "watch"])
def test_a_script_with_the_line_ends_of_windows_is_refused_before_it_is_started(tmp_path, command):
    (tmp_path / "job.sh").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    (tmp_path / "job.sh").chmod(0o755)
    result = run_samebits(tmp_path, command, "--", "./job.sh")
    assert result.returncode == 2 and "first line (#!), which ends as on Windows" in result.stderr


def test_a_mistyped_command_is_guessed():
    result = CliRunner().invoke(samebits, ["chekc"])
    assert result.exit_code == 2 and "Did you mean 'check'?" in result.stderr


def test_a_leader_with_a_bad_port_is_refused(tmp_path):
    with pytest.raises(UsageError, match="is not HOST or HOST:PORT"):
        find_meeting("localhost:x", None, None, {}, tmp_path)
    assert find_meeting("[::1]:5", None, None, {}, tmp_path).host == "::1"


def test_events_that_cannot_be_written_are_mentioned_once(tmp_path, capfd):
    teller = Teller([Path(write(tmp_path / "file", ""), "events"), tmp_path / "events"], None)
    teller.event("start"), teller.event("end")
    assert capfd.readouterr().err.count("cannot write") == 1
    assert len((tmp_path / "events").read_text().splitlines()) == 2


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_pipe_costs_neither_the_verdict_nor_the_files(tmp_path, options):
    write(tmp_path / "same.json", Report(guarantee="rerun", verdict=Verdict.SAME, summary="The same.").to_json())
    reader, writer = os.pipe()
    os.close(reader)
    command = [*SAMEBITS, "report", "same.json", "--junit", "junit.xml", *options]
    status = subprocess.run(command, cwd=tmp_path, stdout=writer, stderr=writer).returncode
    os.close(writer)
    assert status == 0 and "testsuite" in (tmp_path / "junit.xml").read_text()


def test_the_status_of_a_watched_job_survives_a_log_on_a_full_disk(tmp_path):
    with open("/dev/full", "wb") as full:
        command = [*SAMEBITS, "watch", "--max-restarts", "0", "--", "sh", "-c", "exit 7"]
        assert subprocess.run(command, cwd=tmp_path, stdout=full, stderr=full).returncode == 7


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (f"os.kill(os.getpid(), {int(signal.SIGINT)})", 3, "interrupted"),
        ("[][0]", 3, "IndexError"),
        ("input()", 3, "a bug in samebits"),
        ("open('absent')", 2, "Error: cannot use absent: No such file"),
    ],
)
def test_a_command_that_is_cut_short_gives_no_verdict(tmp_path, fault, status, message):
    program = f"""
import click, os, signal
from samebits.cli.exits import run_and_exit
signal.signal(signal.SIGINT, signal.default_int_handler)
run_and_exit(click.Command("work", callback=lambda: {fault}))
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, input="", capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, "") and message in result.stderr
