"""Signals, Ctrl-C and exits, wherever they fall."""

import errno
import signal
import sys
import threading
from unittest import mock

import pytest
import torch
from small_job import Job

from samebits import CheckpointError, CheckpointWarning
from samebits.checkpoint.stored.disk import DiskStorage


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("has_started", [False, True])
def test_ctrl_c_as_a_save_starts_its_thread_hangs_nothing(tmp_path, has_started):
    job, start = Job(tmp_path), threading.Thread.start

    def interrupted(thread):
        has_started and start(thread)
        raise KeyboardInterrupt

    with mock.patch.object(threading.Thread, "start", interrupted), pytest.raises(KeyboardInterrupt):
        job.checkpoints.save(1)
    bits = job.train_and_save(2)
    assert (job.checkpoints.restore(), job.bits()) == (2, bits[2])


def test_a_step_that_was_cut_off_is_not_saved(tmp_path):
    job = Job(tmp_path)
    job.train_and_save(1)
    with mock.patch.object(torch.Tensor, "addcdiv_", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        job.train()
    with pytest.raises(CheckpointError, match=r"optimizer has not finished its step\(\)"):
        job.checkpoints.save(1)
    assert job.checkpoints.restore() == 1
    job.checkpoints.save(1), job.checkpoints.close()


def test_a_hook_after_the_step_may_save(tmp_path):
    def make_optimizer(weights, lr):
        optimizer = torch.optim.SGD(weights, lr)
        optimizer.register_step_post_hook(lambda *_: job.checkpoints.save(1))
        return optimizer

    job = Job(tmp_path, make_optimizer=make_optimizer)
    assert job.train().checkpoints.restore() == 1


def test_a_signal_handler_that_saves_is_warned_and_never_interrupts_a_save(tmp_path, on_signal):
    job = Job(tmp_path)
    on_signal(lambda *_: job.checkpoints.save(1))
    with pytest.warns(CheckpointWarning, match="only set a flag"):
        signal.raise_signal(signal.SIGUSR1)
    job.model.register_state_dict_pre_hook(lambda *_: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(CheckpointError, match="has interrupted another"):
        job.checkpoints.save(2)
    job.checkpoints.close()
    assert job.folders() == ["step-00000001"]


@pytest.mark.parametrize(("status", "raised"), [(0, CheckpointError), (99, SystemExit)])
def test_a_last_save_that_fails_is_not_taken_for_success(tmp_path, caplog, status, raised):
    has_returned = threading.Event()

    def fail(*_):
        has_returned.wait()
        raise OSError(errno.ENOSPC, "full")

    with mock.patch.object(DiskStorage, "write", fail), pytest.raises(raised), Job(tmp_path).checkpoints as checkpoints:
        checkpoints.save(1), has_returned.set()
        sys.exit(status)
    assert ("step 1 was not saved" in caplog.text) == bool(status)
