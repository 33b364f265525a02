"""Chooses what a run is compared with."""

from __future__ import annotations

import contextlib

from ...model.findings import Report
from ...runs.launch import Launcher
from ..arms import Decided
from ..request import Request
from .against import check_against
from .programs import compare_commands, compare_revisions
from .recorded import open_baseline
from .updating import update_record
from .vary import check_variations


def check_baseline(launcher: Launcher, request: Request) -> Report:
    try:
        return _compare(launcher, request)
    except Decided as decided:
        return decided.report


def _compare(launcher: Launcher, request: Request) -> Report:
    if request.vary:
        return check_variations(launcher, request)
    if request.update:
        return update_record(launcher, request)
    with open_baseline(request.against, launcher) if request.against else contextlib.nullcontext() as baseline:
        if request.revisions:
            return compare_revisions(launcher, request, baseline)
        if request.versus or baseline is None:
            return compare_commands(launcher, request, baseline)
        return check_against(launcher, request, baseline)
