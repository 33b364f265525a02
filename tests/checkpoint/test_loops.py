"""Loops that keep their state in less usual places. Each is resumed after every one of its first steps."""

import collections

import numpy
import pytest
import torch
from torch import nn

import samebits
from samebits import Checkpointer, CheckpointMismatchError

pytestmark = pytest.mark.filterwarnings("error::samebits.CheckpointWarning")


def update(optimizer, function, **zeroing):
    optimizer.zero_grad(**zeroing)
    function(torch.randn(5, 3)).square().mean().backward()
    optimizer.step()


def a_weight_that_only_the_optimizer_holds():
    model, scale = nn.Linear(3, 3), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*model.parameters(), scale])
    return {"model": model, "optimizer": optimizer}, lambda _: update(optimizer, lambda x: model(x) * scale), scale


def weights_in_nested_containers():
    first, second = (torch.randn(3, 3, requires_grad=True) for _ in range(2))
    weights, optimizer = {"layers": [(first, 1)], "head": {"w": second}}, torch.optim.Adam([first, second])

    def step(_):
        update(optimizer, lambda x: x @ weights["layers"][0][0] @ weights["head"]["w"])

    return {"weights": weights, "optimizer": optimizer}, step, [first, second]


def things_that_are_known_by_other_names():
    losses, recent, counts, seen = [], collections.deque(maxlen=2), numpy.zeros(2), collections.Counter()

    def step(number):
        losses.append(torch.rand(())), recent.append(number), seen.update(["a", number])
        counts[number % 2] += sum(recent)

    return (
        {"progress": {"losses": losses, "more": (recent, {"counts": counts}), "seen": seen}},
        step,
        [losses, counts, seen],
    )


def things_that_are_replaced():
    data, zero = torch.randn(9, 3), torch.tensor(0)
    progress = {"last": data[0], "a": zero, "b": zero, "warming": True}

    def step(number):
        progress.update(last=data[number + 1], a=progress["a"] + data.sum(), b=progress["b"] + progress["last"])
        progress.pop("warming", None)

    return {"progress": progress}, step, [progress, data]


def gradients_that_are_zeroed_in_place():
    heads = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
    optimizer = torch.optim.Adam(heads.parameters())

    def step(number):
        update(optimizer, heads[number % 2], set_to_none=False)

    return {"heads": heads, "optimizer": optimizer}, step, heads.state_dict()


def a_buffer_whose_version_counter_stands_still():
    model = nn.Identity()
    model.register_buffer("total", torch.zeros(()), persistent=False)
    return {"model": model}, lambda _: model.total.data.add_(torch.rand(())), model.total


def observers_that_find_their_shapes():
    quantize = torch.ao.quantization.FakeQuantize(torch.ao.quantization.MovingAveragePerChannelMinMaxObserver)
    outputs = []
    return {"quantize": quantize, "outputs": outputs}, lambda _: outputs.append(quantize(torch.randn(5, 3))), outputs


@pytest.mark.parametrize(
    "make",
    [
        a_weight_that_only_the_optimizer_holds,
        weights_in_nested_containers,
        things_that_are_known_by_other_names,
        things_that_are_replaced,
        gradients_that_are_zeroed_in_place,
        a_buffer_whose_version_counter_stands_still,
        observers_that_find_their_shapes,
    ],
)
def test_it_resumes_exactly(tmp_path, make):
    torch.manual_seed(0)
    _, step, result = make()
    for number in range(5):
        step(number)
    whole = samebits.fingerprint(result)
    for end in (1, 2, 3, 5):
        torch.manual_seed(0)
        state, step, result = make()
        with Checkpointer(tmp_path, state) as checkpoints:
            for number in range(checkpoints.restore(), end):
                step(number)
            checkpoints.save(end)
    assert samebits.fingerprint(result) == whole


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_tensor_in_a_dict_that_the_program_makes_otherwise_does_not_fit(tmp_path, is_replaced):
    state = {"hidden": torch.zeros(3)}
    with Checkpointer(tmp_path, {"state": state}) as checkpoints:
        state["hidden"] = torch.ones(3) if is_replaced else state["hidden"]
        checkpoints.save(1)
    with pytest.raises(CheckpointMismatchError, match=r"state\.hidden .* float32\[3\] .* float32\[4\] here"):
        Checkpointer(tmp_path, {"state": {"hidden": torch.zeros(4)}}).restore()
