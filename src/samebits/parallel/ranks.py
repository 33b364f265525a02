"""All that the ranks send each other: tensors on the job's group, and small messages on a gloo group of their own."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..model.errors import ParallelError
from ..torch_private.collectives import begin_all_gather, collectives_so_far
from ..torch_private.groups import gloo_twin, is_in_group
from .layout import in_buckets

_LENGTH_BYTES = 8
_BROADCAST_BYTES = 64 << 20


def size_of_job(group: Any) -> int:
    return dist.get_world_size(group) if is_in_group() else 1


class Ranks:
    def __init__(self, group: Any, timeout: float) -> None:
        self.rank, self.size, self.group, self._timeout = 0, size_of_job(group), group, timeout
        self.is_broken = False  # a collective was cut short, so the ranks are no longer in step
        self._room = 256  # for a message; it grows on all ranks together
        if self.size < 1:
            raise ParallelError("this rank is not in the group that was given")
        if self.size > 1:
            self.rank = dist.get_rank(group)
            with self._talking():
                self._twin = gloo_twin(group, timeout)

    def gather(self, message: Any) -> list[Any]:
        """Every rank's message. They travel as JSON, and no device is waited for."""
        if self.size == 1:
            return [message]
        text = json.dumps(message, separators=(",", ":")).encode()
        data = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        while True:
            parts = self._gather_bytes(data[: self._room].ljust(self._room))
            ends = [_LENGTH_BYTES + int.from_bytes(part[:_LENGTH_BYTES], "little") for part in parts]
            if max(ends) <= self._room:
                return [json.loads(part[_LENGTH_BYTES:end]) for part, end in zip(parts, ends, strict=True)]
            self._room = 1 << max(ends).bit_length()

    def _gather_bytes(self, data: bytes) -> list[bytearray]:
        parts = [bytearray(data) for _ in range(self.size)]
        mine, *theirs = (torch.frombuffer(part, dtype=torch.uint8) for part in (bytearray(data), *parts))
        with self._talking():
            self._twin.allgather([theirs], [mine]).wait()
        return parts

    def broadcast(self, tensors: Sequence[torch.Tensor], source: int) -> None:
        for numbers in in_buckets(tensors, range(len(tensors)), _BROADCAST_BYTES) if self.size > 1 else ():
            members = [tensors[number] for number in numbers]
            flat = torch.cat([member.reshape(-1) for member in members])
            with self._talking():
                dist.broadcast(flat.view(torch.uint8), group=self.group, group_src=source)
            if self.rank != source:
                for member, part in zip(members, flat.split([member.numel() for member in members]), strict=True):
                    member.copy_(part.view(member.shape))

    def scatter(self, received: torch.Tensor, sent: torch.Tensor, senders: Sequence[bool]) -> Any:
        """Begin to send each rank its part of `sent`, and to receive one part from each of the `senders`."""
        received, sent = received.view(torch.uint8), sent.view(torch.uint8)
        part = len(received) // sum(senders)
        sizes = [part * is_sender for is_sender in senders]
        with self._talking():
            return dist.all_to_all_single(received, sent, sizes, [sizes[self.rank]] * self.size, self.group, True)

    def complete(self, whole: torch.Tensor) -> Any:
        """Begin to fill in the other ranks' parts."""
        whole = whole.view(torch.uint8)
        with self._talking():
            return begin_all_gather(whole, whole.chunk(self.size)[self.rank], self.group)

    def wait(self, work: Any) -> None:
        with self._talking():
            work.wait()

    def collectives_so_far(self) -> int:
        return collectives_so_far(self.group) if self.size > 1 else 0

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        if self.is_broken:
            raise ParallelError("the ranks have lost touch with each other; restart the job")
        self.is_broken = True
        try:
            yield
        except RuntimeError as error:
            raise ParallelError(
                f"another rank has ended, or did not come within {self._timeout:g} s. Every rank must go through "
                f"microbatches() for every step, even with an empty share ({str(error).splitlines()[0][-200:]})"
            ) from error
        self.is_broken = False
