"""Gives each source to the reader that its content calls for."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..model.errors import SamebitsError, UsageError
from ..model.records import MAGIC
from ..model.wording import count, listed, ranks_in_words
from ..runs.opening import scratch_file
from . import own
from .catalogue import Catalogue
from .dumps import reading as dumps
from .dumps.jobs import sorted_into_jobs
from .dumps.judging import Hang
from .evidence import Evidence
from .jobs.judging import judge
from .jobs.merging import merged
from .jobs.signs import Episode
from .logs import read_log
from .metrics import files as metric_files
from .metrics import prometheus
from .metrics.idle import Idleness
from .metrics.judging import judge_metrics
from .metrics.series import Metrics
from .text.clocks import has_year, with_year
from .text.sources import Source, files_in, open_source
from .text.windows import cleaned, windows
from .timeline import sightings_in

DEFAULT_RANGE_SECONDS = 6 * 3600
_AFTER_A_FAILURE_SECONDS = 600
_MOST_DATES = 20


@dataclass(frozen=True)
class Request:
    catalogue: Catalogue
    asking: prometheus.Asking = field(default_factory=prometheus.Asking)
    idleness: Idleness = field(default_factory=Idleness)


def gather(sources: Sequence[str], request: Request) -> Evidence:
    """A source that cannot be read is an error if it was named, or is the only one. Else it is a gap."""
    gatherer, named = _Gatherer(request), list(dict.fromkeys(sources))
    for source in [source for source in named if not prometheus.is_url(source)]:
        if source != "-" and os.path.isdir(source):
            gatherer.read_folder(source)
        else:
            with open_source(source) as opened:
                gatherer.read(opened, source)
    gatherer.judge_jobs()
    for url in filter(prometheus.is_url, named):
        gatherer.ask(url)
    return gatherer.finished()


class _Gatherer:
    def __init__(self, request: Request) -> None:
        self._request, self._evidence, self._metrics = request, Evidence(), Metrics()
        self._episodes: list[Episode] = []
        self._dumps: list[tuple[str, bytes | None]] = []
        self._errors: list[SamebitsError] = []
        self._seen: set[str] = set()

    def read_folder(self, folder: str) -> None:
        paths, before = files_in(folder), len(self._evidence.kinds) + len(self._evidence.gaps) + len(self._dumps)
        for path in paths:
            try:
                with open_source(path) as opened:
                    if opened.head or opened.damage:  # the standard error of a quiet rank says nothing
                        self.read(opened, path)
            except UsageError as error:
                self._fail(error)
        if before == len(self._evidence.kinds) + len(self._evidence.gaps) + len(self._dumps) and not self._seen & {
            *map(os.path.realpath, paths)
        }:
            self._evidence.gaps.append(f"{folder} holds {'only empty files' if paths else 'no file'}.")

    def read(self, source: Source, path: str) -> None:
        if (real := os.path.realpath(path)) not in self._seen:
            self._seen.add(real)
            try:
                self._read(source, path)
            except SamebitsError as error:
                self._fail(error)
            if source.damage:
                self._evidence.gaps.append(f"{source.name} was not read to its end: {source.damage}.")

    def _read(self, source: Source, path: str) -> None:
        head, name, evidence, catalogue = source.head, source.name, self._evidence, self._request.catalogue
        if not head.strip():
            evidence.gaps += [f"{name} is empty."] * (not source.damage)
        elif head.startswith(MAGIC):
            with scratch_file() as copy:
                is_plain = path != "-" and os.path.isfile(path) and not source.is_packed
                copy.writelines(() if is_plain else source.pieces())
                copy.flush()
                own.read_record(path if is_plain else copy.name, name, catalogue, evidence)
            evidence.kinds.append("record")
        elif dumps.is_dump(head):
            self._dumps.append(
                (name, None if path != "-" and os.path.isfile(path) else _whole(source, dumps.MAX_BYTES))
            )
        elif dumps.is_pickle(head):
            evidence.gaps.append(f"{name} is a pickle, but no dump of the flight recorder. It was not loaded.")
        elif own.is_events(head):
            own.read_events(source.pieces(), name, evidence)
            evidence.kinds.append("event file")
        elif own.is_report(head):
            own.read_report(_whole(source, own.MAX_REPORT_BYTES), name, evidence)
            evidence.kinds.append("report")
        elif metric_files.is_query(head) or metric_files.is_scrape(cleaned(head[: 256 << 10])):
            before = self._metrics.size
            if metric_files.is_query(head):
                metric_files.read_query(_whole(source, metric_files.MAX_QUERY_BYTES), name, self._metrics)
            else:
                metric_files.read_scrape(windows(source.pieces()), name, self._metrics)
            self._note_metrics(before, f"{name} has none of the DCGM metrics that samebits reads.")
        else:
            self._episodes += read_log(head, source.pieces(), name, catalogue, evidence)

    def _note_metrics(self, before: int, otherwise: str) -> None:
        if self._metrics.size > before:
            self._evidence.kinds.append("metrics source")
        else:
            self._evidence.gaps.append(otherwise)

    def _fail(self, error: SamebitsError) -> None:
        self._errors.append(error)
        self._evidence.gaps.append(f"{str(error).rstrip('.')}.")

    def judge_jobs(self) -> None:
        evidence = self._evidence
        dated = [time for episode in self._episodes for time in episode.times if has_year(time)]
        dated += filter(has_year, evidence.times)
        dates = [*evidence.dates, *dated][:: 1 + (len(evidence.dates) + len(dated)) // _MOST_DATES]
        for episode in self._episodes:
            episode.date_by([time for time in episode.times if has_year(time)][:1] or dates)
        for episode in merged(self._episodes):
            evidence.failures.append(judge(episode, self._request.catalogue))
            evidence.sightings += sightings_in(episode)
        self._episodes = []
        self._judge_dumps()

    def _judge_dumps(self) -> None:
        evidence, results = self._evidence, list(dumps.read_dumps(self._dumps))
        for problem in [result for result in results if isinstance(result, str)]:
            self._fail(UsageError(problem))
        jobs, unplaced = sorted_into_jobs([result for result in results if isinstance(result, dumps.Dump)])
        if unplaced:
            files = listed([dump.file for dump in unplaced])
            evidence.gaps.append(f"The rank of {files} is not known: a dump has it only at the end of its name.")
        for job in jobs:
            hang, where = Hang(job), os.path.dirname(job[min(job)].file) or "."
            evidence.kinds += ["flight recorder dump"] * len(job)
            if failure := hang.failure():
                evidence.failures.append(failure)
            elif hang.missing or len(job) == 1:
                absent = ranks_in_words(hang.missing) if hang.missing else "any other rank"
                evidence.gaps.append(f"The dumps in {where} show no hang, but there is none of {absent}.")
            elif not hang.has_calls:
                evidence.gaps.append(f"The dumps in {where} hold no collective. Set TORCH_FR_BUFFER_SIZE=2000.")

    def ask(self, url: str) -> None:
        asking, now, before = self._request.asking, time.time(), self._metrics.size
        failed = [with_year(f.time, [now]) for f in self._evidence.failures if f.time is not None]
        end = asking.until or (min(max(failed) + _AFTER_A_FAILURE_SECONDS, now) if failed and not asking.since else now)
        start = asking.since or end - DEFAULT_RANGE_SECONDS
        try:
            warnings = prometheus.fetch_metrics(url, start, end, asking, self._metrics)
        except SamebitsError as error:
            self._fail(error)
            return
        span = " to ".join(time.strftime("%Y-%m-%d %H:%M", time.localtime(moment)) for moment in (start, end))
        self._evidence.gaps += [f"{prometheus.shown(url)} warns: {warning[:200]}" for warning in warnings[:3]]
        self._note_metrics(before, f"{prometheus.shown(url)} gave an empty reply: it has no DCGM metrics from {span}.")

    def finished(self) -> Evidence:
        evidence = self._evidence
        if self._errors and not evidence.kinds:
            others = f" (and {count(len(self._errors) - 1, 'other source')} too)" * (len(self._errors) > 1)
            raise UsageError(f"{str(self._errors[0]).rstrip('.')}{others}")
        self._settle_years()
        if self._metrics.devices:
            judge_metrics(self._metrics, self._request.catalogue, self._request.idleness, evidence)
        return evidence

    def _settle_years(self) -> None:
        evidence = self._evidence
        dates = [device.last_seen for device in list(self._metrics.devices.values())[:1]] + evidence.dates
        dates += evidence.times
        dates = [date for date in dates if has_year(date)]
        dates = dates[:: 1 + len(dates) // _MOST_DATES]

        def dated(moment: float | None) -> float | None:
            return moment and with_year(moment, dates)

        evidence.failures = [replace(failure, time=dated(failure.time)) for failure in evidence.failures]
        evidence.sightings = [replace(seen, time=dated(seen.time)) for seen in evidence.sightings]
        evidence.faults = [
            replace(fault, time=dated(fault.time), until=dated(fault.until)) for fault in evidence.faults
        ]


def _whole(source: Source, most: int) -> bytes:
    if (data := source.whole(most)) is None:
        raise UsageError(f"{source.name} is larger than {most >> 20} MiB, the limit for its kind")
    return data
