"""Knows the live modules, and gives them and their tensors names that are the same in every run."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from .. import torch_private
from ..model.records import UNNAMED
from ..torch_private.modules import WRAPPED_ATTRIBUTES

Named = list[tuple[str, Any]]

# Wrappers that add a level to every name, and the attribute under which each holds the real module.
_WRAPPERS = {"DistributedDataParallel": "module", "DataParallel": "module"}


@dataclass
class _Tree:
    """A module that is part of no other, with everything in it."""

    label: str
    serial: int
    modules: Named = field(default_factory=list)
    weights: Named = field(default_factory=list)
    buffers: Named = field(default_factory=list)


@dataclass
class Census:
    weights: Named = field(default_factory=list)  # of the models in training, frozen parts included
    buffers: Named = field(default_factory=list)
    companions: Named = field(default_factory=list)
    tensor_names: dict[int, str] = field(default_factory=dict)  # by id
    module_names: dict[int, str] = field(default_factory=dict)

    def named(self, pairs: Iterable[tuple[torch.Tensor, Any]]) -> Named:
        """Values that belong to weights, under those weights' names."""
        names = self.tensor_names
        return [(names[id(weight)], value) for weight, value in pairs if value is not None and id(weight) in names]


class Modules:
    def __init__(self) -> None:
        self._live: dict[int, tuple[weakref.ref[Module], int]] = {}  # by id, in order of creation
        self._created: Counter[type] = Counter()
        self._labels: dict[tuple[str, int], str] = {}  # of the models that have been trained so far

    def install(self) -> None:
        """Copied and unpickled modules never run __init__."""
        for name in ("__init__", "__setstate__"):
            setattr(Module, name, self._noting(getattr(Module, name)))

    def _noting(self, method: Callable[..., None]) -> Callable[..., None]:
        note = self._note

        @functools.wraps(method)
        def noting_method(self: Module, *args: Any, **kwargs: Any) -> None:
            method(self, *args, **kwargs)
            if not torch.compiler.is_compiling():
                note(self)

        return noting_method

    def _note(self, module: Module) -> None:
        key, live = id(module), self._live
        if key not in live:
            self._created[type(module)] += 1
            live[key] = weakref.ref(module, lambda _: live.pop(key, None)), self._created[type(module)]

    def census(self, trained: Sequence[torch.Tensor] | None) -> Census:
        """Name everything, given the tensors being trained now. None stands for every module's weights.

        Other modules may be garbage that one run has collected and the other not, so they are only companions.
        """
        ids = set(map(id, trained or ()))
        models, others = [], []
        for tree in self._trees():
            if tree.weights and (trained is None or not ids.isdisjoint(id(weight) for _, weight in tree.weights)):
                models.append((tree, self._label(tree)))
            elif tree.weights or tree.buffers:
                others.append(tree)
        census = Census()
        for tree, label in models:
            _enter(census, tree, label, len(self._labels) > 1, census.weights, census.buffers)
        for tree in others:
            if not tree.weights:  # an average kept in buffers, as opposed to a meter
                shapes = {weight.shape for _, weight in census.weights if not is_lazy(weight) and weight.dim() > 1}
                if not any(not is_lazy(buffer) and buffer.shape in shapes for _, buffer in tree.buffers):
                    continue
            _enter(census, tree, f"{tree.label}@{tree.serial}", True, census.companions, census.companions)
        unnamed = {id(tensor): tensor for tensor in trained or () if id(tensor) not in census.tensor_names}
        for number, (key, tensor) in enumerate(unnamed.items(), 1):
            census.tensor_names[key] = f"{UNNAMED}{number}"
            census.weights.append((census.tensor_names[key], tensor))
        return census

    def _label(self, tree: _Tree) -> str:
        if (tree.label, tree.serial) not in self._labels:
            earlier = sum(label == tree.label for label, _ in self._labels)
            self._labels[tree.label, tree.serial] = f"{tree.label}#{earlier + 1}" if earlier else tree.label
        return self._labels[tree.label, tree.serial]

    def _trees(self) -> Iterator[_Tree]:
        live = [(module, serial) for ref, serial in list(self._live.values()) if (module := ref()) is not None]
        children = {id(child) for module, _ in live for child in torch_private.own_tensors(module)[2].values()}
        for module, serial in live:
            if id(module) not in children:
                tree = _Tree(type(unwrapped(module)).__name__, serial)
                _collect(tree, module, "", set())
                yield tree


def _enter(census: Census, tree: _Tree, label: str, prefixed: bool, weights: Named, buffers: Named) -> None:
    prefix = f"{label}." if prefixed else ""
    for name, module in tree.modules:
        census.module_names.setdefault(id(module), prefix + name[:-1] if name else label)
    for source, target in ((tree.weights, weights), (tree.buffers, buffers)):
        for name, tensor in source:
            if id(tensor) not in census.tensor_names:  # tied weights keep their first name
                census.tensor_names[id(tensor)] = prefix + name
                target.append((prefix + name, tensor))


def _wrapped_child(module: Module, children: dict[str, Any]) -> str | None:
    if len(children) != 1:
        return None
    name = next(iter(children))
    return name if name in WRAPPED_ATTRIBUTES or name == _WRAPPERS.get(type(module).__name__) else None


def unwrapped(module: Module) -> Module:
    children = torch_private.own_tensors(module)[2]
    name = _wrapped_child(module, children)
    return module if name is None else unwrapped(children[name])


def _collect(tree: _Tree, module: Module, prefix: str, visited: set[int]) -> None:
    visited.add(id(module))
    weights, buffers, children = torch_private.own_tensors(module)
    tree.modules.append((prefix, module))
    if weights:
        tree.weights += [(prefix + name, tensor) for name, tensor in weights.items() if tensor is not None]
    if buffers:
        tree.buffers += [(prefix + name, tensor) for name, tensor in buffers.items() if tensor is not None]
    if children:
        wrapped = _wrapped_child(module, children)
        for name, child in children.items():
            if child is not None and id(child) not in visited:
                _collect(tree, child, prefix if name == wrapped else f"{prefix}{name}.", visited)
