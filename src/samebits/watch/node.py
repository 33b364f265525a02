"""Carries out orders on this node, and gathers its news. It decides nothing."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..diagnose.catalogue import Catalogue, load_catalogue
from ..model.plan import RealJob, boot_file
from ..model.pulses import Begun, Blind, Control, Done, Pulse, Reaped
from ..model.recordings import resumption_frame
from ..probe.real_job.appending import Appender
from ..runs.claiming import claim_or_warn
from ..runs.environment import pinned_environment
from . import keeper, orders
from .commands import Command
from .kernel_log import DEFAULT_KERNEL_LOG, recent_faults
from .launchers import Shape, Torchrun
from .local import LocalProcesses
from .self_test import run_self_test
from .tails import Tails, pulses_in
from .telling import say

News = list[tuple[str, bytes]]  # lines of pulses, by the file that they are of; "" is the node itself

_BEGUN, _STEPPED = b"\nBegun ", b"\nStepped "
_WRITE_CHECK_SECONDS = 5


@dataclass(frozen=True)
class Work:
    command: Sequence[str]
    pins: Sequence[str] = ()
    record: str | None = None
    output: int | None = None  # where the job's standard output goes, if not to ours
    kernel_log: str = DEFAULT_KERNEL_LOG
    catalogue: Catalogue = field(default_factory=load_catalogue)


class Node:
    def __init__(self, work: Work, folder: str, lock: int | None) -> None:
        self._work, self._folder, self._lock = work, folder, lock
        self._torchrun = Torchrun.find(work.command, os.environ)
        self._record = ""
        self._numbers = itertools.count(1)
        self._standby: tuple[Command, str] | None = None
        self._workers, self._python = 0, sys.executable
        self._news: News = []
        self._has_launched, self._shape, self._control = False, Shape(), Control()
        self._wants_standby = self._is_probed = self._is_under_way = False
        self._write_check = 0.0
        self.command: Command | None = None

    def obey(self, order: orders.Order) -> None:
        command = self.command
        match order:
            case orders.Launch():
                self._launch(order)
            case orders.Steer() if command:
                self._control = order.control
                command.steer(order.control)
            case orders.Resumed() if self._record:
                with contextlib.suppress(OSError):
                    Appender(self._record).append(resumption_frame(self._launch_name, order.after), is_last=True)
            case orders.Signal(is_for_ranks=True) if command:
                self._local.signal_ranks(order.number)
            case orders.Signal() if command:
                command.signal(order.number)
            case orders.Dump():
                self._tell(*self._local.dumps(wakes=True) if command else (), ("", Done()))
            case orders.Stop():
                self._stop(order.kills)
                self._tell(("", Done()))
            case orders.ReadKernelLog():
                self._tell(("", Done(recent_faults(self._work.kernel_log, self._work.catalogue))))
            case orders.SelfTest():
                failed = (result for result in run_self_test(self._python) if result.has_failed)
                self._tell(("", Done(tuple(f"{result.name}: {result.text}" for result in failed))))

    def news(self) -> News:
        if self.command is not None:
            self._gather(self.command)
        news, self._news = self._news, []
        return news

    def sockets(self) -> list[socket.socket]:
        return [self.command.line] if self.command is not None and self.command.status is None else []

    def abandon(self) -> int:
        """Have the keeper end the job as it would if we had died. Returns a status to exit with."""
        command, self.command = self.command, None
        if command is None:
            return 1
        status = command.poll()
        command.end(keeper.WIND_DOWN)
        return status if status is not None and status >= 0 else 1

    def close(self) -> None:
        self.abandon()
        self._drop_standby()

    def _tell(self, *pulses: tuple[str, Pulse]) -> None:
        self._news += [(source, pulse.line()) for source, pulse in pulses]

    def _gather(self, command: Command) -> None:
        """A process's last words are read before its end is told."""
        has_ended = command.status is not None
        status, changes = command.poll(), list(self._local.changes())
        for source, data in self._tails.news():
            begun = [pulse for pulse in pulses_in(data) if isinstance(pulse, Begun)] if _BEGUN in data else []
            self._local.hear(source, begun[-1] if begun else None)
            self._news.append((source, data))
            for pulse in begun:
                self._is_probed = True
                if pulse.rank is not None:
                    self._python, self._workers = pulse.python, max(self._workers, (pulse.local_rank or 0) + 1)
            self._is_under_way = self._is_under_way or _STEPPED in data
        self._tell(*changes)
        if status is not None and not has_ended:
            self._tell(("", Reaped(time.time(), status)))
        if self._wants_standby and self._is_probed and self._is_under_way and status is None:
            self._wants_standby, self._standby = False, self._command(self._shape, is_standby=True)
        if time.monotonic() > self._write_check:
            self._write_check = time.monotonic() + _WRITE_CHECK_SECONDS
            self._tell(*self._local.dumps(wakes=False))
            if not command.steer(self._control):
                self._tell(("", Blind(f"{command.folder} cannot be written")))

    def _launch(self, order: orders.Launch) -> None:
        self._stop(kills=True)
        is_first, self._has_launched = not self._has_launched, True
        if is_first and self._work.record is not None:
            self._record = claim_or_warn(self._work.record, say, order.is_continued)
        if self._standby and (order.shape != self._shape or self._standby[0].poll() is not None):
            self._drop_standby()
        self.command, self._launch_name = self._standby or self._command(order.shape, is_standby=False)
        self._standby, self._shape, self._control = None, order.shape, order.control
        self._tails, self._local = Tails(self.command.folder), LocalProcesses(self.command.folder)
        self._wants_standby = order.may_restart and self._torchrun is not None and self._torchrun.is_whole_command
        # At first a core is idle while the launcher starts. Later, a standby would slow the recovery down.
        self._is_probed, self._is_under_way = False, is_first
        self._write_check = time.monotonic() + _WRITE_CHECK_SECONDS
        self.command.go(order.control)

    def _command(self, shape: Shape, is_standby: bool) -> tuple[Command, str]:
        words, variables = self._work.command, dict[str, str]()
        if self._torchrun is not None:
            words, variables = self._torchrun.reshaped(shape, self._workers, os.environ)
        name, folder = os.urandom(8).hex(), os.path.join(self._folder, str(next(self._numbers)))
        environment = pinned_environment(self._work.pins, os.path.dirname(boot_file()), os.environ)
        environment |= variables | RealJob(self._record, name).variables()
        return Command(words, environment, folder, self._lock, self._work.output, is_standby), name

    def _stop(self, kills: bool) -> None:
        if (command := self.command) is not None:
            self._wants_standby = False
            self._gather(command)
            command.end(keeper.KILL if kills else keeper.RELEASE)
            self._news += self._tails.news()
            self.command = None
            shutil.rmtree(command.folder, ignore_errors=True)

    def _drop_standby(self) -> None:
        if self._standby is not None:
            (command, _), self._standby = self._standby, None
            command.end(keeper.KILL)
            shutil.rmtree(command.folder, ignore_errors=True)
