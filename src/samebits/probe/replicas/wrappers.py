"""Knows what DDP, FSDP and DTensors say about who holds a tensor, and how forward passes go through DDP."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ... import torch_private
from ...intercept.callers import users_lines
from ...intercept.imports import when_imported
from ...model.sharing import Forward, Lines, Route, Standing, Wrapping
from ...torch_private.ddp import DDP_FORWARD, ignored_by, reduced_by, runs_local_sgd, syncs_gradients
from ...torch_private.dtensors import holders_of_shard
from ...torch_private.fsdp import FSDP_MODULE, fsdp_shards
from ...torch_private.groups import ranks_of
from ..notes import Notes
from ..observing import after_method, guarded
from ..writer import Writer

_HOOK_SLOT = 1  # the step detector has the first


@dataclass
class _Ddp:
    number: int
    lines: Lines
    reduced: Notes[bool]
    no_sync_lines: Lines = ()


class Wrappers:
    def __init__(self, writer: Writer) -> None:
        self._numbers = itertools.count()
        self._ddps: Notes[_Ddp] = Notes()
        self._fsdps: Notes[Lines] = Notes()
        self._inside: Notes[int] = Notes()  # modules, each with the number of the DDP wrapper around it
        self._forwards: list[Forward] = []
        self._note_call = guarded(writer, self._on_module_call)
        after_method(writer, DistributedDataParallel, "__init__", self._on_ddp)
        after_method(writer, DistributedDataParallel, "no_sync", self._on_no_sync)
        _before_forward(guarded(writer, self._on_forward))
        when_imported(
            FSDP_MODULE,
            lambda module: after_method(writer, module.FullyShardedDataParallel, "__init__", self._on_fsdp),
        )

    def _on_fsdp(self, fsdp: Any, *_: object) -> None:
        self._fsdps[fsdp] = users_lines()

    def _on_ddp(self, ddp: Any, *_: object) -> None:
        noted = self._ddps[ddp] = _Ddp(next(self._numbers), users_lines(), Notes())
        for weight in reduced_by(ddp):
            noted.reduced[weight] = True
        for module in ddp.module.modules():
            self._inside[module] = noted.number
        self.await_forward()

    def _on_no_sync(self, ddp: Any) -> None:
        if noted := self._ddps.get(ddp):
            noted.no_sync_lines = users_lines()

    def _on_forward(self, ddp: Any) -> None:
        if noted := self._ddps.get(ddp):
            route = Route.SYNCED if syncs_gradients(ddp) else Route.NO_SYNC
            self._forwards.append(Forward(noted.number, route, users_lines(), noted.no_sync_lines))

    def await_forward(self) -> None:
        if self._ddps:
            torch_private.set_module_call_hook(self._module_call_hook, _HOOK_SLOT)

    def _module_call_hook(self, module: torch.nn.Module, _args: object) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self._note_call(module)

    def _on_module_call(self, module: torch.nn.Module) -> None:
        """Once every wrapper's forward pass has been seen, other calls cost nothing."""
        seen = {forward.wrapper for forward in self._forwards}
        if (number := self._inside.get(module)) is not None and number not in seen:
            self._forwards.append(Forward(number, Route.BYPASSED, users_lines()))
            seen.add(number)
        if all(noted.number in seen for _, noted in self._ddps.items()):
            torch_private.set_module_call_hook(None, _HOOK_SLOT)

    def take_forwards(self) -> tuple[Forward, ...]:
        forwards, self._forwards = self._forwards, []
        return tuple(forwards)

    def wrappings(self) -> dict[int, Wrapping]:
        """By the tensor's id. For a DTensor, see `wrapping_of_dtensor`."""
        found: dict[int, Wrapping] = {}
        for ddp, noted in self._ddps.items():
            ranks, ignored = ranks_of(ddp.process_group), ignored_by(ddp)
            managed = Standing.AVERAGED if runs_local_sgd(ddp) else Standing.MANAGED
            standings = [
                (name, weight, managed if noted.reduced.get(weight) or not weight.requires_grad else Standing.LATE)
                for name, weight in ddp.module.named_parameters()
            ]
            of_buffers = Standing.BROADCAST if ddp.broadcast_buffers else Standing.MANAGED
            standings += [(name, buffer, of_buffers) for name, buffer in ddp.module.named_buffers()]
            for name, tensor, standing in standings:
                standing = Standing.IGNORED if name in ignored and not noted.reduced.get(tensor) else standing
                found[id(tensor)] = Wrapping("DDP", ranks, standing, noted.lines, noted.number)
        for fsdp, lines in self._fsdps.items():
            found |= {id(weight): Wrapping("FSDP", ranks, lines=lines) for weight, ranks in fsdp_shards(fsdp)}
        return found


def _before_forward(note: Callable[[Any], None]) -> None:
    """Not with `wrap_method`, whose wrapper steps aside when torch.compile is around the DDP wrapper."""
    original = getattr(DistributedDataParallel, DDP_FORWARD)

    @functools.wraps(original)
    def noting_forward(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            note(ddp)
        return original(ddp, *args, **kwargs)

    torch_private.never_compile(noting_forward)
    setattr(DistributedDataParallel, DDP_FORWARD, noting_forward)


def wrapping_of_dtensor(tensor: torch.Tensor) -> Wrapping | None:
    return Wrapping("DTensor", holders_of_shard(tensor)) if torch_private.is_dtensor(tensor) else None


torch_private.never_compile(Wrappers._module_call_hook)
