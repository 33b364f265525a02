"""Turns the lines of one job log into signs and exits."""

from __future__ import annotations

import functools
import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from ..catalogue import Catalogue, Signature
from ..evidence import Gpu, cite, pci_address
from ..text.clocks import time_in
from ..text.prefixes import Said, parse
from ..text.scanning import Cue
from ..text.windows import Line
from . import tracebacks
from .episodes import JobLog
from .errors import EXCEPTION, signature_of_error
from .exits import number_in, read_exit
from .signs import Sign, Speaker
from .tone import is_warning

_CUT_OFF = Signature("cut-off traceback", "", role="vague", says="began a traceback whose end is missing")
_FOLLOWED_HEADERS, _MOST_RANKS, _LAST_LINES = 20, 1 << 17, 8
_OWN_ROLES = ("fault", "vague")
# Tracebacks quote the script, and some scripts print themselves. C and C++ name a function before a colon.
_CODE = re.compile(
    r"""\s*(?:(?:raise|except|if|elif|assert|return|def|class|or|and)\b|#|f?["']|[\w.]+(?:\((?!\):)| = ))"""
)
_SHELL_TRACE = re.compile(r"\++ [\w./\[]")
_VARYING = re.compile(r"0x[0-9a-f]+|\d+(?:\.\d+)?")
_LAUNCHERS = ("torchrun-closing", "torchrun-exit", "torchrun-summary", "launcher-exit", "spawn-exit", "start")


class JobReader:
    def __init__(self, file: str, catalogue: Catalogue) -> None:
        self._file, self._catalogue, self.log = file, catalogue, JobLog(file)
        self.cues = self._cues(catalogue)

    @classmethod
    @functools.lru_cache(maxsize=2)
    def _cues(cls, catalogue: Catalogue) -> Sequence[Cue]:
        return [
            *catalogue.cues_of("job", cls._take),
            Cue("traceback", tracebacks.HEADER_CUE, cls._take_header),
            Cue(EXCEPTION.name, EXCEPTION.pattern, functools.partial(cls._take, signature=EXCEPTION)),
        ]

    def _take(self, line: Line, signature: Signature) -> None:
        role, said = signature.role, parse(line.data)
        if role == "harmless" or (role not in ("fact", "exit", "outside") and _CODE.match(said.body)):
            return
        if role != "fact" and _SHELL_TRACE.match(said.body):
            return
        fields = signature.fields_in(line.data)
        if job := fields.get("job"):
            self.log.enter_job(job)
        if role == "fact":
            self._take_fact(line, said, fields)
        elif role in ("start", "finished"):
            self.log.running.discard(number_in(fields, "pid"))
            self.log.take_turn(line, is_finished=role == "finished")
        elif role in ("exit", "ended"):
            self._take_ending(line, said, fields if role == "exit" else None)
            self.log.current.ends_the_rest |= signature.name == "slurm-task-failure"
        elif role in ("hint", "outside") or not is_warning(said):
            self._take_sign(signature, line, said, fields)
        self.log.current.has_launcher |= signature.name in _LAUNCHERS

    def _take_fact(self, line: Line, said: Said, fields: dict[str, str]) -> None:
        size, rank, closed = (number_in(fields, name) for name in ("size", "place", "closed"))
        if "spawned" in fields and len(self.log.running) < _MOST_RANKS:
            self.log.running.add(number_in(fields, "spawned"))
        if closed is not None:
            self.log.come_to(line, is_new_fault=False)
        episode = self.log.current
        if closed is not None and len(episode.closed) < _MOST_RANKS:
            episode.closed.add(closed)
        if size is not None and episode.size <= size <= _MOST_RANKS:  # a smaller one is a subgroup's
            episode.size = size
            if rank is not None and rank < size and "pci" in fields:
                episode.gpus[rank] = Gpu(said.host, pci_address(fields["pci"]), number_in(fields, "index"))

    def _take_ending(self, line: Line, said: Said, fields: dict[str, str] | None) -> None:
        cited = cite(self._file, line.number, said.text)
        end = None if fields is None else read_exit(line, said, fields, cited)
        if end and end.status == -signal.SIGTERM and self.log.has_finished:  # it may be a helper that is cleared away
            self.log.doubted = cited
            return
        self.log.come_to(line, is_new_fault=False)
        self.log.current.ending = self.log.current.ending or cited
        if end and not (end.status == -signal.SIGTERM and self.log.current.ends_the_rest):
            self.log.current.add_exit(replace(end, after=len(self.log.current.signs)))

    def _take_sign(self, signature: Signature, line: Line, said: Said, fields: dict[str, str]) -> None:
        lead, raised = tracebacks.exception_in(said) or ("", "")
        if signature is EXCEPTION and not raised:
            return
        text, is_own, traceback = raised or said.body.strip(), signature.role in _OWN_ROLES, tracebacks.Traceback()
        call = " ".join(fields.get(name, "") for name in ("number", "op", "elements", "absent"))
        key = signature.name, _shape(text) if is_own else call
        self.log.life.look(line.window, line.start)
        if raised and is_own and (key not in self.log.current.signs or self.log.life.is_shown):
            traceback = tracebacks.traceback_before(line, said, lead)
            is_mention = signature is EXCEPTION and lead.strip() not in ("what():", "") and not traceback.is_whole
            if traceback.is_survived or is_mention:
                return
        if signature.role != "hint":
            self.log.come_to(line, is_new_fault=is_own)
        time = time_in(fields["time"]) if "time" in fields else said.time
        speakers = {_speaker(said, fields, traceback.spawned): None}
        sign = Sign(signature, cite(self._file, line.number, said.text), text, fields, time, speakers)
        sign.frames, sign.is_exception, sign.is_uncaught = traceback.frames, bool(raised), traceback.is_uncaught
        sign.is_announced = traceback.is_announced
        if signature.often_survived and not traceback.is_whole and not (raised and not lead.strip()):
            sign.is_mention = True
            sign.is_last_word = line.window.is_last and len([*line.after(_LAST_LINES)]) < _LAST_LINES
        self.log.current.add(key, sign)

    def _take_header(self, line: Line) -> None:
        """For the exceptions that no cue knows by name, and those that are cut off."""
        self.log.headers += 1
        if self.log.headers > _FOLLOWED_HEADERS or self.log.current.has_ended:
            return
        said = parse(line.data)
        end = None if _CODE.match(said.body) or is_warning(said) else tracebacks.end_of_traceback(line, said)
        if end is None or signature_of_error(end.text, self._catalogue) is not EXCEPTION:
            return
        self.log.come_to(line, is_new_fault=True)
        cited = cite(self._file, end.number, end.text or said.text)
        sign = Sign(EXCEPTION if end.text else _CUT_OFF, cited, end.text, {}, said.time, {said.speaker: None})
        sign.frames, sign.is_uncaught = end.traceback.frames, end.traceback.is_uncaught
        sign.is_exception = bool(end.text)
        self.log.current.add((sign.signature.name, _shape(end.text)), sign)


def _shape(text: str) -> str:
    """Ranks raise one error with sizes and addresses of their own."""
    return _VARYING.sub("0", text[:100])


def _speaker(said: Said, fields: dict[str, str], spawned: int | None) -> Speaker:
    """Slurm names a job by its first node, whichever has failed."""
    rank = next((rank for rank in (said.rank, spawned, number_in(fields, "member")) if rank is not None), None)
    host = None if "job" in fields else fields.get("host")
    return rank, said.label if rank is None else None, host or said.host
