"""A process's line to the host: its file of pulses, and the control file."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

from ...model.pulses import (
    CONTROL_FILE,
    ROTATED_SUFFIX,
    Begun,
    Control,
    Parked,
    Pulse,
    node_name,
    place_of_process_ids,
    pulse_file,
)
from ..pausing import pause

WAKE_SIGNAL = signal.SIGURG  # ignored by default, so it harms no process that has taken the host's id
_ROTATE_BYTES = 4 << 20


class Line:
    """No descriptor stays open: the program might close it, and on NFS a close is what makes a write visible."""

    def __init__(self, folder: str) -> None:
        self.folder, self.control = folder, Control(gated=False)
        self.place = place_of_process_ids()
        self._control_text = b""
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self.path = pulse_file(self.folder, os.getpid())
        self.identity: Begun | None = None

    def begin(self, rank: int | None, world_size: int, is_member: bool) -> None:
        where = os.getpid(), self.place, node_name(), sys.executable
        self.identity = Begun(time.time(), *where, rank, world_size, local_rank(rank, os.environ), is_member)
        self.send(self.identity)

    def send(self, pulse: Pulse, is_urgent: bool = False) -> None:
        """A pulse that cannot be written is lost, and the job goes on."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            try:
                os.write(descriptor, pulse.line())
                if os.lseek(descriptor, 0, os.SEEK_CUR) > _ROTATE_BYTES:
                    os.replace(self.path, self.path + ROTATED_SUFFIX)
                    os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))
            finally:
                os.close(descriptor)
        if is_urgent:
            self.wake()

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            if self.read().place == self.place:
                os.kill(self.control.host, WAKE_SIGNAL)

    def read(self) -> Control:
        with contextlib.suppress(OSError, ValueError), open(os.path.join(self.folder, CONTROL_FILE), "rb", 0) as file:
            if (text := file.read()) != self._control_text:
                self.control, self._control_text = Control.parse(text), text
        return self.control

    def wait_for(self, is_met: Callable[[Control], object], seconds: float) -> bool:
        began = time.monotonic()
        while not is_met(self.read()):
            if (waited := time.monotonic() - began) > seconds:
                return False
            pause(min(0.001 + waited / 4, 0.05))
        return True

    def park(self) -> NoReturn:
        """Until the host, or the sentry, ends this process."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self.send(Parked(), is_urgent=True)
        while True:
            pause(60)


def local_rank(rank: int | None, environment: Mapping[str, str]) -> int | None:
    """Which of its node's workers this is, and so which device it has."""
    local = environment.get("LOCAL_RANK", "")
    if not local and environment.get("SLURM_PROCID") == str(rank):  # else a task or a batch script has started it
        local = environment.get("SLURM_LOCALID", "")
    # Under torchrun's --virtual-local-rank, all are told 0. Only the folder of its error file has a worker's number.
    folder = os.path.basename(os.path.dirname(environment.get("TORCHELASTIC_ERROR_FILE", "")))
    if local == "0" and "TORCHELASTIC_RUN_ID" in environment and folder.isdecimal():
        local = folder
    return int(local) if local.isdecimal() else None
