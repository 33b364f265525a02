"""The replicas guarantee."""

from __future__ import annotations

from ..model.findings import Report
from ..runs.launch import Launcher
from .request import Request


def check_replicas(launcher: Launcher, request: Request) -> Report:
    raise NotImplementedError
