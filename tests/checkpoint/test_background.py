"""Saving beside the training loop: pending saves, errors, the late copy, and the tier in shared memory."""

import errno
import os
import shutil
import threading

import pytest
import torch
from forked import run_script
from small_job import Job, flip_in

import samebits
from samebits import CheckpointError, CheckpointWarning
from samebits.checkpoint import buffers
from samebits.checkpoint.saving import copying
from samebits.checkpoint.saving.snapshot import Snapshot
from samebits.checkpoint.stored import memory
from samebits.checkpoint.stored.disk import DiskStorage
from samebits.fingerprints import native


def hold(monkeypatch, owner, method):
    """Keep the background out of a method until the event is set."""
    released, original = threading.Event(), getattr(owner, method)

    def held(*args, **kwargs):
        assert threading.current_thread() is threading.main_thread() or released.wait(60)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, held)
    return released


@pytest.fixture
def shared_memory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SAMEBITS_MEMORY", str(home := tmp_path_factory.mktemp("memory")))
    return lambda: list(home.glob("*/*-rank-*"))


def test_with_a_slow_disk_the_third_save_waits_and_takes_no_third_copy(tmp_path, monkeypatch):
    made, allocate = [], buffers._private
    monkeypatch.setattr(buffers, "_private", lambda size: made.append(size) or allocate(size))
    released, job, bits = hold(monkeypatch, DiskStorage, "write"), Job(tmp_path), {}
    for step in (1, 2):
        job.train().checkpoints.save(step)
        bits[step] = job.bits()
    waiting = threading.Condition.wait

    def release_once_it_waits(condition, *args):
        if condition is job.checkpoints._started.saver._freed:
            released.set()
        return waiting(condition, *args)

    monkeypatch.setattr(threading.Condition, "wait", release_once_it_waits)
    job.train().checkpoints.save(3)
    assert released.is_set()
    job.checkpoints.wait()
    assert len(made) == 2
    for step in (1, 2):
        job.checkpoints.restore(step)
        assert job.bits() == bits[step]


def test_a_full_disk_reaches_the_loop_and_costs_no_checkpoint(tmp_path, monkeypatch):
    job, write = Job(tmp_path, keep=1), DiskStorage.write
    job.train_and_save(1)

    def write_until_full(storage, path, parts):
        write(storage, path, parts)
        if path.endswith(".distcp"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(DiskStorage, "write", write_until_full)
        with pytest.raises(CheckpointError, match=r"step 2 was not saved: .*No space left") as caught:
            for step in (2, 3, 4):
                job.checkpoints.save(step)
        assert caught.value.__cause__.errno == errno.ENOSPC
        with pytest.raises(CheckpointError), job.checkpoints:
            job.checkpoints.save(5)
    assert job.folders() == ["step-00000001"]
    job = Job(tmp_path, keep=1)
    job.train_and_save(6)
    assert job.folders() == ["step-00000006"]


def test_a_script_that_ends_without_waiting_still_saves(tmp_path):
    source = """
        import samebits
        samebits.Checkpointer(directory, {"state": {"weights": torch.ones(1 << 20)}}).save(4)
    """
    run_script(tmp_path, source, probed=False, directory=tmp_path / "run")
    assert samebits.Checkpointer(tmp_path / "run", {"state": {}}).restore() == 4


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_step_that_comes_before_the_late_copy_finishes_it(tmp_path, monkeypatch, compiled):
    released, job = hold(monkeypatch, Snapshot, "finish"), Job(tmp_path, lazy=True).train()
    if compiled:
        job.optimizer.step = torch.compile(job.optimizer.step, backend="aot_eager")
    bits = job.train().bits()
    job.checkpoints.save(2)
    job.train(2)
    released.set()
    job.checkpoints.restore()
    assert job.bits() == bits


def test_a_broken_promise_fails_the_save(tmp_path, monkeypatch):
    job = Job(tmp_path, lazy=True)
    job.train_and_save(1)
    released = hold(monkeypatch, Snapshot, "finish")
    job.checkpoints.save(2)
    with torch.no_grad():
        job.model[3].weight.clamp_(-0.1, 0.1)
    job.train()
    released.set()
    with pytest.raises(CheckpointError, match=r"step 2 was not saved: model\.3\.weight was written to .*lazy=True"):
        job.checkpoints.wait()
    assert job.folders() == ["step-00000001"]


def test_a_snapshot_that_went_stale_in_its_buffer_is_never_restored(tmp_path, monkeypatch):
    job, finish = Job(tmp_path), Snapshot.finish
    bits = job.train_and_save(1)

    def finish_with_an_old_byte(snapshot):
        contents = finish(snapshot)
        contents.view[contents.image.starts[0]] ^= 1
        return contents

    monkeypatch.setattr(Snapshot, "finish", finish_with_an_old_byte)
    job.train_and_save(2)
    with pytest.warns(CheckpointWarning, match="model.0.weight"):
        job.checkpoints.restore()
    assert job.bits() == bits[1]


@pytest.mark.filterwarnings("ignore:samebits fingerprints cpu tensors")
def test_without_the_kernel_a_copy_is_compared_with_the_live_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "KERNEL", None)
    job = Job(tmp_path, lazy=True)
    bits, start_sums = job.train_and_save(1), copying.start_sums

    def sum_and_then_write(pieces):
        sums = start_sums(pieces)
        job.model[0].bias.data += 1  # as another thread might, unseen by any version counter
        return sums

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match=r"the copy of model\.0\.bias is not"):
        patch.setattr(copying, "start_sums", sum_and_then_write)
        job.train_and_save(2)
    assert job.checkpoints.restore() == 1
    assert job.bits() == bits[1]


def snapshots_of(directory, *steps, **options):
    """The bits at each, of a job that then ends with an error."""
    job = Job(directory, memory=True, **options)
    bits = job.train_and_save(1)
    with pytest.raises(ZeroDivisionError), job.checkpoints:
        for step in steps:
            job.train().checkpoints.snapshot(step)
            bits[step] = job.bits()
        raise ZeroDivisionError
    return bits


@pytest.mark.parametrize("lazy", [False, True])
def test_snapshots_outlive_the_job_are_bounded_and_are_cleaned_up(tmp_path, shared_memory, lazy):
    bits = snapshots_of(tmp_path, 2, 3, 4, 5, lazy=lazy, width=30_000)
    (tier,) = shared_memory()
    assert len(list(tier.glob("*/__0_0.distcp"))) == 2
    job = Job(tmp_path, seed=1, memory=True, width=30_000)
    assert job.folders() == ["step-00000001"]
    shutil.rmtree(tmp_path / "step-00000001")
    assert job.checkpoints.restore() == 5
    assert job.bits() == bits[5]
    bits = job.train_and_save(6)
    job.checkpoints.close()
    assert not shared_memory()
    job = Job(tmp_path, seed=1, width=30_000)
    assert (job.checkpoints.restore(), job.bits()) == (6, bits[6])


def test_a_damaged_snapshot_gives_way_to_the_other_and_then_to_the_disk(tmp_path, shared_memory):
    bits = snapshots_of(tmp_path, 2, 3)
    for step, slot in ((2, "slot-0"), (1, "slot-1")):
        flip_in(shared_memory()[0] / slot, "model.0.weight")
        job = Job(tmp_path, seed=1, memory=True)
        with pytest.warns(CheckpointWarning, match=f"{slot} is damaged"):
            assert job.checkpoints.restore() == step
        assert job.bits() == bits[step]


def test_emptying_the_directory_starts_afresh_and_frees_the_memory(tmp_path, shared_memory):
    snapshots_of(tmp_path / "a", 2)
    running = Job(tmp_path / "b", memory=True)
    running.checkpoints.snapshot(1)
    assert (memory.sweep(), len(shared_memory())) == (0, 2)
    shutil.rmtree(tmp_path / "a"), shutil.rmtree(tmp_path / "b")
    with Job(tmp_path / "a", memory=True).checkpoints as checkpoints:
        assert checkpoints.restore() == 0
    assert len(shared_memory()) == 1  # of the job that is running
