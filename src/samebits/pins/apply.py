"""Applies pins by name: as Python starts for `--pin`, or later for `samebits.pin()`."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..model.errors import PinWarning, UsageError
from ..model.pins import PINS, PINS_VARIABLE, SEED_VARIABLE, in_order, parse_pins, pinned_variables
from ..model.plan import BOOT_VARIABLE, boot_file
from . import clock, generators, kernels, memory, objects, order, threads
from .streams import streams

# The others act through the environment alone. A seed from the clock is pinned last, so it wins over the clock's pin.
_APPLIERS: dict[str, Callable[[], None]] = {
    "seed-torch": generators.seed_torch,
    "seed-numpy": generators.seed_numpy,
    "seed-python": generators.seed_python,
    "entropy": generators.entropy,
    "clock": clock.clock,
    "process-id": clock.process_id,
    "clock-seeds": clock.clock_seeds,
    "object-order": objects.object_order,
    "instance-order": objects.instance_order,
    "file-order": order.file_order,
    "arrival-order": order.arrival_order,
    "one-worker": order.one_worker,
    "thread-generators": threads.thread_generators,
    "one-thread": threads.one_thread,
    "thread-count": threads.thread_count,
    "zero-memory": memory.zero_memory,
    "deterministic-algorithms": kernels.algorithms,
    "strict-algorithms": functools.partial(kernels.algorithms, strict=True),
    "nan-memory": functools.partial(kernels.algorithms, fill=True),
    "ordered-accumulation": kernels.ordered_accumulation,
    "cudnn": kernels.cudnn,
}
_from_the_start: set[str] = set()


@dataclass(frozen=True)
class Pinned:
    """What `samebits.pin()` did."""

    applied: tuple[str, ...]
    too_late: Mapping[str, str]  # each with the reason


def apply_from_environment() -> None:
    _from_the_start.update(in_order(os.environ[PINS_VARIABLE].split(",")))
    _apply(_from_the_start, int(os.environ.get(SEED_VARIABLE, 0)))


def _apply(names: Iterable[str], seed: int) -> None:
    streams.start(seed)
    for name, applier in _APPLIERS.items():
        if name in names:
            applier()


def pin(pins: str | Iterable[str] = "all", seed: int = 0) -> Pinned:
    """Apply the pins of `--pin` to this process and those that it starts. Call it first thing in the program.

    `pins` is `all`, or names (docs/reference/pins.md). The global generators are seeded now: with `seed` on rank 0, and
    with seeds derived from it elsewhere. Whatever can no longer be pinned is named in a `PinWarning` and in the result.
    """
    if not isinstance(pins, Iterable):
        raise UsageError(f'pins must be "all" or names, not {pins!r:.50}. For a seed, write pin("all", seed=N)')
    names = parse_pins(pins)
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or not 0 <= seed < 2**32:
        raise UsageError(f"the seed must be a whole number from 0 to 2**32 - 1, not {seed!r}")
    # Under samebits, one copy of the package keeps the books for the launcher's pins and for these.
    keeper: Any = sys.modules.get("_samebits_probe.pins.apply", sys.modules[__name__])
    too_late: dict[str, str] = keeper.apply_late(names, int(seed))
    if too_late:
        reasons = " ".join(f"{name}: {reason}." for name, reason in too_late.items())
        advice = f"Start the job with: samebits run --pin {','.join(too_late)} -- COMMAND"
        warnings.warn(f"samebits.pin() came too late for {reasons} {advice}", PinWarning, stacklevel=2)
    return Pinned(tuple(name for name in names if name not in too_late), too_late)


def apply_late(names: tuple[str, ...], seed: int) -> dict[str, str]:
    reasons = {name: _why_too_late(name) for name in names if name not in _from_the_start}
    os.environ.update(pinned_variables(names, os.environ, seed))
    os.environ.setdefault(BOOT_VARIABLE, boot_file())
    _apply(names, seed)
    _from_the_start.update(name for name, reason in reasons.items() if reason is None)
    return {name: reason for name, reason in reasons.items() if reason is not None}


def _why_too_late(name: str) -> str | None:
    torch: Any = sys.modules.get("torch")
    if name == "hash-seed" and not _has_fixed_hash_seed():
        return "Python chose its hash seed as it started, so sets of strings still change their order"
    if name == "addresses":
        return "the addresses were chosen as Python started"
    if torch is None:
        return None
    from ..torch_private.compiler import has_inductor_read_its_settings
    from ..torch_private.groups import is_in_group

    if name == "object-order" and objects.existing_objects(torch):
        return "the tensors and modules that exist already keep their order by address"
    if all(os.environ.get(key) == value for key, value in PINS[name].environment.items()):
        return None
    if name == "cublas-workspace" and torch.cuda.is_initialized():
        return "CUDA is in use already"
    if name == "nccl-ring" and is_in_group():
        return "the process group exists already" if "nccl" in torch.distributed.get_backend_config() else None
    if name == "autotuning" and (has_inductor_read_its_settings() or "triton" in sys.modules):
        return "the compiler has read its settings already"
    return None


def _has_fixed_hash_seed() -> bool:
    """A value that the program itself has put into os.environ does not count, so ask how the process began."""
    try:
        with open("/proc/self/environ", "rb") as file:
            began = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
    except OSError:
        return not sys.flags.hash_randomization
    # A seed that `check` chose for this run is hidden from os.environ, and does not count either.
    seed = began.get(b"PYTHONHASHSEED", b"").decode(errors="replace")
    return seed.isdecimal() and seed == os.environ.get("PYTHONHASHSEED") and not sys.flags.ignore_environment
