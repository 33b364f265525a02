"""Finds an exception's frames among the lines of other ranks."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from ...model.findings import Location
from ...model.wording import printable
from ..text.prefixes import Said, parse
from ..text.windows import Line

HEADER = "Traceback (most recent call last)"
HEADER_CUE = r"Traceback \(most recent call last\)"
# For the scanner. Other names are found from their traceback's header.
EXCEPTION_CUE = r"[A-Za-z](?:Error|Exception|Failed)(?::| *$|\\n)|\bException: "

_USUAL_NAME = re.compile(r"(?<![\w./-])((?:[A-Za-z_]\w*\.)*(?:[A-Z_]\w*(?:Error|Exception|Failed)|Exception))(?::|$)")
_ANY_NAME = re.compile(r"(?:[A-Za-z_]\w*\.)*(?:[A-Z]\w+|(?<=\.)\w+)(?:: |:?$)")
_FRAME = re.compile(r'File "([^"]+)", line (\d{1,9}), in (\S+)|│ (\S+\.py):(\d{1,9}) in (\S+)')
_NOT_THE_USERS = re.compile(r"-packages/|/lib/python\d|^<|/bin/\w+$|\\Lib\\|/torchinductor_")
_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap")
_SURVIVED = re.compile(r"Exception ignored|--- Logging error ---|Error in atexit|Exception in thread (?!.*pin_memory)")
# What a handler logs above the traceback that it prints. Python's own lines between chained ones are no such thing.
_ANNOUNCED = re.compile(r"(?!.*(?:above exception|following error|overrides))(?:.*\bERROR\b|.*[a-z]:\s*$)")
_SPAWNED = re.compile(r"-- Process (\d+) terminated with the following error")
_DIGITS = re.compile(r"\d+")
_MOST_LINES, _MOST_FRAMES = 400, 3


@dataclass(frozen=True)
class Traceback:
    frames: tuple[Location, ...] = ()
    is_whole: bool = False  # it has a header or frames
    is_uncaught: bool = False
    is_survived: bool = False  # Python printed it, and went on
    is_announced: bool = False  # it may have been caught in the outermost frame
    spawned: int | None = None  # the process's number, if its parent printed it


@dataclass(frozen=True)
class End:
    """A traceback's last line. If it is cut off, that is its header, without a text."""

    number: int
    text: str
    traceback: Traceback


def exception_in(said: Said) -> tuple[str, str] | None:
    """What stands before the exception's name, and the rest from there."""
    match = _USUAL_NAME.search(said.body)
    return match and (said.body[: match.start()], said.body[match.start() :])


def traceback_before(line: Line, said: Said, lead: str) -> Traceback:
    """`lead` is a prefix that we do not know. The lines of one traceback have the same, but for digits."""
    frames: list[tuple[str, int, str, str]] = []
    below, shape, rows = "", _DIGITS.sub("0", lead), line.before(_MOST_LINES)
    marker = b"" if said.rank is None else b"[rank%d]" % said.rank
    for _, data in rows:
        if marker not in data or (row := parse(data)).speaker != said.speaker:
            continue
        if HEADER in row.body:
            if shape and _DIGITS.sub("0", row.body.partition(HEADER)[0]) != shape:
                return Traceback()
            above = [text.decode(errors="replace") for (_, text), _ in zip(rows, range(2), strict=False)]
            is_announced = said.rank is None and bool(above and _ANNOUNCED.match(above[0]))
            return replace(_traceback(frames, " ".join(above)), is_announced=is_announced)
        if match := _FRAME.search(row.body):
            file, number, function = filter(None, match.groups())
            frames.append((file, int(number), function, below))
        elif not frames and len(below) and not row.body[len(lead) :].startswith((" ", "│", "╰")) and row.body:
            break  # too far from any frame to be this exception's
        below = "" if match else row.body[len(lead) :].strip() or below
    return _traceback(frames, "") if frames and not shape else Traceback()


def _traceback(frames: list[tuple[str, int, str, str]], above: str) -> Traceback:
    own = dict.fromkeys((file, number) for file, number, _, _ in frames if not _NOT_THE_USERS.search(file))
    code = {(file, number): text for file, number, _, text in frames if text and not text.startswith("│")}
    places = tuple(
        Location(
            printable(file),
            number,
            "called from here" if depth else "raised here, or below",
            ((number, printable(code[file, number][:200])),) if (file, number) in code else (),
        )
        for depth, (file, number) in enumerate(list(own)[:_MOST_FRAMES])
    )
    spawned = _SPAWNED.search(above)
    outermost = frames[-1][2] if frames else ""
    is_survived = outermost == "_run_finalizers" or bool(_SURVIVED.search(above))
    return Traceback(places, True, outermost in _OUTERMOST, is_survived, spawned=spawned and int(spawned[1]))


def end_of_traceback(header: Line, said: Said) -> End | None:
    """None if its exception has a usual name."""
    frames: list[tuple[str, int, str, str]] = []
    is_inside = False
    for number, data in header.after(_MOST_LINES):
        if (row := parse(data)).speaker != said.speaker:
            continue
        if exception_in(row) and not row.body.startswith(" "):
            return None
        if is_inside and _ANY_NAME.match(row.body):
            return End(number, row.body, _traceback(frames[::-1], ""))
        if match := _FRAME.search(row.body):
            file, line, function = filter(None, match.groups())
            frames.append((file, int(line), function, ""))
        is_inside = bool(match) or (is_inside and row.body.startswith(" "))
    return End(header.number, "", Traceback())
