"""Jobs whose ranks differ by design raise no alarm, and a job with nothing to compare is not called the same."""

import pytest
from forked_ranks import PRELUDE, ForkedLauncher, check_ranks, slow_but

from samebits.analysis.compare import differences, steps_compared
from samebits.model.findings import Verdict
from samebits.runs.launch import Setup

TRAIN = """
for step in range(1, 7):
    opt.zero_grad()
    backward()
    opt.step()
    after()
"""
DEFAULTS = """
def backward(): model(batch()).square().mean().backward()
def after(): pass
def sgd(*modules): return torch.optim.SGD([p for m in modules for p in m.parameters()], lr=0.1, momentum=0.9)
def reduce(module, group=None):
    for p in module.parameters(): dist.all_reduce(p.grad, group=group)
"""
SUMMED = """
class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group): x = x.clone(); dist.all_reduce(x, group=group); return x
    @staticmethod
    def backward(ctx, gradient): return gradient, None
"""
MESH = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
"""

# Each with its world size, words that say what was compared, and words that say what was left out.
SAME = {
    "batch norm, accumulation and a scaler": (
        """
torch.manual_seed(rank)
model = DDP(mlp(nn.BatchNorm1d(4)))
opt, scaler = sgd(model), torch.amp.GradScaler("cpu")
for step in range(1, 7):
    opt.zero_grad()
    with model.no_sync():
        for _ in range(1 + rank): scaler.scale(model(batch()).sum()).backward()
    scaler.scale(model(batch()).sum() * (float("inf") if (step, rank) == (2, 1) else 1)).backward()
    scaler.step(opt); scaler.update()
""",
        *(2, "6 weights, gradients, optimizer state on ranks 0 and 1 (shared by DDP)", "DDP overwrites"),
    ),
    "local buffers, an ignored weight and an average on rank 0": (
        """
net = mlp(nn.BatchNorm1d(4))
net.average = copy.deepcopy(net[0]).requires_grad_(False)
net.forward = lambda x: net[3](net[1](net[0](x)))
DDP._set_params_and_buffers_to_ignore_for_model(net, ["3.bias"])
model, best = DDP(net, broadcast_buffers=False), copy.deepcopy(net)
opt = sgd(model)
def after():
    if rank == 0: net.average.weight.data.lerp_(net[0].weight.data, 0.1)
    if step == 2 + rank: best.load_state_dict(net.state_dict())
"""
        + TRAIN,
        *(2, "5 weights", "3.bias (ignored by DDP)"),
    ),
    "one flat all-reduce, without an optimizer": (
        """
model = mlp()
for step in range(4):
    gradients = torch.autograd.grad(model(batch()).sum(), list(model.parameters()))
    flat = nn.utils.parameters_to_vector(gradients)
    dist.all_reduce(flat)
    for p, part in zip(model.parameters(), flat.split([p.numel() for p in model.parameters()])):
        p.data -= 0.01 * part.view_as(p)
""",
        *(2, "4 weights", "the loss"),
    ),
    "a head for each rank, and a probe on rank 0": (
        """
model = DDP(mlp())
torch.manual_seed(rank)
head, probe = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 2)), None if rank else nn.Linear(4, 1)
opt, probing = sgd(model, head), probe and sgd(probe)
def backward(): head(model(batch())).square().mean().backward()
def after():
    if probe: probe(batch()).sum().backward(); probing.step()
"""
        + TRAIN,
        *(2, "4 weights", "never synchronised"),
    ),
    "one of a list of heads for each rank": (
        """
model, heads = DDP(mlp()), nn.ModuleList(nn.Linear(4, 2) for _ in range(world))
opt = sgd(model, heads)
def backward(): heads[rank](model(batch())).square().mean().backward()
"""
        + TRAIN,
        *(2, "4 weights", "by one rank only"),
    ),
    "ZeRO": (
        """
from torch.distributed.optim import ZeroRedundancyOptimizer
model = DDP(mlp(), gradient_as_bucket_view=True)
opt = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
"""
        + TRAIN,
        *(2, "4 weights, gradients on", "optimizer state that the ranks shard"),
    ),
    "a sharded update by hand": (
        """
model = mlp()
weights = list(model.parameters())
opt = torch.optim.Adam(weights[rank::world])
def backward():
    model.zero_grad(); model(batch()).sum().backward()
    for i, p in enumerate(weights): dist.reduce(p.grad, i % world)
def after():
    for i, p in enumerate(weights): dist.broadcast(p.data, i % world)
"""
        + TRAIN,
        *(2, "4 weights on", "the loss"),
    ),
    "local SGD": (
        """
model = mlp()
opt = sgd(model)
def after():
    if step % 2 == 0: [dist.all_reduce(p.data.div_(world)) for p in model.parameters()]
"""
        + TRAIN,
        *(2, "4 weights on", "the loss"),
    ),
    "post-local SGD": (
        """
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
model = DDP(mlp())
model.register_comm_hook(PostLocalSGDState(None, dist.new_subgroups(1)[0], 2), post_localSGD_hook)
opt, averager = sgd(model), PeriodicModelAverager(2, 2)
def after(): averager.average_parameters(model.parameters())
"""
        + TRAIN,
        *(2, "4 weights on", "the loss"),
    ),
    "tensor parallelism by hand, in two replicas": (
        SUMMED
        + """
shards = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
replicas = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
model = nn.ModuleDict({"head": nn.Linear(4, 2)})
torch.manual_seed(rank % 2)
model["shard"] = mlp()
opt, source = sgd(model), torch.Generator().manual_seed(rank // 2)
def backward():
    model.head(Summed.apply(model.shard(batch(4, source)), shards)).square().mean().backward()
    reduce(model, replicas)
"""
        + TRAIN,
        *(4, "ranks 0 and 2, and ranks 1 and 3", "the loss"),
    ),
    "experts from one seed": (
        """
from torch.distributed.nn.functional import all_to_all_single
model = nn.ModuleDict({"router": nn.Linear(4, 4), "expert": mlp()})
opt = sgd(model)
def backward():
    tokens = model.router(batch())
    model.expert(all_to_all_single(torch.empty_like(tokens), tokens)).square().mean().backward()
    reduce(model.router)
"""
        + TRAIN,
        *(2, "2 weights", "taken for shards"),
    ),
    "hybrid sharding": (
        MESH
        + """
model = mlp()
fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))
opt = sgd(model)
"""
        + TRAIN,
        *(4, "on ranks 0 and 2, and ranks 1 and 3 (shared by DTensor)", "the loss"),
    ),
    "FSDP1 without sharding": (
        """
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, ShardingStrategy
model = FSDP(mlp(), sharding_strategy=ShardingStrategy.NO_SHARD, device_id=torch.device("cpu"))
opt = sgd(model)
"""
        + TRAIN,
        *(2, "shared by FSDP", "the loss"),
    ),
    "uneven inputs": (
        """
model = DDP(mlp())
opt = sgd(model)
with model.join():
    for step in range(3 + rank): opt.zero_grad(); backward(); opt.step()
""",
        *(2, "4 weights", "the loss"),
    ),
}

OWN_OPTIMIZER = """
model, head = DDP(mlp()), nn.ModuleDict({"head": nn.Linear(4, 2)})
opt, other = sgd(model), sgd(head)
def backward(): other.zero_grad(); head.head(model(batch())).square().mean().backward()
def after(): other.step()
"""

INCONCLUSIVE = {
    "one process": ("model = mlp()\nopt = sgd(model)" + TRAIN, 1, "Only one process"),
    "fully sharded": (MESH + "model = fully_shard(mlp())\nopt = sgd(model)" + TRAIN, 2, "sharded"),
    "FSDP1": (SAME["FSDP1 without sharding"][0].replace("NO_SHARD", "FULL_SHARD"), 2, "sharded"),
    "a head from one seed, with its own optimizer": (OWN_OPTIMIZER + TRAIN, 2, "nothing shows whether"),
    "a pipeline from one seed": (
        """
model = mlp()
opt = sgd(model)
def backward():
    x = batch()
    if rank == 0: y = model(x); dist.send(y.detach(), 1); dist.recv(x := batch(), 1); y.backward(x)
    else: dist.recv(x, 0); model(x.requires_grad_()).sum().backward(); dist.send(x.grad, 0)
"""
        + TRAIN,
        *(2, "taken for shards"),
    ),
}


QUICK = {
    *("local buffers, an ignored weight and an average on rank 0", "a head for each rank, and a probe on rank 0"),
    *("a sharded update by hand", "experts from one seed", "one process", "fully sharded"),
}


@pytest.mark.parametrize("name", slow_but(QUICK, SAME))
def test_same(tmp_path, name):
    source, world, compared, left_out = SAME[name]
    report, _ = check_ranks(tmp_path, DEFAULTS + source, world)
    assert report.verdict is Verdict.SAME, report
    facts = dict(report.facts)
    assert compared in facts["compared"]
    assert left_out in facts["left out"]


@pytest.mark.parametrize("name", slow_but(QUICK, INCONCLUSIVE))
def test_inconclusive(tmp_path, name):
    source, world, words = INCONCLUSIVE[name]
    report, _ = check_ranks(tmp_path, DEFAULTS + source, world)
    assert report.verdict is Verdict.INCONCLUSIVE, report
    assert words in report.findings[0].summary


def test_averaging_beyond_the_steps_is_waited_for(tmp_path):
    report, _ = check_ranks(tmp_path, DEFAULTS + SAME["local SGD"][0], 2, steps=2)
    assert report.verdict is Verdict.SAME, report
    assert dict(report.facts)["averaged"].endswith("after step 2, 4")


def test_the_user_can_say_what_is_local(tmp_path):
    report, _ = check_ranks(tmp_path, DEFAULTS + OWN_OPTIMIZER + TRAIN, 2, local=["head", "tail"])
    assert report.verdict is Verdict.SAME, report
    assert "head.bias (named by --local)" in dict(report.facts)["left out"]
    assert report.notes == ("--local 'tail' names no tensor.",)


def test_noting_changes_no_bits(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(PRELUDE + DEFAULTS + SAME["batch norm, accumulation and a scaler"][0])
    launcher = ForkedLauncher(script, 2, 2)
    plain, noted = (launcher.launch("run", 20, None, setup=Setup(notes_sharing=notes)) for notes in (False, True))
    assert steps_compared(plain.trainers, noted.trainers) == 5
    assert not differences(plain.trainers, noted.trainers)
