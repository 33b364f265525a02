"""What the fixture `samebits_baseline` gives a test."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ... import torch_private
from ...analysis.locations import relative_to
from ...intercept import callers
from ...model.errors import FormatError, UsageError
from ...model.findings import Location, Report
from ...model.platforms import Platform, Program
from ...model.wording import as_clause, count
from ...probe.signing.program import source_digests
from ...probe.signing.signature import platform_of
from ...runs.sources import with_source
from ..failing import failure
from . import files, missing, places
from .comparing import compare
from .hooking import hooked
from .observer import Line, Observer
from .snapshot import Snapshot
from .taking import leaves_of, take_values
from .trained import Trained
from .updating import UNCHANGED

__tracebackhide__ = True


class Training:
    """A block whose steps are compared when it ends."""

    def __init__(self, begin: Callable[[], Observer], end: Callable[[Observer], None]) -> None:
        self._begin, self._end = begin, end
        self._hooks = contextlib.ExitStack()
        self._observer: Observer | None = None

    def __enter__(self) -> Training:
        self._observer = self._begin()
        self._hooks.enter_context(hooked(self._observer))
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        self._hooks.close()
        observer, self._observer = self._observer, None
        if raised is None and observer is not None:
            self._end(observer)

    def step(self, state: object = None, *, loss: object = None) -> None:
        """End a step, in a loop without an optimizer. After an optimizer's step, this adds to that one.

        `state` is whatever else to compare. `loss` is for loops without a backward pass.
        """
        if self._observer is None:
            raise UsageError("step() must be called inside the block: with samebits_baseline.training(model) as run:")
        self._observer.mark(state, loss)


class Baselines:
    """The baselines of one test. Paths are shown relative to `base`."""

    def __init__(self, file: Path, test: str, base: Path, updates: bool = False, skips_unknown: bool = False) -> None:
        self._file, self._test, self._base = file, test, str(base)
        self._updates, self._skips_unknown = updates, skips_unknown
        self._names: set[str] = set()
        self._pending: list[tuple[Path, bytes, str]] = []  # each with the news of it
        self._unchanged = 0

    def check(self, value: object, name: str = "value") -> None:
        """Compare a tensor, array or number, anything with a `state_dict`, or a nest of those."""
        self._claim(name)
        line, leaves = _calling_line(), leaves_of(value, name)
        if all(_is_nothing(leaf) for _, leaf in leaves):
            raise self._failure(missing.no_value("check() was given only None or empty containers."), line)
        moment = take_values(leaves)
        platform = self._sign([], [leaf for _, leaf in leaves if isinstance(leaf, torch.Tensor)])
        self._judge(name, Snapshot(platform, [moment]), line, {})

    def training(self, model: object = None, name: str = "training") -> Training:
        """Compare every step made in a `with` block. `model` is a module, a tensor, or a list or dict of those."""
        line, trained = _calling_line(), Trained(model)

        def begin() -> Observer:
            self._claim(name)
            return Observer(trained, functools.partial(self._sign, trained.modules))

        def end(observer: Observer) -> None:
            if observer.platform is None:
                raise self._failure(missing.no_step(observer.passes), line)
            if not any(observer.moments[1:]):
                raise self._failure(missing.no_value("Pass what is trained to training(), or to step()."), line)
            self._judge(name, Snapshot(observer.platform, observer.moments), line, observer.lines)

        return Training(begin, end)

    def store(self, has_passed: bool) -> Iterator[str]:
        """Write what an update has gathered, and yield a line for each baseline. The plugin calls this."""
        yield from [UNCHANGED] * self._unchanged
        for path, data, news in self._pending:
            if has_passed:
                files.write(path, data, self._shown(path))
            yield news if has_passed else f"not stored: {self._shown(path)} (the test did not pass)"

    def _claim(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise UsageError(f"A baseline's name must be some text, not {type(name).__name__}.")
        if name in self._names:
            raise UsageError(f"This test has used the baseline {name!r} already. Give each its own: name=...")
        self._names.add(name)

    def _sign(self, models: Sequence[torch.nn.Module], tensors: list[torch.Tensor]) -> Platform:
        # Which other files are loaded depends on the tests that ran before.
        homes = {sys.modules.get(type(module).__module__) for model in models for module in model.modules()}
        paths = {str(self._file), *filter(None, (getattr(home, "__file__", None) for home in homes))}
        own = sorted(path for path in paths if callers.kinds[path] == callers.USER)
        sources = source_digests({os.path.basename(path): path for path in own})
        with torch_private.unobserved():
            return platform_of(tensors, Program(sources=sources))

    def _judge(self, name: str, now: Snapshot, line: Line, steps: Mapping[int, Line]) -> None:
        path = places.folder_of(self._file, self._test, name) / places.file_name(now.platform)
        if self._updates:
            self._update(path, now)
        elif (stored := files.read(path, self._shown(path))) is None:
            raise self._failure(self._without_baseline(path, now), line, path)
        elif report := compare(stored, now):
            raise self._failure(report, steps.get(report.findings[0].step or 0, line), path)

    def _without_baseline(self, path: Path, now: Snapshot) -> Report:
        others, notes = {}, []
        for other in sorted(path.parent.glob("*.json")):
            try:
                if stored := files.read(other, self._shown(other)):
                    others[other.name] = stored
            except FormatError as error:
                notes.append(str(error))
        report = missing.other_platforms(others, now) if others else missing.no_baseline()
        if others and self._skips_unknown:
            pytest.skip(f"samebits has no baseline for this platform: {dict(report.findings[0].facts)['changed']}")
        return replace(report, notes=tuple(notes))

    def _update(self, path: Path, now: Snapshot) -> None:
        shown = self._shown(path)
        what = count(now.steps, "step") if now.steps else count(len(now.moments[0]), "value")
        news = f"written: {shown} ({what})"
        try:
            if stored := files.read(path, shown):
                if (report := compare(stored, now)) is None:
                    self._unchanged += 1
                    return
                news = f"changed: {shown} ({as_clause(report.summary)})"
        except files.NewerBaselineError:
            raise
        except FormatError:
            news = f"changed: {shown} (it could not be read)"
        self._pending.append((path, files.encode(now, f"{self._file.name}::{self._test}"), news))

    def _failure(self, report: Report, line: Line, path: Path | None = None) -> AssertionError:
        (finding,) = report.findings
        location = with_source(Location(relative_to(line[0], self._base), line[1]), self._base)
        facts = (*finding.facts, ("baseline", self._shown(path))) if path else finding.facts
        return failure(replace(report, findings=(replace(finding, locations=(location,), facts=facts),)))

    def _shown(self, path: Path) -> str:
        return relative_to(str(path), self._base)


def _is_nothing(leaf: object) -> bool:
    """Such as the gradients of a model that no backward pass has reached."""
    return leaf is None or (isinstance(leaf, Mapping | list | tuple) and all(item is None for item in leaf))


def _calling_line() -> Line:
    frame = sys._getframe(2)
    return frame.f_code.co_filename, frame.f_lineno
