"""The world-size guarantee, on scripts that differ from an invariant one in known ways."""

import sys
import textwrap

import pytest
from command_line import TORCHRUN, check, samebits, write
from forked_job import forked_check
from forked_ranks import slow_but

HEAD = """\
import os, random, sys, numpy, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler
def main(rank, world):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{sys.argv[2]}/store", rank=rank, world_size=world)
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    data = torch.randn(240, 8)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    def mine(step): return data[12 * step : 12 * step + 12].chunk(world)[rank]
    def train(batches, loss_of=lambda batch: model(batch).square().mean()):
        for batch in batches:
            optimizer.zero_grad()
            loss_of(batch).backward()
            optimizer.step()
"""
TAIL = """
    dist.barrier()
torch.multiprocessing.start_processes(main, (int(sys.argv[1]),), int(sys.argv[1]), start_method="fork")
"""
ON_DDP = "model = DDP(model)  # collective\n"
SHARES = "train(map(mine, range(9)))\n"
INVARIANT = """
import samebits
model.insert(1, nn.Dropout(0.2))
parallel = samebits.InvariantDataParallel(model, 2, audit_every=2)
loader = DataLoader(data, batch_sampler=parallel.sampler(data, 3))
for step in range(9):
    optimizer.zero_grad()
    for batch in parallel.batches(step, loader):
        model({}).square().mean().backward()
    optimizer.step()
"""

CASES = {
    "only the order of the sum": (ON_DDP + SHARES, ["collective"]),
    "a batch size for each rank, and dropout": (
        "model.insert(1, nn.Dropout(0.2))\n" + ON_DDP + "sampler = DistributedSampler(data)  # data-order\n"
        "train(DataLoader(data, 4, sampler=sampler))",
        ["data-order", "rng-torch", "collective"],
    ),
    "a sampler with a fixed size of step": (
        ON_DDP + "train(DataLoader(data, 12 // world, sampler=DistributedSampler(data)))",
        ["collective"],
    ),
    "each rank has its own part of the data": (
        ON_DDP + "train(data.chunk(world)[rank].split(12 // world))",
        ["data-order", "collective"],
    ),
    "augmentation in workers": (
        "class Noisy(list):\n    def __getitem__(self, n): return data[n] + numpy.random.rand()\n"
        + ON_DDP
        + "noisy = Noisy(range(240))\n"
        "train(DataLoader(noisy, 12 // world, sampler=DistributedSampler(noisy), num_workers=1))  # rng-numpy",
        ["rng-numpy", "collective"],
    ),
    "augmentation in the loop": (
        ON_DDP + "random.seed(rank)\ntrain(mine(step) * random.random() for step in range(9))",
        ["rng-python", "collective"],
    ),
    "a draw that never reaches training": (
        ON_DDP + "random.seed(rank)\ntrain((mine(step), random.random())[0] for step in range(9))",
        ["collective"],
    ),
    "batch norm": ("model.insert(1, nn.BatchNorm1d(16))\n" + ON_DDP + SHARES, ["unknown", "collective"]),
    "a learning rate that grows with the ranks": (
        ON_DDP + "optimizer.param_groups[0]['lr'] *= world\n" + SHARES,
        ["collective", "code-change"],
    ),
    "a sum in place of a mean": (
        "optimizer.register_step_pre_hook(lambda *_: None)\n"
        "for weight in model.parameters():\n"
        "    weight.register_post_accumulate_grad_hook(lambda w: dist.all_reduce(w.grad))  # collective\n" + SHARES,
        ["collective", "collective"],
    ),
    "shards": (
        "from torch.distributed.fsdp import fully_shard\nfully_shard(model)\n"
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n" + SHARES,
        ["collective"],
    ),
    "invariant, but for a generator of its own": (
        "own = torch.Generator()\n" + INVARIANT.format("batch + torch.randn(8, generator=own)").replace("=2)", "=0)"),
        ["unknown"],
    ),
}


def check_script(folder, body, nproc=(1, 3), steps=3):
    text = HEAD + textwrap.indent(body, "    ") + TAIL
    (folder / "train.py").write_text(text)
    report = forked_check(folder, "{nproc}", "{out}", steps=steps, guarantee="world-size", nproc=nproc)
    return report, {line.partition("# ")[2]: number for number, line in enumerate(text.splitlines(), 1)}


@pytest.mark.parametrize(
    "name", slow_but(["only the order of the sum", "a batch size for each rank, and dropout"], CASES)
)
def test_it_says_what_differs(tmp_path, name):
    body, causes = CASES[name]
    report, lines = check_script(tmp_path, body)
    assert (report["verdict"], report["findings"][0]["step"]) == ("different", 1)
    assert [finding["cause"] for finding in report["findings"]] == causes
    spread = report["pictures"]["divergence"]
    assert spread["losses"] and any(row["cells"][spread["steps"].index(1)] in "+#" for row in spread["layers"])
    for finding in report["findings"]:
        assert not (finding["fix"] and finding["fix"]["proved"])
        if finding["cause"] in lines:
            assert finding["locations"][0]["line"] == lines[finding["cause"]]
    if ON_DDP in body:
        change = next(finding["fix"]["change"] for finding in report["findings"] if finding["cause"] == "collective")
        assert change[0].startswith("- model = DDP(model)")
        assert "InvariantDataParallel(model, microbatches=3" in change[1]


def test_an_invariant_script_is_the_same_with_audits_and_idle_ranks(tmp_path):
    report, _ = check_script(tmp_path, INVARIANT.format("batch"))
    assert (report["verdict"], report["steps"], report["launches"]) == ("same", 3, 2)


@pytest.mark.slow
def test_shards_of_equal_tensors_are_the_same(tmp_path):
    body = CASES["shards"][0].replace(SHARES, "train(data.split(12))")
    assert check_script(tmp_path, body, nproc=(1, 2))[0]["verdict"] == "same"


@pytest.mark.slow
def test_a_script_that_does_not_repeat_is_not_blamed_on_the_ranks(tmp_path):
    report, _ = check_script(tmp_path, ON_DDP + "torch.seed()\ntrain(torch.randn(4, 8) for _ in range(9))")
    assert "does not repeat itself" in report["summary"]


@pytest.mark.slow
def test_a_command_that_ignores_the_number_is_inconclusive(tmp_path):
    write(tmp_path / "train.py", HEAD + textwrap.indent(SHARES, "    ") + "main(0, 1)")
    report = forked_check(tmp_path, "{nproc}", "{out}", steps=2, guarantee="world-size", nproc=(1, 2))
    assert (report["verdict"], report["findings"][0]["summary"]) == (
        "inconclusive",
        "Two values of --nproc both gave 1 rank.",
    )


@pytest.mark.slow
def test_torchruns_thread_count_is_named_and_its_pin_proved(tmp_path, monkeypatch):
    script = """
    import torch
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    weight = torch.randn(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1e-9)
    for _ in range(3):
        (weight * torch.randn(1_000_000)).sum().backward()
        optimizer.step()
    torch.distributed.barrier()
    """
    write(tmp_path / "train.py", script)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    report = check(tmp_path, *TORCHRUN, "train.py", options=["--guarantee", "world-size", "--nproc", "1,2"])
    [finding] = report["findings"]
    assert (finding["cause"], finding["fix"]["pins"], finding["fix"]["proved"]) == ("threads", ["one-thread"], True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", sys.executable, "train.py"], "write {nproc}"),
        (["--nproc", "2,2", "--", "run", "{nproc}"], "two different numbers"),
        (["--nproc", "1,x", "--", "run", "{nproc}"], "but not 'x'"),
    ],
)
def test_wrong_usage(tmp_path, arguments, message):
    result = samebits(tmp_path, "check", "--guarantee", "world-size", *arguments)
    assert result.returncode == 2
    assert message in " ".join(result.stderr.split())
