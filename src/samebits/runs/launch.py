"""Runs the user's command under a plan, and undoes its writes."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ..journal.log import Log
from ..journal.scope import cache_folders
from ..journal.undo import Outcome
from ..model.errors import StoppedError, UsageError
from ..model.pins import in_order, pinned_variables
from ..model.plan import Plan, Variation, Window
from ..model.records import Record
from ..model.resume import ResumePlan
from ..model.runs import Ending, Run
from .environment import job_environment, pinned_addresses, variation_for
from .job import Job
from .store import Store, size_of
from .supervision import Patience, Supervisor

_POLL_SECONDS = 0.03
_NEARLY_FULL_BYTES = 256 << 10


class Progress(Protocol):
    def begin(self, name: str, steps: int) -> None: ...
    def advance(self, step: int) -> None: ...
    def output(self, data: bytes) -> None: ...
    def end(self) -> None: ...
    def say(self, message: str) -> None: ...
    def notify(self, message: str) -> None: ...


@dataclass(frozen=True)
class Limits:
    launches: float = math.inf
    seconds: float = math.inf


@dataclass(frozen=True)
class Setup:
    """How a run departs from the user's command as it was given."""

    command: Sequence[str] | None = None
    directory: str | None = None  # to run in
    variables: Mapping[str, str] = field(default_factory=dict)
    signs: bool = False
    notes_sharing: bool = False
    notes_work: bool = False
    resume: ResumePlan | None = None
    after: Run | None = None  # the stopped run that this one resumes


@dataclass
class Launcher:
    """Launches the runs of one check, one after another."""

    command: Sequence[str]
    store: Store
    folder: Path
    progress: Progress
    patience: Patience = field(default_factory=Patience)
    keep: Sequence[str] = ()
    is_interrupted: Callable[[], bool] = lambda: False
    pins: Sequence[str] = ()  # the user's, which every run gets
    limits: Limits = field(default_factory=Limits)
    setup: Setup = field(default_factory=Setup)  # of a run that is given none
    launches: int = 0
    outcomes: list[Outcome] = field(default_factory=list)
    guarded: bool = True  # by the keeper, in every run so far
    _boot_folder: str = ""
    _names: Counter[str] = field(default_factory=Counter)
    _began: float = field(default_factory=time.time)
    _last_start: float = 0.0

    @property
    def is_out_of_time(self) -> bool:
        return time.time() - self._began >= self.limits.seconds

    def require_budget(self, launches: int = 1) -> None:
        if self.is_interrupted():
            raise StoppedError("the check was interrupted")
        if self.is_out_of_time:
            raise StoppedError(f"the limit of {self.limits.seconds:g} s (--max-time) was reached")
        if self.launches + launches > self.limits.launches:
            raise StoppedError(f"the limit of {self.limits.launches:g} launches (--max-launches) was reached")

    @property
    def cause_of_stop(self) -> str:
        """For the finding that follows when `require_budget` has refused."""
        return "cancelled" if self.is_interrupted() else "time-limit"

    def next_name(self, kind: str) -> str:
        self._names[kind] += 1
        return f"{kind} {self._names[kind]}"

    def variation(self, number: int, pins: Iterable[str] = ()) -> Variation:
        """What to provoke in the run `number` with these pins."""
        environment = {**os.environ, **pinned_variables([*self.pins, *pins], os.environ)}
        return variation_for(number, self.setup.command or self.command, environment)

    def launch(
        self,
        name: str,
        steps: int,
        variation: Variation,
        window: Window | None = None,
        has_shown_enough: Callable[[Sequence[Record]], bool] = lambda _: False,
        pins: Iterable[str] = (),
        setup: Setup | None = None,
    ) -> Run:
        setup = setup or self.setup
        plan = self._prepare(name, steps, variation, window, in_order([*self.pins, *pins]), setup)
        if setup.after is None:  # what a resumed run takes from the clock has shown in the stopped run
            self._wait_for_another_second()
        environment = job_environment(plan, self._boot_folder, {**os.environ, **setup.variables})
        Log.create(plan.journal, written=os.path.join(plan.folder, "written"))
        run = None
        try:
            with pinned_addresses(plan.pins):
                job = Job(plan, environment, self.store.lock_descriptors)
            self.launches += 1
            tried = [pin for pin in plan.pins if pin not in self.pins]
            self.progress.begin(f"{name} with {_listed(tried)}" if tried else name, steps)
            try:
                run = self._follow(name, job, has_shown_enough)
            finally:
                job.stop()
                self.progress.end()
        finally:
            # A run that got nowhere may have left a download half done.
            got_going = run is not None and (bool(run.trainers) or run.status == 0)
            if run is not None and plan.resume is not None and plan.resume.stops:
                refused = self._hold(plan)
            else:
                self.outcomes.append(self.store.undo(got_going, self._room))
                refused = self.outcomes[-1].refused
        self.guarded &= job.news.get("guarded", True)
        if "error" in job.news:
            if job.news["errno"] in (errno.ENOENT, errno.ENOEXEC, errno.EACCES):
                raise UsageError(f"cannot run {plan.command[0]}: {job.news['error']}; check its first line (#!)")
            raise OSError(job.news["errno"], job.news["error"])
        return dataclasses.replace(run, refused=tuple(refused.items()))

    @contextlib.contextmanager
    def stopped(self, steps: int, variation: Variation, setup: Setup) -> Iterator[Run]:
        """A run that is stopped, and whose files stay in place meanwhile, for the runs that resume it."""
        got_going = False
        try:
            run = self.launch(self.next_name("stopped run"), steps, variation, setup=setup)
            got_going = bool(run.trainers)
            yield run
        finally:
            if self.store.has_writes_to_undo and not self.store.journal.exists():
                self.outcomes.append(self.store.release(got_going, self._room))

    def _hold(self, plan: Plan) -> dict[str, str]:
        log = Log(plan.journal)
        with log.locked():
            self.store.hold()
        return log.refused

    @property
    def _room(self) -> float:
        return self.store.limit - size_of(self.folder)

    def _prepare(
        self, name: str, steps: int, variation: Variation, window: Window | None, pins: tuple[str, ...], setup: Setup
    ) -> Plan:
        self._boot_folder = self._boot_folder or self.store.install_probe()
        folder, here = self.folder / name.replace(" ", "-"), setup.directory or str(self.store.working_directory)
        kept, caches = tuple(map(os.path.realpath, self.keep)), tuple(cache_folders(os.environ, here))
        plan = Plan((), here, str(self.store.path), str(folder), steps, variation, window, kept, caches, self._began)
        plan = dataclasses.replace(plan, after=setup.after.plan.folder if setup.after else None)
        command = tuple(word.replace("{out}", plan.out) for word in setup.command or self.command)
        asked: dict[str, Any] = {
            name: getattr(setup, name) for name in ("signs", "notes_sharing", "notes_work", "resume")
        }
        plan = dataclasses.replace(plan, command=command, pins=pins, **asked)
        for path in (plan.records, plan.out, plan.trackers):
            os.makedirs(path, exist_ok=path == plan.out)
        plan.save()
        return plan

    def _wait_for_another_second(self) -> None:
        """So that each moment of this run falls in another second than that moment of the last."""
        time.sleep(max(0.0, self._last_start + 2 - time.monotonic()) if self.launches else 0)
        self._last_start = time.monotonic()

    def _follow(self, name: str, job: Job, has_shown_enough: Callable[[Sequence[Record]], bool]) -> Run:
        supervisor = Supervisor(job, self.patience)
        ending = None
        while ending is None:
            time.sleep(_POLL_SECONDS)
            job.listen()  # before the records, so that those of a job that has exited are whole
            records = job.records()
            self._show_output(job)
            self.progress.advance(min((record.last_step for record in records if record.trainer), default=0))
            ending = Ending.INTERRUPTED if self.is_interrupted() else supervisor.ending(records)
            if ending is None and self.is_out_of_time:
                ending = Ending.OUT_OF_TIME
            if ending is None and has_shown_enough(records):
                ending = Ending.STOPPED
        cut_short = frozenset(record.path for record in supervisor.on_their_way(records))
        waited, status = supervisor.waited, job.news.get("status")
        stack = job.stack(records) if ending in (Ending.IDLE, Ending.TIMED_OUT) else ()
        self._show_output(job)
        output = job.last_lines()  # before a launcher complains of being stopped
        job.stop()
        is_full = shutil.disk_usage(self.store.path).free < _NEARLY_FULL_BYTES
        records = job.records()
        return Run(name, job.plan, ending, status, tuple(records), output, cut_short, waited, stack, (), is_full)

    def _show_output(self, job: Job) -> None:
        if self.launches == 1 and (data := job.new_output()):
            self.progress.output(data)


def _listed(pins: Sequence[str]) -> str:
    return ", ".join(pins) if len(pins) <= 3 else f"{len(pins)} pins"
