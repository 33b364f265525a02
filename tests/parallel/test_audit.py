"""The audit names a rank that computes wrongly, and no rank that does not."""

import pytest
import torch
from forked_ranks import run_ranks

from samebits import AuditError, InvariantDataParallel
from samebits.parallel.audit import unequal_weights, verdict


def test_a_rank_that_flips_a_bit_is_named(tmp_path):
    script = """
    import itertools, pytest, samebits

    def train(flips, microbatches=6, group=None):
        model, passes = mlp(nn.Dropout(0.1)), itertools.count()
        parallel = samebits.InvariantDataParallel(model, microbatches, audit_every=3, group=group)
        def flip(gradient):
            if flips(step, next(passes)):
                gradient = gradient.clone()
                gradient.view(torch.int32)[1, 2] ^= 1
            return gradient
        model[0].weight.register_hook(flip)
        for step in range(6):
            model.zero_grad()
            try:
                for _ in parallel.microbatches(step):
                    model(torch.randn(5, 4)).square().sum().backward()
            except samebits.AuditError as error:
                assert model[0].weight.grad is None
                return error

    assert train(lambda step, count: False) is None
    for culprit in range(world):
        for microbatches in (6, 2):
            error = train(lambda step, count: rank == culprit and step >= 3, microbatches)
            assert (error.step, error.ranks) == (5, (culprit,)) and f"rank {culprit} got other" in str(error), error
    error = train(lambda step, count: rank == 1 and count == 4)  # its first audit, and never again
    assert (error.step, error.ranks) == (2, (1,)) and "at times" in str(error), error

    pair = dist.new_group([0, 1])
    if rank < 2:
        error = train(lambda step, count: rank == 1, group=pair)
        assert error.ranks == () and "No single one is outvoted" in str(error), error

    model = mlp()
    parallel = samebits.InvariantDataParallel(model, 3)
    model[0].bias.data += rank == 2
    with pytest.raises(samebits.AuditError, match="before step 0 those of rank 2 differ"):
        list(parallel.microbatches(0))
    """
    run_ranks(tmp_path, script, 3)


def test_a_loop_that_does_not_repeat_blames_no_device():
    model, private = torch.nn.Linear(2, 2), torch.Generator()
    with pytest.raises(AuditError, match=r"does not repeat.*private generator") as caught:
        for _ in InvariantDataParallel(model, 2, threads=1, audit_every=1).microbatches(0):
            model(torch.randn(2, generator=private)).sum().backward()
    assert caught.value.ranks == ()


@pytest.mark.parametrize(
    ("disputed", "again", "named"),
    [
        ([(0, "a"), (1, "x")], "aa xx aa", (1,)),
        ([(0, "a"), (1, "x")], "aa yz aa", (1,)),
        ([(0, "a"), (1, "x")], "aa aa", (1,)),
        ([(0, "a"), (1, "x")], "aa yz", (1,)),
        ([(0, "a"), (1, "x")], "aa xx", ()),
        ([(0, "a"), (1, "x")], "ax aa", ()),
        ([(0, "a"), (1, "x")], "aa xx aa xx", ()),
        ([(0, "a"), (1, "x")], "aa xx yy", ()),
        ([(0, "x"), (1, "y")], "aa aa aa", ()),
        ([(0, "a"), (0, "x")], "aa", ()),
    ],
)
def test_a_rank_is_named_only_when_it_alone_is_outvoted(disputed, again, named):
    assert verdict(3, 1, disputed, again.split()).ranks == named


def test_of_two_ranks_with_other_weights_neither_is_named():
    assert unequal_weights(0, ["a", "a"]) is None
    assert unequal_weights(0, ["a", "b"]).ranks == ()
