"""The journal by itself: any sequence of operations is undone, and nobody else's change is."""

import contextlib
import errno
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from command_line import snapshot, write
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.journal.guard import Change, Effect, Guard, resolve
from samebits.journal.log import Log
from samebits.model.plan import Plan
from samebits.runs.settling import Settler
from samebits.runs.store import Store


class Project:
    def __init__(self, folder, store=Path(".samebits")):
        self.folder = folder
        for name in ("a", "b", "d/a", "d/d/a"):
            write(folder / name, f"original {name}")
        os.link(folder / "b", folder / "d/b")
        os.symlink("a", folder / "l")
        self.before = snapshot(folder)
        self.store = Store(store, folder)
        self.store.create()
        self.plan = Plan((), str(folder), str(self.store.path), str(self.store.path / "run"), 1)
        Log.create(self.plan.journal, str(self.store.path / "written"))
        self.guard = Guard(self.plan)

    def announce(self, effect, name, other=None, follow=False):
        paths = [resolve(name, str(self.folder), follow) for name in (name, other) if name]
        self.guard.announce([Change(effect, *paths)])

    def do(self, operation, name, other="a"):
        path, second = self.folder / name, self.folder / other
        match operation:
            case "write" | "append":
                self.announce(Effect.WRITE, name, follow=True)
                with open(path, operation[0]) as file:
                    file.write("run")
            case "remove":
                self.announce(Effect.REMOVE, name)
                os.rmdir(path) if path.is_dir() and not path.is_symlink() else os.unlink(path)
            case "move":
                self.announce(Effect.MOVE, name, other)
                os.rename(path, second)
            case "mkdir":
                self.announce(Effect.CREATE, name)
                os.mkdir(path)
            case "symlink":
                self.announce(Effect.CREATE, name)
                os.symlink(second, path)
            case "link":
                self.announce(Effect.ALTER, name)
                self.announce(Effect.CREATE, other)
                os.link(path, second, follow_symlinks=False)
            case "chmod":
                self.announce(Effect.ALTER, name, follow=True)
                os.chmod(path, 0o700)

    def seal(self):
        Settler(self.guard.log).seal()


NAMES = st.sampled_from(["a", "b", "c", "d", "e", "l", "d/a", "d/b", "d/d", "d/d/a", "e/a", "e/d", "a/a"])
OPERATIONS = st.sampled_from(["write", "append", "remove", "move", "move", "mkdir", "symlink", "link", "chmod"])


@settings(max_examples=400)
@given(st.lists(st.tuples(OPERATIONS, NAMES, NAMES), min_size=4, max_size=25), st.booleans())
def test_any_sequence_is_undone(operations, store_on_another_disk):
    other_disk = "/dev/shm" if store_on_another_disk and os.path.isdir("/dev/shm") else None
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir=other_disk) as store:
        project = Project(Path(folder).resolve(), Path(store))
        if other_disk and any(operation[0] == "chmod" for operation in operations):
            os.unlink(project.folder / "d/b")  # hard links do not come back from another file system
            project.before = snapshot(project.folder)
        for operation in operations:
            with contextlib.suppress(OSError):
                project.do(*operation)
        project.seal()
        outcome = project.store.recover()
        assert snapshot(project.folder) == project.before
        assert (outcome.conflicts, outcome.failures) == ({}, {})
        assert other_disk or os.path.samefile(project.folder / "b", project.folder / "d/b")


def test_what_the_run_wrote_is_kept_within_the_room(tmp_path):
    project = Project(tmp_path)
    project.do("write", "c")
    project.do("append", "a")
    project.seal()
    outcome = project.store.undo(keep_downloads=True, room=5)
    assert (project.store.path / "written/c").read_text() == "run"
    assert outcome.discarded == [str(tmp_path / "a")]
    assert snapshot(tmp_path) == project.before


@pytest.mark.parametrize("sealed", [True, False])
def test_a_file_that_someone_else_changed_afterwards_is_kept_with_its_original(tmp_path, sealed):
    project = Project(tmp_path)
    for name in ("a", "c", "d/a"):
        project.do("write", name)
    if sealed:
        project.seal()
    os.utime(project.guard.log.heartbeat)
    for name in ("a", "c"):
        (tmp_path / name).write_text("theirs")
        os.utime(tmp_path / name, (0, os.path.getmtime(tmp_path / name) + 60))
    outcome = project.store.recover()
    assert [(tmp_path / name).read_text() for name in ("a", "c", "d/a")] == ["theirs", "theirs", "original d/a"]
    original = Path(outcome.conflicts[str(tmp_path / "a")])
    project.store.limit = 0
    project.store.prune()
    project.store.clean()
    assert original.read_text() == "original a"


def test_a_change_between_two_writes_of_the_run_is_what_comes_back(tmp_path):
    project = Project(tmp_path)
    project.do("write", "a")
    project.seal()
    (tmp_path / "a").write_text("theirs")
    project.do("write", "a")
    project.seal()
    outcome = project.store.recover()
    assert (tmp_path / "a").read_text() == "theirs"
    assert Path(outcome.conflicts[str(tmp_path / "a")]).read_text() == "original a"


def test_a_write_whose_original_cannot_be_kept_is_refused(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 0}))
    monkeypatch.setattr("samebits.journal.guard._clone", lambda *_: False)
    with pytest.raises(OSError, match="refused") as refusal:
        project.do("write", "a")
    assert refusal.value.errno == errno.ENOSPC
    assert list(project.store.recover().refused) == [str(tmp_path / "a")]
    assert snapshot(tmp_path) == project.before


@pytest.mark.parametrize("survived", range(8))
def test_an_undo_that_is_killed_is_finished_by_the_next(tmp_path, monkeypatch, survived):
    project = Project(tmp_path)
    for operation in [("write", "a"), ("move", "d", "e"), ("append", "e/a"), ("write", "d"), ("remove", "b")]:
        project.do(*operation)
    project.seal()
    calls = iter(range(survived))

    def dying(function):
        def call(*args, **kwargs):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for name in ("link", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, dying(getattr(os, name)))
        project.store.recover()
    assert project.store.recover().conflicts == {}
    assert snapshot(tmp_path) == project.before


def test_a_copied_project_does_not_undo_the_files_of_the_first(tmp_path):
    project = Project(tmp_path / "first")
    project.do("write", "a")
    project.seal()
    shutil.copytree(project.folder, tmp_path / "second", symlinks=True)
    outcome = Store(Path(".samebits"), tmp_path / "second").recover()
    assert (project.folder / "a").read_text() == "run"
    assert [Path(kept).read_text() for kept in outcome.conflicts.values()] == ["original a"]
