"""Copies through pinned memory on a side stream."""

import pytest
import torch
from torch import nn

import samebits

pytestmark = pytest.mark.gpu


def make(directory, seed, device="cuda", **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2048, 2048), nn.BatchNorm1d(2048), nn.Dropout(), nn.Linear(2048, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return model, optimizer, samebits.Checkpointer(directory, {"model": model, "optimizer": optimizer}, **options)


def train(model, optimizer):
    model(torch.randn(8, 2048, device="cuda")).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()


def bits(model, optimizer):
    return samebits.fingerprint([model.state_dict(), optimizer.state_dict()])


@pytest.mark.parametrize("options", [{}, {"lazy": True}, {"lazy": True, "memory": True}], ids=str)
def test_the_next_step_cannot_overtake_the_copy(tmp_path, options):
    model, optimizer, checkpoints = make(tmp_path, 0, **options)
    with checkpoints:
        train(model, optimizer)
        saved = bits(model, optimizer)
        checkpoints.save(1)
        train(model, optimizer)
    whole = bits(model, optimizer)

    model, optimizer, checkpoints = make(tmp_path, 9)
    assert (checkpoints.restore(), bits(model, optimizer)) == (1, saved)
    train(model, optimizer)
    assert bits(model, optimizer) == whole

    model, optimizer, checkpoints = make(tmp_path, 9, "cpu")
    assert (checkpoints.restore(), bits(model, optimizer)) == (1, saved)


def test_a_save_does_not_make_the_host_wait_for_the_device(tmp_path):
    model, optimizer, checkpoints = make(tmp_path, 0, lazy=True)
    with checkpoints:
        train(model, optimizer)
        checkpoints.save(1), checkpoints.wait()
        torch.cuda._sleep(10**10)
        checkpoints.save(2)
        assert not torch.cuda.current_stream().query()
