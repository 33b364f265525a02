"""What the processes of a watched job tell `samebits watch`, and what it tells them (docs/architecture.md).

Each process appends pulses to a file of its own, one to a line. All read one control file. Steps count from 0 in
each process; only the host knows where in the job that is.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
from dataclasses import asdict, dataclass, field

WATCH_VARIABLE = "SAMEBITS_WATCH"  # the folder of one attempt
STANDBY_VARIABLE = "SAMEBITS_STANDBY"  # a pipe on which a launcher that was started early waits for its turn
CONTROL_FILE, PULSE_SUFFIX, ROTATED_SUFFIX = "control.json", ".pulses", ".old"
PREEMPTING = (signal.SIGTERM, signal.SIGUSR1)
WIND_DOWN_SECONDS = 30  # for saves that are under way when the job has lost its watch

Frame = tuple[str, int, str]  # file, line and function
Lines = tuple[tuple[str, int], ...]  # the user's, innermost first


@dataclass(frozen=True)
class Drill:
    """A fault to be caused on purpose."""

    fault: str  # "kill", "hang", "stop", "slow" or "flip"
    rank: int
    step: int
    during: str = "step"  # or "save" or "restore"
    by: float = 0.2  # how much longer a slow rank takes


@dataclass(frozen=True)
class Control:
    attempt: int = 1
    gated: bool = True  # whether a save waits until its step is agreed
    agreed: int = -1
    offset: int | None = None  # the steps that the job had done before this attempt
    stop: str = ""  # "save" at the target, "halt" where nothing is being written, or "end" by yourself
    signal: int = 0  # that asked for the save
    target: int | None = None
    drills: tuple[Drill, ...] = ()
    distrusted: tuple[str, ...] = ()  # checkpoints that could not be moved aside
    place: str = ""  # where these two process ids hold
    host: int = 0
    keeper: int = 0

    def save(self, folder: str) -> None:
        partial = os.path.join(folder, f"{CONTROL_FILE}.{os.getpid()}")
        with open(partial, "w", encoding="ascii") as file:
            json.dump(asdict(self), file)
        os.replace(partial, os.path.join(folder, CONTROL_FILE))

    @classmethod
    def parse(cls, text: bytes) -> Control:
        fields = json.loads(text)
        drills = tuple(Drill(**drill) for drill in fields["drills"])
        return cls(**{**fields, "drills": drills, "distrusted": tuple(fields["distrusted"])})


class Pulse:
    def line(self) -> bytes:
        """It also begins with a line break, so that a write that was cut short spoils no other."""
        return f"\n{type(self).__name__} {json.dumps(vars(self), separators=(',', ':'), default=vars)}\n".encode()


@dataclass
class Begun(Pulse):
    time: float
    pid: int
    place: str
    host: str
    python: str  # the interpreter's path
    rank: int | None
    world_size: int
    local_rank: int | None
    is_member: bool  # it trains or is in a process group, as opposed to what its environment suggests


@dataclass
class Stepped(Pulse):
    """Each digest sums the fingerprints of some of the step's slots."""

    step: int
    rank: int
    time: float
    weights: int
    state: int  # all that "the same bits" means
    shared: int  # the weights that a wrapper keeps equal; without one, all
    gradients: tuple[int, int]  # of those, in two halves
    optimizer: int
    settings: int
    layout: int  # of their names, which tells the stages of a pipeline apart
    group: int | None = None  # the first of the ranks that a wrapper keeps equal
    is_invariant: bool = False
    collectives: int = 0
    loss: str | None = None  # as text, since JSON has no NaN
    work: float = 0.0  # seconds of its own, without waits for other ranks or for a core
    idle: float = 0.0  # those of them in which it did not compute, as while it waits for a batch
    data: int = 0  # elements in the step's batches
    is_crowded: bool = False  # its threads lacked cores, so some spun while waiting for others


@dataclass
class Pending:
    """A collective that has begun and not ended."""

    group: str
    number: int
    name: str
    sizes: str


@dataclass
class Still(Pulse):
    """Sent every few seconds while no step ends."""

    quiet: float  # seconds without a sign of life
    doing: str  # "waiting", "computing", "compiling", "saving", "loading" or ""
    stack: tuple[Frame, ...] | None = None  # the innermost first; None if it is as before
    lines: Lines = ()
    counts: dict[str, int] = field(default_factory=dict)  # of the collectives begun, by group
    pending: tuple[Pending, ...] = ()


@dataclass
class Raised(Pulse):
    time: float
    kind: str
    text: str
    lines: Lines
    is_fatal: bool  # else the program may have handled it

    @property
    def printed(self) -> str:
        return f"{self.kind}: {self.text}" if self.text else self.kind


@dataclass
class Disputed(Pulse):
    """An audit has failed."""

    ranks: tuple[int, ...]
    text: str
    doubted: int  # how many of the last steps no audit has vouched for


@dataclass
class Restored(Pulse):
    label: int  # what a Checkpointer's restore() returned
    path: str | None
    is_in_memory: bool


@dataclass
class Closed(Pulse):
    """It has no Checkpointer left that could save."""


@dataclass
class Asking(Pulse):
    """It is about to save."""

    step: int
    is_clean: bool  # the weights are still as they were when the step ended
    by: str  # "script", "checkpointer", or "memory" for a snapshot


@dataclass
class Saving(Pulse):
    step: int
    path: str
    by: str
    time: float = 0.0


@dataclass
class Saved(Pulse):
    step: int
    by: str
    has_failed: bool = False
    time: float = 0.0


@dataclass
class Moved(Pulse):
    source: str
    target: str


@dataclass
class Holding(Pulse):
    """It will not pass the end of this step until it is told at which to save."""

    step: int


@dataclass
class Parked(Pulse):
    pass


@dataclass
class Signalled(Pulse):
    number: int


@dataclass
class Drilled(Pulse):
    time: float
    drill: Drill


@dataclass
class Blind(Pulse):
    """The probe has failed, or its pulses cannot be written."""

    reason: str


@dataclass
class Reaped(Pulse):
    """Its parent adds this to a process's file. From a node, it is about the whole command."""

    time: float
    status: int  # negative for a signal


# A node's own observations


@dataclass
class Seen(Pulse):
    time: float
    state: str  # "running", "stopped" or "gone"
    after_oom_kill: bool = False


@dataclass
class Dumped(Pulse):
    """The stack of a process that could not send it."""

    stack: tuple[Frame, ...]


@dataclass
class Done(Pulse):
    """An order has been carried out."""

    problems: tuple[str, ...] = ()


def pulse_file(folder: str, pid: int) -> str:
    return os.path.join(folder, f"{os.uname().nodename}-{pid}{PULSE_SUFFIX}")


def note_reaped(folder: str, pid: int, status: int, time: float) -> bool:
    """Returns whether the process has a file. `status` is as wait() gives it."""
    with contextlib.suppress(OSError, ValueError):
        line = Reaped(time, os.waitstatus_to_exitcode(status)).line()
        descriptor = os.open(pulse_file(folder, pid), os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, line)
        finally:
            os.close(descriptor)
        return True
    return False


def node_name() -> str:
    """As the scheduler knows it. A pod's host name is not its node's."""
    return os.environ.get("SAMEBITS_NODE") or os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def place_of_process_ids() -> str:
    """Equal for processes that may signal each other by their ids."""
    try:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
            return file.read().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return os.uname().nodename
