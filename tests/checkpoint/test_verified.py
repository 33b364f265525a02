"""Damage is found and never loaded, and no sound checkpoint or file of the user's is lost."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from small_job import Job, flip, flip_in

from samebits import Checkpointer, CheckpointError, CheckpointWarning, DamagedCheckpointError
from samebits.checkpoint.restoring import restoring
from samebits.checkpoint.stored import disk, manifest
from samebits.checkpoint.stored.folders import MARKER
from samebits.checkpoint.verify import verify_checkpoints
from samebits.cli.verify import verify
from samebits.fingerprints import native
from samebits.model.errors import FormatError, UsageError


def test_restore_falls_back_loudly_and_verify_names_the_damage(tmp_path, caplog):
    bits = Job(tmp_path).train_and_save(1, 2, 3)
    assert CliRunner().invoke(verify, [str(tmp_path)]).exit_code == 0
    file = flip_in(tmp_path / "step-00000003", "optimizer.state.0.exp_avg")
    flip_in(tmp_path / "step-00000003", "model.3.bias")
    flip_in(tmp_path / "step-00000002", "scheduler.last_epoch")

    job = Job(tmp_path, seed=1)
    with pytest.warns(
        CheckpointWarning, match=r"00003 is damaged: model\.3\.bias in __0_0.*00002 is damaged: scheduler"
    ):
        assert job.checkpoints.restore() == 1
    assert job.bits() == bits[1]
    assert "passed over 2 damaged checkpoints" in caplog.text

    result = CliRunner().invoke(verify, [str(tmp_path), "--json"])
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"]) == (1, "faulty")
    assert [[entry["name"] for entry in finding["entries"]] for finding in report["findings"]] == [
        [file, "model.3.bias", "optimizer.state.0.exp_avg"],
        ["__0_1.distcp", "scheduler.last_epoch"],
    ]
    assert "restore() will take" in " ".join(CliRunner().invoke(verify, [str(tmp_path)]).stdout.split())


@pytest.mark.parametrize("name", ["__0_0.distcp", "__0_1.distcp", ".metadata", "manifest.json"])
@pytest.mark.parametrize("harm", ["first byte", "last byte", "cut", "missing", "longer"])
def test_with_no_sound_checkpoint_restore_raises_and_changes_nothing(tmp_path, name, harm):
    Job(tmp_path).train_and_save(1)
    path = tmp_path / "step-00000001" / name
    {
        "first byte": lambda: flip(path, 0),
        "last byte": lambda: flip(path, -1),
        "cut": lambda: path.write_bytes(path.read_bytes()[:2000]),
        "missing": path.unlink,
        "longer": lambda: path.write_bytes(path.read_bytes() + b"x"),
    }[harm]()
    job = Job(tmp_path, seed=1).train()
    before = job.bits()
    with pytest.raises(DamagedCheckpointError, match=f"No checkpoint is sound.*{name}"):
        job.checkpoints.restore()
    assert job.bits() == before
    for place in (tmp_path, path.parent):
        assert verify_checkpoints(str(place)).findings[0].entries[0].name == name


@pytest.mark.parametrize("advice", [disk.READ_IN, -1], ids=["mapped", "on a kernel that cannot read pages in"])
def test_a_large_file_is_verified_whether_it_is_cached_or_not(tmp_path, monkeypatch, advice):
    monkeypatch.setattr(disk, "READ_IN", advice)
    bits = Job(tmp_path, width=30_000).train_and_save(1, 2)
    flip_in(tmp_path / "step-00000002", "model.0.weight")  # which brings this file into the cache
    job = Job(tmp_path, seed=1, width=30_000)
    with pytest.warns(CheckpointWarning, match="model.0.weight"):
        assert job.checkpoints.restore() == 1
    assert job.bits() == bits[1]
    (tmp_path / "step-00000001/__0_0.distcp").read_bytes()
    assert job.train().checkpoints.restore(1) == 1
    assert job.bits() == bits[1]


@pytest.mark.skipif(native.KERNEL is None, reason="the C kernel is not built")
def test_a_mapped_file_that_changes_after_it_was_verified(tmp_path, monkeypatch):
    job, copy_into = Job(tmp_path, width=30_000), restoring.copy_into
    job.train_and_save(1)

    def damage_and_copy(*arguments):
        flip_in(tmp_path / "step-00000001", "model.0.weight")
        copy_into(*arguments)

    monkeypatch.setattr(restoring, "copy_into", damage_and_copy)
    with pytest.raises(CheckpointError, match=r"model\.0\.weight changed in the file"):
        job.checkpoints.restore()


def test_a_manifest_that_an_editor_has_saved_is_sound_and_a_newer_format_is_no_damage(tmp_path):
    Job(tmp_path).train_and_save(1, 2)
    path = tmp_path / "step-00000002/manifest.json"
    text = path.read_bytes()
    path.write_text(json.dumps(json.loads(text), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert Job(tmp_path).checkpoints.restore() == 2
    newer = manifest.decode(text, "")
    newer.format += 1
    path.write_bytes(manifest.encode(newer))
    with pytest.raises(FormatError, match="upgrade samebits"):
        Job(tmp_path).checkpoints.restore()


def test_verify_never_calls_nothing_healthy(tmp_path):
    assert verify_checkpoints(str(tmp_path)).verdict == "inconclusive"
    with pytest.raises(UsageError, match="does not exist"):
        verify_checkpoints(str(tmp_path / "absent"))
    Job(tmp_path).train_and_save(1)
    (tmp_path / "step-00000001" / MARKER).touch()
    report = verify_checkpoints(str(tmp_path))
    assert (report.verdict, "left by a kill" in report.notes[0]) == ("inconclusive", True)
    assert Job(tmp_path).checkpoints.restore() == 0


def test_retention_deletes_only_our_own_older_checkpoints(tmp_path):
    Job(tmp_path / "other").train_and_save(2)
    job = Job(tmp_path / "run")
    job.train_and_save(3, 4)
    shutil.copytree(job.directory / "step-00000003", job.directory / "best")
    (job.directory / "step-00000002").symlink_to(tmp_path / "other/step-00000002")
    (job.directory / "step-00000001").mkdir()
    mine = [job.directory / name for name in ("step-00000001/.metadata", "step-00000004/notes.txt", "log.txt")]
    for path in mine:
        path.write_text("the user's")
    job.train_and_save(5, 6, 7, 8)
    assert job.folders() == ["best", *(f"step-0000000{step}" for step in (1, 2, 4, 6, 7, 8))]
    assert all(path.read_text() == "the user's" for path in mine)
    assert verify_checkpoints(str(tmp_path / "other")).verdict == "healthy"
    assert verify_checkpoints(str(job.directory / "best")).verdict == "healthy"


def test_a_damaged_checkpoint_takes_no_place_from_a_sound_one(tmp_path):
    Job(tmp_path, keep=None).train_and_save(1, 2, 3, 4)
    flip_in(tmp_path / "step-00000004", "model.0.bias")
    job = Job(tmp_path, keep=2)
    with pytest.warns(CheckpointWarning):
        job.checkpoints.restore()
    job.train_and_save(5)
    assert job.folders() == ["step-00000003", "step-00000004", "step-00000005"]


def test_a_job_that_did_not_restore_is_told_of_later_checkpoints_and_leaves_them(tmp_path):
    Job(tmp_path).train_and_save(100, 200)
    job = Job(tmp_path, keep=1)
    with pytest.warns(CheckpointWarning, match="step-00000200.*restore"):
        job.train_and_save(1, 2)
    assert job.folders() == ["step-00000002", "step-00000100", "step-00000200"]


def test_two_checkpointers_in_one_directory_lose_nothing(tmp_path):
    first, second = (Checkpointer(tmp_path, {name: [name]}, keep=1) for name in "ab")
    with pytest.warns(CheckpointWarning, match="holds a and newer checkpoints do not"):
        first.save(1), second.save(1)
        first.close(), second.close()
    assert len(verify_checkpoints(str(tmp_path)).facts) == 2


def test_a_folder_that_has_lost_all_its_files_is_not_passed_over_in_silence(tmp_path):
    Job(tmp_path).train_and_save(1, 2)
    for path in tmp_path.glob("step-00000002/*"):
        path.unlink()
    with pytest.warns(CheckpointWarning, match="All files of .*step-00000002 are gone"):
        assert Job(tmp_path).checkpoints.restore() == 1
    assert "step-00000002" in verify_checkpoints(str(tmp_path)).notes[0]


@pytest.mark.parametrize(("kills", "damages"), [("4", "4"), pytest.param("8", "12", marks=pytest.mark.slow)])
def test_a_short_stress_of_kills_and_damage(kills, damages):
    script = Path(__file__).parents[1] / "support" / "stress_checkpoints.py"
    result = subprocess.run([sys.executable, script, kills, damages, "1"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"kills: {kills}" in result.stdout and f"damages: {damages}" in result.stdout
