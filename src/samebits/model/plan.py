"""The frozen instructions for one run, which the host writes and the probe and the keeper read."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from .resume import ResumePlan

PLAN_FORMAT = 1
PLAN_VARIABLE = "SAMEBITS_PLAN"
BOOT_VARIABLE = "SAMEBITS_BOOT"
# Asks a probed process for its stack. It is ignored by default, so it harms no other process.
STACK_SIGNAL = signal.SIGURG
DONE_SUFFIX = ".done"  # of a trainer's file among a real job's signals
EXIT_SECONDS = 10  # for a trainer's other threads and exit handlers, once it has done the steps of a real job


@dataclass(frozen=True)
class Variation:
    """What is provoked in a run. None leaves the thing as the user has it."""

    hash_seed: int | None = None
    memory_byte: int | None = None
    delay: float = 0.0  # seconds by which threads and workers are shifted against each other


@dataclass(frozen=True)
class Capture:
    """An op to save as a program of its own, and to replay."""

    operator: str
    step: int
    call: int  # which of that operator's calls in the step, from 0
    rank: int


@dataclass(frozen=True)
class Window:
    """The steps to trace, both included. Step 0 is everything from `import torch` on."""

    first: int
    last: int
    samples: tuple[str, ...] = ()  # slots whose values are kept too, to measure the difference
    optimizer: bool = True  # whether to trace inside an optimizer's step; if not, it counts as one op
    sources: bool = False  # whether to watch generators, the clock and the like too, from the start
    capture: Capture | None = None


@dataclass(frozen=True)
class Plan:
    command: tuple[str, ...]
    working_directory: str
    store: str
    folder: str  # the run's own, inside the store
    steps: int
    variation: Variation = Variation()
    window: Window | None = None
    kept: tuple[str, ...] = ()  # paths under which writes are not undone
    caches: tuple[str, ...] = ()  # folders in which new files stay
    began: float = 0.0  # when the check did
    format: int = PLAN_FORMAT
    pins: tuple[str, ...] = ()
    signs: bool = False  # whether to take the platform's signature
    notes_sharing: bool = False  # whether to note which tensors the ranks are meant to share
    resume: ResumePlan | None = None
    after: str | None = None  # the folder of the stopped run whose files this one finds in place
    notes_work: bool = False  # whether to note the examples and draws of each rank

    @property
    def path(self) -> str:
        return os.path.join(self.folder, "plan.json")

    @property
    def records(self) -> str:
        return os.path.join(self.folder, "records")

    @property
    def out(self) -> str:
        """What `{out}` in the command stands for."""
        return os.path.join(self.after or self.folder, "out")

    @property
    def reproducer(self) -> str:
        return os.path.join(self.records, "reproducer.py")

    @property
    def trackers(self) -> str:
        return os.path.join(self.folder, "trackers")

    @property
    def output_log(self) -> str:
        return os.path.join(self.folder, "output.log")

    @property
    def stop_file(self) -> str:
        """Once this exists the run is over, also for processes on other nodes."""
        return os.path.join(self.folder, "stop")

    @property
    def journal(self) -> str:
        return journal_folder(self.store)

    def save(self) -> None:
        with open(self.path, "w", encoding="ascii") as file:
            json.dump(asdict(self), file, indent=1)

    @classmethod
    def load(cls, path: str) -> Plan:
        with open(path, encoding="ascii") as file:
            fields = json.load(file)
        if window := fields["window"]:
            capture = window.get("capture") and Capture(**window["capture"])
            fields["window"] = Window(**{**window, "samples": tuple(window["samples"]), "capture": capture})
        fields["resume"] = fields.get("resume") and ResumePlan.from_fields(fields["resume"])
        fields.update({name: tuple(fields.get(name, ())) for name in ("command", "kept", "caches", "pins")})
        return cls(**{**fields, "variation": Variation(**fields["variation"])})


@dataclass(frozen=True)
class RealJob:
    """What `samebits run` asks of the probe. It has no store, so this travels in the environment."""

    record: str = ""  # the file to append to
    launch: str = ""  # tells this run from others
    steps: int = 0  # after which to end the job; 0 for never
    signals: str = ""  # a folder in which trainers tell the host how far they are, if it waits for `steps`

    def variables(self) -> dict[str, str]:
        return {f"SAMEBITS_{name.upper()}": str(value) for name, value in asdict(self).items()}

    @classmethod
    def from_variables(cls, environment: Mapping[str, str]) -> RealJob:
        record, launch, steps, signals = (environment.get(name, "") for name in cls().variables())
        return cls(record, launch, int(steps or 0), signals)


def journal_folder(store: str) -> str:
    """A store has one journal at a time. While it exists, writes are waiting to be undone."""
    return os.path.join(store, "journal")


def boot_file() -> str:
    """The file that lets this copy of the package into a Python process."""
    return os.path.join(
        os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "probe", "boot", "sitecustomize.py"
    )
