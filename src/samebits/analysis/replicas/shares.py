"""Decides which ranks are meant to hold the same bits of each tensor, and why the rest is left out.

A wrapper's word counts first, then what the program synchronises itself, and last that a tensor began equal.
"""

from __future__ import annotations

import enum
import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...model.sharing import GRADIENT, VALUE, Held, Standing, Use
from .timeline import Series, Timeline, agreeing, classes, differ, rejoinings

Ranks = tuple[int, ...]


class Basis(enum.Enum):
    """Why ranks are taken to share a tensor."""

    WRAPPER = enum.auto()
    SYNCHRONISED = enum.auto()  # the program reduces its gradient or averages it
    BEGAN_EQUAL = enum.auto()


class Reason(str, enum.Enum):
    """Why a tensor is left out, in the words of the report."""

    TOLD = "named by --local"
    SHARDED = "sharded, so that no two ranks hold the same part"
    ALONE = "on one rank only"
    IGNORED = "ignored by DDP"
    OWN = "different from the start and never synchronised"
    MAYBE_SHARDS = "taken for shards, since the ranks pass activations"
    BROADCAST = "buffers that DDP overwrites before each forward pass"
    LOCAL_BUFFER = "buffers that each rank keeps for itself"
    ONE_KEEPS = "kept up by the first rank alone, or a snapshot"
    DOUBTFUL = "equal at the start, but never synchronised"


@dataclass(frozen=True)
class Share:
    name: str
    ranks: Ranks
    basis: Basis
    held: Held  # as the first of those ranks describes it


@dataclass(frozen=True)
class LeftOut:
    name: str
    reason: Reason
    held: Held


@dataclass(frozen=True)
class _Tensor:
    """What has one name, shape and type on several ranks."""

    name: str
    held: dict[int, Held]
    values: Series

    @property
    def first(self) -> Held:
        """A rank that trains it knows most about it."""
        return min(self.held.values(), key=lambda held: list(Use).index(held.use))

    @property
    def standing(self) -> Standing | None:
        return self.first.wrapping.standing if self.first.wrapping else None

    def shared(self, groups: Iterable[Ranks], basis: Basis) -> list[Share | LeftOut]:
        return [Share(self.name, ranks, basis, self.first) for ranks in groups]

    def left_out(self, reason: Reason) -> list[Share | LeftOut]:
        return [LeftOut(self.name, reason, self.first)]

    def began_equal(self) -> list[Ranks]:
        return [ranks for ranks in classes(next(iter(self.values.values()), {})) if len(ranks) > 1]

    def among(self, ranks: Ranks) -> Series:
        return {point: {r: values[r] for r in ranks if r in values} for point, values in self.values.items()}


def find_shares(timeline: Timeline, local: Sequence[str] = ()) -> tuple[list[Share], list[LeftOut]]:
    """`local` holds the patterns of names that the user says are each rank's own."""
    judge = _Judge(timeline)
    decided: list[Share | LeftOut] = []
    unsynchronised, untrained = [], []
    for tensor in _tensors(timeline):
        if any(is_named_by(pattern, tensor.name) for pattern in local):
            decided += tensor.left_out(Reason.TOLD)
        elif tensor.first.wrapping and tensor.standing is not Standing.IGNORED and not _wrapped_groups(tensor):
            decided += tensor.left_out(Reason.SHARDED if len(tensor.first.wrapping.ranks) < 2 else Reason.ALONE)
        elif not tensor.values:
            decided += tensor.left_out(Reason.ALONE)
        elif tensor.first.use is not Use.TRAINED:
            untrained.append(tensor)
        elif outcome := judge.synchronised(tensor):
            decided += outcome
        else:
            unsynchronised.append(tensor)
    decided += judge.unsynchronised(unsynchronised, [entry for entry in decided if isinstance(entry, Share)])
    groups = {entry.ranks for entry in decided if isinstance(entry, Share)}
    is_plain = (
        not judge.exchanges
        and len(_merged(groups)) == len(groups)
        and all(isinstance(e, Share) for e in decided if e.held.use is Use.TRAINED)
    )
    decided += [entry for tensor in untrained for entry in judge.untrained(tensor, sorted(groups) if is_plain else [])]
    return [e for e in decided if isinstance(e, Share)], [e for e in decided if isinstance(e, LeftOut)]


def is_named_by(pattern: str, name: str) -> bool:
    """The tensor, or a module around it; with or without the model's class in front."""
    return any(fnmatch.fnmatchcase(name, whole) for end in (pattern, f"{pattern}.*") for whole in (end, f"*.{end}"))


def _tensors(timeline: Timeline) -> Iterator[_Tensor]:
    alike: dict[tuple[str, str, tuple[int, ...]], dict[int, Held]] = defaultdict(dict)
    for rank, replica in timeline.replicas.items():
        for name, held in replica.held.items():
            alike[name, held.dtype, held.shape][rank] = held
    return (_Tensor(name, held, timeline.series(name, VALUE, held)) for (name, *_), held in alike.items())


def _wrapped_groups(tensor: _Tensor) -> list[Ranks]:
    declared = (held.wrapping for held in tensor.held.values())
    return _within(tensor, (w.ranks for w in declared if w is not None and w.standing is not Standing.IGNORED))


def _within(tensor: _Tensor, groups: Iterable[Ranks]) -> list[Ranks]:
    return _merged(tuple(rank for rank in ranks if rank in tensor.held) for ranks in set(groups))


def _merged(groups: Iterable[Ranks]) -> list[Ranks]:
    """Groups that overlap become one. Single ranks are dropped."""
    merged: list[set[int]] = []
    for ranks in map(set, groups):
        overlapping = [other for other in merged if other & ranks]
        merged = [*(other for other in merged if not other & ranks), ranks.union(*overlapping)]
    return sorted(tuple(sorted(ranks)) for ranks in merged if len(ranks) > 1)


class _Judge:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.exchanges = {exchange for moment in timeline.moments for exchange in moment.exchanges}
        self._reduced: dict[tuple[int, int], set[Ranks]] = defaultdict(set)  # by rank and number
        self._trained_values: set[int] = set()
        for rank, replica in timeline.replicas.items():
            for reduction in (reduction for moment in replica.moments for reduction in moment.reductions):
                self._reduced[rank, reduction.number].add(reduction.ranks)
            for name, parts in replica.parts.items():
                if replica.held[name].use in (Use.TRAINED, Use.BUFFER):
                    self._trained_values.update(parts.get(VALUE, {}).values())

    def _pass_activations(self, ranks: Ranks, point_to_point: bool = False) -> bool:
        kinds = (exchange for exchange in self.exchanges if exchange.is_point_to_point or not point_to_point)
        return any(len(set(exchange.ranks) & set(ranks)) > 1 for exchange in kinds)

    def synchronised(self, tensor: _Tensor) -> list[Share | LeftOut]:
        """Empty if nothing shows that the program keeps this trained tensor equal."""
        if groups := _wrapped_groups(tensor):
            return tensor.shared(groups, Basis.WRAPPER)
        began_equal = tensor.began_equal()
        shown = [ranks for rank, held in tensor.held.items() for ranks in self._reduced[rank, held.number]]
        shown += [ranks for _, ranks in rejoinings(tensor.values, tensor.first)]
        # Shards whose outputs are summed get equal gradients for their biases.
        for ranks in agreeing(self._timeline.series(tensor.name, GRADIENT, tensor.held)):
            if not self._pass_activations(ranks) or any(set(ranks) <= set(equal) for equal in began_equal):
                shown.append(ranks)
        groups = _within(tensor, shown)
        left_behind = set(tensor.held).difference(*groups)
        if groups and not tensor.first.is_uniform:
            groups = _merged(
                [*groups, *(r for r in began_equal if left_behind & set(r) and not self._pass_activations(r))]
            )
        return tensor.shared(groups, Basis.SYNCHRONISED)

    def unsynchronised(self, tensors: Sequence[_Tensor], shared: Sequence[Share]) -> list[Share | LeftOut]:
        """A forgotten weight begins equal like the others. A rank's own does not, or has its own optimizer."""
        candidates = [tensor for tensor in tensors if tensor.standing is not Standing.IGNORED]
        by_module: dict[str, list[_Tensor]] = defaultdict(list)
        for tensor in candidates:
            by_module[tensor.name.rpartition(".")[0] or tensor.name].append(tensor)
        some_began_apart = any(not tensor.began_equal() for tensor in candidates)
        optimizers = {share.held.optimizer for share in shared}
        decided = [
            e for tensor in tensors if tensor.standing is Standing.IGNORED for e in tensor.left_out(Reason.IGNORED)
        ]
        for module in by_module.values():
            # A bias of zeros would be equal on any two ranks, so the module's other weights decide.
            telling = next((tensor for tensor in module if not tensor.first.is_uniform), None)
            groups = telling.began_equal() if telling else [] if some_began_apart else module[0].began_equal()
            for tensor in module:
                own = [
                    ranks for ranks in _within(tensor, groups) if not differ(next(iter(tensor.among(ranks).values())))
                ]
                may_be_shards = tensor.first.shape not in ((), (1,)) and any(
                    self._pass_activations(ranks, some_began_apart) for ranks in own
                )
                if not own:
                    decided += tensor.left_out(Reason.OWN)
                elif may_be_shards:
                    decided += tensor.left_out(Reason.MAYBE_SHARDS)
                elif (
                    optimizers
                    and tensor.first.optimizer not in optimizers
                    and any(differ(values) for ranks in own for values in tensor.among(ranks).values())
                ):
                    decided += tensor.left_out(Reason.DOUBTFUL)
                else:
                    decided += tensor.shared(own, Basis.BEGAN_EQUAL)
        return decided

    def untrained(self, tensor: _Tensor, of_the_model: Sequence[Ranks]) -> list[Share | LeftOut]:
        """`of_the_model` are the groups that share every trained weight, if the job is as simple as that."""
        use = tensor.first.use
        if tensor.standing in (Standing.IGNORED, Standing.BROADCAST):
            return tensor.left_out(Reason.IGNORED if tensor.standing is Standing.IGNORED else Reason.BROADCAST)
        groups, basis = _wrapped_groups(tensor), Basis.WRAPPER
        if use is not Use.FROZEN or not groups:
            groups = _within(tensor, of_the_model) if use is Use.FROZEN else []
            groups, basis = groups or tensor.began_equal(), Basis.BEGAN_EQUAL
        decided = []
        for ranks in groups:
            reason = self._kept_locally(tensor, ranks)
            decided += tensor.left_out(reason) if reason else tensor.shared([ranks], basis)
        return decided or tensor.left_out(Reason.LOCAL_BUFFER if use is Use.BUFFER else Reason.OWN)

    def _kept_locally(self, tensor: _Tensor, ranks: Ranks) -> Reason | None:
        series, use = tensor.among(ranks), tensor.first.use
        seen = {rank: {values[rank] for values in series.values() if rank in values} for rank in ranks}
        changing = [rank for rank in ranks if len(seen[rank]) > 1]
        if not changing:
            return None
        parted = next((values for values in series.values() if differ(values)), {})
        first_values = next(iter(series.values())).values()
        is_snapshot = use is Use.COMPANION and not self._trained_values.isdisjoint(
            set(parted.values()) - set(first_values)
        )
        if is_snapshot or (changing == [ranks[0]] and (use is Use.COMPANION or len(seen[ranks[0]]) > 2)):
            return Reason.ONE_KEEPS
        if use is Use.FROZEN or (len(changing) < len(ranks) and all(len(seen[rank]) <= 2 for rank in ranks)):
            return None
        if tensor.first.dtype.endswith(("float16", "float32", "float64")) and ranks in agreeing(series):
            return None
        return Reason.LOCAL_BUFFER if use is Use.BUFFER else Reason.OWN
