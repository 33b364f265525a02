"""What a Checkpointer and a watch tell each other."""

import os
import sys
from types import SimpleNamespace

import pytest
from small_job import Job

from samebits.probe.supervisor import Clearance, Supervisor


class Watch(Supervisor, Clearance):
    """It makes paths absolute, as the probe does."""

    def __init__(self):
        self.stored, self.distrusted, self.restored_from = [], [], None

    def saving(self, checkpointer, step, is_durable):
        return self

    def storing(self, path, is_in_memory):
        self.stored.append(os.path.abspath(path))

    def restoring(self):
        return self.distrusted

    def restored(self, checkpointer, step, path, is_in_memory):
        self.restored_from = os.path.abspath(path)


@pytest.mark.parametrize("directory", ["saves", "./saves/", "~/saves"])
def test_a_distrusted_checkpoint_is_passed_over_however_its_directory_is_written(tmp_path, monkeypatch, directory):
    watch = Watch()
    monkeypatch.setitem(sys.modules, "_samebits_probe.probe.watched.writer", SimpleNamespace(supervisor=watch))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    first, second = Job(directory), Job(directory, seed=1)
    monkeypatch.chdir(tmp_path.parent)
    bits = first.train_and_save(1, 2)
    assert watch.stored == [str(tmp_path / "saves" / f"step-0000000{step}") for step in (1, 2)]

    watch.distrusted = watch.stored[1:]
    assert second.checkpoints.restore() == 1
    assert (second.bits(), watch.restored_from) == (bits[1], watch.stored[0])
