"""Whatever a job holds comes back, bit for bit; and what does not fit is refused before anything is changed."""

import argparse
import collections
import copy
import dataclasses
import enum
import functools
import pickle
import random

import numpy
import pytest
import torch
from small_job import Job
from torch import nn

import samebits
from samebits import Checkpointer, CheckpointError, CheckpointMismatchError
from samebits.checkpoint.state import values
from samebits.model.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error::samebits.CheckpointWarning")


def round_trip(directory, saved, fresh, **options):
    with Checkpointer(directory, saved, **options) as checkpoints:
        checkpoints.save(7)
    with Checkpointer(directory, fresh) as checkpoints:
        assert checkpoints.restore() == 7
    return fresh


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "make_optimizer",
    [torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adafactor, functools.partial(torch.optim.SGD, momentum=0.9)],
)
def test_a_resumed_job_equals_one_that_never_saved(tmp_path, lazy, make_optimizer):
    whole = Job(tmp_path / "unused", make_optimizer=make_optimizer).train(7).bits()
    first = Job(tmp_path, make_optimizer=make_optimizer, lazy=lazy)
    assert first.checkpoints.restore() == 0
    first.train(3).checkpoints.save(3)
    assert first.train(4).bits() == whole
    first.checkpoints.close()
    second = Job(tmp_path, seed=1, make_optimizer=make_optimizer)
    assert second.checkpoints.restore() == 3
    assert second.train(4).bits() == whole
    assert second.checkpoints.restore() == 3  # and once more, into state that is there
    assert second.train(4).bits() == whole


def test_gradients_are_saved_only_part_way_through_accumulation(tmp_path):
    job = Job(tmp_path).train(2)
    job.checkpoints.save(2)
    job.checkpoints.wait()
    assert "samebits.gradients.values" not in (tmp_path / "step-00000002/manifest.json").read_text()
    job.optimizer.zero_grad()
    job.backward()
    job.checkpoints.save(2)
    job.backward(), job.update(), job.checkpoints.close()
    whole = job.bits()
    assert job.folders() == ["step-00000002.2"]

    resumed = Job(tmp_path, seed=1)
    assert resumed.checkpoints.restore() == 2
    resumed.backward(), resumed.update()
    assert resumed.bits() == whole


def test_gradients_that_are_never_zeroed_are_state(tmp_path):
    def go_on(job):
        for _ in range(2):
            job.backward(), job.update()
        return job.bits()

    job = Job(tmp_path)
    go_on(job)
    job.checkpoints.save(2)
    whole = go_on(job)
    job.checkpoints.close()
    resumed = Job(tmp_path, seed=1)
    resumed.checkpoints.restore()
    assert go_on(resumed) == whole


class Phase(enum.Enum):
    WARM = 1


@dataclasses.dataclass
class Best:
    loss: float
    weights: torch.Tensor


class Holder:
    def __init__(self, state=None):
        self.state = {} if state is None else state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_values_keep_their_types_and_tensors_their_bits(tmp_path):
    dtypes = [torch.bfloat16, torch.float8_e5m2, torch.bool, torch.complex64, torch.int16, torch.uint8]
    state = {
        "keys": {1: "a", "1": "b", (2, 3): None, "a.b": 1, "a": {"b": 2}},
        "empty": [{}, [], (), torch.empty(0, 3), collections.OrderedDict()],
        "counts": collections.Counter({3: 1}),
        "lists": collections.defaultdict(list, a=[1, [2.5]]),
        "tensors": [(torch.rand(5) * 9).to(dtype) for dtype in dtypes],
        "views": [torch.rand(6, 8).T, torch.rand(9)[::2], torch.rand(1).expand(4), torch.rand(3).cfloat().conj()],
        "inside": (torch.rand(2), collections.deque([torch.rand(3)], 5), torch.eye(3).to_sparse()),
        "others": (numpy.arange(6.0).reshape(2, 3), 2**70, float("nan"), b"\xff", {1, 2}, torch.float16, Phase.WARM),
    }
    objects = {"best": Best(0.5, torch.ones(2)), "arguments": argparse.Namespace(rate=1)}
    fresh = round_trip(tmp_path, {"a": Holder(state), "b": Holder(objects)}, {"a": Holder(), "b": Holder()})
    loaded = fresh["a"].state

    def bits(tree):
        return samebits.fingerprint({**tree, "inside": [tree["inside"][0], *tree["inside"][1], tree["inside"][2]]})

    assert bits(loaded) == bits(state)
    assert repr({**loaded, "views": 0}) == repr({**state, "views": 0})
    assert loaded["views"][0].stride() == (1, 8)
    assert repr(fresh["b"].state) == repr(objects)


def test_the_state_is_that_of_the_call(tmp_path):
    state = {"list": [1], "array": numpy.zeros(3), "tensor": torch.zeros(3), "nested": {"a": [[1]]}}
    with Checkpointer(tmp_path, {"state": state}, lazy=True) as checkpoints:
        before, tensor = samebits.fingerprint(state), state["tensor"]
        checkpoints.save(1)
        state["list"].append(2), state["nested"]["a"][0].append(2), state["array"].fill(1), tensor.add_(1)
        checkpoints.restore()
    assert samebits.fingerprint(state) == before
    assert state["tensor"] is tensor


def test_lone_tensors_generators_and_groups_of_modules(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        generators = [torch.Generator().manual_seed(seed), random.Random(seed), numpy.random.RandomState(seed)]
        nets = {"g": nn.Linear(2, 2), "d": nn.Linear(2, 1)}
        return {"nets": nets, "temperature": nn.Parameter(torch.rand(())), "generators": generators, "absent": None}

    def bits(state):
        first, second, third = state["generators"]
        draws = torch.rand(2, generator=first), second.random(), third.rand()
        return samebits.fingerprint([[net.state_dict() for net in state["nets"].values()], state["temperature"], draws])

    saved = make(0)
    assert bits(round_trip(tmp_path, saved, make(1))) == bits(saved)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.late = nn.Embedding(5, 3), nn.Linear(3, 5), nn.LazyLinear(2)
        self.head.weight = self.embed.weight
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.register_buffer("running", torch.zeros(2), persistent=False)
        self.register_buffer("cache", torch.rand(2), persistent=False)
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_many_tensors_with_ties_and_unusual_ones_among_them(tmp_path):
    def state(seed):
        torch.manual_seed(seed)
        tensors = {f"t{number}": torch.randn(1000, 2) for number in range(900)}
        unusual = {"t300": tensors["t300"].T, "t301": torch.empty(0), "t302": tensors["t1"][:10]}
        return tensors | unusual | {f"t{number}": tensors["t0"] for number in range(600, 900)}

    saved, fresh = state(0), state(1)
    with Checkpointer(tmp_path, saved) as checkpoints:
        checkpoints.save(1)
    Checkpointer(tmp_path, fresh).restore()
    assert all(torch.equal(fresh[name], tensor) for name, tensor in saved.items())
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.distcp")) < 800 * 8000  # the tied one stands once


def test_tied_lazy_compiled_and_extra_state(tmp_path):
    model, fresh = Unusual(), Unusual()
    model.late(torch.ones(1, 3))
    cache, inner = fresh.cache.clone(), model.conv
    with Checkpointer(tmp_path, {"model": torch.compile(model)}) as checkpoints:
        model.running += 1
        model.calls = 4
        model.conv = torch.compile(inner)
        checkpoints.save(1)
    Checkpointer(tmp_path, {"model": fresh}).restore()
    model.conv = inner
    assert samebits.fingerprint(fresh.state_dict()) == samebits.fingerprint(model.state_dict())
    assert fresh.head.weight is fresh.embed.weight
    assert fresh.running.tolist() == [1, 1]
    assert torch.equal(fresh.cache, cache)


def test_optimizer_state_keeps_a_dtype_other_than_its_weights(tmp_path):
    def make():
        weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        return weight, torch.optim.SGD([weight])

    (weight, optimizer), (fresh_weight, fresh) = make(), make()
    optimizer.state[weight] = {"master": torch.rand(3), "count": torch.tensor([2**40 + 1]), "mode": "exact"}
    round_trip(tmp_path, {"optimizer": optimizer}, {"optimizer": fresh})
    assert samebits.fingerprint(fresh.state[fresh_weight]) == samebits.fingerprint(optimizer.state[weight])


def _rename(job):
    job.model.register_buffer("added", torch.ones(1))


def _reorder(job):
    weights = job.optimizer.param_groups[0]["params"]
    weights[2], weights[3] = weights[3], weights[2]


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"width": 8}, None, r"model.0.weight is float32\[16, 4\] in the checkpoint but float32\[8, 4\] here"),
        ({}, lambda job: job.model.double(), r"model.0.weight is float32\[16, 4\] in the checkpoint but float64"),
        ({}, _rename, "the checkpoint has no model.added"),
        ({}, lambda job: job.model.pop(3), "only the checkpoint has model.3.weight, model.3.bias"),
        ({}, _reorder, "weight 2 of optimizer is model.1.weight in the checkpoint but model.1.bias here"),
        ({}, lambda job: job.progress.update(epoch=0), "the checkpoint has no progress.epoch"),
        ({"make_optimizer": torch.optim.Adam}, None, "optimizer is a AdamW in the checkpoint but a Adam here"),
        ({"more": {"average": nn.Linear(1, 1)}}, None, "the checkpoint has no average"),
    ],
)
def test_what_does_not_fit_is_named_and_changes_nothing(tmp_path, options, change, message):
    Job(tmp_path).train_and_save(1, 2)
    job = Job(tmp_path, seed=1, **options)
    change and change(job)
    before = job.bits()
    with pytest.raises(CheckpointMismatchError, match=f"step-00000002 does not fit this job: .*{message}"):
        job.checkpoints.restore()
    assert job.bits() == before


def test_a_part_of_one_checkpoint(tmp_path):
    job = Job(tmp_path / "run")
    job.train_and_save(1)
    weights = samebits.fingerprint(job.model.state_dict())
    job.train_and_save(2)
    checkpoints = Checkpointer(tmp_path / "other", {"model": job.model})
    with pytest.raises(CheckpointMismatchError, match="only the checkpoint has optimizer"):
        checkpoints.restore(tmp_path / "run")
    assert checkpoints.restore(tmp_path / "run/step-00000001", partial=True) == 1
    assert samebits.fingerprint(job.model.state_dict()) == weights
    with pytest.raises(CheckpointMismatchError, match="the checkpoint has no net"):
        Checkpointer(job.directory, {"net": job.model}).restore(partial=True)
    assert job.checkpoints.restore(2) == 2
    with pytest.raises(CheckpointError, match="no checkpoint of step 3"):
        job.checkpoints.restore(3)
    with pytest.raises(CheckpointError, match="is itself a checkpoint"):
        Job(tmp_path / "run/step-00000001").checkpoints.restore()


class Plain:
    pass


def test_what_could_not_be_restored_is_refused_on_saving(tmp_path):
    with Checkpointer(tmp_path, {"a": Holder({"b": Plain()})}) as checkpoints:
        with pytest.raises(CheckpointError, match=r"cannot save a\.b: it holds a .*Plain, .*add_safe_globals"):
            checkpoints.save(1)
        with torch.serialization.safe_globals([Plain]):
            checkpoints.save(2)
            assert checkpoints.restore() == 2
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000002"]


def test_no_pickle_runs_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save(Touch(), tmp_path / "value", pickle)
    with pytest.raises(CheckpointError, match=r"holds a _?io\.open"):
        values.load("key", (tmp_path / "value").read_bytes())
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (nn.Linear(1, 1), "a dict of what to save"),
        ({"epoch": 3}, "epoch is a int, which restore.. could not set"),
        ({"samebits": {}}, "cannot be a name"),
        ({"model": nn.Linear(1, 1).state_dict()}, "give the Checkpointer the object itself"),
    ],
)
def test_misuse(tmp_path, state, message):
    with pytest.raises(UsageError, match=message):
        Checkpointer(tmp_path, state)


def test_bad_steps_and_a_closed_checkpointer(tmp_path):
    job = Job(tmp_path)
    for step in (-1, 1.5, "3"):
        with pytest.raises(UsageError, match="whole number"):
            job.checkpoints.save(step)
    copy.deepcopy(job.optimizer), pickle.dumps(job.model)
    job.checkpoints.close(), job.checkpoints.close()
    with pytest.raises(UsageError, match="closed"):
        job.checkpoints.save(1)
