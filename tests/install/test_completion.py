"""Completion: what is offered, and that real shells put it on the line."""

import contextlib
import os
import pty
import shlex
import shutil
import subprocess
import sys

import pytest
from command_line import SAMEBITS, samebits

from samebits.check.session import GUARANTEES
from samebits.cli import main
from samebits.cli.completing import VARIABLE, answer
from samebits.model.pins import PINS

FILE, FOLDER = ["<file>"], ["<dir>"]


def offered(monkeypatch, line):
    words = ["samebits", *line.split(" ")]
    monkeypatch.setenv("COMP_WORDS", "\n".join(words))
    monkeypatch.setenv("COMP_CWORD", str(len(words) - 1))
    items = [item.split(",", 1) for item in answer("bash_complete", main.samebits, main._COMMANDS).splitlines()]
    return [value if kind == "plain" else f"<{kind}>" for kind, value in items]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("di", ["diagnose", "diff"]),
        ("--v", ["--version"]),
        ("nothing ", []),
        ("check --gu", ["--guarantee"]),
        ("check --guarantee ", list(GUARANTEES)),
        ("check --guarantee = res", ["resume"]),
        ("check --guarantee =", list(GUARANTEES)),
        ("check --guarantee=res", ["--guarantee=resume"]),
        ("check --quiet --steps 5 --pin ", [*PINS, "all"]),
        ("watch --pin seed-torch,seed-", ["seed-torch,seed-numpy", "seed-torch,seed-python"]),
        ("check --vary threads,", ["threads,isa"]),
        ("kernel a.py --skip t", ["timing"]),
        ("kernel --require b", ["backward", "batch"]),
        ("check --steps ", []),
        ("check --against ", FILE),
        ("check --store ", FOLDER),
        ("diff a.record ", FILE),
        ("diff a.record b.record ", []),
        ("diagnose - a.log ", FILE),
        ("completion ", ["bash", "zsh", "fish"]),
        ("run -- python ", FILE),
        ("run -- python train.py --pin ", FILE),
        ("run python train.py --p", FILE),
        ("run -- ./tr", FILE),
    ],
)
def test_what_is_offered(monkeypatch, line, expected):
    assert offered(monkeypatch, line) == expected


def test_a_job_begins_with_a_program(monkeypatch, tmp_path):
    (tmp_path / "trainer").touch(0o755)
    (tmp_path / "trainer.txt").touch(0o644)
    monkeypatch.setenv("PATH", f"{tmp_path}/missing:{tmp_path}")
    assert offered(monkeypatch, "check -- tr") == ["trainer"]


@pytest.mark.parametrize("command", main._COMMANDS)
def test_every_command_offers_its_options(monkeypatch, command):
    assert "--help" in offered(monkeypatch, f"{command} --")


@pytest.mark.parametrize(("line", "unwanted"), [("ch", {"torch", "rich", "msgspec"}), ("survey --", {"torch"})])
def test_it_loads_nothing_heavy(tmp_path, line, unwanted):
    asking = {VARIABLE: "bash_complete", "COMP_WORDS": f"samebits {line}", "COMP_CWORD": str(len(line.split()))}
    result = samebits(tmp_path, PYTHONPROFILEIMPORTTIME="1", **asking)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("plain,")
    assert "click" in loaded
    assert not loaded & unwanted
    assert not list(tmp_path.iterdir())


def test_an_unknown_shell_is_refused(tmp_path):
    result = samebits(tmp_path, "completion", "csh")
    assert (result.returncode, result.stdout) == (2, "")
    assert "zsh" in result.stderr


TYPED = {
    "chec": "check",
    "check --guarantee=wor": "check --guarantee=world-size",
    "run --pin seed-torch,seed-n": "run --pin seed-torch,seed-numpy",
    "run -- python my_tr": "run -- python my_trainer.py",
}


@pytest.fixture
def desk(tmp_path):
    """The keywords that start a shell in a folder with a script, and with samebits on its PATH."""
    (tmp_path / "my_trainer.py").touch()
    (program := tmp_path / "bin" / "samebits").parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.join(SAMEBITS)} "$@"\n')
    program.chmod(0o755)
    path = f"{program.parent}{os.pathsep}{os.environ['PATH']}"
    return {"cwd": tmp_path, "env": {"PATH": path, "HOME": str(tmp_path), "TERM": "xterm", "INPUTRC": os.devnull}}


@pytest.mark.parametrize(
    ("shell", "preparation"), [(["bash", "--norc"], ":"), (["zsh", "-f"], "bindkey -e; autoload compinit; compinit -u")]
)
def test_the_tab_key(desk, shell, preparation):
    if sys.platform != "linux" or not shutil.which(shell[0]):
        pytest.skip(f"needs {shell[0]}")
    # After the tab, Ctrl-A goes to the start of the line, and makes of it a command that writes it down.
    keys = [preparation, f'eval "$(samebits completion {shell[0]})"']
    keys += [*(f"samebits {typed}\t\x01>>lines echo " for typed in TYPED), "exit\n"]
    keyboard, terminal = pty.openpty()
    ends = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with subprocess.Popen([*shell, "-i"], **ends, **desk, start_new_session=True), open(keyboard, "r+b", 0) as screen:
        os.close(terminal)
        screen.write("\n".join(keys).encode())
        with contextlib.suppress(OSError):  # that is how a terminal ends
            while screen.read(4096):
                pass
    assert (desk["cwd"] / "lines").read_text().splitlines() == [f"samebits {line}" for line in TYPED.values()]


@pytest.mark.skipif(not shutil.which("fish"), reason="needs fish")
def test_fish(desk):
    asking = "; ".join(f"complete -C 'samebits {typed}'" for typed in TYPED)
    command = ["fish", "--no-config", "-c", f"samebits completion fish | source; {asking}"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, **desk)
    assert result.stderr == ""
    assert [line.split("\t")[0] for line in result.stdout.splitlines()] == [line.split()[-1] for line in TYPED.values()]
