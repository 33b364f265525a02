"""An uninterrupted run against runs that resume from each of its saves."""

import copy
import gc
import itertools
import multiprocessing
import pickle
import random
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

from samebits.checkpoint.state.generators import host_states, set_host_states
from samebits.checkpoint.state.loaders import follow, tape
from samebits.model.errors import CheckpointWarning

pytestmark = pytest.mark.filterwarnings(
    "error::samebits.model.errors.CheckpointWarning", "ignore:This DataLoader will create", "ignore:.*set_vital"
)
slow = pytest.mark.slow
SIZE, BATCHES, EPOCHS = 8, 4, 3
TOTAL = BATCHES * EPOCHS
SHARED = np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """follow() looks through the heap, and these tests call it a thousand times."""
    gc.freeze()
    yield
    gc.unfreeze()


def noise():
    return torch.rand(()).item() + random.random() + np.random.rand()


class Noisy(data.Dataset):
    def __init__(self, size=SIZE):
        self.size, self.transforms = size, [{"generator": np.random.default_rng(1)}]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        info = data.get_worker_info()
        own = self.transforms[0]["generator"].random() + SHARED.random()
        return np.array([index, noise() + own, info.seed % 1000 if info else 0])


class Lazy(Noisy):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or random.Random(random.random())
        return np.array([index, self.generator.random()])


class Counting(Noisy):
    count = 0

    def __getitem__(self, index):
        self.count += 1
        return super().__getitem__(index) + self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Collate:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(2)

    def __call__(self, samples):
        return np.array(samples) + torch.rand((), generator=self.generator).item()


def share():
    info = data.get_worker_info()
    return list(range(SIZE))[info.id :: info.num_workers] if info else list(range(SIZE))


class Stream(data.IterableDataset):
    def __init__(self):
        self.epoch, self.generator = 0, random.Random(3)

    def __iter__(self):
        self.epoch += 1
        left = share()
        while left:
            yield np.array([left.pop(torch.randint(len(left), ()).item()), self.generator.random(), self.epoch])
        noise()


class StatefulStream(data.IterableDataset):
    done = 0

    def __iter__(self):
        for index in share()[self.done :]:
            self.done += 1
            yield np.array([index, noise()])
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class OwnEpochs(data.Sampler):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(SIZE).tolist())


class InPlace(data.Sampler):
    def __init__(self):
        self.order, self.generator = list(range(SIZE)), random.Random(4)

    def __iter__(self):
        self.generator.shuffle(self.order)
        yield from self.order


class DrawsAsItGoes:
    def __init__(self, batches=BATCHES):
        self.batches = batches

    def __iter__(self):
        for _ in range(self.batches):
            yield torch.randint(SIZE, (2,)).tolist()


class Unseeded(data.Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().integers(1 << 30, size=SIZE).tolist())


def seed_worker(worker):
    data.get_worker_info().dataset.transforms[0]["generator"] = np.random.default_rng(torch.initial_seed())


def seeded():
    return torch.Generator().manual_seed(5)


def loader_of(dataset=Noisy, kind=DataLoader, **options):
    """The callables among the sampler and generator options make those anew for each run."""

    def make():
        made = {key: value() for key, value in options.items() if key in ("sampler", "batch_sampler", "generator")}
        size = {} if "batch_sampler" in options else {"batch_size": 2}
        return kind(dataset(), collate_fn=Collate(), **size | options | made)

    return make


class Job:
    """Logs what each step sees, and saves wherever the loop says."""

    def __init__(self, make, saved=None, followed=True, restores=True):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        SHARED.bit_generator.state = np.random.default_rng(0).bit_generator.state
        made = make()
        self.loaders = made if isinstance(made, list) else [made]
        self.loader, self.saved = self.loaders[0], saved
        self.positions = [follow(loader, "train") for loader in self.loaders] if followed else []
        self.log, self.saves, self.done, self.epoch = [], [], 0, 0
        if restores:
            self.restore()

    def restore(self):
        if self.saved:
            states, generators, self.log, self.done, self.epoch = pickle.loads(self.saved)
            for position, state in zip(self.positions, states, strict=True):
                position.load_state_dict(state, same_world=True)
            set_host_states(generators)

    def save(self):
        states = [position.state_dict() for position in self.positions]
        assert is_plain(states)
        self.saves.append(pickle.dumps((states, host_states(), self.log, self.done, self.epoch)))

    def step(self, batch, saves=True):
        self.log.append((np.array(batch).tolist(), noise()))
        self.done += 1
        if saves:
            self.save()

    def set_epoch(self, epoch):
        if hasattr(self.loader.sampler, "set_epoch"):
            self.loader.sampler.set_epoch(epoch)


def is_plain(value):
    if type(value) in (list, tuple, dict):
        return all(map(is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str, bytes, torch.Tensor)


def by_steps_done(job):
    for turn in range(job.done // BATCHES, EPOCHS):
        job.set_epoch(turn)
        for batch in job.loader:
            job.step(batch)


def by_own_counter(job):
    job.save()
    while job.epoch < EPOCHS:
        job.set_epoch(job.epoch)
        for batch in job.loader:
            job.step(batch)
        job.log.append(("validation", noise()))
        job.epoch += 1
        job.save()


def by_function(job):
    def train():
        for _, batch in enumerate(tqdm(job.loader, disable=True)):
            job.step(batch)

    for _ in range(job.done // BATCHES, EPOCHS):
        train()


def by_generator(job):
    def forever():
        while True:
            job.set_epoch(job.epoch)
            yield from job.loader
            job.epoch += 1

    batches = forever()
    for _step in range(job.done, TOTAL):
        noise()
        job.step(next(batches))


def by_wrapper(job):
    def moved(loader):
        yield from loader

    for _ in range(job.done // 3, EPOCHS):
        for batch in moved(job.loader):
            job.step(batch)
            if job.done % 3 == 0:
                break


def by_next(job, batches=None):
    batches = iter(job.loader) if batches is None else batches
    for _step in range(job.done, TOTAL):
        noise()
        try:
            batch = next(batches)
        except StopIteration:
            job.epoch += 1
            job.set_epoch(job.epoch)
            batches = iter(job.loader)
            batch = next(batches)
        job.step(batch)


def by_bare_next(job):
    batches = None
    while job.done < TOTAL:
        if batches is None or job.done % BATCHES == 0:
            batches = iter(job.loader)
        job.step(next(batches))


def with_break(job):
    for _ in range(job.done // 3, EPOCHS):
        for batch in job.loader:
            job.step(batch)
            if job.done % 3 == 0:
                break
        job.save()


def with_break_in_while(job):
    while job.done < 9:
        for batch in job.loader:
            job.step(batch, saves=False)
            if job.done % 3 == 0:
                break
        job.save()


def with_seeding(job):
    for epoch in range(job.done // BATCHES, EPOCHS):
        torch.manual_seed(epoch)
        job.loader.generator.manual_seed(epoch)
        for batch in job.loader:
            job.step(batch)


def with_evaluation(job):
    for _ in range(job.done // BATCHES, EPOCHS):
        for batch in job.loader:
            if job.done % 3 == 1:
                job.log.append([other.tolist() for other in job.loader])
            job.step(batch)


def zipped(job):
    for _ in range(job.done // BATCHES, EPOCHS):
        for batches in zip(*job.loaders, strict=False):
            job.step(batches)


def run(loop, make, saved=None, **options):
    job = Job(make, saved, **options)
    loop(job)
    return job


def assert_exact(loop, make, stops=None, chained=True):
    """Each stop is resumed from the uninterrupted run's save, or from that of the last resumed run."""
    whole = run(loop, make)
    assert whole.log == run(loop, make, followed=False).log
    saves = whole.saves
    for stop in stops or range(len(saves)):
        resumed = run(loop, make, saves[stop])
        assert resumed.log == whole.log, stop
        if chained and (later := resumed.saves[-(len(saves) - stop - 1) :] if stop < len(saves) - 1 else []):
            saves = saves[: len(saves) - len(later)] + later


def distributed():
    return data.DistributedSampler(range(2 * SIZE), num_replicas=2, rank=1)


LOADERS = {
    "in order": {},
    "shuffled": {"shuffle": True},
    "generator": {"shuffle": True, "generator": seeded},
    "replacement": {"sampler": lambda: data.RandomSampler(range(SIZE), replacement=True, generator=seeded())},
    "weighted": {"sampler": lambda: data.WeightedRandomSampler(range(1, SIZE + 1), SIZE)},
    "subset": {"sampler": lambda: data.SubsetRandomSampler(range(SIZE))},
    "distributed": {"sampler": distributed},
    "own epochs": {"sampler": OwnEpochs},
    "in place": {"sampler": InPlace},
    "batch sampler": {"batch_sampler": DrawsAsItGoes},
    "unbatched": {"dataset": lambda: Noisy(BATCHES), "batch_size": None, "shuffle": True},
    "eager and unbatched": {"sampler": lambda: Eager(), "batch_size": None},
    "short last batch": {"dataset": lambda: Noisy(SIZE - 1), "shuffle": True, "generator": seeded},
    "lazy generator": {"dataset": Lazy, "shuffle": True},
    "stream": {"dataset": Stream},
    "torchdata": {"kind": StatefulDataLoader, "shuffle": True},
    "torchdata generator": {"kind": StatefulDataLoader, "shuffle": True, "generator": seeded},
    "torchdata dataset": {"kind": StatefulDataLoader, "dataset": Counting, "shuffle": True},
    "torchdata stream": {"kind": StatefulDataLoader, "dataset": StatefulStream},
    "torchdata plain stream": {"kind": StatefulDataLoader, "dataset": Stream},
}
WORKERS = {"num_workers": 2, "prefetch_factor": 1}
PERSISTENT = WORKERS | {"persistent_workers": True}


class Eager(data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(BATCHES).tolist())


@pytest.mark.parametrize("loop", [by_steps_done, by_own_counter])
@pytest.mark.parametrize("name", LOADERS)
def test_loaders_without_workers(name, loop):
    assert_exact(loop, loader_of(**LOADERS[name]), stops=[0, 3, 4, 5, 7])


@pytest.mark.parametrize("name", ["generator", "stream"])
@pytest.mark.parametrize(
    "loop", [by_function, by_generator, by_wrapper, by_next, by_bare_next, with_break, with_break_in_while]
)
def test_loops(loop, name):
    assert_exact(loop, loader_of(**LOADERS[name]), stops=[0, 2] if loop is with_break_in_while else [0, 2, 3, 5, 7])


def test_generator_that_counts_its_epochs():
    assert_exact(by_generator, loader_of(sampler=distributed))


@pytest.mark.parametrize("loop", [with_seeding, with_evaluation])
def test_loops_that_disturb_the_epoch(loop):
    assert_exact(loop, loader_of(**LOADERS["generator"]))


@pytest.mark.parametrize("sizes", [(SIZE, SIZE), (SIZE + 4, SIZE), (SIZE, SIZE + 4)])
def test_zipped_loaders(sizes):
    makers = [loader_of(lambda size=size: Noisy(size), shuffle=True, generator=seeded) for size in sizes]
    assert_exact(zipped, lambda: [make() for make in makers], stops=[1, 3, 6, 7])


@pytest.mark.parametrize(
    "options",
    [
        WORKERS | {"shuffle": True, "worker_init_fn": seed_worker},
        PERSISTENT | {"shuffle": True},
        PERSISTENT | {"dataset": Stream},
    ],
    ids=["new", "persistent", "stream"],
)
def test_workers(options):
    assert_exact(by_steps_done, loader_of(**options), stops=[4, 7])


@slow
@pytest.mark.parametrize("loop", [by_steps_done, by_own_counter, with_break])
@pytest.mark.parametrize("workers", [WORKERS, PERSISTENT], ids=["new", "persistent"])
@pytest.mark.parametrize("name", LOADERS)
def test_loaders_with_workers(name, workers, loop):
    # A break shortens this stream's next epoch, after which the steps no longer tell the epoch.
    stops = [0, 3] if (name, loop) == ("torchdata stream", with_break) else [0, 3, 5, 6, 7]
    assert_exact(loop, loader_of(**LOADERS[name], **workers), stops)


class UnevenStream(StatefulStream):
    def __iter__(self):
        for index in range(self.done, 7 if data.get_worker_info().id else 1):
            self.done += 1
            yield np.array([index, noise()])
        self.done = 0


def test_torchdata_workers_that_have_ended_stay_so():
    assert_exact(by_own_counter, loader_of(UnevenStream, StatefulDataLoader, **WORKERS), stops=[14])


@slow
def test_spawned_workers():
    def make():  # of classes that a new process can import
        sampler = data.RandomSampler(range(SIZE))
        return DataLoader(range(SIZE), 2, sampler=sampler, collate_fn=np.random.permutation, **PERSISTENT | spawn)

    spawn = {"multiprocessing_context": "spawn"}
    assert_exact(by_steps_done, make, stops=[4])


@pytest.mark.parametrize("name", ["shuffled", "distributed"])
def test_iterator_made_before_the_restore(name):
    def loop(job):
        batches = iter(job.loader)
        job.restore()
        by_next(job, batches)

    make = loader_of(**LOADERS[name])
    whole = run(loop, make, restores=False)
    for saved in whole.saves[2:9]:
        assert run(loop, make, saved, restores=False).log == whole.log


@pytest.mark.parametrize("options", [{"sampler": InPlace}, PERSISTENT | {"shuffle": True}], ids=["alone", "persistent"])
def test_rollback(options):
    job = run(by_own_counter, loader_of(**options))
    log = job.log
    for stop in (7, 0, 4):
        job.saved = job.saves[stop]
        job.restore()
        job.save()
        assert pickle.loads(job.saves[-1]) == pickle.loads(job.saved)
        by_own_counter(job)
        assert job.log == log


def test_save_after_stopping_in_mid_epoch():
    def loop(job, total=TOTAL):
        while job.done < total:
            for batch in job.loader:
                job.step(batch, saves=False)
                if job.done == total:
                    break
        job.save()

    make = loader_of(shuffle=True)
    stopped = run(lambda job: loop(job, 6), make)
    assert run(loop, make, stopped.saves[0]).log == run(loop, make).log


def test_long_tapes_keep_their_ends(monkeypatch):
    monkeypatch.setattr(tape, "_FIRST_MARKS", 1)
    monkeypatch.setattr(tape, "_MAX_MARKS", 3)
    assert_exact(by_own_counter, loader_of(batch_sampler=lambda: DrawsAsItGoes(8)), stops=[6, 7])
    make = loader_of(Stream, batch_size=1)  # remembers what it drew in the gap
    with pytest.warns(CheckpointWarning, match="dataset did not repeat"):
        run(by_own_counter, make, run(by_own_counter, make).saves[7])


def test_skipped_batches_are_not_loaded(monkeypatch):
    make, loaded = loader_of(shuffle=True), []
    saved = run(by_steps_done, make).saves[-2]
    original = Noisy.__getitem__
    monkeypatch.setattr(Noisy, "__getitem__", lambda self, index: loaded.append(SHARED) or original(self, index))
    run(by_steps_done, make, saved)
    assert len(loaded) == 2


def test_dropped_iterators_end_their_workers():
    job, before = Job(loader_of(**WORKERS)), set(multiprocessing.active_children())
    gc.disable()
    try:
        for _ in range(2):
            batches = iter(job.loader)
            next(batches)
        del batches
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


@pytest.mark.parametrize("dataset", [Noisy, Stream])
def test_dropped_loaders_end_their_persistent_workers(dataset):
    make, before = loader_of(dataset, **PERSISTENT), set(multiprocessing.active_children())
    saved = run(by_steps_done, make).saves[5]
    run(by_steps_done, make, saved)
    restored_and_unused = weakref.ref(Job(make, saved).loader)
    gc.collect()
    assert set(multiprocessing.active_children()) <= before
    assert restored_and_unused() is None


def test_retries_around_the_restore_are_not_epochs():
    make = loader_of(shuffle=True)
    whole = run(by_steps_done, make)
    job = Job(make)
    for attempt in range(3):
        job.restore()
        by_steps_done(job)
        assert job.log == whole.log
        job.saved = job.saves[attempt - 6]


def test_generators_are_found_beside_many_samples():
    def dataset():
        made = Noisy()
        made.samples = [{"tokens": [[token] for token in range(40)]} for _ in range(200)]
        return made

    assert_exact(by_steps_done, loader_of(dataset), stops=[1])


def test_torchdata_can_still_be_asked_for_its_state():
    make = loader_of(kind=StatefulDataLoader, shuffle=True)
    states = [run(by_steps_done, make, followed=followed).loader.state_dict() for followed in (True, False)]
    assert repr(states[0]) == repr(states[1])
    assert Job(make, run(by_steps_done, make).saves[1]).loader.state_dict()


def test_following_twice_and_closing():
    job = Job(loader_of(shuffle=True))
    batches = iter(job.loader)
    next(batches)
    second = follow(job.loader, "again")
    assert second.state_dict() == job.positions[0].state_dict()
    job.positions[0].close()
    assert len(list(copy.deepcopy(job.loader))) == BATCHES
    next(iter(job.loader)), next(batches := iter(job.loader))
    assert second.state_dict()["epoch"]["delivered"] == 1
    second.close()
    assert type(iter(job.loader)).__module__.startswith("torch.")


def test_wrappers_see_each_batch_once(monkeypatch):
    base, seen = data.dataloader._BaseDataLoaderIter, []
    make, original = loader_of(Stream), base.__next__
    saved = run(by_steps_done, make).saves[5]
    monkeypatch.setattr(base, "__next__", lambda self: seen.append(batch := original(self)) or batch)
    run(by_steps_done, make, saved)
    assert len(seen) == TOTAL - 6


def test_changed_settings_keep_the_share_of_the_epoch():
    whole = run(by_own_counter, loader_of(shuffle=True))
    with pytest.warns(CheckpointWarning, match="'train'.*the batch size changed"):
        job = Job(loader_of(shuffle=True, batch_size=1), whole.saves[2])
    rest = [int(sample[0]) for batch, _ in whole.log[2:4] for sample in batch]
    assert [int(batch[0, 0]) for batch in job.loader] == rest


def test_another_world_keeps_the_epoch():
    state = pickle.loads(run(by_own_counter, loader_of(sampler=distributed)).saves[7])[0][0]
    sampler = data.DistributedSampler(range(2 * SIZE), num_replicas=1, rank=0)
    loader = DataLoader(range(2 * SIZE), 2, sampler=sampler)
    with pytest.warns(CheckpointWarning, match="number of ranks"):
        follow(loader, "train").load_state_dict(state, same_world=False)
    assert torch.cat(list(loader)).tolist() == list(sampler)[SIZE:]
    assert sampler.epoch == 1


class OwnIter(DataLoader):
    def __iter__(self):
        yield from list(super().__iter__())


def begun_before():
    loader = DataLoader(range(SIZE))
    batches = iter(loader)
    follow(loader, "train")
    del batches


def resumed(loop, stop, resumed_loop=None, **options):
    return lambda: run(resumed_loop or loop, loader_of(**options), run(loop, loader_of(**options)).saves[stop])


def cycled():
    itertools.cycle(Job(loader_of()).loader)


def in_a_thread():
    job = Job(loader_of())
    batches = iter(job.loader)
    thread = threading.Thread(target=next, args=[batches])
    thread.start()
    thread.join()
    job.save()


def peeking(job):
    next(iter(job.loader))
    by_steps_done(job)


def from_epoch_zero(job):
    job.epoch = 0
    by_own_counter(job)


def from_next_epoch(job):
    job.done += BATCHES
    by_steps_done(job)


@pytest.mark.parametrize(
    ("reason", "act"),
    [
        ("__iter__ of its own", lambda: Job(loader_of(kind=OwnIter))),
        ("before the Checkpointer", begun_before),
        ("in_order", lambda: list(Job(loader_of(in_order=False, **WORKERS)).loader)),
        ("cycle", cycled),
        ("another thread", in_a_thread),
        ("two of its iterators", lambda: run(lambda job: list(zip(job.loader, job.loader, strict=True)), loader_of())),
        ("sampler did not repeat", resumed(by_own_counter, 2, sampler=Unseeded)),
        ("sampler did not repeat", resumed(by_own_counter, 5, sampler=Unseeded)),
        ("dropped after one batch", resumed(by_steps_done, 1, peeking)),
        ("next epoch is set to 1", resumed(by_own_counter, 12, from_epoch_zero, sampler=distributed)),
        ("gone on to the next epoch", resumed(by_steps_done, 5, from_next_epoch)),
    ],
)
def test_says_once_what_is_not_exact(reason, act):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CheckpointWarning)
        act()
    (message,) = (str(warning.message) for warning in caught if warning.category is CheckpointWarning)
    assert "'train'" in message
    assert reason in message
