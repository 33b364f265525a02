"""The generators that a loader's parts may draw from in one process: the global ones and their own."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from ....torch_private import unobserved
from ..generators import (
    device_states,
    host_states,
    is_generator,
    set_device_states,
    set_host_states,
    set_state,
    state_of,
)
from .reachable import generators_in

States = dict[str, Any]  # by the generator's name or path
GLOBAL = ("torch", "python", "numpy", "devices")


class Chance:
    def __init__(self, **roots: Any) -> None:
        self._roots = roots
        self.search()

    def search(self) -> None:
        self._private = generators_in(self._roots)

    def paths_of(self, generators: Collection[object]) -> list[str]:
        return [path for path, get in self._private.items() if any(get() is other for other in generators)]

    def states(self, with_devices: bool = False) -> States:
        with unobserved():
            devices = {"devices": device_states()} if with_devices else {}
            return host_states() | devices | self._read(self._private)

    def states_at(self, paths: Collection[str]) -> States:
        with unobserved():
            return self._read(paths)

    def _read(self, paths: Collection[str]) -> States:
        generators = ((path, self._private[path]()) for path in paths if path in self._private)
        return {path: state_of(generator) for path, generator in generators if is_generator(generator)}

    def set(self, states: Mapping[str, Any]) -> list[str]:
        """Returns the paths at which there is no generator."""
        missing = []
        with unobserved():
            if shared := {name: states[name] for name in GLOBAL if name in states}:
                set_host_states(host_states() | shared)
                set_device_states(shared.get("devices", []))
            for path in states.keys() - shared.keys():
                generator = self._private[path]() if path in self._private else None
                if is_generator(generator):
                    set_state(generator, states[path])
                else:
                    missing.append(path)
        return sorted(missing)

    def set_all(self, states: Mapping[str, Any]) -> list[str]:
        """Also those that are only made when they are first needed, for which it loads a sample."""
        if not self.set(states):
            return []
        self.search()
        dataset = self._roots["dataset"]
        if self.set(states) and not isinstance(dataset, IterableDataset):
            states = self.states() | dict(states)
            with contextlib.suppress(Exception):
                self._roots["collate_fn"]([dataset[0]])
            self.search()
        return self.set(states)
