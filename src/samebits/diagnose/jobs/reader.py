"""Turns the lines of one job log into episodes. What the job has survived is dropped."""

from __future__ import annotations

import functools
import re
import signal
from dataclasses import replace

from ...model.findings import Location
from ..catalogue import Catalogue, Signature
from ..evidence import Gpu, cite, pci_address
from ..text.clocks import time_in
from ..text.patterns import Pattern
from ..text.prefixes import Said, parse
from ..text.scanning import Cue
from ..text.windows import Line, Window
from . import tracebacks
from .errors import EXCEPTION, signature_of_error
from .exits import number_in, read_exit
from .life import Life
from .signs import Episode, Sign, Speaker
from .tone import is_warning

MOST_EPISODES = 1000  # the last of a file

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
        self._file, self._catalogue, self._episode, self._life = file, catalogue, Episode(file), Life()
        self._headers, self._has_lines = 0, False
        self.episodes: list[Episode] = []
        self.dropped = 0
        self.survived: Location | None = None
        self.doubted: Location | None = None  # an error that it may or may not have survived
        self.has_finished = False
        self._running: set[int | None] = set()
        self.cues = [Cue(s.name, s.pattern, functools.partial(self._take, s)) for s in catalogue.of_log("job")]
        self.cues.append(Cue("traceback", tracebacks.HEADER_CUE, self._take_header))
        self.cues.append(Cue(EXCEPTION.name, EXCEPTION.pattern, functools.partial(self._take, EXCEPTION)))

    @property
    def is_job_log(self) -> bool:
        return self._has_lines or self._life.was_ever_shown

    def on_window(self, window: Window) -> None:
        self._life.look(window, window.end)

    def finish(self) -> None:
        if self._life.is_shown:
            self.has_finished = False  # only one part of the job had
            self._note_life(ends_attempt=True)
        errors = [sign for sign in self._episode.signs.values() if sign.role != "hint"]
        has_only_mentions = errors and not self._episode.has_ended and all(sign.is_mention for sign in errors)
        if has_only_mentions and (self.has_finished or not any(sign.is_last_word for sign in errors)):
            self._forget(is_sure=False)
        self._close()

    def _take(self, signature: Signature, line: Line) -> None:
        role, said = signature.role, parse(line.data)
        if role == "harmless" or (role not in ("fact", "exit", "outside") and _CODE.match(said.body)):
            return
        if role != "fact" and _SHELL_TRACE.match(said.body):
            return
        fields = Pattern.of(signature.pattern).fields(line.data)
        if (job := fields.get("job")) and job != self._episode.job:  # sacct lists one job after another
            if self._episode.job:
                self._close()
            self._episode.job = job
        if role == "fact":
            self._take_fact(line, said, fields)
        elif role in ("start", "finished"):
            self._running.discard(number_in(fields, "pid"))
            self._take_turn(line, is_finished=role == "finished")
        elif role in ("exit", "ended"):
            self._take_ending(line, said, fields if role == "exit" else None)
        elif role in ("hint", "outside") or not is_warning(said):
            self._take_sign(signature, line, said, fields)
        self._episode.has_launcher |= signature.name in _LAUNCHERS

    def _take_fact(self, line: Line, said: Said, fields: dict[str, str]) -> None:
        size, rank, closed = (number_in(fields, name) for name in ("size", "place", "closed"))
        if "spawned" in fields and len(self._running) < _MOST_RANKS:
            self._running.add(number_in(fields, "spawned"))
        if closed is not None:
            self._come_to(line, is_new_fault=False)
        episode = self._episode
        if closed is not None and len(episode.closed) < _MOST_RANKS:
            episode.closed.add(closed)
        if size is not None and episode.size <= size <= _MOST_RANKS:  # a smaller one is a subgroup's
            episode.size = size
            if rank is not None and rank < size and "pci" in fields:
                episode.gpus[rank] = Gpu(said.host, pci_address(fields["pci"]), number_in(fields, "index"))

    def _take_turn(self, line: Line, is_finished: bool) -> None:
        """A wrapper may say that training has finished whatever has become of it, so that proves little."""
        episode = self._episode
        if is_finished:
            self._life.look(line.window, line.start)
            is_shown, is_fatal = self._life.is_shown, episode.is_beyond_doubt
            if episode.has_failed and not episode.is_called_dead and (is_shown or not is_fatal):
                self._forget(is_sure=is_shown and not is_fatal)
            elif episode.has_failed:
                episode.went_on = is_shown
                self._close()
            self._life.restart_after(line)
        elif episode.has_ended:
            self._close()
            self._running.clear()
        self.has_finished, self._has_lines = is_finished and not self._running, True

    def _take_ending(self, line: Line, said: Said, fields: dict[str, str] | None) -> None:
        cited = cite(self._file, line.number, said.text)
        end = None if fields is None else read_exit(line, said, fields, cited)
        if end and end.status == -signal.SIGTERM and self.has_finished:  # it may be a helper that is cleared away
            self.doubted = cited
            return
        self._come_to(line, is_new_fault=False)
        self._episode.ending = self._episode.ending or cited
        if end:
            self._episode.add_exit(replace(end, after=len(self._episode.signs)))

    def _take_sign(self, signature: Signature, line: Line, said: Said, fields: dict[str, str]) -> None:
        lead, raised = tracebacks.exception_in(said) or ("", "")
        if signature is EXCEPTION and not raised:
            return
        text, is_own, traceback = raised or said.body.strip(), signature.role in _OWN_ROLES, tracebacks.Traceback()
        call = " ".join(fields.get(name, "") for name in ("number", "op", "elements", "absent"))
        key = signature.name, _shape(text) if is_own else call
        self._life.look(line.window, line.start)
        if raised and is_own and (key not in self._episode.signs or self._life.is_shown):
            traceback = tracebacks.traceback_before(line, said, lead)
            is_mention = signature is EXCEPTION and lead.strip() not in ("what():", "") and not traceback.is_whole
            if traceback.is_survived or is_mention:
                return
        if signature.role != "hint":
            self._come_to(line, is_new_fault=is_own)
        time = time_in(fields["time"]) if "time" in fields else said.time
        speakers = {_speaker(said, fields, traceback.spawned): None}
        sign = Sign(signature, cite(self._file, line.number, said.text), text, fields, time, speakers)
        sign.frames, sign.is_exception, sign.is_uncaught = traceback.frames, bool(raised), traceback.is_uncaught
        sign.is_announced = traceback.is_announced
        if signature.often_survived and not traceback.is_whole and not (raised and not lead.strip()):
            sign.is_mention, sign.is_last_word = (
                True,
                line.window.is_last and len([*line.after(_LAST_LINES)]) < _LAST_LINES,
            )
        self._episode.add(key, sign)

    def _take_header(self, line: Line) -> None:
        """For the exceptions that no cue knows by name, and those that are cut off."""
        self._headers += 1
        if self._headers > _FOLLOWED_HEADERS or self._episode.has_ended:
            return
        said = parse(line.data)
        end = None if _CODE.match(said.body) or is_warning(said) else tracebacks.end_of_traceback(line, said)
        if end is None or signature_of_error(end.text, self._catalogue) is not EXCEPTION:
            return
        self._come_to(line, is_new_fault=True)
        cited = cite(self._file, end.number, end.text or said.text)
        sign = Sign(EXCEPTION if end.text else _CUT_OFF, cited, end.text, {}, said.time, {said.speaker: None})
        sign.frames, sign.is_exception, sign.is_uncaught = (
            end.traceback.frames,
            bool(end.text),
            end.traceback.is_uncaught,
        )
        self._episode.add((sign.signature.name, _shape(end.text)), sign)

    def _come_to(self, line: Line, is_new_fault: bool) -> None:
        self._life.look(line.window, line.start)
        if self._life.is_shown:
            self._note_life(ends_attempt=is_new_fault)
        self._life.restart_after(line)
        self._has_lines = True

    def _note_life(self, ends_attempt: bool) -> None:
        """The job has survived the signs so far, or was started again. Or its other ranks have yet to notice."""
        episode = self._episode
        if not episode.has_failed:
            return
        if not episode.is_beyond_doubt:
            self._forget(is_sure=True)
        elif episode.has_ended or ends_attempt:
            episode.went_on = True
            self._close()

    def _forget(self, is_sure: bool) -> None:
        episode = self._episode
        first = next(sign.cited for sign in episode.signs.values() if sign.role != "hint")
        if is_sure:
            self.survived = self.survived or first
        else:
            self.doubted = first
        episode.signs, self._headers = {key: sign for key, sign in episode.signs.items() if sign.role == "hint"}, 0

    def _close(self) -> None:
        old = self._episode
        if old.signs or old.has_ended:
            self.episodes.append(old)
        if len(self.episodes) > MOST_EPISODES:
            self.dropped += 1
            del self.episodes[0]
        self._episode, self._headers = Episode(self._file, size=old.size), 0


def _shape(text: str) -> str:
    """Ranks raise one error with sizes and addresses of their own."""
    return _VARYING.sub("0", text[:100])


def _speaker(said: Said, fields: dict[str, str], spawned: int | None) -> Speaker:
    """Slurm names a job by its first node, whichever has failed."""
    rank = next((rank for rank in (said.rank, spawned, number_in(fields, "member")) if rank is not None), None)
    host = None if "job" in fields else fields.get("host")
    return rank, said.label if rank is None else None, host or said.host
