"""Misuse is an error on every rank: never a hang, and never other bits."""

import pytest
import torch
from forked_ranks import run_ranks
from torch import nn

from samebits import InvariantDataParallel, ParallelError, SamebitsError


def step_with(body, model=None):
    model = model or nn.Linear(2, 2)
    parallel = InvariantDataParallel(model, 3, threads=1)
    for index in parallel.microbatches(0):
        body(model, parallel, index)


def learn(model):
    model(torch.ones(2, 2)).sum().backward()


BODIES = {
    "microbatch 1 was skipped": lambda model, parallel, index: index == 1 or learn(model),
    "microbatch 0 was skipped": lambda model, parallel, index: (learn(model), model.zero_grad()),
    "bias was changed within the loop": lambda model, parallel, index: (learn(model), model.bias.detach().add_(1)),
    "optimizer.step.. was called": lambda model, *_: (learn(model), torch.optim.SGD(model.parameters()).step()),
    "not called for microbatch 0": lambda model, parallel, index: (learn(model), index and parallel.count(1)),
    "given -1 for microbatch 0": lambda model, parallel, index: (learn(model), parallel.count(-1)),
    "loss must be one number": lambda model, parallel, index: parallel.log(loss=torch.ones(2)),
    "only after a step's loop": lambda model, parallel, index: parallel.means,
    "another loop began": lambda model, parallel, index: parallel.microbatches(0),
}


@pytest.mark.parametrize("message", BODIES)
def test_misuse_within_the_loop(message):
    with pytest.raises(ParallelError, match=message):
        step_with(BODIES[message])


def test_a_loop_that_was_left_may_be_begun_again_but_not_passed_over():
    model = nn.Linear(2, 2)
    parallel, optimizer = InvariantDataParallel(model, 3, threads=1), torch.optim.SGD(model.parameters())

    def leave():
        for index in parallel.microbatches(0):
            learn(model)
            if index == 1:
                break

    for go_on in (optimizer.step, lambda: parallel.microbatches(1)):
        leave()
        with pytest.raises(ParallelError, match="only come to microbatch 1"):
            go_on()
    leave()
    for _ in parallel.microbatches(0):
        learn(model)
    assert model.bias.grad.tolist() == [2, 2]


def test_a_weight_that_is_trained_outside_the_model():
    model, scale = nn.Linear(2, 2), nn.Parameter(torch.ones(5))
    parallel = InvariantDataParallel(model, 1, threads=1)
    for _ in parallel.microbatches(0):
        (model.bias.sum() * scale).sum().backward()
    with pytest.raises(ParallelError, match=r"shape \[5\] that is not in the model"):
        torch.optim.SGD([*model.parameters(), scale]).step()


def test_models_that_cannot_be_invariant():
    with pytest.raises(ParallelError, match="1 is a SyncBatchNorm"):
        step_with(None, nn.Sequential(nn.Linear(2, 2), nn.SyncBatchNorm(2)))
    with pytest.raises(ParallelError, match="weight has no values yet"):
        step_with(None, nn.LazyLinear(2))
    with pytest.raises(ParallelError, match="no weight that requires a gradient"):
        step_with(None, nn.Linear(2, 2).requires_grad_(False))
    with pytest.raises(ParallelError, match="sparse=False"):
        step_with(lambda model, *_: model(torch.tensor([1])).sum().backward(), nn.Embedding(3, 2, sparse=True))


@pytest.mark.parametrize(
    "options", [{"microbatches": 0}, {"microbatches": 2.0}, {"seed": -1}, {"threads": 0}, {"bucket_mib": "8"}]
)
def test_bad_arguments_are_named(options):
    with pytest.raises(SamebitsError, match=f"{next(iter(options))} must be"):
        InvariantDataParallel(nn.Linear(1, 1), **{"microbatches": 2, **options})


def test_what_one_rank_does_wrong_is_an_error_on_all(tmp_path):
    script = """
    import pytest, samebits
    from samebits import InvariantDataParallel, ParallelError

    def raises(message):
        return pytest.raises(ParallelError, match=message)

    def good_step(step, then=lambda index: None):
        model.zero_grad()
        for index in parallel.microbatches(step):
            model(torch.randn(3, 4)).sum().backward()
            if then(index):
                break
        return samebits.fingerprint([weight.grad for weight in model.parameters()])

    with raises("the model is wrapped in DistributedDataParallel"):
        InvariantDataParallel(DDP(mlp()), 4)
    wrapper = DDP(mlp())
    with raises("also wrapped in DistributedDataParallel"):
        list(InvariantDataParallel(wrapper.module, 4).microbatches(0))
    with raises("seed is 0 on rank 0, but 1 on rank 1"):
        InvariantDataParallel(mlp(), 4, seed=rank)
    with raises(r"weight torch.float32 \\[4, 4\\] on rank 0, but .* on rank 2"):
        InvariantDataParallel(nn.Linear(4, 4 + rank // 2), 4)

    model = mlp()
    parallel = InvariantDataParallel(model, 4, bucket_mib=1e-5, timeout=60)
    expected = good_step(0)
    with raises("the step is 1 on rank 0, but 2 on rank 2"):
        good_step(1 + rank // 2)
    model[1].train(rank != 1)
    with raises("the mode of 1 is train on rank 0, but eval on rank 1"):
        good_step(1)
    model.train()
    with raises("microbatch 2 was skipped"):
        good_step(1, lambda index: index == 2 and model.zero_grad())
    with raises("only come to microbatch 0" if rank == 0 else "on rank 0, the loop was left at microbatch 0"):
        good_step(1, lambda index: index == 0)
        torch.optim.SGD(model.parameters()).step()
    with pytest.raises(ZeroDivisionError) if rank == 2 else raises("on rank 2, the loop was left at microbatch 3"):
        good_step(0, lambda index: index == 3 and 1 / 0)
    assert good_step(0) == expected
    model(torch.full((3, 4), float(rank))).sum().backward()
    with raises("gradients that differ between the ranks"):
        list(parallel.microbatches(1))

    critic = nn.BatchNorm1d(4)
    critics = InvariantDataParallel(critic, 4, timeout=60)
    with raises("the buffer running_mean of another InvariantDataParallel's model"):
        good_step(1, lambda index: index == 3 and critic(torch.randn(3, 4)) is None)

    model = mlp()
    parallel = InvariantDataParallel(model, 6, timeout=60)
    with raises("a collective was called within the loop"):
        good_step(0, lambda index: dist.all_reduce(torch.ones(1)))

    parallel = InvariantDataParallel(model, 6, timeout=60)
    if rank == 1:
        os._exit(0)
    with raises("another rank has ended"):
        good_step(0)
    os._exit(0)
    """
    run_ranks(tmp_path, script, 3)
