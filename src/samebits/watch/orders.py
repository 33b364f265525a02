"""What the leading watch asks of each node, its own included. No order names a program to run."""

from __future__ import annotations

import msgspec

from ..model.findings import Report
from ..model.pulses import Control
from .launchers import Shape


class Launch(msgspec.Struct, tag=True):
    control: Control
    shape: Shape
    may_restart: bool
    is_continued: bool  # whether the record holds earlier attempts of this job


class Steer(msgspec.Struct, tag=True):
    control: Control


class Resumed(msgspec.Struct, tag=True):
    after: int  # so many steps of the record


class Signal(msgspec.Struct, tag=True):
    number: int
    is_for_ranks: bool = False  # and not for the command


class Dump(msgspec.Struct, tag=True):
    """The stacks of the ranks that do not answer, even if a stopped one must be woken for it."""


class Stop(msgspec.Struct, tag=True):
    kills: bool  # else what a successful command has left running stays


class SelfTest(msgspec.Struct, tag=True):
    pass


class ReadKernelLog(msgspec.Struct, tag=True):
    pass


class Finish(msgspec.Struct, tag=True):
    status: int
    report: Report


Order = Launch | Steer | Resumed | Signal | Dump | Stop | SelfTest | ReadKernelLog | Finish
