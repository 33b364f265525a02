"""What the probe does as a Python process starts. Torch is left alone until the program imports it."""

from __future__ import annotations

import os
import sys
from types import ModuleType

from ..intercept.imports import when_imported
from ..model.plan import Plan
from ..model.records import Frame
from . import timing
from .isolation import downloads, files, listings, trackers
from .writer import Writer


def start(plan_path: str) -> None:
    plan = Plan.load(plan_path)
    if os.path.exists(plan.stop_file):  # a straggler, or a batch job that inherited the environment
        return
    _hide_hash_seed(plan)
    writer = Writer(plan)
    writer.open()
    listings.hide_store(plan.store)
    guard = files.FileGuard(plan)
    guard.install()
    downloads.install(guard)
    trackers.install(plan)
    if plan.variation.delay:
        timing.provoke(plan.variation.delay)

    watch = None
    if plan.window is not None and plan.window.sources:
        from .sources.watch import Watch

        watch = Watch(writer)

    def attach(torch: ModuleType) -> None:
        try:
            from .hooks import attach

            tracer = attach(plan, writer).tracer
            if watch is not None and tracer is not None:
                watch.join(tracer, torch)
        except Exception as error:
            writer.fail(error)

    when_imported("torch", attach, before=lambda: writer.write_frame(Frame.TORCH))


def _hide_hash_seed(plan: Plan) -> None:
    """Our seed has done its work. A script that looks for the variable must find what it would without us."""
    seed = plan.variation.hash_seed
    if seed is not None and os.environ.get("PYTHONHASHSEED") == str(seed) and not sys.flags.ignore_environment:
        del os.environ["PYTHONHASHSEED"]
