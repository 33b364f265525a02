"""A job that uses the Checkpointer passes the check, and is told what it has not given it."""

import pytest
from command_line import TORCHRUN, check, write
from forked_job import forked_check

TRAINER = """
import random, sys, samebits, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
kind, is_parallel = sys.argv[2], sys.argv[2] in ("ddp", "fsdp")
class Noisy(Dataset):
    def __len__(self): return 12 * (dist.get_world_size() if is_parallel else 1)
    def __getitem__(self, index): return torch.randn(16) + index * random.random()
torch.manual_seed(0), random.seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Dropout(), nn.Linear(32, 16))
if is_parallel:
    from torch.distributed.fsdp import fully_shard
    dist.init_process_group("gloo")
    model = fully_shard(model) if kind == "fsdp" else nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(dist.get_rank())
sampler = DistributedSampler(Noisy()) if is_parallel else None
loader = DataLoader(Noisy(), 3, not is_parallel, sampler, num_workers=1, multiprocessing_context="fork")
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
state = {"model": model, "optimizer": optimizer, "loader": loader}
state |= {} if kind == "forgetful" else {"schedule": schedule}
with samebits.Checkpointer(sys.argv[1], state, lazy=is_parallel) as checkpoints:
    done = checkpoints.restore()
    for epoch in range(done // len(loader), 2):
        if sampler:
            sampler.set_epoch(epoch)
        for batch in loader:
            model(batch).square().mean().backward()
            optimizer.step(), optimizer.zero_grad(), schedule.step()
            if (done := done + 1) % 2 == 0:
                checkpoints.save(done)
if is_parallel:
    dist.destroy_process_group()
"""


def test_alone(tmp_path):
    write(tmp_path / "train.py", TRAINER)
    assert forked_check(tmp_path, "{out}", "alone", guarantee="resume")["verdict"] == "same"


@pytest.mark.slow
def test_what_it_was_not_given(tmp_path):
    write(tmp_path / "train.py", TRAINER)
    (finding,) = forked_check(tmp_path, "{out}", "forgetful", guarantee="resume")["findings"]
    assert finding["cause"] == "state-scheduler" and finding["advice"].startswith("Give the Checkpointer")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("kind", "ranks"), [("fsdp", 2), ("ddp", 3)])
def test_on_several_ranks(tmp_path, kind, ranks):
    write(tmp_path / "train.py", TRAINER)
    command = *TORCHRUN, "--nproc-per-node", ranks, "train.py", "{out}", kind
    assert check(tmp_path, *command, options=("--guarantee", "resume"))["verdict"] == "same"
