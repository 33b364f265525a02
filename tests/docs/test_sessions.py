"""Runs the commands of each page's `console` blocks in a copy of examples/, and compares what they print."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner
from forked_job import forking
from forked_main import run_pinned_job
from manual import PAGES, ROOT, Shown, session

from samebits.cli.main import samebits

SHOWING = [page for page in PAGES if "```console" in (ROOT / page).read_text()]
FORKED = ["docs/guides/reproduce.md", "docs/guides/resume.md", "docs/guides/ci.md"]
CHEAP = ["docs/guides/dead-job.md", "docs/guides/kernel.md"]
FINGERPRINT = re.compile(r"fingerprint ([0-9a-f]{16})")


@pytest.fixture(autouse=True)
def examples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns(".*")))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    for name in ("GITHUB_ACTIONS", "FORCE_COLOR", "PYTEST_ADDOPTS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "A Reader")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "reader@example.com")


def in_a_shell(command):
    result = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return result.returncode, result.stdout, result.stderr


def with_forked_jobs(command):
    if not command.startswith("samebits check"):
        return in_a_shell(command)
    with forking(run_pinned_job):
        result = CliRunner().invoke(samebits, shlex.split(command)[1:], catch_exceptions=False)
    return result.exit_code, result.stdout, result.output


def follow(steps, run):
    assert steps
    fingerprints = set()  # as shown and as printed
    for shown in steps:
        status, output, errors = run(shown.command)
        story = f"$ {shown.command}\n{output}\n{errors}"
        assert shown.first_line_missing_from(output) is None, story
        assert status == shown.status, story
        fingerprints.update(zip(FINGERPRINT.findall(shown.output), FINGERPRINT.findall(output), strict=False))
    assert len(fingerprints) == len(dict(fingerprints)), "fingerprints that are shown as equal are not"


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "page", [each if each in CHEAP else pytest.param(each, marks=pytest.mark.slow) for each in SHOWING]
)
def test_a_page_shows_what_its_commands_print(page):
    follow(session(page), in_a_shell)


@pytest.mark.parametrize("page", FORKED)
def test_a_guide_shows_what_its_checks_print_when_their_jobs_are_forked(page):
    follow(
        [each for each in session(page) if not each.command.startswith(("python", "samebits run"))], with_forked_jobs
    )


SHOWN = Shown(
    "samebits check -- python train.py",
    "different: Runs differ at step 7.\nThe loss was 0.25 on 2 threads.\n\n  size  1 of 2\n          tensors\n"
    "  step  7\n...\nNext: Seed it.\n",
)
PRINTED = (
    "different: Runs differ\nat step 7.\nThe loss was 0.5 on 1 thread.\n"
    "  size  all\n  step  7\n  rank  0\nNext: Seed it.\n"
)


@pytest.mark.parametrize(
    ("old", "new", "missing"),
    [
        ("", "", None),
        ("at step 7", "at step 8", "different: Runs differ at step 7."),
        ("step  7", "step  70", "  step  7"),
        ("The loss", "Note.\nThe loss", "The loss was 0.25 on 2 threads."),
        ("Next: Seed it.", "", "Next: Seed it."),
    ],
)
def test_only_measurements_and_wrapping_may_differ_from_what_is_shown(old, new, missing):
    assert (SHOWN.first_line_missing_from(PRINTED.replace(old, new)), SHOWN.status) == (missing, 1)
