"""Notes what a rank's part of each step is made of: which examples, which random numbers, and who adds it up."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from .. import torch_private
from ..fingerprints.definition import header
from ..fingerprints.shards import fingerprint_shard
from ..fingerprints.tensors import has_data, is_plain
from ..intercept.callers import framework, lines_that_build, users_lines
from ..intercept.patching import wrap_method
from ..model import work
from ..model.records import Frame, Kind, Slot, encode_json
from ..model.sharing import Lines
from ..model.work import Draws, Fetch, Microbatch, Part, Work
from . import state
from .modules import Census
from .observing import after_method, follow, guarded
from .recorder import fingerprints_of, sample_of
from .steps import StepDetector

_HOOK_SLOT = 2
_MOST_ROWS = 4096
_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 16, 64
_LIBRARY = "samebits.parallel.data_parallel"  # the program's copy, not the probe's


def install(detector: StepDetector) -> None:
    notes, writer = _WorkNotes(detector), detector.writer
    follow(detector, "before_backward", notes.before_backward)
    follow(detector, "before_update", notes.before_update)
    detector.on_step.append(notes.end_step)
    made = {
        work.DDP: DistributedDataParallel,
        work.SAMPLER: DistributedSampler,
        work.LOADER: DataLoader,
        work.OPTIMIZER: Optimizer,
    }
    for key, kind in made.items():
        after_method(writer, kind, "__init__", lambda built, *_, key=key: notes.on_made(key, built))
    if torch.distributed.is_available():
        after_method(writer, torch.distributed.ProcessGroup, "allreduce", notes.on_all_reduce)
    wrap_method(torch_private.BatchFetcher, "fetch", notes.around_fetch)
    wrap_method(torch_private.LoaderIterator, "__next__", notes.around_next)


class _WorkNotes:
    def __init__(self, detector: StepDetector) -> None:
        self._writer = detector.writer
        self._lines: dict[str, Lines] = {}
        self._microbatches: list[Microbatch] = []
        self._optimizer: Optimizer | None = None
        self._is_invariant = False
        self._states: Draws = {}  # when they were last looked at
        self._note_call = guarded(self._writer, self._on_module_call)
        self._await_forward()

    def _await_forward(self) -> None:
        self._next = Microbatch()
        torch_private.set_module_call_hook(self._module_call_hook, _HOOK_SLOT)

    def _draws(self) -> Draws:
        """Since the last look."""
        names, states = zip(*state.generator_states(), strict=True)
        before, self._states = self._states, dict(zip(names, fingerprints_of(states), strict=True))
        return {name: value for name, value in before.items() if self._states[name] != value}

    def on_made(self, key: str, built: object) -> None:
        self._lines.setdefault(key, lines_that_build(built))

    def on_all_reduce(self, _group: object, tensors: object, *_: object) -> None:
        if any(tensor.is_floating_point() and tensor.numel() > 1 for _, tensor in state.tensors_in(tensors)):
            self._lines.setdefault(work.ALL_REDUCE, users_lines())

    # Loaders

    def around_fetch(self, fetch: Callable[..., Any], fetcher: object, indices: Any) -> Any:
        guarded(self._writer, self._draws)()
        batch = fetch(fetcher, indices)
        guarded(self._writer, self._on_fetch)(indices, batch)
        return batch

    def _on_fetch(self, indices: Any, batch: object) -> None:
        try:
            numbers = tuple(map(operator.index, indices)) if isinstance(indices, list) else ()
        except TypeError:  # the dataset has keys of its own
            numbers = ()
        self._writer.write(encode_json(Frame.FETCH, asdict(Fetch(_of_tensors_in(batch), numbers, self._draws()))))

    def around_next(self, deliver: Callable[..., Any], iterator: object) -> Any:
        batch = deliver(iterator)
        guarded(self._writer, self._on_delivery)(batch)
        return batch

    def _on_delivery(self, batch: object) -> None:
        self._next = replace(self._next, delivered=_of_tensors_in(batch))
        self._draws()

    # Passes

    def _module_call_hook(self, _module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self._note_call((args, torch_private.keywords_of_module_call(sys._getframe(1))))

    def _on_module_call(self, given: object) -> None:
        if tensors := [tensor for _, tensor in state.tensors_in(given) if is_plain(tensor) and has_data(tensor)]:
            torch_private.set_module_call_hook(None, _HOOK_SLOT)
            self._next = replace(
                self._next,
                inputs=tuple(fingerprints_of(tensors)),
                rows=_rows(tensors),
                draws_before=self._draws(),
                lines=users_lines(),
                is_low_precision=torch.is_autocast_enabled(tensors[0].device.type),
            )

    def before_backward(self, outputs: tuple[Any, ...], _accumulates: bool) -> None:
        now = sys.modules[_LIBRARY].running_pass() if _LIBRARY in sys.modules else None
        draws, loss = self._draws(), fingerprints_of([outputs])[0]
        if now is not None:  # it sets the generators itself, which is no draw
            self._is_invariant, self._next = True, replace(self._next, draws_before={})
        if now is None or not now.is_audit:
            self._microbatches.append(replace(self._next, draws_within=draws, loss=loss))
        self._await_forward()

    def before_update(self, optimizer: Optimizer, *_: object) -> None:
        self._optimizer = self._optimizer or optimizer  # else it is one within another

    def end_step(self, number: int, census: Census) -> None:
        optimizer, gradients = self._optimizer, census.named(state.gradients_of(w for _, w in census.weights))
        groups = {
            Kind.WEIGHT: census.weights,
            Kind.GRADIENT: gradients,
            Kind.BUFFER: census.buffers,
            Kind.COMPANION: census.companions,
            Kind.OPTIMIZER: state.optimizer_state(optimizer, census) if optimizer else [],
        }
        slots = ((Slot(kind, name), value) for kind, named in groups.items() for name, value in named)
        noted = Work(
            number,
            tuple(self._microbatches),
            _sample([gradient for _, gradient in gradients]),
            tuple(str(group.get("lr")) for group in optimizer.param_groups) if optimizer else (),
            {name: tuple(weight.shape) for name, weight in census.weights} if number == 1 else {},
            {slot.key: _part(value) for slot, value in slots if torch_private.is_dtensor(value)},
            self._lines,
            framework(),
            self._is_invariant,
        )
        self._writer.write(encode_json(Frame.WORK, asdict(noted)))
        self._microbatches, self._optimizer, self._is_invariant = [], None, False
        self._draws()


def _of_tensors_in(value: object) -> tuple[int, ...]:
    return tuple(fingerprints_of(tensor for _, tensor in state.tensors_in(value)))


def _rows(tensors: list[torch.Tensor]) -> tuple[int, ...]:
    """The first tensor's first dimension is taken to count the examples."""
    first = tensors[0]
    return tuple(fingerprints_of(first.unbind())) if first.dim() and len(first) <= _MOST_ROWS else ()


def _sample(gradients: list[Any]) -> tuple[float | None, ...]:
    """Empty if they are shards, of which a rank would sample other elements on another world size."""
    if any(map(torch_private.is_dtensor, gradients)):
        return ()
    chosen = gradients[:: len(gradients) // _SAMPLED_TENSORS + 1]
    values: Iterable[float] = (v for gradient in chosen for v in sample_of(gradient, _SAMPLED_ELEMENTS).tolist())
    return tuple(value if math.isfinite(value) else None for value in values)


def _part(dtensor: Any) -> Part | None:
    if not all(type(placement).__name__ in ("Shard", "Replicate") for placement in dtensor.placements):
        return None
    local, whole = torch_private.local_tensor(dtensor), tuple(dtensor.shape)
    offsets = tuple(torch_private.shard_offsets(dtensor)) if local.numel() else whole
    keyed_sum = fingerprint_shard(local, offsets, whole).keyed_sum if local.numel() else 0
    return Part(header(dtensor.dtype, dtensor.shape), offsets, keyed_sum)


torch_private.never_compile(_WorkNotes._module_call_hook)
