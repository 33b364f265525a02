"""Every microbatch finds a model's buffers as the step did.

Afterwards, running statistics are the mean over the microbatches that changed them. Any other buffer is what the first
such microbatch made of it, since a mean of counters or queues would make no sense.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..fingerprints.values import Batch, fingerprint
from ..model.errors import ParallelError
from ..torch_private.modules import persistent_buffers
from .ranks import Ranks
from .reduction import Reduction, Values
from .tree import SumPlan

_STATISTICS = ("running_mean", "running_var")
_ONE_BUCKET = 1 << 62


class Buffers:
    def __init__(self, plan: SumPlan, ranks: Ranks) -> None:
        self._plan, self._ranks = plan, ranks
        self.form: list[tuple[Any, ...]] = []
        self._lay_out([])

    def look(self, modules: Mapping[str, torch.nn.Module]) -> str:
        """Find them anew, and return their fingerprint."""
        places = _places(modules)
        self._names, self._places = list(places), list(places.values())
        self._live = [table[key] for table, key in self._places]
        form = [(live.device, name, live.shape, live.dtype) for name, live in zip(places, self._live, strict=True)]
        if form != self.form:
            self.form = form
            self._lay_out([number for number, (_, key) in enumerate(self._places) if key in _STATISTICS])
        self._keep_copies()
        return str(fingerprint(self._fingerprints))

    @contextlib.contextmanager
    def guarding(self, other_models: Iterable[torch.nn.Module]) -> Iterator[None]:
        """The loop of a GAN's generator also runs the discriminator, whose buffers would then differ by rank."""
        ours = set(map(id, self._live))
        found = (item for model in other_models for item in _places(dict(model.named_modules())).items())
        theirs = [(name, table, key) for name, (table, key) in found if id(table[key]) not in ours]
        before = _fingerprints([table[key] for _, table, key in theirs])
        yield
        after = _fingerprints([table.get(key) for _, table, key in theirs])
        if changed := [name for (name, *_), old, new in zip(theirs, before, after, strict=True) if old != new]:
            raise ParallelError(
                f"the loop changed the buffer {changed[0]} of another InvariantDataParallel's model. Put both models "
                "in one ModuleList, and give that to both"
            )

    def take_from_first_rank(self) -> None:
        self._ranks.broadcast([live.detach() for live in self._live], 0)
        self._keep_copies()

    def begin(self) -> None:
        self._firsts: dict[int, torch.Tensor] = {}
        self._changes = [0] * len(self._statistics)
        self._last: Values = [None] * len(self._statistics)
        self._reduction.begin()

    def put_back(self) -> dict[int, torch.Tensor | None]:
        """Undo what the microbatch has changed, and return that, by number."""
        now = [table.get(key) for table, key in self._places]
        pairs = enumerate(zip(now, _fingerprints(now), self._fingerprints, strict=True))
        changed = {n: v if v is None else v.detach().clone() for n, (v, after, before) in pairs if after != before}
        for (table, key), live in zip(self._places, self._live, strict=True):
            table[key] = live
        for number in changed:
            if self._live[number].shape == (copy := self._copies[number][1]).shape:
                self._live[number].detach().copy_(copy)
        return changed

    def require_same_form(self, changed: Mapping[int, torch.Tensor | None]) -> None:
        for number, value in changed.items():
            if value is None or (value.shape, value.dtype) != self.form[number][2:]:
                raise ParallelError(
                    f"the buffer {self._names[number]} changed its shape or dtype within the loop. Run one forward "
                    "pass on every rank before the first step, or register a cache with persistent=False"
                )

    def add(self, changed: Mapping[int, torch.Tensor], is_last: bool) -> None:
        self._firsts = {n: value for n, value in changed.items() if n not in self._statistics} | self._firsts
        values = [_widened(changed[number]) if number in changed else None for number in self._statistics]
        self._changes = [count + (value is not None) for count, value in zip(self._changes, values, strict=True)]
        if is_last:
            self._last = values
        else:
            self._reduction.add(values)

    def report(self) -> dict[str, list[int]]:
        return {"statistics": self._changes, "others": list(self._firsts)}

    def conclude(self, reports: Sequence[Mapping[str, list[int]]]) -> None:
        counts = [sum(column) for column in zip(*(report["statistics"] for report in reports), strict=True)]
        if any(counts):
            numbers = list(self._statistics)
            for place, total in self._reduction.finish(self._last).items():
                if counts[place]:
                    self._live[numbers[place]].detach().copy_(total / counts[place])
        settled: set[int] = set()
        for rank, report in enumerate(reports):  # which is also the order of the microbatches
            numbers = [number for number in report["others"] if number not in settled]
            settled.update(numbers)
            for number in numbers if rank == self._ranks.rank else ():
                self._live[number].detach().copy_(self._firsts[number])
            self._ranks.broadcast([self._live[number].detach() for number in numbers], rank)

    def _lay_out(self, statistics: list[int]) -> None:
        self._statistics = dict.fromkeys(number for number in statistics if self._live[number].is_floating_point())
        likes = [_widened(self._live[number]) for number in self._statistics]
        self._reduction = Reduction(likes, range(len(likes)), _ONE_BUCKET, self._plan, self._ranks)
        self._copies: dict[int, tuple[int, torch.Tensor]] = {}  # each with its fingerprint

    def _keep_copies(self) -> None:
        """Version counters miss BatchNorm's writes, so the bits are read. A mask or a table is copied only once."""
        self._fingerprints = _fingerprints(self._live)
        for number, (value, live) in enumerate(zip(self._fingerprints, self._live, strict=True)):
            if number not in self._copies or self._copies[number][0] != value:
                self._copies[number] = value, live.detach().clone()


def _places(modules: Mapping[str, torch.nn.Module]) -> dict[str, tuple[dict[str, Any], str]]:
    return {
        f"{prefix}.{key}".lstrip("."): (table, key)
        for prefix, module in modules.items()
        for table, key in persistent_buffers(module)
    }


def _fingerprints(values: Sequence[object]) -> list[int]:
    batch = Batch()
    batch.add_all(values)
    return batch.finish()


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
