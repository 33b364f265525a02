"""All other state: objects with state_dict(), lone tensors, generators and loaders."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ...fingerprints.definition import dtype_name
from ...parallel import keys
from ..stored.manifest import OWN
from . import generators
from .loaders import Position
from .parts import Origin, Part, Stored, key_changes, refuse
from .trees import leaves_by_path


class ObjectPart(Part):
    """State that grows as the job runs is fine: new keys, and more rows. `weight` tells the mesh, if there is one."""

    def __init__(self, name: str, holder: Any, weight: torch.Tensor | None) -> None:
        self._name, self._holder, self._weight = name, holder, weight

    def capture(self) -> Any:
        return self._holder.state_dict()

    def fit(self, saved: Any, origin: Origin) -> None:
        state = self.capture()
        changes = []
        if isinstance(state, Mapping):
            known = [key for key in saved if key in state] if isinstance(saved, Mapping) else []
            changes += key_changes(f"{self._name}.", known, state)
        live = leaves_by_path(state)
        for path, stored in leaves_by_path(saved).items():
            if not isinstance(stored, Stored):
                continue
            if not isinstance(tensor := live.get(path), torch.Tensor):
                stored.allocate(like=self._weight if stored.item.placements else None)
            elif tensor.numel() and (dtype_name(tensor.dtype), tensor.shape[1:]) != (
                stored.item.dtype,
                stored.item.shape[1:],
            ):
                changes.append(stored.change_from(tensor))
            else:
                stored.allocate(like=tensor)
        refuse(changes)

    def load(self, saved: Any, origin: Origin) -> None:
        self._holder.load_state_dict(saved)


class TensorPart(Part):
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self._name, self._tensor = name, tensor

    def capture(self) -> Any:
        return self._tensor

    def fit(self, saved: Any, origin: Origin) -> None:
        if isinstance(saved, Stored):
            refuse([] if saved.has_form_of(self._tensor) else [saved.change_from(self._tensor)])
            saved.go_into(self._tensor)
        elif not isinstance(saved, torch.Tensor):
            refuse([f"{self._name} is no tensor in the checkpoint"])

    def load(self, saved: Any, origin: Origin) -> None:
        if saved is not self._tensor:
            self._tensor.copy_(saved)


class GeneratorPart(Part):
    def __init__(self, name: str, generator: Any) -> None:
        self._name, self._generator = name, generator

    def capture(self) -> Any:
        return generators.state_of(self._generator)

    def load(self, saved: Any, origin: Origin) -> None:
        if not _keeps_its_own(self._name, origin):
            generators.set_state(self._generator, saved)


class GlobalGenerators(Part):
    KEY = f"{OWN}.generators"

    def capture(self) -> Any:
        keyed = {"keyed": True} if keys.have_been_keyed else {}
        return generators.host_states() | {"devices": generators.device_states()} | keyed

    @classmethod
    def without_keyed(cls, varying: frozenset[str], saved: set[str]) -> list[str]:
        """Under InvariantDataParallel, no step draws from the states that were saved."""
        return [key for key in varying if not (f"{cls.KEY}.keyed" in saved and key.startswith(f"{cls.KEY}."))]

    def load(self, saved: Any, origin: Origin) -> None:
        kept = {name: state for name, state in self.capture().items() if _keeps_its_own(f"{self.KEY}.{name}", origin)}
        generators.set_host_states(saved | kept)
        generators.set_device_states((saved | kept)["devices"])


def _keeps_its_own(name: str, origin: Origin) -> bool:
    """A rank that is new must not repeat the draws of another."""
    return origin.is_new_rank and any(f"{key}.".startswith(f"{name}.") for key in origin.varying)


class LoaderPart(Part):
    def __init__(self, position: Position) -> None:
        self._position = position

    def capture(self) -> Any:
        return self._position.state_dict()

    def load(self, saved: Any, origin: Origin) -> None:
        self._position.load_state_dict(saved, origin.same_world)


class Kinds(Part):
    """The classes of optimizers and schedulers, which would take one another's state without a word."""

    def __init__(self, holders: Mapping[str, object]) -> None:
        self._kinds = {name: type(holder).__name__ for name, holder in holders.items()}

    def capture(self) -> Any:
        return self._kinds

    def fit(self, saved: Any, origin: Origin) -> None:
        changed = [name for name, kind in self._kinds.items() if saved.get(name, kind) != kind]
        refuse([f"{name} is a {saved[name]} in the checkpoint but a {self._kinds[name]} here" for name in changed])
