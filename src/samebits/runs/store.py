"""The folder in which runs and reports are kept (docs/reference/files.md)."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import math
import os
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from ..journal.undo import Outcome, accept_as_left, undo
from ..model.errors import FormatError, StoreBusyError, UsageError
from ..model.files import replacing
from ..model.findings import Report
from ..model.plan import journal_folder
from .reports import read_report

DEFAULT_NAME = ".samebits"
DEFAULT_LIMIT_BYTES = 2 << 30
MAX_CHECKS = 20

_MARKER = "samebits-store-1"
_REPORTS = "reports"
_PACKAGE = Path(__file__).resolve().parents[1]
_PROBE_PARTS = (
    *("__init__.py", "torch_private", "dataflow"),
    *("model", "intercept", "fingerprints", "journal", "pins", "probe"),
)
_LOCK_PATIENCE_SECONDS = 2  # enough for the keeper of a killed check to end its job


class Store:
    def __init__(self, path: Path, working_directory: Path, limit: int = DEFAULT_LIMIT_BYTES) -> None:
        self.working_directory = working_directory.resolve()
        self.path = (self.working_directory / path).resolve()
        self.limit = limit
        self.lock_descriptors: list[int] = []
        self.journal = Path(journal_folder(str(self.path)))
        self._held = self.path / "held-journal"  # of a stopped run, while the runs that resume it come and go
        self.originals = self.path / "originals"  # never pruned
        self.set_aside = self.path / "set-aside"  # likewise: checkpoints that a watch has distrusted
        self.watched = self.path / "watch"  # a folder for each job that has not finished
        self.reports = self.path / _REPORTS  # of the commands that leave nothing else
        self._checks = self.path / "checks"

    def exists(self) -> bool:
        return (self.path / _MARKER).exists()

    def create(self) -> None:
        if self.working_directory.is_relative_to(self.path):
            raise UsageError(f"the store {self.path} must not contain the working directory")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if any(self.path.iterdir()) and not self.exists():
                raise UsageError(f"{self.path} holds other files; give --store a new or empty folder")
            (self.path / _MARKER).touch()
        except OSError as error:
            if is_disk_full(error):
                raise
            raise UsageError(f"cannot use {self.path} as the store ({error.strerror}); try --store DIR") from None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the store and the working directory. Two checks in one folder would undo each other's writes."""
        with contextlib.ExitStack() as stack:
            for path, flags in ((self.path / _MARKER, os.O_RDWR), (self.working_directory, os.O_RDONLY)):
                self.lock_descriptors.append(os.open(path, flags))
                stack.callback(lambda: os.close(self.lock_descriptors.pop()))
                if not _lock(self.lock_descriptors[-1]):
                    folder = self.path if flags == os.O_RDWR else path
                    raise StoreBusyError(f"another samebits check is already running in {folder}; wait for it to end")
            yield

    @property
    def has_writes_to_undo(self) -> bool:
        return self.journal.exists() or self._held.exists()

    def undo(self, keep_downloads: bool, room: float) -> Outcome:
        rescue = self.originals / time.strftime("%Y%m%d-%H%M%S")
        base = str(self.working_directory)
        outcome = undo(str(self.journal), rescue=str(rescue), base=base, room=room, keep_downloads=keep_downloads)
        if self._held.exists():
            accept_as_left(str(self._held), outcome.restored)
        return outcome

    def hold(self) -> None:
        """Leave the last run's writes in place, until `release`."""
        self.journal.rename(self._held)

    def release(self, keep_downloads: bool, room: float) -> Outcome:
        self._held.rename(self.journal)
        return self.undo(keep_downloads, room)

    def recover(self) -> Outcome | None:
        """Finish the work of a check that was killed."""
        outcome = self.undo(keep_downloads=False, room=math.inf) if self.journal.exists() else None
        if self._held.exists():
            outcome = self.release(keep_downloads=False, room=math.inf).joined(outcome or Outcome())
        return outcome

    def install_probe(self) -> str:
        """Copy the probe to where other nodes and containers can reach it, and return its boot folder."""
        (self.path / "empty").mkdir(exist_ok=True)  # what the job sees when it lists the store
        target = self.path / "probe"
        if os.pathsep in str(target) or os.statvfs(self.path).f_flag & getattr(os, "ST_NOEXEC", 0):
            return str(_PACKAGE / "probe" / "boot")
        _remove(target)
        target.mkdir()
        for name in _PROBE_PARTS:
            _copy(_PACKAGE / name, target / name)
        return str(target / "probe" / "boot")

    def new_check(self, parent: Path | None = None) -> Path:
        (self.path / ".gitignore").write_text("*\n")
        number = max((int(folder.name) for folder in (*self.checks(), *self.checks(self.reports))), default=0)
        while True:
            number += 1
            with contextlib.suppress(FileExistsError):  # only a check holds a lock on the store
                (folder := (parent or self._checks) / str(number)).mkdir(parents=True)
                return folder

    def checks(self, parent: Path | None = None) -> list[Path]:
        """Oldest first."""
        parent = parent or self._checks
        folders = parent.iterdir() if parent.is_dir() else ()
        return sorted((folder for folder in folders if folder.name.isdecimal()), key=lambda folder: int(folder.name))

    def save_report(self, check: Path, report: Report) -> None:
        with replacing(check / "report.json") as file:
            file.write(report.to_json().encode())

    def keep_report(self, report: Report) -> None:
        """The verdict stands, and is printed, even where nothing can be written."""
        with contextlib.suppress(OSError, UsageError):
            if not self.exists():
                self.create()
            self.save_report(self._folder_of(report) or self.new_check(self.reports), report)
            for folder in self.checks(self.reports)[:-MAX_CHECKS]:
                _remove(folder)

    def _folder_of(self, report: Report) -> Path | None:
        """A watch's report may come from the store of another node, whose numbers are not ours."""
        folder = self._checks / report.id if report.id else None
        if folder is None or report.job is None:
            return folder
        with contextlib.suppress(OSError, FormatError):
            return folder if read_report(folder / "report.json").job == report.job else None
        return None

    def load_report(self, identifier: str | None) -> Report:
        folders = sorted([*self.checks(), *self.checks(self.reports)], key=lambda folder: int(folder.name))
        paths = {folder.name: folder / "report.json" for folder in folders if (folder / "report.json").exists()}
        if not paths:
            raise UsageError(f"there are no saved reports in {self.path}")
        if identifier is not None and identifier not in paths:
            raise UsageError(f"there is no report {identifier}; the saved ones are {', '.join(paths)}")
        return read_report(paths[identifier or list(paths)[-1]])

    def prune(self) -> list[Path]:
        """Keep within the limits, oldest first. Returns what had to go from the newest check."""
        checks = self.checks()
        sizes = {check: size_of(check) for check in checks}
        while len(checks) > MAX_CHECKS or (len(checks) > 1 and sum(map(sizes.__getitem__, checks)) > self.limit):
            _remove(checks.pop(0))
        removed: list[Path] = []
        excess = sum(map(sizes.__getitem__, checks)) - self.limit
        parts = (part for check in checks for part in check.glob("*/*")) if excess > 0 else ()
        for size, part in sorted(((size_of(part), part) for part in parts), reverse=True):
            if excess > 0:
                _remove(part)
                removed.append(part)
                excess -= size
        return removed

    def clean(self) -> int:
        """Remove every saved check, and return how many there were."""
        count = len(self.checks()) + len(self.checks(self.reports))
        _remove(self._checks)
        _remove(self.reports)
        _remove(self.path / "probe")
        return count


def furniture(names: Collection[str]) -> tuple[str, ...]:
    """Of a folder with these files: if it is a store, the names in it that tell nothing of any job."""
    return (_MARKER, ".gitignore", _REPORTS, "probe") if _MARKER in names else ()


def _copy(source: Path, target: Path) -> None:
    try:
        if source.is_dir():
            target.mkdir()
            for child in source.iterdir():
                _copy(child, target / child.name)
        else:
            shutil.copy2(source, target)
    except FileNotFoundError:
        if "__pycache__" not in source.parts[-2:]:  # other processes write and remove bytecode at any time
            raise


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def size_of(path: Path) -> int:
    if not path.is_dir() or path.is_symlink():
        return path.lstat().st_size
    return sum(os.lstat(os.path.join(folder, name)).st_size for folder, _, names in os.walk(path) for name in names)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _lock(descriptor: int) -> bool:
    deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        except OSError:  # a file system without locks
            return True
        else:
            return True
