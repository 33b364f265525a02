"""What it takes to make a sampler or a stream repeat an epoch, though others draw from the same generators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .chance import Chance, States
from .digests import digest

END: Any = object()  # in place of StopIteration

_FIRST_MARKS, _MAX_MARKS = 16, 256


class Tape:
    """Marks each step that drew from a generator which was not where the earlier steps had left it."""

    def __init__(self, chance: Chance, saved: Mapping[str, Any] | None = None) -> None:
        saved = saved or {"steps": 0, "digest": 0, "marks": [], "has_gap": False}
        self.steps: int = saved["steps"]
        self._digest: int = saved["digest"]
        self._marks: list[tuple[int, int, States]] = list(saved["marks"])  # step, digest so far, states
        self._has_gap: bool = saved["has_gap"]
        self._chance = chance
        self._left: States = {}

    def state(self) -> dict[str, Any]:
        return {"steps": self.steps, "digest": self._digest, "marks": self._marks.copy(), "has_gap": self._has_gap}

    def record(self, step: Callable[[], Any], watch: Callable[[], States] | None) -> Any:
        """Take the step. `watch` reads the generators that it might draw from."""
        before = watch() if watch else {}
        result = None
        try:
            result = step()
        finally:
            if watch:
                self._mark(before, watch())
            self.steps += 1
            self._digest = digest(result, self._digest)
        return result

    def _mark(self, before: States, after: States) -> None:
        drawn = [name for name, state in before.items() if after.get(name) != state]
        if moved := {name: before[name] for name in drawn if self._left.get(name) != before[name]}:
            self._marks.append((self.steps, self._digest, moved))
        self._left.update((name, after.get(name)) for name in drawn)
        if len(self._marks) > _MAX_MARKS:
            del self._marks[_FIRST_MARKS]
            self._has_gap = True

    def replay(self, step: Callable[[int], Any], on_mismatch: Callable[[], None]) -> Iterator[Any]:
        """Take the steps again, by number. If marks were dropped, only the steps after the gap have to match."""
        marks = {number: states for number, _, states in self._marks}
        gap_end, digest_there, _ = self._marks[_FIRST_MARKS] if self._has_gap else (0, 0, None)
        running = 0
        for number in range(self.steps):
            if number in marks:
                self._chance.set(marks[number])
            result = step(number)
            running = digest(result, digest_there if number == gap_end else running)
            yield result
        if running != self._digest:
            on_mismatch()


def first_states(saved: Mapping[str, Any]) -> States:
    """Where each generator was when the steps first drew from it."""
    return {name: state for _, _, states in reversed(saved["marks"]) for name, state in states.items()}
