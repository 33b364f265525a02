"""A window is a megabyte of a log, with some of the text on either side, so that a line can see its neighbours."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

MARGIN_BYTES = 64 << 10
LINE_BYTES = 2000  # that are read on either side of a match

_USUAL_CODES = 6
_COLOURS = re.compile(rb"\x1b(?:\[[0-9;?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\([A-Z0-9])")
# As a container's JSON log and rsyslog write them.
_QUOTED_COLOURS = {quoted: re.compile(re.escape(quoted) + rb"\[[0-9;]*[mKA]") for quoted in (rb"\u001b", b"#033")}


@dataclass(frozen=True)
class Window:
    """Matches count from `start` to `end`. A carriage return ends a line, but only a line feed counts one."""

    data: bytes
    start: int
    end: int
    number: int  # of the line at `start`
    offset: int  # of `data` in the whole text
    is_last: bool


@dataclass(frozen=True)
class Line:
    window: Window
    start: int
    end: int
    number: int

    @property
    def data(self) -> bytes:
        return self.window.data[self.start : self.end]

    def before(self, most: int) -> Iterator[tuple[int, bytes]]:
        """The nearest first, each with its number."""
        rows = self.window.data[max(self.start - min(300 * most, MARGIN_BYTES), 0) : self.start].rsplit(b"\n", most + 1)
        for distance, row in enumerate(reversed(rows[-most - 1 : -1]), 1):
            yield self.number - distance, _as_shown(row)

    def after(self, most: int) -> Iterator[tuple[int, bytes]]:
        rows = self.window.data[self.end : self.end + min(300 * most, MARGIN_BYTES)].split(b"\n", most + 1)
        for distance, row in enumerate(rows[1 : most + 1], 1):
            yield self.number + distance, _as_shown(row)


def _as_shown(row: bytes) -> bytes:
    return row.rstrip(b"\r").rpartition(b"\r")[2][:LINE_BYTES]


def bounds(data: bytes, place: int) -> tuple[int, int]:
    """Of the line around a place."""
    first, last = max(place - LINE_BYTES, 0), min(place + LINE_BYTES, len(data))
    start = data.rfind(b"\n", first, place) + 1 or first
    start = data.rfind(b"\r", start, place) + 1 or start
    end = found if (found := data.find(b"\n", place, last)) >= 0 else last
    return start, found if (found := data.find(b"\r", place, end)) >= 0 else end


def cleaned(data: bytes) -> bytes:
    for _ in range(_USUAL_CODES):  # a log has few different ones, and replacing is much faster than matching
        if (place := data.find(b"\x1b")) < 0 or (match := _COLOURS.match(data, place)) is None:
            break
        data = data.replace(match[0], b"")
    if b"\x1b" in data:
        data = _COLOURS.sub(b"", data)
    for quoted, pattern in _QUOTED_COLOURS.items():
        if quoted[:1] in data and quoted in data:
            data = pattern.sub(b"", data)
    if b"\xa0" in data:  # from a web page or a chat
        data = data.replace("\N{NO-BREAK SPACE}".encode(), b" ")
    if b"\0" in data:  # runs are what a crash leaves in a file, and single ones are UTF-16 that was appended
        data = data.replace(b"\0\0", b"\r\r").replace(b"\0", b"")
    return data.replace(b"\r\n", b"\n") if b"\r" in data and b"\n" in data else data


def windows(pieces: Iterable[bytes]) -> Iterator[Window]:
    data, start, number, offset = b"", 0, 1, 0
    for piece in _cleaned_pieces(pieces):
        data += piece
        if len(data) - start > 2 * MARGIN_BYTES:
            end = len(data) - MARGIN_BYTES
            yield Window(data, start, end, number, offset, is_last=False)
            number += data.count(b"\n", start, end)
            dropped = max(end - MARGIN_BYTES, 0)
            data, start, offset = data[dropped:], end - dropped, offset + dropped
    if number == 1 and not offset and b"\n" not in data:  # as an old Mac saves it
        data = data.replace(b"\r", b"\n")
    yield Window(data, start, len(data), number, offset, is_last=True)


def _cleaned_pieces(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Cut at the end of a line where there is one, so that no escape code is split."""
    held = b""
    for piece in pieces:
        cut = piece.rfind(b"\n", -LINE_BYTES) + 1 or (
            found if (found := piece.rfind(b"\x1b", -30)) >= 0 else len(piece)
        )
        yield cleaned(held + piece[:cut])
        held = piece[cut:]
    yield cleaned(held)
