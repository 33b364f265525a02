"""`samebits.Checkpointer`."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..model.errors import (
    CheckpointError,
    CheckpointMismatchError,
    CheckpointWarning,
    DamagedCheckpointError,
    UsageError,
)
from ..model.files import path_text
from ..model.numbers import whole_number
from ..probe.supervisor import supervisor
from .buffers import Buffer
from .interruptions import USE_A_FLAG, is_called_from, is_in_signal_handler
from .restoring.choice import candidates
from .restoring.notices import tell_of_damaged, tell_of_emptied, tell_of_other_ranks
from .restoring.restoring import Restoring
from .saving.saver import Saver
from .saving.snapshot import Snapshot
from .saving.writing import Label
from .state.holdings import Holdings
from .stored.folders import folder_at
from .stored.memory import Tier, token_of
from .stored.retention import Retention
from .stored.storage import open_storage
from .team import Team

_LAST_WAIT_SECONDS = 30  # of a rank that has crashed, for whom the others may be waiting elsewhere
_log = logging.getLogger("samebits")
_open: set[Checkpointer] = set()  # with saves that nobody has waited for


@dataclass(frozen=True)
class _Started:
    """What needs the process group, which a script may set up after it has made the Checkpointer."""

    team: Team
    tier: Tier | None
    saver: Saver
    job: str


class Checkpointer:
    """Saves a job's whole state in the background, and restores it verified and bit for bit.

    `state` maps names to modules, optimizers, loaders, generators, tensors, dicts, or anything with `state_dict()`.
    Every rank must make the same calls. The options are explained in docs/reference/checkpointer.md.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        lazy: bool = False,
        keep: int | None = 3,
        memory: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        group: Any = None,
        timeout: float = 1800,
    ) -> None:
        if keep is not None and whole_number(keep, "keep") < 1:
            raise UsageError("keep must be at least 1, or None to keep all")
        directory = path_text(directory, "directory")
        self._storage, self._options = open_storage(directory, storage_options), storage_options
        self._location = os.path.realpath(self._storage.name_of())
        self._is_lazy, self._has_memory, self._group, self._timeout = lazy, memory, group, timeout
        self._holdings = Holdings(state, self._before_step if lazy else None)
        self._retention = Retention(keep)
        self._started: _Started | None = None
        self.restored_from: str | None = None  # the folder that restore() took last
        self._saves, self._is_closed, self._process = 0, False, os.getpid()

    def restore(self, source: int | str | os.PathLike[str] | None = None, *, partial: bool = False) -> int:
        """Load the newest sound checkpoint, and return its number of steps done; 0 if nothing has been saved.

        `source` asks for one step, or one folder. With `partial`, names that only one side has are left alone.
        """
        self.wait()
        started, distrusted = self._start(), supervisor().restoring()
        if isinstance(source, str | os.PathLike):
            folders = [started.team.each(lambda: folder_at(source, self._options))]
        else:
            step = None if source is None else whole_number(source, "the step")
            folders = candidates(self._storage, started.tier, started.team, step)
            self._retention.damaged |= {folder.name for folder in folders if folder.address in distrusted}
            folders = [folder for folder in folders if folder.address not in distrusted]
            if step is not None and not folders:
                raise CheckpointError(f"{self._storage.name_of()} has no checkpoint of step {step}")
        passed_over: list[str] = []
        for folder in folders:
            try:
                restoring = Restoring(folder, self._holdings, started.team, started.saver.spare_buffer(), partial)
                with _collector_paused():
                    manifest, origin = restoring.run()
            except DamagedCheckpointError as error:
                passed_over.append(f"{folder} is damaged: {error}.")
                self._retention.damaged.add(folder.name)
            except CheckpointError as error:
                verb = (
                    "does not fit this job" if isinstance(error, CheckpointMismatchError) else "could not be restored"
                )
                raise type(error)(f"{folder} {verb}: {error}") from error.__cause__
            else:
                started.saver.keep_only(folder)
                self.restored_from = str(folder)
                tell_of_damaged(passed_over, folder, manifest, started.team)
                tell_of_other_ranks(origin, folder, manifest, started.team)
                if source is None:
                    tell_of_emptied(self._storage, manifest.step, started.team)
                supervisor().restored(self, manifest.step, folder.address, folder.is_in_memory)
                return manifest.step
        if passed_over:
            advice = "Nothing was restored. To start from scratch, move these folders away."
            raise DamagedCheckpointError(" ".join(("No checkpoint is sound.", *passed_over, advice)))
        tell_of_emptied(self._storage, 0, started.team)
        supervisor().restored(self, 0, None, False)
        return 0

    def save(self, step: int) -> None:
        """Save the state as it is now, after `step` steps. It is written in the background."""
        self._save(step, is_durable=True)

    def snapshot(self, step: int) -> None:
        """As `save`, but only to shared memory, where it outlives this process though not this machine."""
        if not self._has_memory:
            raise UsageError("snapshot() needs Checkpointer(..., memory=True)")
        self._save(step, is_durable=False)

    def wait(self) -> None:
        """Return when everything saved so far is durable, or raise what kept it from that."""
        _refuse_to_interrupt()
        if self._started is not None and os.getpid() == self._process:
            self._started.saver.join()
            _open.discard(self)
            self._started.saver.raise_errors()

    def close(self) -> None:
        """Wait, and free the buffers. Snapshots in shared memory go too, unless the job is ending with an error."""
        _refuse_to_interrupt()
        is_failing = sys.exc_info()[0] is not None
        try:
            if not (is_failing and self._abandons_the_team()):
                self.wait()
                self._release(remove_snapshots=not is_failing)
        except CheckpointError:
            self._release(remove_snapshots=False)
            raise
        finally:
            self._is_closed = True
            self._holdings.close()
            supervisor().closed(self)

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, _kind: object, leaving: BaseException | None, _traceback: object) -> None:
        try:
            self.close()
        except CheckpointError as error:
            if leaving is None or (isinstance(leaving, SystemExit) and not leaving.code):
                raise
            _log.error("samebits: %s", error)  # the job's own error is the one to be raised

    def _save(self, step: int, is_durable: bool) -> None:
        _refuse_to_interrupt()
        step, started = whole_number(step, "the step"), self._start()
        self._saves += 1
        _open.add(self)
        _wait_at_exit()

        def take(buffer: Buffer) -> Snapshot:
            roots = self._holdings.capture()
            return Snapshot(roots, buffer, self._holdings.addresses_of_optimized() if self._is_lazy else ())

        label = Label(
            step, (started.job, self._saves), self._holdings.names, supervisor().saving(self, step, is_durable)
        )
        with _collector_paused():
            started.saver.start(label, take, is_durable)
        started.saver.raise_errors()  # only now, so that ranks which hear of an error at other times stay in step
        if is_in_signal_handler():
            message = f"A resume from step {step} may not be exact: it was saved part-way through a step. {USE_A_FLAG}"
            warnings.warn(message, CheckpointWarning, stacklevel=3)

    def _start(self) -> _Started:
        if self._is_closed or os.getpid() != self._process:
            raise UsageError(
                "this Checkpointer has been closed"
                if self._is_closed
                else "make the Checkpointer in the process that uses it"
            )
        for other in _open - {self}:  # each would take the other's folder for one that a kill has left
            if (other._location, other._process) == (self._location, self._process) and other._started is not None:
                other._started.saver.join()
        if self._started is None:
            team = Team(self._group, self._timeout)
            job, token = team.agree(
                lambda: None, lambda _: (os.urandom(8).hex(), self._has_memory and token_of(self._storage))
            )
            tier = team.each(lambda: Tier(self._storage, token, team.rank, team.size)) if token else None
            self._started = _Started(team, tier, Saver(self._storage, team, self._retention, tier), job)
        return self._started

    def _before_step(self) -> None:
        if self._started is not None and os.getpid() == self._process:
            self._started.saver.settle()

    def _abandons_the_team(self) -> bool:
        started = self._started
        return started is not None and started.team.size > 1 and not started.saver.join(_LAST_WAIT_SECONDS)

    def _release(self, remove_snapshots: bool) -> None:
        if self._started is not None and os.getpid() == self._process:
            started, self._started = self._started, None
            started.saver.release()
            if started.tier is not None:
                started.tier.release(remove_snapshots)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A few objects for each tensor would set off full collections, which take longer than all the rest."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _refuse_to_interrupt() -> None:
    if is_called_from(Saver.start, Saver.settle, Restoring.run):
        raise CheckpointError(f"this call of the Checkpointer has interrupted another. {USE_A_FLAG}")


@functools.cache
def _wait_at_exit() -> None:
    """Before the interpreter shuts threads and their pools down, which is earlier than atexit."""
    threading._register_atexit(_finish_open)  # type: ignore[attr-defined]


def _finish_open() -> None:
    for checkpointer in [entry for entry in _open if entry._process == os.getpid()]:
        try:
            if not (hasattr(sys, "last_value") and checkpointer._abandons_the_team()):
                checkpointer.wait()
        except CheckpointError as error:
            print(f"samebits: {error}", file=sys.stderr)
