"""Asks NVIDIA's management library, where the driver has brought it, what it knows to be wrong with each GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

_LIBRARY = "libnvidia-ml.so.1"
_SUCCESS, _NO_PERMISSION, _BLOCKED_BY_SYSTEM = 0, 4, 17
_FAULTS = {
    8: "its power cables are not properly attached",
    11: "the kernel has trouble with its interrupts",
    15: "it has fallen off the bus",
    16: "it needs a reset",
}
_UNCORRECTED, _SINCE_LOADING = 1, 0
_SLOWDOWNS = {0x40: "it is too hot", 0x80: "its power supply brakes it"}


def gpu_problems() -> dict[int, list[str]] | None:
    """By NVML's index, of those that we may ask. None without a driver. What one does not support is no problem."""
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    if library.nvmlInit_v2() != _SUCCESS:
        return None
    try:
        number = ctypes.c_uint()
        library.nvmlDeviceGetCount_v2(ctypes.byref(number))
        found = {}
        for index in range(number.value):  # the count includes those that a scheduler keeps for other jobs
            device = ctypes.c_void_p()
            status = library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device))
            if status == _SUCCESS:
                found[index] = list(dict.fromkeys(_problems_of(library, device)))
            elif status not in (_NO_PERMISSION, _BLOCKED_BY_SYSTEM):
                found[index] = [_FAULTS.get(status, f"the driver cannot reach it (NVML's error {status})")]
        return found
    finally:
        library.nvmlShutdown()


def _problems_of(library: ctypes.CDLL, device: ctypes.c_void_p) -> Iterator[str]:
    statuses = []

    def ask(function: str, *given: Any, results: int = 1) -> list[int]:
        values = [ctypes.c_ulonglong() for _ in range(results)]  # zeroed, so narrower results fit too
        if not hasattr(library, function):
            return [0] * results
        statuses.append(getattr(library, function)(device, *given, *map(ctypes.byref, values)))
        return [value.value * (statuses[-1] == _SUCCESS) for value in values]

    if errors := ask("nvmlDeviceGetTotalEccErrors", _UNCORRECTED, _SINCE_LOADING)[0]:
        yield f"{errors} uncorrected memory errors since its last reset"
    _, _, is_pending, has_failed = ask("nvmlDeviceGetRemappedRows", results=4)
    if has_failed:
        yield "a faulty row of its memory could not be remapped"
    if is_pending or ask("nvmlDeviceGetRetiredPagesPendingStatus")[0]:
        yield "it needs a reset to retire faulty memory"
    # Older drivers lack the first name, and NVML 13 deprecates the second.
    reasons = ask("nvmlDeviceGetCurrentClocksEventReasons")[0] or ask("nvmlDeviceGetCurrentClocksThrottleReasons")[0]
    yield from (f"it is slowed down, as {why}" for bit, why in _SLOWDOWNS.items() if reasons & bit)
    yield from (problem for status, problem in _FAULTS.items() if status in statuses)
