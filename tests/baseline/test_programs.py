"""`check --versus`, `--revisions` and `--vary`."""

import os
import subprocess
import sys

import command_line
import pytest
import torch
from forked import write_program
from programs import check

from samebits.model.errors import UsageError

TRAINER = """
%s
from net.layers import activate
weight = nn.Parameter(torch.load("data/start.pt") + torch.load("../beside.pt"))
opt = torch.optim.SGD([weight], 0.01)
for step in range(3):
    activate(weight * torch.randn(8)).sum().backward()
    opt.step()
"""
OLD, NEW = "def activate(x):\n    return x.tanh()\n", "\n\ndef activate(x):\n    return x.sin()\n"


def git(folder, *arguments):
    identity = "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


def project(folder, layers=OLD, first_line="", package="net"):
    write_program(folder / "train.py", TRAINER % first_line)
    command_line.write(folder / package / "layers.py", layers)
    (folder / package / "__init__.py").touch()
    (folder / "data").mkdir()
    torch.save(torch.ones(8), folder / "data/start.pt")
    torch.save(torch.ones(8), folder.parent / "beside.pt")
    return folder


def repository(tmp_path, **options):
    folder = project(tmp_path / "project", **options)
    (folder / ".gitignore").write_text("data\n")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Begin"]):
        git(folder, *arguments)
    return folder


def installed(folder):
    """As an editable install does, behind PYTHONPATH."""
    return f"import sys; sys.path.append({str(folder)!r})"


def assert_parts_at_the_edit(report, file):
    (finding,) = report["findings"]
    assert (report["verdict"], finding["cause"], finding["op"]) == ("different", "code-change", "aten.sin")
    places = [(place["file"], place["line"], dict(place["source"])[place["line"]]) for place in finding["locations"]]
    assert places[:2] == [(file, 4, "    return x.sin()"), (file, 2, "    return x.tanh()")]


def test_the_working_tree_is_compared_with_a_revision_and_nothing_is_touched(tmp_path):
    folder = repository(tmp_path)
    (folder / "net/layers.py").write_text(NEW)
    os.utime(folder / "train.py", (0, 0))  # git would like to refresh its index
    before = command_line.snapshot(tmp_path)
    report = check(folder, "--revisions", "HEAD")
    assert_parts_at_the_edit(report, "net/layers.py")
    assert report["launches"] == 4 and command_line.snapshot(tmp_path) == before


def test_two_revisions_leave_the_working_tree_out(tmp_path):
    folder = repository(tmp_path)
    git(folder, "mv", "net/layers.py", "net/moved.py")
    (folder / "net/layers.py").write_text(
        "from .moved import activate as old\ndef activate(x): return old(x * 2 / 2)\n"
    )
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Refactor")
    (folder / "net/moved.py").write_text(NEW)
    report = check(folder, "--revisions", "HEAD~1..HEAD")
    assert (report["verdict"], report["launches"]) == ("same", 2) and "net/layers.py" in report["facts"][0][1]


@pytest.mark.parametrize("where", ["project/src", pytest.param("site-packages", marks=pytest.mark.slow)])
def test_an_installed_package_does_not_give_both_sides_the_same_code(tmp_path, where):
    folder = repository(tmp_path, package="src/net", first_line=installed(tmp_path / where))
    command_line.write(tmp_path / "site-packages/net/layers.py", OLD)
    (tmp_path / "site-packages/net/__init__.py").touch()
    (folder / "src/net/layers.py").write_text(NEW)
    assert_parts_at_the_edit(check(folder, "--revisions", "HEAD"), "src/net/layers.py")


def test_a_path_that_cannot_be_redirected_is_inconclusive(tmp_path):
    folder = repository(tmp_path, first_line=f"import sys; sys.path.insert(0, {str(tmp_path / 'project')!r})")
    (folder / "net/layers.py").write_text(NEW)
    report = check(folder, "--revisions", "HEAD")
    assert report["verdict"] == "inconclusive" and "in place of its own" in report["findings"][0]["summary"]


def test_two_checkouts_that_import_one_installed_package_are_inconclusive(tmp_path):
    for name, layers in (("old", OLD), ("new", NEW)):
        project(tmp_path / name, layers, installed(tmp_path / "new/src"), "src/net")
    report = check(tmp_path / "new", "--versus", f"{sys.executable} ../old/train.py")
    assert report["verdict"] == "inconclusive" and "old/src/net/layers.py" in report["findings"][0]["summary"]


@pytest.mark.slow
def test_a_side_that_does_not_repeat_is_told_that_first(tmp_path):
    folder = project(tmp_path / "project")
    write_program(folder / "old.py", TRAINER % "torch.manual_seed(LAUNCH)")
    report = check(folder, "--versus", f"{sys.executable} old.py", "--max-launches", "5")
    assert report["summary"].startswith("With the --versus command, the job does not repeat itself")


def test_revisions_need_a_repository_and_known_names(tmp_path):
    with pytest.raises(UsageError, match="git repository"):
        check(tmp_path, "--revisions", "HEAD")
    with pytest.raises(UsageError, match="no revision 'nothing'"):
        check(repository(tmp_path), "--revisions", "HEAD..nothing")


SUMS = """
%s
weight = nn.Parameter(torch.ones(SIZE))
opt = torch.optim.SGD([weight], 0.01)
for step in range(3):
    loss = (weight * torch.randn(SIZE)).sum()  # line 6
    loss.backward()
    opt.step()
"""


def test_a_sum_that_depends_on_the_thread_count_is_found(tmp_path):
    write_program(tmp_path / "train.py", SUMS % "SIZE = 300_000")
    (finding,) = check(tmp_path, "--vary", "threads")["findings"]
    assert (finding["cause"], finding["op"], finding["locations"][0]["line"]) == ("threads", "aten.sum", 6)


@pytest.mark.parametrize(("own_count", "verdict"), [("", "same"), ("; torch.set_num_threads(1)", "inconclusive")])
def test_only_a_thread_count_that_took_effect_gives_same(tmp_path, own_count, verdict):
    write_program(tmp_path / "train.py", SUMS % f"SIZE = 8{own_count}")
    assert check(tmp_path, "--vary", "threads")["verdict"] == verdict


def test_an_instruction_set_that_did_not_change_is_inconclusive(tmp_path):
    undo = "import os; [os.environ.pop(n, 0) for n in ('ATEN_CPU_CAPABILITY', 'ONEDNN_MAX_CPU_ISA', 'MKL_CBWR')]"
    (tmp_path / "train.py").write_text(
        f"{undo}\nimport torch; from torch import nn; torch.manual_seed(0)\n{SUMS % 'SIZE = 8'}"
    )
    report = check(tmp_path, "--vary", "isa")
    assert report["verdict"] == "inconclusive" and "could not be varied" in report["findings"][0]["summary"]


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86's AVX2")
def test_another_instruction_set_is_traced_to_an_op(tmp_path):
    write_program(tmp_path / "train.py", SUMS.replace(").sum()", ").softmax(0).square().sum()") % "SIZE = 1000")
    (finding,) = command_line.check(tmp_path, options=["--vary", "isa"])["findings"]
    assert (finding["cause"], finding["locations"][0]["line"]) == ("platform", 6)


@pytest.mark.slow
def test_the_writes_of_a_revision_are_undone(tmp_path):
    folder = repository(tmp_path, first_line="open('data/log', 'w').write('x'); open('notes', 'a').write('x')")
    (folder / "notes").write_text("mine")
    (folder / "net/layers.py").write_text(NEW)
    before = command_line.snapshot(tmp_path)
    assert_parts_at_the_edit(command_line.check(folder, options=["--revisions", "HEAD"]), "net/layers.py")
    assert command_line.snapshot(tmp_path) == before
