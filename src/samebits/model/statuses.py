"""What the exit status of a process says. A negative one is a signal."""

from __future__ import annotations

import signal

# Linux's numbers, wherever a log is read.
SIGNALS = {
    1: "SIGHUP", 2: "SIGINT", 3: "SIGQUIT", 4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 9: "SIGKILL",
    10: "SIGUSR1", 11: "SIGSEGV", 12: "SIGUSR2", 13: "SIGPIPE", 14: "SIGALRM", 15: "SIGTERM", 24: "SIGXCPU",
}  # fmt: skip
_SENT_BY_OTHERS = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT", "SIGUSR1", "SIGUSR2")


def signal_name(number: int) -> str:
    return SIGNALS.get(number) or next((s.name for s in signal.Signals if s == number), f"signal {number}")


def cause_of_status(status: int, after_oom_kill: bool = False) -> tuple[str, str]:
    """With a clause that says what happened."""
    if status >= 0:
        return "crash", f"exited with status {status}"
    name = signal_name(-status)
    if name == "SIGKILL" and after_oom_kill:
        return "out-of-memory", "was killed by the kernel for lack of memory"
    if name == "SIGXCPU":
        return "time-limit", "used up its processor time"
    return ("killed", f"was killed by {name}") if name in _SENT_BY_OTHERS else ("crash", f"died of {name}")


def shell_status(status: int) -> int:
    """As a shell reports its child's."""
    return status if status >= 0 else 128 - status
