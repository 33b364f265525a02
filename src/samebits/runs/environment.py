"""The job's environment: the way in for the probe, what is provoked, and trackers kept offline."""

from __future__ import annotations

import contextlib
import ctypes
import os
import random
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence

from ..model.errors import PinRefusedError, UsageError
from ..model.pins import pinned_variables
from ..model.plan import BOOT_VARIABLE, PLAN_VARIABLE, Plan, Variation

# glibc fills fresh memory with the complement: as float32, that is 0, 0.75, -0.37 and 3.0. None is NaN or
# denormal, which could turn two different fills into one result.
_MEMORY_BYTES = (0xFF, 0xC0, 0x41, 0xBF)
_DELAYS = (0.0, 0.04, 0.01, 0.08)
_ADDR_NO_RANDOMIZE = 0x40000
_OFFLINE = {"COMET_START_ONLINE": "0", "NEPTUNE_MODE": "offline", "CLEARML_OFFLINE_MODE": "1"}


def is_python(program: str) -> bool:
    return re.fullmatch(r"python[\d.]*t?", os.path.basename(program)) is not None


def variation_for(number: int, command: Sequence[str], environment: Mapping[str, str]) -> Variation:
    """What to provoke in the run `number`, counted from 0. What `environment` sets is left alone."""
    # Python varies its hash seed by itself. Choosing it lets a traced run repeat an earlier one, but a shell
    # script would take our value for the user's.
    chooses_seed = is_python(command[0]) and "PYTHONHASHSEED" not in environment
    return Variation(
        hash_seed=random.SystemRandom().randrange(1, 2**32) if chooses_seed else None,
        memory_byte=None if "MALLOC_PERTURB_" in environment else _MEMORY_BYTES[number % len(_MEMORY_BYTES)],
        delay=_DELAYS[number % len(_DELAYS)],
    )


def pinned_environment(pins: Sequence[str], boot_folder: str, base: Mapping[str, str]) -> dict[str, str]:
    return {
        **base,
        **pinned_variables(pins, base),
        "PYTHONPATH": os.pathsep.join(filter(None, [boot_folder, base.get("PYTHONPATH")])),
        BOOT_VARIABLE: os.path.join(boot_folder, "sitecustomize.py"),
    }


@contextlib.contextmanager
def pinned_addresses(pins: Sequence[str]) -> Iterator[None]:
    """Programs that are started meanwhile get the `addresses` pin, if it is among these."""
    if "addresses" not in pins:
        yield
        return
    personality = getattr(ctypes.CDLL(None), "personality", lambda _: -1)
    before = personality(0xFFFFFFFF)
    if before == -1 or personality(before | _ADDR_NO_RANDOMIZE) == -1:
        raise PinRefusedError(
            "this system does not allow the pin `addresses`; in Docker, its seccomp profile forbids it"
        )
    try:
        yield
    finally:
        personality(before)


def job_environment(plan: Plan, boot_folder: str, base: Mapping[str, str]) -> dict[str, str]:
    defaults = {"PYTHONUNBUFFERED": "1", "WANDB_DIR": plan.trackers}
    environment = {**defaults, **pinned_environment(plan.pins, boot_folder, base), **_OFFLINE, PLAN_VARIABLE: plan.path}
    if base.get("WANDB_MODE") != "disabled":
        environment["WANDB_MODE"] = "offline"
    if plan.variation.hash_seed is not None:
        environment["PYTHONHASHSEED"] = str(plan.variation.hash_seed)
    if plan.variation.memory_byte is not None:
        environment["MALLOC_PERTURB_"] = str(plan.variation.memory_byte)
    return environment


def require_program(program: str, working_directory: str) -> None:
    path = os.path.join(working_directory, program)
    if found := shutil.which(path if os.sep in program else program):
        if (interpreter := _missing_interpreter(found, working_directory)) is None:
            return
        hint = f"there is no {interpreter!r}; check its first line (#!)"
        hint += ", which ends as on Windows" * interpreter.endswith("\r")
    elif os.sep in program and os.path.isdir(path):
        hint = "it is a folder"
    elif program.endswith(".py") and os.path.isfile(path):
        hint = f"it is not executable; try: python {program}"
    elif os.path.isfile(path):
        hint = "it is not executable" if os.sep in program else f"it is not on PATH; try ./{program}"
    elif " " in program:
        hint = "no such program. Do not quote the command as a whole; for shell syntax, use: sh -c '...'"
    elif re.match(r"\w+=", program):
        hint = "no such program. Set variables before samebits, or begin the command with env"
    else:
        hint = "no such program"
    raise UsageError(f"cannot run {program}: {hint}")


def _missing_interpreter(script: str, working_directory: str) -> str | None:
    """Without this, `watch` would take the failure to start for a crash, and try again."""
    with contextlib.suppress(OSError), open(script, "rb") as file:
        if match := re.match(rb"#![ \t]*([^ \t\n\0]+)[ \t\n]", file.read(256)):
            interpreter = os.fsdecode(match[1])
            return None if os.path.exists(os.path.join(working_directory, interpreter)) else interpreter
    return None
