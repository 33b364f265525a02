"""Follows DataLoaders through their epochs."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from ...intercept.callers import users_lines
from ...intercept.patching import wrap_method
from ...model.resume import Act, Passage, Trait
from ...model.sources import Place
from ...torch_private import LoaderIterator
from .holders import fields_of
from .log import Log

END = "the end of the epoch"  # in place of a batch
_SHUFFLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


@dataclass
class Epoch:
    loader: str  # a name that is the same in each process
    lines: tuple[Place, ...]
    began: Passage | None  # if that was on an approach
    traits: tuple[Trait, ...]
    dataset: int  # its id
    fetched: int = 0
    has_trained: bool = False


class Loaders:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()  # by iterator
        self._begun: Counter[str] = Counter()
        self.current: dict[str, Epoch] = {}  # by loader
        self.last: Epoch | None = None  # that delivered last, and is not over
        self.on_epoch: Callable[[Passage, DataLoader[Any]], None] = lambda *_: None
        self.on_batch: Callable[[Epoch, Any], Any] = lambda _, batch: batch

    def install(self) -> None:
        wrap_method(DataLoader, "__iter__", self._begin)
        wrap_method(LoaderIterator, "__next__", self._fetch)

    def begin_approach(self) -> None:
        self._begun.clear()
        for epoch in self.current.values():
            epoch.began = None

    def before_backward(self) -> None:
        if self.last is not None and not self.last.has_trained:
            self.last.has_trained = True
            self._log.happened(Act.EPOCH)

    def _begin(self, original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        if not self._log.is_training_thread:
            return original(loader)
        name = _name_of(loader)
        if self._interrupts(name, loader):
            return original(loader)
        self._begun[name] += 1
        passage = Passage(name, 0, self._begun[name])
        self.on_epoch(passage, loader)
        iterator = original(loader)
        epoch = Epoch(name, users_lines(), passage, _traits_of(loader), id(loader.dataset))
        self._epochs[iterator] = self.current[name] = epoch
        return iterator

    def _interrupts(self, name: str, loader: DataLoader[Any]) -> bool:
        """An evaluation in mid-epoch, whose data has the type and size of the training data, must not pass for that."""
        last = self.last
        if last is None or not last.has_trained or last.loader != name or last.dataset == id(loader.dataset):
            return False
        return last.lines != users_lines() and any(epoch is last for epoch in self._epochs.values())

    def _fetch(self, original: Callable[..., Any], iterator: Any) -> Any:
        epoch = self._epochs.get(iterator)
        if epoch is None or not torch.is_grad_enabled():  # an evaluation
            return original(iterator)
        try:
            batch = original(iterator)
        except StopIteration:
            batch = END
        epoch.fetched += 1
        batch = self.on_batch(epoch, batch)
        self.last = None if batch is END else epoch
        if batch is END:
            raise StopIteration
        return batch


def _traits_of(loader: DataLoader[Any]) -> tuple[Trait, ...]:
    samplers = (loader.sampler, loader.batch_sampler, fields_of(loader.batch_sampler).get("sampler"))
    generators = [fields_of(sampler).get("generator") for sampler in samplers if isinstance(sampler, _SHUFFLERS)]
    found = {
        Trait.GLOBAL_SHUFFLE: any(generator is None for generator in generators),
        Trait.OWN_GENERATOR: any(generator is not None for generator in (*generators, loader.generator)),
        Trait.EPOCH_NUMBER: any(hasattr(type(part), "set_epoch") for part in (*samplers, loader.dataset)),
        Trait.PERSISTENT_WORKERS: loader.persistent_workers,
    }
    return tuple(trait for trait, has_it in found.items() if has_it)


def _name_of(loader: DataLoader[Any]) -> str:
    """Not by its batch size or sampler, which a framework replaces to skip batches."""
    dataset: Any = loader.dataset
    size = len(dataset) if hasattr(dataset, "__len__") and not hasattr(dataset, "__iter__") else ""
    return f"{type(dataset).__name__} {size}"
