"""Turns the lines of one job log into episodes. What the job has survived is dropped."""

from __future__ import annotations

import functools
import itertools
import re
from dataclasses import replace

from ...model.findings import Location
from ..catalogue import Catalogue, Signature
from ..evidence import Gpu, cite, pci_address
from ..text.clocks import time_in
from ..text.patterns import Pattern
from ..text.prefixes import Said, parse
from ..text.scanning import Cue
from ..text.windows import MARGIN_BYTES, Line, Window
from . import tracebacks
from .errors import EXCEPTION
from .exits import number_in, read_exit
from .signs import Episode, Sign

MOST_EPISODES = 1000  # the last of a file

_CUT_OFF = Signature("cut-off traceback", "", role="vague", says="began a traceback whose end is missing")
_STEP = r"(?i)(?:\b|_)(?:step|iter|iteration|epoch|loss)\W{1,3}\d[^\r\n]*"
_STEPS_THAT_SHOW_LIFE, _FOLLOWED_HEADERS, _MOST_RANKS = 3, 20, 1 << 20
_CODE = re.compile(r"""\s*(?:(?:raise|except|if|elif|assert|return|def|class|or|and)\b|#|f?["']|[\w.]+(?:\(| = ))""")
_WARNING = re.compile(r"\[?W\d{3,4} |.{0,200}?(?:Warning: |\bWARNING\b|\bwarning: |[Rr]etrying\b)")
_VARYING = re.compile(r"0x[0-9a-f]+|\d+(?:\.\d+)?")
_LAUNCHERS = ("torchrun-closing", "torchrun-exit", "torchrun-summary", "launcher-exit", "spawn-exit", "start")


class JobReader:
    def __init__(self, file: str, catalogue: Catalogue) -> None:
        self._file, self._episode = file, Episode(file)
        self._steps_since, self._headers = 0, 0
        self._counted = 0  # up to where steps have been looked for
        self.episodes: list[Episode] = []
        self.dropped = 0
        self.survived: Location | None = None
        self.finished: Location | None = None
        self.has_steps = self.has_lines = False
        self.cues = [Cue(s.name, s.pattern, functools.partial(self._take, s)) for s in catalogue.of_log("job")]
        self.cues.append(Cue("traceback", re.escape(tracebacks.HEADER).replace("\\ ", " "), self._take_header))
        self.cues.append(Cue(EXCEPTION.name, EXCEPTION.pattern, functools.partial(self._take, EXCEPTION)))

    def on_window(self, window: Window) -> None:
        self._count_steps(window, window.end)

    def finish(self) -> None:
        if self._steps_since >= _STEPS_THAT_SHOW_LIFE:  # it was only one part of the job that had finished
            self.finished = None
        self._close_if_alive(is_new_fault=True)
        self._close()

    def _take(self, signature: Signature, line: Line) -> None:
        role = signature.role
        if role == "harmless":
            return
        said = parse(line.data)
        if role in ("fault", "vague", "echo", "timeout", "hint", "finished") and _is_code(said.body):
            return
        fields = Pattern.of(signature.pattern).fields(line.data)
        if role in ("fact", "start", "finished"):
            self._take_news(signature, line, said, fields)
        elif role in ("exit", "ended"):
            self._before_sign(line, is_new_fault=False)
            if role == "exit":
                end = read_exit(line, said, fields, cite(self._file, line.number, said.text))
                self._episode.add_exit(replace(end, after=len(self._episode.signs)))
                self._episode.hosts.update(filter(None, [end.host]))
            self._episode.ending = self._episode.ending or cite(self._file, line.number, said.text)
        elif role == "hint" or not _WARNING.match(said.body) or "NCCL WARN" in said.body or role == "outside":
            self._take_sign(signature, line, said, fields)
        self._episode.has_launcher |= signature.name in _LAUNCHERS

    def _take_news(self, signature: Signature, line: Line, said: Said, fields: dict[str, str]) -> None:
        self.has_lines = True
        if "closed" in fields:
            self._before_sign(line, is_new_fault=False)
        elif signature.role == "finished":
            self._close_if_alive(is_new_fault=True, is_finished=True)
            self.finished = cite(self._file, line.number, said.text)
            self._steps_since, self._counted = 0, line.window.offset + line.end
        elif signature.role == "start":
            self.finished = None
            if self._episode.has_ended:
                self._close()
        episode, size, rank = self._episode, number_in(fields, "size") or 0, number_in(fields, "place")
        if (closed := number_in(fields, "closed")) is not None and len(episode.closed) < _MOST_RANKS:
            episode.closed.add(closed)
        if rank is not None and size >= episode.size and len(episode.gpus) < _MOST_RANKS:  # else it is of a subgroup
            episode.gpus[rank] = Gpu(said.host, pci_address(fields["pci"]), number_in(fields, "index"))
        if size <= _MOST_RANKS:
            episode.size = max(episode.size, size)

    def _take_sign(self, signature: Signature, line: Line, said: Said, fields: dict[str, str]) -> None:
        lead, raised = tracebacks.exception_in(said) or ("", "")
        if signature is EXCEPTION and not raised:
            return
        text = raised or said.body.strip()
        shape = " ".join(fields.get(name, "") for name in ("number", "op", "elements", "absent"))
        key = signature.name, _VARYING.sub("0", text[:100]) if signature.role in ("fault", "vague") else shape
        traceback = tracebacks.Traceback()
        self._count_steps(line.window, line.start)
        is_new = key not in self._episode.signs or self._steps_since >= _STEPS_THAT_SHOW_LIFE
        if raised and is_new and (lead or signature.role in ("fault", "vague")):
            traceback = tracebacks.traceback_before(line, said, lead)
            is_terminated = lead.strip() in ("what():", "")
            if traceback.is_survived or (signature is EXCEPTION and not is_terminated and not traceback.is_whole):
                return
        if signature.role != "hint":
            self._before_sign(line, is_new_fault=signature.role in ("fault", "vague"))
        rank = said.rank if said.rank is not None else traceback.spawned
        label = number_in(fields, "member") if "member" in fields else said.label
        if rank is None and "member" in fields:
            rank, label = label, None
        host = fields.get("host") if signature.name != "slurm-cancel" and "job" not in fields else None
        speaker = rank, label if rank is None else None, host or said.host
        time = time_in(fields["time"]) if "time" in fields else said.time
        sign = Sign(signature, cite(self._file, line.number, said.text), text, fields, time, {speaker: None})
        sign.frames, sign.is_exception, sign.is_uncaught = traceback.frames, bool(raised), traceback.is_uncaught
        self._episode.add(key, sign)
        self._episode.job = fields.get("job", self._episode.job)
        self._episode.hosts.update(filter(None, [speaker[2]]))

    def _take_header(self, line: Line) -> None:
        """For the exceptions that no cue knows by name, and those that are cut off."""
        said = parse(line.data)
        self._headers += 1
        if self._headers > _FOLLOWED_HEADERS or _is_code(said.body) or _WARNING.match(said.body):
            return
        if self._episode.has_ended or (end := tracebacks.end_of_traceback(line, said)) is None:
            return
        number, text = end
        self._before_sign(line, is_new_fault=True)
        if text.startswith(("KeyboardInterrupt", "SystemExit", "_queue.Empty")):
            return
        speakers = {said.speaker: None}
        sign = Sign(EXCEPTION if text else _CUT_OFF, cite(self._file, number, text or said.text), text, {}, said.time)
        sign.speakers, sign.is_exception = dict(speakers), bool(text)
        self._episode.add((sign.signature.name, _VARYING.sub("0", text[:100])), sign)

    def _before_sign(self, line: Line, is_new_fault: bool) -> None:
        self._count_steps(line.window, line.start)
        self._close_if_alive(is_new_fault)
        self._steps_since, self._counted = 0, line.window.offset + line.end
        self.has_lines = True

    def _count_steps(self, window: Window, end: int) -> None:
        start = max(self._counted - window.offset, 0)
        if self._steps_since < _STEPS_THAT_SHOW_LIFE and end - start > 1:
            places = Pattern.of(_STEP).places(window.data, start, min(end, start + MARGIN_BYTES))
            self._steps_since += len(list(itertools.islice(places, _STEPS_THAT_SHOW_LIFE)))
            self.has_steps |= self._steps_since >= _STEPS_THAT_SHOW_LIFE
        self._counted = max(self._counted, window.offset + end)

    def _close_if_alive(self, is_new_fault: bool, is_finished: bool = False) -> None:
        """Steps after a sign mean that the job survived it, or was started again."""
        episode = self._episode
        if not episode.has_failed or not (is_finished or self._steps_since >= _STEPS_THAT_SHOW_LIFE):
            return
        is_dead = episode.has_ended or any(
            s.is_uncaught or s.role in ("outside", "timeout") for s in episode.signs.values()
        )
        if not is_dead:
            self.survived = self.survived or next(s.cited for s in episode.signs.values() if s.role != "hint")
            episode.signs = {key: sign for key, sign in episode.signs.items() if sign.role == "hint"}
            self._headers = 0
        elif episode.has_ended or is_new_fault:
            episode.went_on = True
            self._close()

    def _close(self) -> None:
        old = self._episode
        if old.signs or old.has_ended:
            self.episodes.append(old)
        if len(self.episodes) > MOST_EPISODES:
            self.dropped += 1
            del self.episodes[0]
        self._episode, self._headers = Episode(self._file, gpus=old.gpus.copy(), size=old.size), 0


def _is_code(body: str) -> bool:
    """Tracebacks quote the script, and some scripts print themselves."""
    return _CODE.match(body) is not None and not body.lstrip().startswith(("what():", "execve()", "free()", "malloc()"))
