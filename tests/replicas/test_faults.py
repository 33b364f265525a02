"""Each kind of fault is found, with its cause, step, ranks and line."""

from typing import NamedTuple

import pytest
import torch
from forked_ranks import check_ranks, slow_but

from samebits import fingerprint
from samebits.analysis.replicas.flips import Flip, single_flip
from samebits.model.findings import Verdict

FLIP = "def flip(tensor): ctypes.c_uint32.from_address(tensor.data_ptr() + 4 * 2).value ^= 1 << 20\n"


def loop(setup="", forward="model(batch()).square().mean().backward()", before="", after="", wrap="DDP(net)"):
    """Four steps of Adam. Each argument is one line."""
    return f"""{FLIP}
net = mlp()
model = {wrap}
opt = torch.optim.Adam(net.parameters(), lr=0.01)
{setup}
for step in range(1, 5):
    opt.zero_grad()
    {forward}
    {before}
    opt.step()
    {after}
"""


BY_HAND = "for p in net.parameters(): dist.all_reduce(p.grad); p.grad /= world"
ON_ONE = "if (step, rank) == (3, 1):"


class Fault(NamedTuple):
    source: str
    cause: str
    step: int
    ranks: tuple | None
    words: str
    world: int = 2


FAULTS = {
    "seeded by rank": Fault(
        "torch.manual_seed(rank)\n" + loop(before=BY_HAND, wrap="net").replace("net = mlp()", "net = mlp()  # here"),
        *("rng-torch", 0, None, "never started equal"),
    ),
    "initialised by NumPy after wrapping": Fault(
        loop("import numpy\nnet[0].bias.data = torch.tensor(numpy.random.default_rng(rank).random(4)).float()  # here"),
        *("rng-numpy", 0, None, "NumPy"),
    ),
    "loaded on one rank after wrapping": Fault(
        loop("if rank == 0: net.load_state_dict(mlp().state_dict())  # here"),
        *("collective", 0, (0,), "does not run on rank 1", 3),
    ),
    "bypassed wrapper": Fault(
        loop(forward="loss = model.module(batch()).sum()  # here\n    loss.backward()"),
        *("collective", 1, None, "does not go through"),
    ),
    "unfrozen after wrapping": Fault(
        loop(wrap="net[0].requires_grad_(False) and DDP(net)  # here", after="net[0].requires_grad_(step >= 2)"),
        *("collective", 3, None, "after DDP had wrapped"),
    ),
    "added after wrapping": Fault(
        loop(
            "net.gain = nn.Parameter(torch.ones(4))  # here\nopt.add_param_group({'params': [net.gain]})",
            "(model(batch()) * net.gain).sum().backward()",
        ),
        *("collective", 1, None, "after DDP had wrapped"),
    ),
    "temperature outside the wrapper": Fault(
        loop(
            "heat = nn.Parameter(torch.ones(()))\nopt.add_param_group({'params': [heat]})",
            "(model(batch()) * heat).sum().backward()",
            wrap="DDP(net)  # here",
        ),
        *("collective", 1, None, "nothing synchronises"),
    ),
    "no_sync on the last microbatch": Fault(
        loop(
            forward="model(batch()).sum().backward()",
            before="with model.no_sync():  # here\n        model(batch()).sum().backward()",
        ),
        *("collective", 1, None, "no_sync"),
    ),
    "all_reduce of some gradients": Fault(
        loop(before=BY_HAND.replace("net.", "net[0].") + "  # here", wrap="net"),
        *("collective", 1, None, "nothing synchronises"),
    ),
    "all_reduce left out once, then clipping": Fault(
        loop(
            before=f"if step != 3:\n        {BY_HAND}  # here\n    nn.utils.clip_grad_norm_(net.parameters(), 0.01)",
            wrap="net",
        ),
        *("collective", 3, None, "was not all-reduced"),
    ),
    "no synchronisation at all": Fault(
        loop(forward="model(batch()).sum().backward()  # here", wrap="net"),
        *("collective", 1, None, "nothing synchronises"),
    ),
    "learning rate by rank": Fault(
        loop().replace("lr=0.01)", "lr=0.01 * (1 + rank))  # here"),
        *("collective", 1, None, "lr is 0.02 on rank 1 and 0.01 on rank 0"),
    ),
    "scheduler on one rank": Fault(
        loop("decay = torch.optim.lr_scheduler.StepLR(opt, 2)", after="if rank == 0: decay.step()  # here"),
        *("collective", 3, (0,), "lr is", 3),
    ),
    "clipping on one rank": Fault(
        loop(before="if rank == 0: nn.utils.clip_grad_norm_(net.parameters(), 0.01)  # here"),
        *("collective", 1, (0,), "does not run on rank 1"),
    ),
    "clipping by a local value": Fault(
        loop(before="nn.utils.clip_grad_norm_(net.parameters(), 0.01 * (1 + rank))  # here"),
        *("collective", 1, None, "Python value"),
    ),
    "skipped step": Fault(
        loop(before=f"{ON_ONE} continue").replace("opt.step()", "opt.step()  # here"),
        *("collective", 3, (1,), "skipped"),
    ),
    "skipped last step": Fault(
        loop(before="if (step, rank) == (4, 1): continue").replace("opt.step()", "opt.step()  # here"),
        *("collective", 4, (1,), "skipped"),
    ),
    "update on one rank only": Fault(
        loop().replace("opt.step()", "if rank == 0: opt.step()  # here"),
        *("collective", 1, (1,), "never made an update"),
    ),
    "no_sync in a compiled model": Fault(
        loop(
            "compiled = torch.compile(model, backend='aot_eager')",
            "compiled(batch()).sum().backward()",
            "with model.no_sync():  # here\n        compiled(batch()).sum().backward()",
        ),
        *("collective", 1, None, "no_sync"),
    ),
    "flip in a compiled model": Fault(
        loop(wrap="DDP(torch.compile(net, backend='aot_eager'))", after=f"{ON_ONE} flip(net[0].weight)  # here"),
        *("corruption", 4, (1,), "0.weight changed on rank 1"),
    ),
    "flip in an average that all ranks keep": Fault(
        loop(
            "average = copy.deepcopy(net)",
            after=f"average[0].bias.data.lerp_(net[0].bias.data, 0.5)\n    {ON_ONE} flip(average[0].bias)  # here",
        ),
        *("corruption", 4, (1,), "0.bias changed on rank 1"),
    ),
    "dropped gradients": Fault(loop(before=f"{ON_ONE} opt.zero_grad()  # here"), "collective", 3, None, "no gradient"),
    "op on one rank": Fault(
        loop(after=f"{ON_ONE} net[2].weight.data.clamp_(-0.1, 0.1)  # here"),
        *("collective", 4, (1,), "aten.clamp_ changes 2.weight on rank 1"),
    ),
    "noise after the all-reduce": Fault(
        loop("torch.manual_seed(rank)", before="net[0].weight.grad += 0.1 * torch.randn(4, 4)  # here"),
        *("rng-torch", 1, None, "draws"),
    ),
    "flip in a weight": Fault(
        loop(after=f"{ON_ONE} net[2].weight.detach().numpy().view('uint32')[1, 1] ^= 4  # here"),
        *("corruption", 4, (1,), "2.weight changed on rank 1", 3),
    ),
    "flip in a gradient, then clipping": Fault(
        loop(before=f"{ON_ONE} flip(net[2].weight.grad)  # here\n    nn.utils.clip_grad_norm_(net.parameters(), 0.01)"),
        *("corruption", 3, (1,), "no op wrote"),
    ),
    "flip in a gradient reduced by hand": Fault(
        loop(before=f"{BY_HAND}\n    {ON_ONE} flip(net[0].bias.grad)  # here", wrap="net"),
        *("corruption", 3, (1,), "gradient of 0.bias"),
    ),
    "flip before the first step": Fault(
        loop("if rank == 1: flip(net[0].weight)", "model(batch()).sum().backward()  # here"),
        "corruption",
        0,
        (1,),
        "0.weight changed on rank 1",
        3,
    ),
    "flip between the all-reduce and the division": Fault(
        loop(
            before="for p in net.parameters():\n        dist.all_reduce(p.grad)\n"
            f"        {ON_ONE} flip(p.grad)  # here\n        p.grad /= world",
            wrap="net",
        ),
        *("corruption", 3, (1,), "no op wrote", 3),
    ),
    "a forward pass that writes weights": Fault(
        loop(forward="model(torch.randint(50, (4,), generator=data)).sum().backward()  # here").replace(
            "net = mlp()", "net = nn.Embedding(50, 4, max_norm=1.0)"
        ),
        *("collective", 0, None, "from data that differs"),
    ),
    "flip in the optimizer's state": Fault(
        loop(before=f"{ON_ONE} flip(opt.state[net[0].bias]['exp_avg_sq'])  # here"),
        *("corruption", 3, (1,), "exp_avg_sq of 0.bias"),
    ),
    "flip that does not repeat": Fault(
        loop(before="if (step, rank, launch) == (3, 1, 1): flip(net[0].bias)").replace("t.step()", "t.step()  # here"),
        *("corruption", 3, (1,), "in a second launch it did not"),
    ),
    "op that does not repeat": Fault(
        loop(before="if (step, rank, launch) == (3, 1, 1): net[0].bias.data += 1").replace("p()\n", "p()  # here\n"),
        *("unknown", 3, (1,), "did not repeat"),
    ),
    "flip just after local SGD's averaging": Fault(
        loop(
            after="if step % 2: [dist.all_reduce(p.data.div_(world)) for p in net.parameters()]\n"
            f"    {ON_ONE} flip(net[0].bias)  # here",
            wrap="net",
        ),
        *("corruption", 4, (1,), "no op wrote", 3),
    ),
    "hybrid sharding seeded by rank": Fault(
        """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
torch.manual_seed(rank)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
"""
        + loop(wrap="fully_shard(net, mesh=mesh)").replace("net = mlp()", "net = mlp()  # here"),
        *("rng-torch", 0, None, "never started equal", 4),
    ),
}


QUICK = {
    *("seeded by rank", "bypassed wrapper", "added after wrapping", "no_sync on the last microbatch"),
    *("all_reduce of some gradients", "learning rate by rank", "clipping on one rank", "skipped step"),
    *("flip in a weight", "flip that does not repeat"),
}


@pytest.mark.parametrize("name", slow_but(QUICK, FAULTS))
def test_fault(tmp_path, name):
    fault = FAULTS[name]
    report, lines = check_ranks(tmp_path, fault.source, fault.world)
    assert report.verdict is Verdict.DIFFERENT, report
    (finding,) = report.findings
    assert (finding.cause, finding.step, finding.ranks) == (fault.cause, fault.step, fault.ranks), finding
    assert fault.words in finding.summary
    if spread := report.pictures.divergence:
        column = spread.steps.index(fault.step)
        assert not any(row.cells[:column].strip("=.") for row in (*spread.layers, *spread.ranks))
        odd = tuple(rank for rank, row in enumerate(spread.ranks) if row.cells[column] == "+")
        assert odd and (fault.world == 2 or odd == (fault.ranks or odd))
    assert spread or name in ("skipped last step", "update on one rank only", "flip just after local SGD's averaging")
    assert lines["here"] in [location.line for location in finding.locations[: 3 if "wrapped" in fault.words else 2]], (
        finding
    )


def test_two_ranks_have_no_majority_and_the_verdict_needs_no_trace(tmp_path):
    report, _ = check_ranks(tmp_path, FAULTS["op on one rank"].source, 2, most_launches=1)
    assert report.summary == "Ranks 0 and 1 differ at step 4, and there is no majority."
    assert report.findings[0].cause == "unknown"
    assert "the limit of launches" in report.findings[0].summary


def test_a_flip_is_placed_from_the_fingerprints():
    for dtype, view, element, bit in (
        (torch.float32, torch.int32, 70_001, 30),
        (torch.bfloat16, torch.int16, 3, 0),
        (torch.float64, torch.int64, 512, 45),
    ):
        good = torch.randn(300, 300).to(dtype)
        bad = good.clone()
        bad.view(view).view(-1)[element] ^= 1 << bit
        values = [fingerprint(tensor).value for tensor in (good, bad, good + 1)]
        kind = str(dtype).removeprefix("torch."), (300, 300)
        assert (
            single_flip(values[0], values[1], *kind) == single_flip(values[1], values[0], *kind) == Flip(element, bit)
        )
        assert single_flip(values[0], values[2], *kind) is None
