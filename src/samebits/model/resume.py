"""The language of the resume guarantee: what the probe sees of checkpoints, and what it is told to put back."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from .sources import Place

OUTER = " < "
KEPT_STATE = "state"  # a folder among the records of a run


class Act(str, enum.Enum):
    SAVE = "save"  # by torch.save, safetensors or DCP; without a path if it is into memory
    WRITE = "write"  # any other file that is no log
    MOVE = "move"
    LOAD = "load"
    READ = "read"
    SNAPSHOT = "snapshot"  # a state_dict is taken; a save in the background holds the state of this moment
    EPOCH = "epoch"  # the next backward pass is the first of a loader's new epoch
    STEP = "step"


@dataclass(frozen=True)
class Happening:
    act: Act
    step: int  # how many steps, and how many backward passes, the process had made
    passes: int
    path: str = ""
    source: str = ""  # of a move
    lines: tuple[Place, ...] = ()  # the user's, innermost first
    framework: str | None = None
    background: bool = False  # not on the thread that trains
    optimizer: bool = False  # it holds an optimizer's state; a save, a model too
    time: float = 0.0

    @property
    def is_written_in_background(self) -> bool:
        """On another thread; or in another process, as far as one can tell, since that makes no passes."""
        return self.act in (Act.SAVE, Act.WRITE) and bool(self.path) and (self.background or not self.passes)


@dataclass(frozen=True)
class Passage:
    """The `count`-th time that a line ran, or that a loader began an epoch."""

    name: str
    line: int
    count: int


@dataclass(frozen=True)
class Arrival:
    """The first call of a model from one place; or, without a `site`, the backward pass."""

    site: str  # the model and its caller, then after each OUTER a line of the user's that is further out
    lines: tuple[Passage, ...]  # what the user's frames that are still on the stack ran before
    epoch: Passage | None = None  # of the loader that delivered last, if it began on the way
    fetched: tuple[tuple[str, int], ...] = ()  # by each loader in its current epoch


@dataclass(frozen=True)
class Gauge:
    """Where a scheduler, a scaler, a loop or a copy of the weights stands."""

    part: Part
    name: str
    values: tuple[tuple[str, str], ...]
    place: tuple[Place, ...] = ()


@dataclass(frozen=True)
class Approach:
    """The way from a checkpoint, saved or loaded, to the next backward pass."""

    passes: int
    arrivals: tuple[Arrival, ...]
    gauges: tuple[Gauge, ...] = ()  # at its end


@dataclass(frozen=True)
class Rendezvous:
    """Where the uninterrupted and the resumed run go the same way again, as one of them gets there."""

    site: str
    line: Passage | None = None
    epoch: Passage | None = None
    fetched: tuple[tuple[str, int], ...] = ()


class Part(str, enum.Enum):
    WEIGHTS = "weights"
    BUFFERS = "buffers"
    MODULE_ATTRIBUTE = "module attribute"
    OPTIMIZER = "optimizer state"
    SETTINGS = "settings"
    SCHEDULER = "scheduler"
    SCALER = "scaler"
    GENERATOR = "generator"
    GRADIENTS = "gradients"
    SAMPLER = "sampler"
    BUCKETS = "buckets"
    ATTRIBUTE = "attribute"
    VARIABLE = "variable"
    BATCHES = "batches"  # what the loaders deliver
    POSITION = "position"  # in data that comes from no loader


class Trait(str, enum.Enum):
    """What a loader's epoch depends on."""

    GLOBAL_SHUFFLE = "global shuffle"
    OWN_GENERATOR = "own generator"
    EPOCH_NUMBER = "epoch number"
    PERSISTENT_WORKERS = "persistent workers"


@dataclass(frozen=True)
class Mismatch:
    """State that is not as it was in the uninterrupted run."""

    remedy: str  # the name by which a plan puts it back
    part: Part
    holder: str  # in words
    keys: tuple[str, ...] = ()
    detail: str = ""
    created: tuple[Place, ...] = ()
    restored: tuple[Place, ...] = ()  # where the script did set this generator's state
    is_fixed: bool = False  # a number that training had not changed, which may only say where a run begins
    is_unchanged: bool = False  # likewise, but of any type
    is_tensor: bool = False  # or holds some
    is_blank: bool = False  # None or zeros, as what a model hands on from step to step is at first
    traits: tuple[Trait, ...] = ()  # of a loader


@dataclass(frozen=True)
class Note:
    """One frame of a record."""

    happening: Happening | None = None
    approach: Approach | None = None
    mismatches: tuple[Mismatch, ...] = ()


@dataclass(frozen=True)
class Mending:
    """Keep the state at a rendezvous, or compare with what was kept and put some of it back."""

    passes: int  # before the rendezvous
    rendezvous: tuple[tuple[int, Rendezvous], ...]  # by rank
    kept_in: str | None = None  # the records of the run that kept the state; None for that run itself
    put: tuple[str, ...] = ()  # remedies; the name of a part stands for all of that part
    leave: tuple[str, ...] = ()
    taken_back: int = 0  # for the remedy POSITION: the steps up to this one only advance the data

    @property
    def keeps(self) -> bool:
        return self.kept_in is None


@dataclass(frozen=True)
class ResumePlan:
    stops: bool = False  # the run is to be resumed, so it must not go on after its last step
    background: bool = False  # it saves in the background
    # After which passes to note the way; None for those of saves. A resumed run notes the way from its load.
    approaches: tuple[int, ...] | None = None
    mending: Mending | None = None

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> ResumePlan:
        mending = fields["mending"]
        if mending is not None:
            places = tuple((rank, _rendezvous(**place)) for rank, place in mending["rendezvous"])
            mending = Mending(**{**mending, "rendezvous": places})
        return cls(**{**fields, "mending": mending})


def _rendezvous(site: str, line: Any, epoch: Any, fetched: Any) -> Rendezvous:
    return Rendezvous(site, line and Passage(**line), epoch and Passage(**epoch), tuple(map(tuple, fetched)))
