"""Numbers and describes the tensors that a rank holds. A number stays with its tensor for the whole run."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from ... import torch_private
from ...fingerprints.definition import dtype_name
from ...fingerprints.tensors import has_data, is_plain
from ...intercept.callers import users_frames, users_lines
from ...model.records import UNNAMED
from ...model.sharing import VALUE, Group, Held, Lines, Use, Wrapping
from ..modules import Census
from ..notes import Notes
from ..observing import after_method, guarded
from ..state import weights_of
from ..writer import Writer
from .wrappers import wrapping_of_dtensor

Part = tuple[int, str, Any]  # a tensor's number, which part of it, and that part


@dataclass
class _Entry:
    number: int
    is_uniform: bool
    held: Held | None = None


@dataclass
class _Optimizer:
    number: int
    lines: Lines
    scheduler_lines: Lines = ()


class Holdings:
    def __init__(self, writer: Writer) -> None:
        self._numbers = itertools.count()
        self._tensors: Notes[_Entry] = Notes()
        self._optimizers: Notes[_Optimizer] = Notes()
        self._made_at: Notes[Lines] = Notes()
        self._names: set[str] = set()
        after_method(writer, Optimizer, "add_param_group", self._on_optimizer)
        for kind in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
            after_method(writer, kind, "__init__", self._on_scheduler)
        note_weight = guarded(writer, self._on_weight)

        def on_registration(_module: object, _name: str, weight: torch.Tensor) -> None:
            if not torch.compiler.is_compiling():
                note_weight(weight)

        torch.nn.modules.module.register_module_parameter_registration_hook(on_registration)

    def _on_weight(self, weight: torch.Tensor) -> None:
        if self._made_at.get(weight) is None:
            self._made_at[weight] = users_lines()

    def _on_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if self._optimizers.get(optimizer) is None:
            self._optimizers[optimizer] = _Optimizer(next(self._numbers), users_lines())

    def _on_scheduler(self, scheduler: Any, *_: object) -> None:
        if noted := self._optimizers.get(scheduler.optimizer):
            noted.scheduler_lines = users_lines()

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for optimizer, _ in self._optimizers.items()]

    def number_of(self, tensor: torch.Tensor) -> int:
        return self._entry(tensor).number

    def _entry(self, tensor: torch.Tensor) -> _Entry:
        if (entry := self._tensors.get(tensor)) is None:
            entry = self._tensors[tensor] = _Entry(next(self._numbers), _is_uniform(tensor))
        return entry

    def named(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((entry.held.name, tensor) for tensor, entry in self._tensors.items() if entry.held)

    def values(self) -> list[Part]:
        """Every tensor that has a number, and the optimizers' state."""
        states = [part for optimizer in self.optimizers for part in self.state_of(optimizer, weights_of(optimizer))]
        return [*((entry.number, VALUE, tensor) for tensor, entry in self._tensors.items()), *states]

    def state_of(self, optimizer: Optimizer, weights: Iterable[torch.Tensor]) -> Iterator[Part]:
        for weight in weights:
            number, state = self.number_of(weight), optimizer.state.get(weight, {})
            for key, value in state.items() if isinstance(state, Mapping) else [("state", state)]:
                yield number, str(key), value

    def describe(self, census: Census, wrappings: Mapping[int, Wrapping], updated: set[int]) -> tuple[Held, ...]:
        """The descriptions that are new. `updated` holds the ids of the weights that the step had gradients for."""
        owners = {id(w): noted.number for optimizer, noted in self._optimizers.items() for w in weights_of(optimizer)}
        new = []
        for use, named in (
            (Use.FROZEN, census.weights),
            (Use.BUFFER, census.buffers),
            (Use.COMPANION, census.companions),
        ):
            for name, tensor in named:
                entry = self._entry(tensor)
                now = Use.TRAINED if id(tensor) in updated else use
                if entry.held is None or list(Use).index(now) < list(Use).index(entry.held.use):
                    is_named = entry.held is not None and entry.held.use is not Use.COMPANION
                    name = entry.held.name if entry.held and is_named else self._new_name(name, tensor)
                    wrapping = wrappings.get(id(tensor)) or wrapping_of_dtensor(tensor)
                    entry.held = self._held(tensor, entry, name, now, owners.get(id(tensor)), wrapping)
                    new.append(entry.held)
        return tuple(new)

    def _held(
        self, tensor: torch.Tensor, entry: _Entry, name: str, use: Use, owner: int | None, wrapping: Wrapping | None
    ) -> Held:
        shape = () if torch.nn.parameter.is_lazy(tensor) else tuple(torch_private.local_part(tensor).shape)
        dtype, lines = dtype_name(tensor.dtype), self._made_at.get(tensor) or ()
        return Held(entry.number, name, use, dtype, shape, entry.is_uniform, owner, wrapping, lines)

    def _new_name(self, name: str, tensor: torch.Tensor) -> str:
        """A tensor outside modules goes by the user's variable, if there is one."""
        if name.startswith(UNNAMED):
            name = _variable_of(tensor) or name
        candidates = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
        name = next(candidate for candidate in candidates if candidate not in self._names)
        self._names.add(name)
        return name

    def groups_of(self, optimizer: Optimizer) -> tuple[Group, ...]:
        noted = self._optimizers.get(optimizer) or _Optimizer(0, ())
        return tuple(
            Group(tuple(map(self.number_of, group["params"])), settings_in(group), noted.lines, noted.scheduler_lines)
            for group in optimizer.param_groups
        )


def settings_in(group: Mapping[str, Any]) -> dict[str, str]:
    settings = {}
    for key, value in group.items():
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.item()
        if isinstance(value, int | float) or key == "betas":
            settings[str(key)] = str(value)
    return settings


def _variable_of(tensor: torch.Tensor) -> str | None:
    """The first that was bound to it, as opposed to a loop's."""
    frames = users_frames()
    return next((name for frame in reversed(frames) for name, value in frame.f_locals.items() if value is tensor), None)


def _is_uniform(tensor: torch.Tensor) -> bool:
    tensor = torch_private.local_part(tensor)
    if not (is_plain(tensor) and has_data(tensor) and tensor.numel()):
        return True
    return torch.equal(tensor, tensor[(0,) * tensor.dim()].expand_as(tensor))
