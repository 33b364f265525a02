"""What the probe does as a Python process of a real job starts."""

from __future__ import annotations

import os
from types import ModuleType

from ...intercept.imports import when_imported
from ...model.plan import RealJob
from .writer import JobWriter


def start() -> None:
    def attach(_torch: ModuleType) -> None:
        writer = JobWriter(job)
        try:
            from ..hooks import attach

            attach(writer.plan, writer)
        except Exception as error:
            writer.fail(error)

    job = RealJob.from_variables(os.environ)
    when_imported("torch", attach)
