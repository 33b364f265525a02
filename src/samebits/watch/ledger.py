"""What is known of a job across its attempts and requeues, in a folder of the store (docs/reference/formats.md)."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec

from ..model.errors import FormatError
from ..model.files import replacing
from ..model.pictures import Span
from ..model.pulses import WIND_DOWN_SECONDS
from ..runs.reading import decode
from .history import History
from .incidents import Incident
from .launchers import Torchrun
from .policy import DAY

LEDGER_FORMAT = 1
_SCRIPTS = (".py", ".sh")
_MOST_SCRIPT_BYTES = 16 << 20


@dataclass
class Save:
    step: int
    path: str  # empty if the script saved to a buffer
    by: str
    is_clean: bool = True


@dataclass
class Ledger:
    format: int = LEDGER_FORMAT
    began: float = field(default_factory=time.time)
    updated: float = 0.0
    attempts: int = 0
    is_running: bool = False
    has_given_up: bool = False
    has_several_trainings: bool = False  # one after another, so the history is only the last one's
    not_before: float = 0.0
    start_up: float | None = None  # seconds to the job's first step
    recorded_from: int | None = None  # the steps before the first one in the record
    first_losses: dict[int, float] = field(default_factory=dict)  # of each model
    incidents: list[Incident] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    distrusted: list[str] = field(default_factory=list)
    excluded: list[tuple[str, int | None]] = field(default_factory=list)  # nodes, or a node's local rank
    drilled: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    spans_left_out: int = 0

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def job_key(command: Sequence[str], name: str | None, environment: Mapping[str, str]) -> str:
    """The same after a requeue, when torchrun's options name other hosts. An edit of the script makes a new job."""
    torchrun = Torchrun.find(command, environment)
    words = command[torchrun.script :] if torchrun else command
    digest = hashlib.sha256(json.dumps([name or environment.get("SLURM_JOB_ID"), os.getcwd(), *words]).encode())
    for word in words:
        with contextlib.suppress(OSError):
            if word.endswith(_SCRIPTS) and os.path.isfile(word) and os.path.getsize(word) < _MOST_SCRIPT_BYTES:
                digest.update(Path(word).read_bytes())
    return digest.hexdigest()[:12]


class JobFolder:
    """Held by one watch at a time. The same command that runs beside it is another job, with another folder."""

    def __init__(self, home: Path, key: str) -> None:
        for number in itertools.count(1):
            self.path = home / (key + f"-{number}" * (number > 1))
            self.path.mkdir(parents=True, exist_ok=True)
            if (lock := try_lock(self.path / "watch.lock")) is not None:
                break
        self._lock, self.events = lock, self.path / "events.jsonl"
        self.is_finished = False  # then nothing is kept
        self.keepers_lock = self._await_keepers()
        shutil.rmtree(self.path / "live", ignore_errors=True)
        self.ledger = self._load()
        if self.ledger.has_given_up and time.time() - self.ledger.updated > DAY:
            self.ledger = Ledger()
        if not self.ledger.attempts:
            for stale in (self.path / "steps", self.events):
                stale.unlink(missing_ok=True)
        self.history = History(self.path / "steps")

    def _await_keepers(self) -> int | None:
        """Those of a watch that was killed may still be ending its job."""
        deadline = time.monotonic() + 2 * WIND_DOWN_SECONDS
        while (lock := try_lock(self.path / "keepers.lock")) is None and time.monotonic() < deadline:
            time.sleep(0.1)
        return lock

    def _load(self) -> Ledger:
        path = self.path / "ledger.json"
        try:
            data = path.read_bytes()
            if decode(data, dict[str, object]).get("format") != LEDGER_FORMAT:
                raise FormatError(f"{path} was written by a newer samebits; upgrade, or remove its folder")
            return decode(data, Ledger)
        except FileNotFoundError:
            return Ledger()
        except msgspec.DecodeError as error:
            raise FormatError(f"{path} is damaged ({error}); remove its folder to start with a new budget") from None

    def save(self) -> None:
        """A full disk must not end the job."""
        self.ledger.updated = time.time()
        with contextlib.suppress(OSError), replacing(self.path / "ledger.json") as file:
            file.write(json.dumps(asdict(self.ledger)).encode())

    def close(self) -> None:
        self.history.close()
        shutil.rmtree(self.path if self.is_finished else self.path / "live", ignore_errors=True)
        for lock in filter(None, (self._lock, self.keepers_lock)):
            os.close(lock)


def try_lock(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:  # a file system without locks
        pass
    return descriptor


def clean_jobs(home: Path) -> int:
    """Remove what is kept of the jobs that nobody is watching, and return how many there were."""
    removed = 0
    for lock in list(home.glob("*/watch.lock")):
        if (held := try_lock(lock)) is not None:
            shutil.rmtree(lock.parent, ignore_errors=True)
            os.close(held)
            removed += 1
    return removed
