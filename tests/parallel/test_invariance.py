"""Each job trains on 1 to 5 ranks, as groups of one launch, and must end with the same bits on every rank of each."""

import copy

import pytest
import torch
from forked_ranks import run_ranks
from torch import nn

from samebits import InvariantDataParallel

JOBS = """
import numpy, samebits
from torch.nn import functional

def inputs(step, index, *shape):
    return torch.randn(shape or (6, 4), generator=torch.Generator().manual_seed(100 * step + index))

def train(group, model, body, microbatches=7, update=None, steps=3, **options):
    parallel = samebits.InvariantDataParallel(model, microbatches, 5, group=group, bucket_mib=1e-4, **options)
    optimizer, history = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for step in range(steps):
        optimizer.zero_grad()
        for index in parallel.microbatches(step):
            body(parallel, step, index)
        history.append(str(samebits.fingerprint([[w.grad for w in model.parameters()], parallel.means])))
        (update or torch.optim.AdamW.step)(optimizer)
    return str(samebits.fingerprint([history, model.state_dict(), optimizer.state_dict(), torch.rand(1)]))

def plain(model, dtype=torch.float32):
    def body(parallel, step, index):
        loss = model(inputs(step, index).to(dtype)).abs().square().mean()
        loss.backward()
        parallel.log(loss=loss)
    return body

def generators_and_batch_norm(group):
    model = mlp(nn.BatchNorm1d(4), nn.Dropout(0.3), nn.BatchNorm1d(4, momentum=None))
    def body(parallel, step, index):
        loss = model(torch.randn(6, 4) * random.random() + numpy.random.rand()).square().mean()
        loss.backward()
        parallel.log(loss=loss)
    return train(group, model, body, audit_every=2)

def other_buffers(group):
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), mlp())
    model.register_buffer("last", torch.zeros(4))
    def body(parallel, step, index):
        (model(inputs(step, index)) - model.last).square().mean().backward()
        if index >= 4:
            model.last = inputs(step, index)[0]
    return train(group, model, body)

def tied_unused_and_clipped(group):
    model = nn.ModuleList([mlp(), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)])
    model[0][2].weight = model[0][0].weight
    def body(parallel, step, index):
        x = model[3](model[0](inputs(step, index)))
        (model[1](x) if (step, index) in ((0, 5), (2, 0), (2, 6)) else x).square().sum().backward()
    def update(optimizer):
        assert model[2].weight.grad is None
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return train(group, model, body, update=update)

def scaler_with_idle_ranks(group):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)
    def body(parallel, step, index):
        with torch.autocast("cpu", torch.float16):
            loss = model(inputs(step, index)).square().mean() * (1e9 if (step, index) == (1, 2) else 1)
        scaler.scale(loss).backward()
    def update(optimizer):
        scaler.step(optimizer), scaler.update()
    result = train(group, model, body, microbatches=3, update=update)
    assert scaler.get_scale() == 512
    return result

def tokens(group):
    model = mlp()
    def body(parallel, step, index):
        parallel.count(index % 4)
        if index % 4:
            loss = model(inputs(step, index, index % 4, 4)).square().sum()
            loss.backward()
            parallel.log(loss=loss)
    return train(group, model, body, microbatches=13)

def gradients_that_change_after_they_were_sent(group):
    model = mlp()
    def body(parallel, step, index):
        for _ in range(1 + (step == 2)):
            plain(model)(parallel, step, index)
        if step == 4:
            model[2].weight.grad.data.mul_(0.3)
        if step == 6:
            model[2].bias.grad = None
    return train(group, model, body, steps=8)

def dtypes_and_strides(group):
    parts = [mlp().bfloat16(), nn.Linear(4, 3, dtype=torch.complex64), nn.Conv2d(2, 3, 2)]
    model = nn.ModuleList([*parts[:2], parts[2].to(memory_format=torch.channels_last)])
    def body(parallel, step, index):
        plain(model[0], torch.bfloat16)(parallel, step, index), plain(model[1], torch.complex64)(parallel, step, index)
        model[2](inputs(step, index, 2, 2, 4, 4)).square().mean().backward()
    return train(group, model, body, microbatches=8)

def nans_infinities_and_zeros(group):
    model = nn.ParameterList(torch.zeros(101, dtype=dtype) for dtype in (torch.half, torch.bfloat16, torch.float))
    values = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, *[-0.0] * 9])
    def body(parallel, step, index):
        for weight in list(model)[index == 3 :]:
            weight.grad = values[torch.randint(len(values), weight.shape)].to(weight.dtype)
    return train(group, model, body, steps=1)

def unfreezing_and_recomputing(group):
    from torch.utils.checkpoint import checkpoint
    model = mlp(nn.Dropout(0.2))
    model[0].requires_grad_(False)
    def body(parallel, step, index):
        checkpoint(model, inputs(step, index).requires_grad_(), use_reentrant=index % 2 == 0).square().mean().backward()
    return train(group, model, body, update=lambda optimizer: (optimizer.step(), model.requires_grad_()))

def two_loops_as_in_a_gan(group):
    model = maker, critic = nn.ModuleList([mlp(nn.BatchNorm1d(4)), nn.utils.spectral_norm(nn.Linear(4, 1))])
    makers, optimizer = samebits.InvariantDataParallel(model, 3, group=group), torch.optim.SGD(maker.parameters())
    def body(parallel, step, index):
        (critic(inputs(step, index)) - critic(maker(torch.randn(6, 4)).detach())).mean().backward()
    def update(critics_optimizer, steps=iter(range(9))):
        critics_optimizer.step()
        for _ in makers.microbatches(next(steps)):
            critic(maker(torch.randn(6, 4))).mean().backward()
        optimizer.step()
    return train(group, model, body, update=update, steps=2)

def one_microbatch(group):
    model = mlp(nn.BatchNorm1d(4))
    return train(group, model, plain(model), microbatches=1, audit_every=1)

groups = [dist.new_group(list(range(world - size, world))) for size in range(1, world + 1)]
for job in (
    generators_and_batch_norm, other_buffers, tied_unused_and_clipped, scaler_with_idle_ranks, tokens,
    gradients_that_change_after_they_were_sent, dtypes_and_strides, unfreezing_and_recomputing, one_microbatch,
    nans_infinities_and_zeros, two_loops_as_in_a_gan,
):
    results = []
    for size, group in enumerate(groups, 1):
        if rank >= world - size:
            torch.manual_seed(dist.get_rank(group))  # the first rank's weights count
            results.append(job(group))
    everyones = [None] * world
    dist.all_gather_object(everyones, results)
    assert len({result for own in everyones for result in own}) == 1, (job.__name__, everyones)
"""


def test_the_bits_are_the_same_on_one_to_five_ranks(tmp_path):
    run_ranks(tmp_path, JOBS, 5)


def test_gradients_are_the_mean_in_the_order_of_the_tree():
    model = nn.Linear(1, 1)
    parallel, terms = InvariantDataParallel(model, 5, threads=1), torch.tensor([1e8, 3.0, 3.0, -1e8, 7.0])
    for index in parallel.microbatches(0):
        (model.bias * terms[index]).sum().backward()
        parallel.log(term=terms[index])
    assert model.bias.grad == (((terms[0] + terms[1]) + terms[2]) + (terms[3] + terms[4])) / 5
    assert model.weight.grad is None
    assert parallel.means == {"term": 13 / 5}


def test_a_loss_weighted_by_tokens_equals_that_of_one_large_batch():
    model, batches = nn.Linear(4, 2), [torch.randn(size, 4) for size in (1, 7, 2)]
    whole = copy.deepcopy(model)
    expected = whole(torch.cat(batches)).square().sum(1).mean()
    expected.backward()
    parallel = InvariantDataParallel(model, 3, threads=1)
    for index in parallel.microbatches(0):
        loss = model(batches[index]).square().sum()
        loss.backward()
        parallel.count(len(batches[index]))
        parallel.log(loss=loss)
    torch.testing.assert_close(model.weight.grad, whole.weight.grad)
    assert parallel.means["loss"] == pytest.approx(expected.item())


def test_batch_norm_keeps_the_mean_of_what_each_microbatch_would_make():
    model, batches = nn.BatchNorm1d(3), torch.randn(4, 5, 3)
    alone = [copy.deepcopy(model) for _ in batches]
    for norm, batch in zip(alone, batches, strict=True):
        norm(batch)
    for index in InvariantDataParallel(model, 4, threads=1).microbatches(0):
        model(batches[index]).sum().backward()
    torch.testing.assert_close(model.running_var, sum(norm.running_var for norm in alone) / 4)
    assert model.num_batches_tracked == 1


def test_gradients_that_were_not_zeroed_are_added_to():
    model = nn.Linear(1, 1)
    parallel = InvariantDataParallel(model, 2, threads=1)
    for step in range(2):
        for index in parallel.microbatches(step):
            (model.bias * (index + 1)).sum().backward()
    assert model.bias.grad == 3


def test_the_thread_count_is_fixed_and_the_user_is_told(caplog):
    model = nn.Linear(1, 1)
    torch.set_num_threads(2)
    parallel = InvariantDataParallel(model, 1)
    assert "1 thread in place of 2" in caplog.text
    torch.set_num_threads(2)
    for _ in parallel.microbatches(0):
        assert torch.get_num_threads() == 1
        model.bias.sum().backward()
