"""Sums a list of tensors over all microbatches, as the plan says.

A rank keeps only complete subtrees of its share. It sends each rank one part of each, adds up the parts that it
receives, and then all gather the result. The collectives come in a fixed order, so a rank may start them when it likes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..torch_private.tensors import add_each, copy_each
from .layout import Bucket, in_buckets
from .ranks import Ranks
from .tree import SumPlan

Values = Sequence[torch.Tensor | None]
_NOTHING = -0.0  # adding it changes no bit, whereas 0.0 would turn -0.0 into 0.0


class Reduction:
    """For each step: `begin`, `add` for every microbatch but the last, `send` for every bucket, and `finish`."""

    def __init__(self, likes: Sequence[torch.Tensor], order: Iterable[int], limit: int, plan: SumPlan, ranks: Ranks):
        self.buckets = in_buckets(likes, order, limit)
        self._plan, self._ranks = plan, ranks
        self._additions = plan.within[ranks.rank].additions
        depths = list(itertools.accumulate((1 - additions for additions in self._additions[:-1]), initial=0))
        self._last_depth = depths[-1]
        members = [[likes[number] for number in numbers] for numbers in self.buckets]
        self._stacks = [[Bucket(like, ranks.size) for _ in range(max(depths))] for like in members]
        self._results = [Bucket(like, ranks.size) for like in members]
        self._subtrees = [len(fold.subtrees) for fold in plan.within]
        self._inboxes: dict[tuple[torch.device, int], torch.Tensor] = {}
        self.begin()

    def begin(self) -> None:
        self._added = self._depth = 0
        self.send_anew()

    def send_anew(self) -> None:
        """Sending leaves the subtrees as they were, so it can be done again with other last values."""
        self.sent = 0
        self._scattering: tuple[Bucket, list[torch.Tensor], list[Any]] | None = None
        self._gathering: list[Any] = []

    def add(self, values: Values) -> None:
        additions = self._additions[self._added]
        for numbers, stack in zip(self.buckets, self._stacks, strict=True):
            own = [values[number] for number in numbers]
            if not additions:
                _put(stack[self._depth], own)
                continue
            add_each(*_present(stack[self._depth - 1], own))
            for depth in range(self._depth - 1, self._depth - additions, -1):
                stack[depth - 1].flat.add_(stack[depth].flat)
        self._added, self._depth = self._added + 1, self._depth + 1 - additions

    def send(self, own: Values) -> None:
        """The next bucket, given its members' values in the last microbatch."""
        stack, result = self._stacks[self.sent], self._results[self.sent]
        subtrees = []
        if self._additions:
            kept = self._last_depth - self._additions[-1]
            lefts = stack[kept : self._last_depth]
            if lefts:
                _put_sum(result, lefts.pop(), own)
            else:
                _put(result, own)
            for left in reversed(lefts):
                torch.add(left.flat, result.flat, out=result.flat)
            subtrees = [bucket.flat for bucket in (*stack[:kept], result)]
        if self._ranks.size > 1:
            scattering = result, *self._scatter(subtrees, result.flat)
            self._add_parts()
            self._scattering = scattering
        else:
            _unify_nans(result.flat)
        self.sent += 1

    def finish(self, last: Values) -> dict[int, torch.Tensor]:
        """The sums, by number. They are overwritten in the next step."""
        for numbers in self.buckets[self.sent :]:
            self.send([last[number] for number in numbers])
        self._add_parts()
        for work in self._gathering:
            self._ranks.wait(work)
        views = (view for result in self._results for view in result.views)
        return dict(zip(itertools.chain(*self.buckets), views, strict=True))

    def _scatter(self, subtrees: list[torch.Tensor], like: torch.Tensor) -> tuple[list[torch.Tensor], list[Any]]:
        """One collective for everyone's first subtree, one for the second, and so on. The parts are in tree order."""
        part = len(like) // self._ranks.size
        inbox, works = self._inbox(like, part * sum(self._subtrees)), []
        parts: dict[tuple[int, int], torch.Tensor] = {}
        for turn in range(max(self._subtrees)):
            senders = [subtrees_of_rank > turn for subtrees_of_rank in self._subtrees]
            received, inbox = inbox[: part * sum(senders)], inbox[part * sum(senders) :]
            works.append(self._ranks.scatter(received, subtrees[turn] if turn < len(subtrees) else like[:0], senders))
            places = ((rank, turn) for rank, is_sender in enumerate(senders) if is_sender)
            parts.update(zip(places, received.split(part), strict=True))
        return [parts[place] for place in sorted(parts)], works

    def _inbox(self, like: torch.Tensor, elements: int) -> torch.Tensor:
        """Two buckets are on their way at most."""
        key, size = (like.device, self.sent % 2), elements * like.element_size()
        if key not in self._inboxes or len(self._inboxes[key]) < size:
            self._inboxes[key] = torch.empty(size, dtype=torch.uint8, device=like.device)
        return self._inboxes[key][:size].view(like.dtype)

    def _add_parts(self) -> None:
        if self._scattering is None:
            return
        (result, parts, works), self._scattering = self._scattering, None
        for work in works:
            self._ranks.wait(work)
        total, stack = result.flat.chunk(self._ranks.size)[self._ranks.rank], parts[:0]
        for part, additions in zip(parts, self._plan.across.additions, strict=True):
            for _ in range(additions):
                left = stack.pop()
                part = torch.add(left, part, out=left if stack else total)
            stack.append(part)
        if stack[0] is not total:  # there is one microbatch
            total.copy_(stack[0])
        _unify_nans(total)
        self._gathering.append(self._ranks.complete(result.flat))


def _present(bucket: Bucket, values: Values) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    pairs = [(view, value) for view, value in zip(bucket.views, values, strict=True) if value is not None]
    return [view for view, _ in pairs], [value for _, value in pairs]


def _put(bucket: Bucket, values: Values) -> None:
    copy_each(*_present(bucket, values))
    for view, value in zip(bucket.views, values, strict=True):
        if value is None:
            view.fill_(_NOTHING)


def _put_sum(bucket: Bucket, left: Bucket, values: Values) -> None:
    for view, before, value in zip(bucket.views, left.views, values, strict=True):
        torch.add(before, _NOTHING if value is None else value, out=view)


def _unify_nans(total: torch.Tensor) -> None:
    """Which of two NaNs an addition keeps can depend on their place in the bucket."""
    total.nan_to_num_(math.nan, math.inf, -math.inf)
