"""The store's copy of the probe."""

import shutil
from pathlib import Path

import pytest

from samebits.runs import store


def install_while_removing(tmp_path, monkeypatch, removed):
    """Another process removes `removed` after the files were listed."""
    package = tmp_path / "package"
    for name in ("probe/__pycache__/a.pyc", "probe/__pycache__/b.pyc", "probe/start.py"):
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(name)
    copy = shutil.copy2

    def copy_late(source, target):
        if Path(source).name == removed:
            Path(source).unlink()
        return copy(source, target)

    monkeypatch.setattr(store, "_PACKAGE", package)
    monkeypatch.setattr(store, "_PROBE_PARTS", ("probe",))
    monkeypatch.setattr(shutil, "copy2", copy_late)
    own = store.Store(tmp_path / "store", tmp_path)
    own.path.mkdir()
    own.install_probe()
    return sorted(path.name for path in own.path.rglob("*.py*"))


def test_bytecode_that_goes_away_is_left_out(tmp_path, monkeypatch):
    assert install_while_removing(tmp_path, monkeypatch, "a.pyc") == ["b.pyc", "start.py"]


def test_a_source_that_goes_away_is_an_error(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError):
        install_while_removing(tmp_path, monkeypatch, "start.py")
