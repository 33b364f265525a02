"""Holds up the Python threads that a kernel starts or wakes, so that their order and their lateness show."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator

_LONGEST_RANDOM_STALL = 0.003


class Stalling:
    def __init__(self) -> None:
        self.stalled = 0  # how often a thread was held up
        self._delay: Callable[[], float] | None = None
        self._call = 0
        self._is_retired = False
        self._seen = threading.local()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """From before the kernel is loaded, so that the threads of its pools are reached too, until it is timed."""
        before, self._is_retired = threading.getprofile(), False
        threading.setprofile(before or self._on_event)  # a profiler keeps its place
        try:
            yield
        finally:
            threading.setprofile(before)
            self._is_retired = True

    def next_call(self) -> None:
        self._call += 1

    @contextlib.contextmanager
    def by(self, delay: Callable[[], float]) -> Iterator[None]:
        self.next_call()
        self._delay = delay
        try:
            yield
        finally:
            self._delay = None

    def at_random(self) -> contextlib.AbstractContextManager[None]:
        chance = random.Random(0)
        return self.by(lambda: chance.uniform(0, _LONGEST_RANDOM_STALL))

    def _on_event(self, *_event: object) -> None:
        delay = self._delay
        if self._is_retired:
            sys.setprofile(None)
        elif delay is not None and getattr(self._seen, "call", None) != self._call:
            self._seen.call = self._call
            self.stalled += 1
            time.sleep(delay())


STALLING = Stalling()
