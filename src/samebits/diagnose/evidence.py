"""What the readers find: failures of jobs, faults of nodes, and what ties the two together."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..model.findings import Finding, Location
from ..model.wording import printable

# From the mildest. Of several faults in one incident, the last decides.
ACTIONS = ("none", "reclaim", "restart", "fix-job", "reset-gpu", "reboot-node", "exclude-node")
HARDWARE = ("gpu-fault", "link-fault")
_CITED_LENGTH = 400


def cite(file: str, line: int, text: str, note: str | None = None) -> Location:
    """Line 0 stands for evidence that has no lines."""
    text = printable(text.strip())
    shown = text if len(text) <= _CITED_LENGTH else f"{text[:_CITED_LENGTH]}..."
    return Location(printable(file), line, note, ((line, shown),), is_evidence=True)


def pci_address(text: str) -> str:
    """As the kernel writes it. Others add digits to the domain, and the function; NCCL gives one number."""
    if ":" not in text:
        number = int(text, 16)
        return f"{number >> 20:04x}:{number >> 12 & 0xFF:02x}:{number >> 4 & 0xFF:02x}"
    *domain, bus, device = (int(part, 16) for part in text.partition(".")[0].split(":"))
    return f"{domain[0] if domain else 0:04x}:{bus:02x}:{device:02x}"


def short_host(name: str) -> str:
    """One log has node-3 where the next has node-3.cluster.local."""
    return name.lower() if name.replace(".", "").isdecimal() else name.partition(".")[0].lower()


def may_be_one_host(name: str | None, other: str | None) -> bool:
    return name is None or other is None or short_host(name) == short_host(other)


@dataclass(frozen=True)
class Gpu:
    host: str | None = None
    pci: str | None = None
    index: int | None = None


@dataclass(frozen=True)
class Failure:
    """How one attempt of a job ended."""

    finding: Finding
    happened: str = "the job failed"  # what a "because" may follow
    is_symptom: bool = False  # a fault of a node would explain it
    has_no_device: bool = False  # so would one that is old, and has not been repaired
    time: float | None = None  # of its first sign
    waited: float = 0.0  # for its peers, before that
    hosts: frozenset[str] = frozenset()
    pids: frozenset[int] = frozenset()  # those that failed
    gpus: dict[int, Gpu] = field(default_factory=dict)  # by rank
    is_from_dumps: bool = False


@dataclass(frozen=True)
class Fault:
    """One incident of a node, or a state that it is in."""

    cause: str
    action: str
    what: str  # said of its GPUs if it has any, and else of its node
    cited: tuple[Location, ...]
    host: str | None = None
    gpus: tuple[Gpu, ...] = ()
    time: float | None = None
    until: float | None = None
    is_state: bool = False  # `time` is when it was seen, and it may have begun long before
    is_logged: bool = False  # by the kernel
    is_omen: bool = False  # its GPU merely stands out among its peers
    xids: tuple[int, ...] = ()
    pids: frozenset[int] = frozenset()
    is_minor: bool = False  # of interest only if a job failed with it
    is_doubtful: bool = False  # even if it is minor, its node cannot be called healthy
    advice: str | None = None
    facts: tuple[tuple[str, str], ...] = ()
    lost: float | None = None  # GPU-seconds


@dataclass(frozen=True)
class Sighting:
    """A line that has a place on the report's timeline."""

    kind: str
    summary: str
    cited: Location
    time: float | None
    host: str | None


@dataclass
class Evidence:
    failures: list[Failure] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)  # in the logs of jobs that failed
    gpus: set[Gpu] = field(default_factory=set)  # whose index and address are both known
    kinds: list[str] = field(default_factory=list)  # of each source that was read
    gaps: list[str] = field(default_factory=list)  # why nothing found does not mean healthy
    unended: list[str] = field(default_factory=list)  # gaps that another rank's failure closes
    notes: list[str] = field(default_factory=list)
    dates: list[float] = field(default_factory=list)  # times that have a year

    @property
    def times(self) -> list[float]:
        times = [failure.time for failure in self.failures] + [fault.time for fault in self.faults]
        return [time for time in times if time]
