"""Records, baselines, ledgers and reports are all replaced in this way."""

import pytest

from samebits.model.files import replacing


def test_a_link_and_a_mode_are_kept(tmp_path):
    (real := tmp_path / "real").write_text("old")
    real.chmod(0o640)
    (link := tmp_path / "link").symlink_to(real)
    with replacing(link) as file:
        file.write(b"new")
        assert real.read_text() == "old"
    assert link.is_symlink() and (real.read_text(), real.stat().st_mode & 0o777) == ("new", 0o640)


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(path) as file:
        file.write(b"half")
        raise OSError("full")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
