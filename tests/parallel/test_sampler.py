"""Keyed generators, and the examples of each microbatch."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ChainDataset, DataLoader, Dataset

from samebits import InvariantDataParallel, SamebitsError
from samebits.parallel.keys import key_generators
from samebits.parallel.permutation import Permutation


def draws():
    return torch.randn(()).item(), np.random.randn(), random.gauss(0, 1)  # each keeps half of a pair for later


class Noisy(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, number):
        return torch.tensor([number, *draws()], dtype=torch.float64)


def one_weight(microbatches=3, seed=0, **options):
    model = torch.nn.Linear(1, 1)
    return model, InvariantDataParallel(model, microbatches, seed, threads=1, **options)


def batches_of(steps, audit_every=0, **options):
    model, parallel = one_weight(audit_every=audit_every)
    loader, seen = DataLoader(Noisy(), batch_sampler=parallel.sampler(Noisy(), 2), **options), {}
    for step in steps:
        seen[step] = []
        for batch in parallel.batches(step, loader):
            model.bias.sum().backward()
            if not parallel.is_audit:
                seen[step].append((batch.tolist(), draws()))
    return seen


def test_generators_depend_on_their_key_alone():
    key_generators(1, 2, 3)
    first = draws()
    key_generators(1, 2, 3)
    assert draws() == first
    others = set()
    for key in [(1, 2, 4), (1, 3, 3), (2, 2, 3), (12, 3), (1, 23), (1, 2, 3, "data")]:
        key_generators(*key)
        others.update(draws())
    assert len(others | set(first)) == 21


def test_keys_and_shuffles_never_change():
    key_generators(0, 1, 2)
    drawn = torch.randint(10**6, ()).item(), np.random.randint(10**6), random.getrandbits(20)
    assert drawn == (130562, 302140, 618341)
    assert one_weight()[1].sampler(range(1000), 4).examples(step=100, index=1) == [349, 121, 8, 385]


@given(st.integers(1, 600), st.integers(0, 2**64))
@settings(max_examples=20)
def test_a_shuffle_has_each_place_once(size, seed):
    order = Permutation(size, seed)
    assert sorted(order[place] for place in range(size)) == list(range(size))


def test_a_shuffle_favours_no_place():
    counts = np.zeros((5, 5))
    for seed in range(300):
        order = Permutation(5, seed)
        counts[range(5), [order[place] for place in range(5)]] += 1
    assert ((counts - 60) ** 2 / 60).sum() < 45  # chi-squared, at 16 degrees of freedom


def test_each_epoch_has_every_example_once_in_an_order_of_its_own():
    _, parallel = one_weight(audit_every=0)
    stream = list(itertools.chain(*itertools.islice(parallel.sampler(range(10), 4), 5)))
    assert sorted(stream[:10]) == sorted(stream[10:]) == list(range(10))
    assert stream[:10] != stream[10:]
    assert parallel.sampler(range(10), 4, shuffle=False).examples(0, 2) == [8, 9, 0, 1]


def test_it_seeks_without_making_the_shuffle():
    sampler = one_weight()[1].sampler(range(10**18), 2)
    sampler.seek(10**15)
    assert next(iter(sampler)) == sampler.examples(10**15, 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "multiprocessing_context": "fork"},
        {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 5, "multiprocessing_context": "fork"},
    ],
)
def test_examples_and_augmentation_depend_on_neither_workers_nor_seeking_nor_audits(options):
    expected = batches_of(range(6))
    assert len({row[1] for step in expected.values() for batch, _ in step for row in batch}) == 36
    steps = [3, 4, 5, 1]
    assert batches_of(steps, audit_every=2, **options) == {step: expected[step] for step in steps}


def test_loaders_that_cannot_be_invariant_are_refused():
    _, parallel = one_weight()
    with pytest.raises(SamebitsError, match="needs DataLoader"):
        parallel.batches(0, DataLoader(Noisy(), batch_size=2))
    with pytest.raises(SamebitsError, match="needs DataLoader"):
        parallel.batches(0, [1, 2])
    with pytest.raises(SamebitsError, match="in_order"):
        parallel.batches(0, DataLoader(Noisy(), batch_sampler=parallel.sampler(Noisy(), 2), in_order=False))
    with pytest.raises(SamebitsError, match="length"):
        parallel.sampler(ChainDataset([]), 2)
    with pytest.raises(SamebitsError, match="empty"):
        parallel.sampler([], 2)
