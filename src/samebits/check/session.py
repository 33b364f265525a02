"""One check from start to end: the lock, recovery, the experiment, and its report."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Callable, Iterator

from ..analysis.gaps import full_disk, out_of_reach
from ..analysis.locations import relative_to
from ..model.errors import FormatError
from ..model.findings import Finding, Report
from ..runs.environment import require_program
from ..runs.launch import Launcher, Progress
from ..runs.sources import with_source
from ..runs.store import Store, is_disk_full
from .baseline.verdict import check_baseline
from .notes import file_notes, recovery_notes
from .replicas import check_replicas
from .reports import inconclusive
from .request import Request
from .rerun import check_rerun
from .resume.verdict import check_resume
from .world_size import check_world_size

GUARANTEES: dict[str, Callable[[Launcher, Request], Report]] = {
    "rerun": lambda launcher, request: check_rerun(launcher, request.steps, request.runs),
    "resume": check_resume,
    "baseline": check_baseline,
    "replicas": check_replicas,
    "world-size": check_world_size,
}


def run_check(request: Request, store: Store, progress: Progress) -> Report:
    try:
        with _deferred_interrupts() as interrupted, open_store(store, progress):
            require_program(request.command[0], str(store.working_directory))
            if gap := out_of_reach(request.command) or out_of_reach(request.versus or request.command):
                return dataclasses.replace(inconclusive(gap), guarantee=request.guarantee)
            folder = store.new_check()
            launcher = Launcher(
                request.command,
                store,
                folder,
                progress,
                request.patience,
                request.keep,
                interrupted.is_set,
                request.pins,
                request.limits,
            )
            return _finish(dataclasses.replace(_experiment(launcher, request), guarantee=request.guarantee), launcher)
    except OSError as error:
        return dataclasses.replace(inconclusive(_storage_finding(error, store)), guarantee=request.guarantee)


@contextlib.contextmanager
def open_store(store: Store, progress: Progress) -> Iterator[None]:
    """Hold the store, having first put back the files of a check that was killed."""
    if not store.exists():
        store.create()
    with store.locked():
        if outcome := store.recover():
            for note in recovery_notes(outcome, str(store.working_directory)):
                progress.notify(note)
        yield


def _experiment(launcher: Launcher, request: Request) -> Report:
    try:
        return GUARANTEES["baseline" if request.vary else request.guarantee](launcher, request)
    except FormatError as error:
        return inconclusive(Finding("storage", f"A record cannot be read: {error}."))
    except OSError as error:
        return inconclusive(_storage_finding(error, launcher.store))


def _storage_finding(error: OSError, store: Store) -> Finding:
    if is_disk_full(error):
        return full_disk(str(store.path))
    return Finding("storage", f"samebits could not do its own work: {error}.")


def _finish(report: Report, launcher: Launcher) -> Report:
    store, base = launcher.store, str(launcher.store.working_directory)
    notes = [*report.notes, *file_notes(launcher.outcomes, launcher.guarded, base)]
    if not store.journal.exists() and (removed := store.prune()):
        notes.append(f"To keep within --store-limit, {relative_to(str(removed[0]), base)} was removed.")
    findings = [
        dataclasses.replace(
            finding, locations=tuple(p if p.source else with_source(p, base) for p in finding.locations)
        )
        for finding in report.findings
    ]
    report = dataclasses.replace(
        report,
        launches=launcher.launches,
        pins=tuple(launcher.pins),
        findings=tuple(findings),
        notes=tuple(notes),
        id=launcher.folder.name,
        folder=relative_to(str(launcher.folder), base),
    )
    with contextlib.suppress(OSError):  # the verdict stands, and is still printed
        store.save_report(launcher.folder, report)
    return report


@contextlib.contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """Ctrl-C stops the job, but never the putting back of files."""
    interrupted = threading.Event()
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is not signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda *_: interrupted.set()) for number in (signal.SIGINT, *numbers)}
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
