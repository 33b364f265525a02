"""One automaton passes over the text, and only the lines that it stops at are read in Python."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .patterns import Pattern, PatternSet
from .windows import LINE_BYTES, Line, Window, bounds

# A cue may have this many lines, and one more for so many bytes. After that it is a flood, and is passed over.
FLOOD_LINES, _BYTES_FOR_A_LINE = 10_000, 50_000
_LAST_WINDOWS = 2  # in which floods are read again, since a job dies at the end of its log


class Cue(NamedTuple):
    name: str
    pattern: str
    take: Callable[[Any, Line], object]  # is given its reader too, so that the readers of all files share their cues


class Reader(Protocol):
    cues: Sequence[Cue]


@dataclass(frozen=True)
class Scanned:
    last: Window
    floods: list[str]


@functools.lru_cache(maxsize=2)
def _finder(patterns: tuple[str, ...]) -> Pattern:
    return Pattern.any_of(patterns)


@functools.lru_cache(maxsize=2)
def _chooser(patterns: tuple[str, ...]) -> PatternSet:
    return PatternSet(patterns)


def scan(windows: Iterable[Window], readers: Sequence[Reader], on_window: Callable[[Window], None]) -> Scanned:
    """A line goes to the first cue that it matches."""
    scanner, waiting = _Scanner(readers), collections.deque[Window]()
    for window in windows:
        waiting.append(window)
        if len(waiting) > _LAST_WINDOWS + 1:
            scanner.read(waiting[0], is_near_end=False)
            on_window(waiting.popleft())
    for window in waiting:
        scanner.read(window, is_near_end=True)
        on_window(window)
    return Scanned(waiting[-1], [scanner.cues[number].name for number in sorted(scanner.floods)])


class _Scanner:
    def __init__(self, readers: Sequence[Reader]) -> None:
        self.cues: list[Cue] = []
        self._readers: list[Reader] = []  # of each cue
        for reader in readers:
            self.cues += reader.cues
            self._readers += [reader] * len(reader.cues)
        self._patterns = tuple([cue.pattern for cue in self.cues])
        self._counts = collections.Counter[int]()
        self._done = 0  # where in the whole text the last line ended
        self.floods: set[int] = set()

    def read(self, window: Window, is_near_end: bool) -> None:
        if not is_near_end:
            allowed = FLOOD_LINES + window.offset // _BYTES_FOR_A_LINE
            self.floods.update(number for number, lines in self._counts.items() if lines > allowed)
        heard = self._patterns
        if self.floods and not is_near_end:
            heard = tuple(pattern for number, pattern in enumerate(heard) if number not in self.floods)
        finder, chooser, data = _finder(heard), _chooser(self._patterns), window.data
        counted, number, position = window.start, window.number, max(window.start, self._done - window.offset)
        while (place := finder.find(data, position, window.end + LINE_BYTES)) is not None and place < window.end:
            start, end = bounds(data, place)
            number, counted = number + data.count(b"\n", counted, place), place
            if matching := chooser.matching(data[start:end]):
                self._counts.update(matching)
                self.cues[matching[0]].take(self._readers[matching[0]], Line(window, start, end, number))
            position = end + 1
            self._done = window.offset + end
