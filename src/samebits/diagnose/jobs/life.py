"""Whether a log has gone on with training steps. Nearly every line is one, so they are only looked for after a sign."""

from __future__ import annotations

import itertools

from ..text.patterns import Pattern
from ..text.windows import MARGIN_BYTES, Line, Window

# Not `loss = 2 * x`, nor `step(1)`, which a traceback may quote.
_STEP = r"(?i)(?:\b|_)(?:step|iter|iteration|epoch|loss)['\"]?(?:=|:? *\[?#?)\d[^\r\n]*"
_ENOUGH, _MOST_TRIED, _COMPARED_BYTES = 3, 100, 80


class Life:
    def __init__(self) -> None:
        self._steps: set[bytes] = set()  # ranks may all print one line
        self._looked = 0  # up to where in the whole text
        self.was_ever_shown = False

    @property
    def is_shown(self) -> bool:
        """Since the last sign."""
        return len(self._steps) >= _ENOUGH

    def look(self, window: Window, end: int) -> None:
        start = max(self._looked - window.offset, 0)
        if not self.is_shown and end - start > 1:
            places = Pattern.of(_STEP).places(window.data, start, min(end, start + MARGIN_BYTES))
            for place in itertools.islice(places, _MOST_TRIED):
                self._steps.add(window.data[place : place + _COMPARED_BYTES].splitlines()[0])
                if self.is_shown:
                    self.was_ever_shown = True
                    break
        self._looked = max(self._looked, window.offset + end)

    def restart_after(self, line: Line) -> None:
        self._steps, self._looked = set(), line.window.offset + line.end
