"""One large transfer as several at once."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

Place = tuple[int, memoryview]  # an offset in a file, and the memory for what is there


def cut_up(places: Sequence[Place], size: int) -> list[Place]:
    return [(offset + cut, view[cut : cut + size]) for offset, view in places for cut in range(0, len(view), size)]


def in_threads(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """No work is still under way when this returns or raises."""
    waiting = enumerate(items)
    results: dict[int, R] = {}
    failures: list[BaseException] = []

    def take() -> None:
        try:
            for index, item in waiting:
                if failures:
                    return
                results[index] = work(item)
        except BaseException as error:
            failures.append(error)

    helpers = []  # not a pool, which would refuse work once Python is exiting
    with contextlib.suppress(RuntimeError):  # some Pythons then refuse threads as well
        for _ in range(min(len(items), threads) - 1):
            helper = threading.Thread(target=take, name="samebits-transfer", daemon=True)
            helper.start()
            helpers.append(helper)
    take()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(items))]
