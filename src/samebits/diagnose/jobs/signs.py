"""A sign is one thing that a log says, by however many ranks. An episode is the signs of one attempt of a job."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ...model.findings import Location
from ..catalogue import Signature
from ..evidence import Gpu
from ..text.clocks import has_year, with_year

Speaker = tuple[int | None, int | None, str | None]  # a rank, a label and a host
NOBODY: Speaker = (None, None, None)
_USUAL_NODE_SIZE = 8
_MOST_SIGNS, _MOST_SPEAKERS = 300, 20_000


@dataclass
class Sign:
    signature: Signature
    cited: Location  # its first line
    text: str
    fields: dict[str, str]
    time: float | None
    speakers: dict[Speaker, None] = field(default_factory=dict)  # in order
    frames: tuple[Location, ...] = ()  # in the user's code, the innermost first
    is_exception: bool = False
    is_uncaught: bool = False
    is_announced: bool = False
    is_mention: bool = False  # of an error that jobs often survive, without a traceback
    is_last_word: bool = False  # few lines follow it

    @property
    def role(self) -> str:
        return self.signature.role

    @property
    def first_speaker(self) -> Speaker:
        return next(iter(self.speakers))

    @property
    def hosts(self) -> list[str]:
        return [host for _, _, host in self.speakers if host]

    def is_before(self, other: Sign) -> bool:
        if self.time is not None and other.time is not None:
            return self.time < other.time
        return self.cited.file == other.cited.file and self.cited.line < other.cited.line


@dataclass
class Exit:
    """How a process ended, by its launcher. A negative status is a signal."""

    status: int
    cited: Location
    time: float | None = None
    rank: int | None = None
    local: int | None = None
    task: int | None = None  # Slurm's
    host: str | None = None
    pid: int | None = None
    after: int = 0  # how many signs came before it


@dataclass
class Episode:
    file: str
    signs: dict[tuple[str, str], Sign] = field(default_factory=dict)  # in order
    exits: dict[object, Exit] = field(default_factory=dict)
    closed: set[int] = field(default_factory=set)  # processes that their launcher has ended
    gpus: dict[int, Gpu] = field(default_factory=dict)
    size: int = 0  # the number of ranks, if a line has told it
    job: str | None = None
    hosts: set[str] = field(default_factory=set)
    has_launcher: bool = False  # one that starts several ranks under one label
    ending: Location | None = None  # where its launcher first says that it has failed
    ends_the_rest: bool = False  # Slurm has said that it ends the other tasks, since one has failed
    went_on: bool = False  # the log has steps after it
    is_merged: bool = False  # from several logs

    def add(self, key: tuple[str, str], sign: Sign) -> None:
        if len(self.signs) >= _MOST_SIGNS and key not in self.signs:
            key = key[0], ""
        known = self.signs.setdefault(key, sign)
        known.is_mention &= sign.is_mention
        known.is_last_word |= sign.is_last_word
        if len(known.speakers) < _MOST_SPEAKERS:
            known.speakers.update(sign.speakers)
            self.hosts.update(sign.hosts)
        self.job = sign.fields.get("job", self.job)

    def add_exit(self, new: Exit) -> None:
        """A launcher tells of one process several times, each time with other details."""
        key = new.pid or (new.status, new.rank, new.local, new.task, new.host)
        if key not in self.exits and len(self.exits) >= _MOST_SPEAKERS:
            return
        known = self.exits.setdefault(key, new)
        self.hosts.update(filter(None, [new.host]))
        if new.time and not (known.time and has_year(known.time)):
            known.time = new.time
        for name in ("rank", "local", "host"):
            if getattr(new, name) is not None:
                setattr(known, name, getattr(new, name))

    def date_by(self, dates: Sequence[float]) -> None:
        timed: list[Sign | Exit] = [*self.signs.values(), *self.exits.values()]
        for item in timed:
            item.time = item.time and with_year(item.time, dates)

    def of_role(self, *roles: str) -> list[Sign]:
        return [sign for sign in self.signs.values() if sign.role in roles]

    def rank_of(self, speaker: Speaker) -> int | None:
        rank, label, _ = speaker
        return rank if rank is not None or self.has_launcher else label

    def ranks_of(self, *signs: Sign) -> set[int]:
        return {rank for sign in signs for speaker in sign.speakers if (rank := self.rank_of(speaker)) is not None}

    def ranks_of_exits(self, ends: Iterable[Exit]) -> tuple[int, ...]:
        """A local rank is the rank on a single node, and a task is one without a launcher."""
        size = max(self.size, max(self.ranks, default=0) + 1)
        is_one_node = len(self.hosts) <= 1 and size <= max(len(self.closed) + 1, _USUAL_NODE_SIZE)
        guesses = ((e.rank, e.local if is_one_node else None, None if self.has_launcher else e.task) for e in ends)
        ranks = (next((rank for rank in guess if rank is not None), None) for guess in guesses)
        return tuple(sorted({rank for rank in ranks if rank is not None}))

    @property
    def ranks(self) -> set[int]:
        return self.ranks_of(*self.signs.values())

    @property
    def times(self) -> list[float]:
        times = [sign.time for sign in self.signs.values()] + [end.time for end in self.exits.values()]
        return [time for time in times if time is not None]

    @property
    def has_ended(self) -> bool:
        return self.ending is not None

    @property
    def has_failed(self) -> bool:
        return self.has_ended or any(sign.role != "hint" for sign in self.signs.values())

    @property
    def is_beyond_doubt(self) -> bool:
        """That a process has died, whatever the log has after it."""
        return self.is_called_dead or any(s.is_uncaught and not s.is_announced for s in self.signs.values())

    @property
    def is_called_dead(self) -> bool:
        """By more than a bare traceback. torch puts the rank only before one that ends the process."""
        is_final = any(sign.is_uncaught and sign.first_speaker[0] is not None for sign in self.signs.values())
        return self.has_ended or is_final or bool(self.of_role("outside", "timeout"))

    @property
    def has_own_fault(self) -> bool:
        return bool(self.of_role("fault", "vague"))
