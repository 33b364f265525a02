"""Copies live tensors into a buffer, and takes their keyed sums from the live tensors, not from the copy."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from ...fingerprints import native
from ...fingerprints.sums import Pending, finish_sums, start_sums
from ...model.errors import CheckpointError
from ...torch_private import unobserved
from ..buffers import Buffer, tensor_on
from ..shards import Local
from ..spans import Spans
from .sources import Sources

Task = tuple[int, Local, int]  # a number to give the sum under, the source, and where in the buffer it goes


class Copy:
    """Of some tensors. It has begun on each CUDA device; in host memory, it goes on while a thread is in `work`."""

    def __init__(self, buffer: Buffer, sources: Sources, starts: Sequence[int], numbers: Sequence[int]) -> None:
        self._buffer, self._sources, self._spans = buffer, sources, Spans()  # the sources keep their memory
        self._apart: list[tuple[Task, int | Pending]] = []
        self._events: list[tuple[torch.device, Any]] = []
        addresses, forms, unusual, base = sources.addresses, sources.forms, sources.unusual, buffer.address
        usual = [number for number in numbers if number not in unusual]
        columns = [addresses[n] for n in usual], [forms[n][2] for n in usual], [base + starts[n] for n in usual]
        self._spans.add_whole(usual, *columns)
        others: dict[torch.device, list[Task]] = defaultdict(list)
        for number in filter(unusual.__contains__, numbers):
            source, is_simple = unusual[number]
            if native.KERNEL is not None and source.tensor.is_cpu and is_simple:
                self._spans.add(number, source, base + starts[number])
            elif source.tensor.nbytes:
                others[source.tensor.device].append((number, source, starts[number]))
        for device, on_device in others.items():
            if device.type == "cuda":
                self._start_on_side_stream(device, on_device)
            else:
                self._copy_apart(on_device, is_queued=False)

    def work(self, threads: int) -> None:
        self._spans.copy(threads)

    def hold_devices(self) -> None:
        """What is queued on a device from now on waits for the copy. The host does not."""
        for device, event in self._events:
            torch.cuda.current_stream(device).wait_event(event)

    def sums(self) -> dict[int, int]:
        """What did not go through the fused loop is compared with its copy here."""
        for _, event in self._events:
            event.synchronize()
        totals = self._spans.sums()
        with unobserved():
            live = finish_sums([started for _, started in self._apart])
            copied = finish_sums(start_sums([(self._target(task), task[1].positions) for task, _ in self._apart]))
        for ((number, *_), _), of_live, of_copy in zip(self._apart, live, copied, strict=True):
            if of_live != of_copy:
                name = self._sources.keys[number]
                raise CheckpointError(f"the copy of {name} is not the live tensor: it changed meanwhile")
            totals[number] = of_live
        return totals

    def _start_on_side_stream(self, device: torch.device, tasks: Sequence[Task]) -> None:
        self._buffer.pin()
        stream = _side_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.device(device), torch.cuda.stream(stream):
            self._copy_apart(tasks, is_queued=True)
            self._events.append((device, stream.record_event(torch.cuda.Event(blocking=True))))
        for _, source, _ in tasks:
            source.tensor.record_stream(stream)

    def _copy_apart(self, tasks: Sequence[Task], is_queued: bool) -> None:
        pieces = [(source.tensor.resolve_conj().resolve_neg(), source.positions) for _, source, _ in tasks]
        self._apart += zip(tasks, start_sums(pieces), strict=True)
        for task, (tensor, _) in zip(tasks, pieces, strict=True):
            self._target(task).copy_(tensor, non_blocking=is_queued)

    def _target(self, task: Task) -> torch.Tensor:
        _, (tensor, *_), start = task
        return tensor_on(self._buffer.view[start : start + tensor.nbytes], tensor.dtype, tensor.shape)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
