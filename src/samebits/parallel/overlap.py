"""Sends buckets during the last backward pass.

That a gradient is final is a guess from earlier steps. A wrong guess is noticed, and costs a second exchange.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch.utils.hooks import RemovableHandle

from ..torch_private.tensors import is_unwritten, watch_for_writes


class Overlap:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._weights = weights
        self.arrivals: Counter[int] = Counter()  # of each weight's gradient in this pass, by the order of the last
        self._expected: Counter[int] = Counter()
        self._is_trusted = True
        self._hooks: list[RemovableHandle] = []
        self._watched: dict[int, torch.Tensor | None] = {}
        self._lock = threading.Lock()  # autograd has a thread for each device

    def begin(self, buckets: Sequence[Sequence[int]], send_next: Callable[[], None]) -> None:
        self._buckets, self._send_next, self._ready = buckets, send_next, 0
        self._awaited = {number for number in buckets[0] if self._expected[number]} if buckets else set()
        self.arrivals = Counter()
        self._hooks = [
            weight.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, number))
            for number, weight in enumerate(self._weights)
        ]

    def end(self) -> bool:
        """Whether a gradient has changed since it was sent."""
        for hook in self._hooks:
            hook.remove()
        watched, self._watched, self._hooks = self._watched, {}, []
        was_right = all(
            self._weights[number].grad is gradient and (gradient is None or is_unwritten(gradient))
            for number, gradient in watched.items()
        )
        has_sent, self._is_trusted = self._is_trusted, was_right
        self._expected |= self.arrivals
        return has_sent and not was_right

    def _on_gradient(self, number: int, weight: torch.Tensor) -> None:
        with self._lock:
            self.arrivals[number] = self.arrivals.pop(number, 0) + 1
            if self.arrivals[number] >= self._expected[number]:
                self._awaited.discard(number)
            while self._expected and not self._awaited and self._ready < len(self._buckets):
                self._release(self._buckets[self._ready])
                self._ready += 1
                following = self._buckets[self._ready] if self._ready < len(self._buckets) else ()
                self._awaited = {other for other in following if self.arrivals[other] < self._expected[other]}

    def _release(self, numbers: Sequence[int]) -> None:
        """After a wrong guess it only watches, until a guess would have been right again."""
        if self._is_trusted:
            self._send_next()
        for number in numbers:
            if (gradient := self._weights[number].grad) is not None:
                watch_for_writes(gradient)
            self._watched[number] = gradient
