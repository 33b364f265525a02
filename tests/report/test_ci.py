"""JUnit XML, GitHub's annotations, and the reports that every command keeps."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from command_line import samebits, write

from samebits.model.findings import Finding, Fix, Job, Location, Report, Verdict
from samebits.report.ci import render_annotations, render_junit
from samebits.runs.store import Store

LINE = Location("train.py", 7, source=((7, "noise = np.random.rand()"),))
FINDING = Finding("rng-numpy", "NumPy is not seeded.", 2, locations=(LINE,), fix=Fix("Add --pin seed-numpy."))
REPORT = Report(guarantee="rerun", verdict=Verdict.DIFFERENT, summary="They differ.", findings=(FINDING,), command="c")
LOG = (
    'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n    1 / 0\n'
    "ZeroDivisionError: division by zero\n"
)


@pytest.mark.parametrize(
    ("verdict", "problem"),
    [("same", None), ("healthy", None), ("different", "failure"), ("faulty", "failure"), ("inconclusive", "error")],
)
def test_only_a_good_verdict_passes(verdict, problem):
    suite = ElementTree.fromstring(render_junit(replace(REPORT, verdict=Verdict(verdict)))).find("testsuite")
    (case,) = suite
    assert [child.tag for child in case if child.tag != "system-out"] == [problem] * bool(problem)
    assert (suite.get("failures"), suite.get("errors")) == tuple(str(int(problem == p)) for p in ("failure", "error"))
    assert case.get("name") == "c"


def test_a_failure_has_the_line_and_the_fix():
    case = ElementTree.fromstring(render_junit(REPORT)).find(".//testcase")
    assert (case.get("file"), case.get("line"), case[0].get("type")) == ("train.py", "7", "rng-numpy")
    assert "noise = np.random.rand()" in case[0].text and "--pin seed-numpy" in case[0].text


def test_any_text_makes_valid_xml_and_one_annotation():
    text = "]]></failure>\x00\x1b[31m\ud800\uffff 100%\r\n::error::forged"
    finding = replace(FINDING, summary=text, locations=(replace(LINE, file="a,b:c\n.py"),))
    report = replace(REPORT, findings=(finding,))
    assert "]]></failure>" in ElementTree.fromstring(render_junit(report).encode()).find(".//failure").text
    (annotation,) = render_annotations(report)
    assert annotation.startswith("::error file=a%2Cb%3Ac?.py,line=7,title=") and "100%25" in annotation
    assert len(annotation.splitlines()) == 1


def test_an_annotation_names_the_file_from_the_top_of_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "vision" / "train.py", "").parent)
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    assert render_annotations(REPORT)[0].startswith("::error file=vision/train.py,line=7,")


def test_neither_a_log_nor_a_pass_is_annotated():
    cited = replace(FINDING, locations=(replace(LINE, file="job.log", is_evidence=True),))
    assert render_annotations(replace(REPORT, findings=(cited,)))[0].startswith("::error title=")
    assert render_annotations(replace(REPORT, verdict=Verdict.SAME, findings=())) == []


def test_a_diagnosis_is_kept_annotated_and_made_a_page_of(tmp_path):
    write(tmp_path / "job.log", LOG)
    first = samebits(tmp_path, "diagnose", "--json", ".", GITHUB_ACTIONS="true")
    assert first.stderr.startswith("::error file=train.py,line=3,")
    shown = samebits(tmp_path, "report", "--no-github", GITHUB_ACTIONS="true")
    assert shown.returncode == 1 and "::error" not in shown.stderr
    assert "division by zero" in (tmp_path / ".samebits/reports/report.html").read_text()
    again = samebits(tmp_path, "diagnose", "--json", ".")  # it does not take its own report for evidence
    assert json.loads(again.stdout)["findings"] == json.loads(first.stdout)["findings"]


@pytest.mark.parametrize("options", [["--html", "job.log"], ["--junit", "./job.log"], ["--html", "a", "--junit", "a"]])
def test_no_output_takes_the_place_of_another_file(tmp_path, options):
    write(tmp_path / "job.log", LOG)
    result = samebits(tmp_path, "diagnose", "job.log", *options)
    assert (result.returncode, (tmp_path / "job.log").read_text()) == (2, LOG)
    assert "would overwrite" in result.stderr


def test_the_report_of_another_nodes_watch_replaces_none_of_ours(tmp_path):
    store = Store(tmp_path / ".samebits", tmp_path)
    store.create()
    store.save_report(folder := store.new_check(), replace(REPORT, id=folder.name))
    store.keep_report(replace(REPORT, id=folder.name, job=Job(0, 0, 1.5, 1.0)))
    assert (store.load_report(folder.name).job, store.load_report(None).job.seconds) == (None, 1.5)
