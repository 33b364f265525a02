"""Divides one job log into episodes. What the job has survived is dropped."""

from __future__ import annotations

from ...model.findings import Location
from ..text.windows import Line, Window
from .life import Life
from .signs import Episode

MOST_EPISODES = 1000  # the last of a file


class JobLog:
    def __init__(self, file: str) -> None:
        self._file, self._has_lines = file, False
        self.current, self.life = Episode(file), Life()
        self.headers = 0  # of tracebacks, since the current episode began or was forgotten
        self.running: set[int | None] = set()  # the processes that a launcher has started
        self.episodes: list[Episode] = []
        self.dropped = 0
        self.survived: Location | None = None
        self.doubted: Location | None = None  # an error that it may or may not have survived
        self.has_finished = False

    @property
    def is_job_log(self) -> bool:
        return self._has_lines or self.life.was_ever_shown

    def on_window(self, window: Window) -> None:
        self.life.look(window, window.end)

    def finish(self) -> None:
        if self.life.is_shown:
            self.has_finished = False  # only one part of the job had
            self._note_life(ends_attempt=True)
        errors = [sign for sign in self.current.signs.values() if sign.role != "hint"]
        has_only_mentions = errors and not self.current.has_ended and all(sign.is_mention for sign in errors)
        if has_only_mentions and (self.has_finished or not any(sign.is_last_word for sign in errors)):
            self._forget(is_sure=False)
        self._close()

    def enter_job(self, job: str) -> None:
        """sacct lists one job after another."""
        if self.current.job and job != self.current.job:
            self._close()
        self.current.job = job

    def take_turn(self, line: Line, is_finished: bool) -> None:
        """A wrapper may say that training has finished whatever has become of it, so that proves little."""
        episode = self.current
        if is_finished:
            self.life.look(line.window, line.start)
            is_shown, is_fatal = self.life.is_shown, episode.is_beyond_doubt
            if episode.has_failed and not episode.is_called_dead and (is_shown or not is_fatal):
                self._forget(is_sure=is_shown and not is_fatal)
            elif episode.has_failed:
                episode.went_on = is_shown
                self._close()
            self.life.restart_after(line)
        elif episode.has_ended:
            self._close()
            self.running.clear()
        self.has_finished, self._has_lines = is_finished and not self.running, True

    def come_to(self, line: Line, is_new_fault: bool) -> None:
        self.life.look(line.window, line.start)
        if self.life.is_shown:
            self._note_life(ends_attempt=is_new_fault)
        self.life.restart_after(line)
        self._has_lines = True

    def _note_life(self, ends_attempt: bool) -> None:
        """The job has survived the signs so far, or was started again. Or its other ranks have yet to notice."""
        episode = self.current
        if not episode.has_failed:
            return
        if not episode.is_beyond_doubt:
            self._forget(is_sure=True)
        elif episode.has_ended or ends_attempt:
            episode.went_on = True
            self._close()

    def _forget(self, is_sure: bool) -> None:
        episode = self.current
        first = next(sign.cited for sign in episode.signs.values() if sign.role != "hint")
        if is_sure:
            self.survived = self.survived or first
        else:
            self.doubted = first
        episode.signs, self.headers = {key: sign for key, sign in episode.signs.items() if sign.role == "hint"}, 0

    def _close(self) -> None:
        old = self.current
        if old.signs or old.has_ended:
            self.episodes.append(old)
        if len(self.episodes) > MOST_EPISODES:
            self.dropped += 1
            del self.episodes[0]
        self.current, self.headers = Episode(self._file, size=old.size), 0
