"""Usage, settings and saved reports."""

import json
import subprocess
import sys

import pytest
from command_line import check, samebits, write

from samebits.model.findings import Finding, Location, Report, Verdict
from samebits.report.html import render_html
from samebits.report.terminal import render_terminal


@pytest.mark.parametrize("arguments", [["--help"], ["check", "--help"]])
def test_help_imports_no_torch(arguments):
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "samebits", *arguments], capture_output=True)
    imported = {line.split(b"|")[-1].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, b"click" in imported, b"torch" in imported) == (0, True, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check"], "give the training command"),
        (["check", "--", "no-such-program"], "cannot run no-such-program: no such program"),
        (["check", "--", "train.py"], "try: python train.py"),
        (["check", "--", "python train.py"], "Do not quote"),
        (["check", "--", "./broken.sh"], "check its first line"),
        (["check", "--runs", "1", "--", "true"], "--runs"),
        (["check", "--guarantee", "nope", "--", "true"], "'nope'"),
        (["check", "--store", "data", "--", "true"], "holds other files"),
        (["check", "--store", ".", "--", "true"], "must not contain"),
        (["check", "--store", "train.py/x", "--", "true"], "cannot use"),
        (["check", "--store-limit", "lots", "--", "true"], "not a size"),
        (["check", "--html", "missing/r.html", "--", "true"], "folder that exists"),
        (["report"], "no saved reports"),
    ],
)
def test_wrong_usage_exits_with_2(tmp_path, arguments, message):
    write(tmp_path / "train.py", "")
    write(tmp_path / "data/file", "")
    write(tmp_path / "broken.sh", "#!/no/such/shell\n").chmod(0o755)
    result = samebits(tmp_path, *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_come_from_pyproject_and_flags_win(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_bytes('[tool.samebits]\r\nstore = "é"\r\nsteps = 7\r\n'.encode(encoding))
    for options, steps in (([], 7), (["--steps", "9"], 9)):
        folder = tmp_path / check(tmp_path, "true", options=options)["folder"]
        assert (folder.parents[1].name, json.loads((folder / "run-1/plan.json").read_text())["steps"]) == ("é", steps)


@pytest.mark.parametrize(
    ("text", "message"), [("step = 3", "`step`"), ("runs = 1", "runs"), ("steps = ", "not valid TOML")]
)
def test_bad_settings_are_refused(tmp_path, text, message):
    write(tmp_path / "pyproject.toml", f"[tool.samebits]\n{text}\n")
    result = samebits(tmp_path, "check", "--", "true")
    assert (result.returncode, message in result.stderr) == (2, True)


def test_the_command_is_passed_on_untouched_and_its_output_goes_to_standard_error(tmp_path):
    words = ["--json", "--", "a b", "$HOME", "{x}", "", "-h"]
    result = samebits(
        tmp_path, "check", "--json", "--", sys.executable, "-c", "import sys; print(sys.argv[1:])", *words
    )
    assert json.loads(result.stdout)["format"] == 1
    assert str(words) in result.stderr


def test_a_report_can_be_shown_again_and_cleaned_away(tmp_path):
    first, second = check(tmp_path, "true"), check(tmp_path, "false")
    assert json.loads(samebits(tmp_path, "report", "--json").stdout) == second
    assert json.loads(samebits(tmp_path, "report", first["id"], "--json", "--html", "r.html").stdout) == first
    assert first["findings"][0]["summary"] in (tmp_path / "r.html").read_text()
    assert "2 saved checks" in samebits(tmp_path, "clean").stdout
    assert samebits(tmp_path, "report").returncode == 2


def test_the_users_text_stays_text():
    hostile = "<script>[bold]\x1b[2J"
    finding = Finding("unknown", hostile, module=hostile, locations=(Location(hostile, 1, None, ((1, hostile),)),))
    report = Report(guarantee="rerun", verdict=Verdict.DIFFERENT, summary="", findings=(finding,), notes=(hostile,))
    assert "<script>" not in render_html(report)
    assert render_terminal(report, 80).plain.count("<script>[bold]?[2J") == 5
