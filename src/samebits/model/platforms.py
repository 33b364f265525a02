"""What a run was made on, and of which program. It holds no secret, no absolute path and no command line."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

# If this is set, a trainer also lists its modules' files beside its record, for the host alone.
IMPORTS_VARIABLE = "SAMEBITS_LIST_IMPORTS"
IMPORTS_SUFFIX = ".imports"
BATTERY = 1  # fingerprints of another battery cannot be compared


@dataclass(frozen=True)
class Program:
    """The digests are so short that they show a change, but cannot confirm a guess at a secret."""

    main: str = ""  # the name of the script among the sources
    sources: dict[str, str] = field(default_factory=dict)  # the user's loaded files, by import path
    arguments: str = ""
    pins: tuple[str, ...] = ()


@dataclass(frozen=True)
class Platform:
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, str] = field(default_factory=dict)
    threads: int = 0
    settings: dict[str, str] = field(default_factory=dict)  # torch's switches that change rounding
    variables: dict[str, str] = field(default_factory=dict)  # the few of the environment that choose kernels
    battery: int = BATTERY
    signature: dict[str, dict[str, str]] = field(default_factory=dict)  # a fingerprint by kind of device, and op
    program: Program = field(default_factory=Program)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def import_path(module: str, file: str) -> str:
    """Such as `package/model.py`, wherever the project lies."""
    depth = module.count(".") + 1 + file.endswith("/__init__.py")
    return "/".join(file.split("/")[-depth:])
