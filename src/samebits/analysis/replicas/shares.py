"""Decides which ranks are meant to hold the same bits of each tensor, and why the rest is left out.

A wrapper's word counts first, then what the program synchronises itself, and last that a tensor began equal.
"""

from __future__ import annotations

import fnmatch
from collections import defaultdict
from collections.abc import Collection, Sequence

from ...model.sharing import GRADIENT, VALUE, Standing, Use
from .holders import Basis, LeftOut, Outcome, Ranks, Reason, Share, Tensor, merged, tensors_of, within, wrapped_groups
from .timeline import Timeline, agreeing, differ, rejoinings
from .untrained import judge_untrained


def find_shares(timeline: Timeline, local: Sequence[str] = ()) -> tuple[list[Share], list[LeftOut]]:
    """`local` holds the patterns of names that the user says are each rank's own."""
    traffic = _Traffic(timeline)
    decided: Outcome = []
    unsynchronised, untrained = [], []
    for tensor in tensors_of(timeline):
        if reason := _plainly_unshared(tensor, local):
            decided += tensor.left_out(reason)
        elif tensor.first.use is not Use.TRAINED:
            untrained.append(tensor)
        elif outcome := _synchronised(tensor, timeline, traffic):
            decided += outcome
        elif tensor.standing is Standing.IGNORED:
            decided += tensor.left_out(Reason.IGNORED)
        else:
            unsynchronised.append(tensor)
    decided += _unsynchronised(unsynchronised, {share.held.optimizer for share in _shares(decided)}, traffic)
    of_the_model, trained_values = _groups_of_the_model(decided, traffic), _trained_values(timeline)
    decided += [entry for tensor in untrained for entry in judge_untrained(tensor, of_the_model, trained_values)]
    return _shares(decided), [entry for entry in decided if isinstance(entry, LeftOut)]


def is_named_by(pattern: str, name: str) -> bool:
    """The tensor, or a module around it, with or without what stands before it in the name."""
    return any(fnmatch.fnmatchcase(name, whole) for end in (pattern, f"{pattern}.*") for whole in (end, f"*.{end}"))


class _Traffic:
    """The collectives that the program called itself."""

    def __init__(self, timeline: Timeline) -> None:
        self.exchanges = {exchange for moment in timeline.moments for exchange in moment.exchanges}
        self._reduced: dict[tuple[int, int], set[Ranks]] = defaultdict(set)  # by rank and number
        for rank, replica in timeline.replicas.items():
            for reduction in (reduction for moment in replica.moments for reduction in moment.reductions):
                self._reduced[rank, reduction.number].add(reduction.ranks)

    def reducing(self, tensor: Tensor) -> list[Ranks]:
        return [ranks for rank, held in tensor.held.items() for ranks in self._reduced[rank, held.number]]

    def passes_activations(self, ranks: Ranks, as_a_pipeline: bool = False) -> bool:
        kinds = (exchange for exchange in self.exchanges if exchange.is_point_to_point or not as_a_pipeline)
        return any(len(set(exchange.ranks) & set(ranks)) > 1 for exchange in kinds)


def _shares(decided: Outcome) -> list[Share]:
    return [entry for entry in decided if isinstance(entry, Share)]


def _plainly_unshared(tensor: Tensor, local: Sequence[str]) -> Reason | None:
    wrapping = tensor.first.wrapping
    if any(is_named_by(pattern, tensor.name) for pattern in local):
        return Reason.TOLD
    if wrapping and tensor.standing is not Standing.IGNORED and not wrapped_groups(tensor):
        return Reason.SHARDED if len(wrapping.ranks) < 2 else Reason.ALONE
    return None if tensor.values else Reason.ALONE


def _synchronised(tensor: Tensor, timeline: Timeline, traffic: _Traffic) -> Outcome:
    """Empty if nothing shows that the program keeps this trained tensor equal."""
    if groups := wrapped_groups(tensor):
        return tensor.shared(groups, Basis.WRAPPER)
    began_equal = tensor.began_equal()
    shown = [*traffic.reducing(tensor), *(ranks for _, ranks in rejoinings(tensor.values, tensor.first))]
    for ranks in agreeing(timeline.series(tensor.name, GRADIENT, tensor.held)):
        # Shards whose outputs are summed get equal gradients for their biases.
        if not traffic.passes_activations(ranks) or any(set(ranks) <= set(equal) for equal in began_equal):
            shown.append(ranks)
    groups = within(tensor, shown)
    if groups:  # a rank that is at fault from the first step on has only its start to show that it belongs
        left_behind = set(tensor.held).difference(*groups)
        belonging = (ranks for ranks in began_equal if left_behind & set(ranks) and not tensor.first.is_uniform)
        groups = merged([*groups, *(ranks for ranks in belonging if not traffic.passes_activations(ranks))])
    return tensor.shared(groups, Basis.SYNCHRONISED)


def _unsynchronised(tensors: Sequence[Tensor], optimizers: Collection[int | None], traffic: _Traffic) -> Outcome:
    """A forgotten weight begins equal, and is in one of the shared weights' `optimizers`. A rank's own need not be."""
    by_module: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        by_module[tensor.name.rpartition(".")[0] or tensor.name].append(tensor)
    some_began_apart = any(not tensor.began_equal() for tensor in tensors)
    decided: Outcome = []
    for module in by_module.values():
        # A bias of zeros would be equal on any two ranks, so the other weights decide.
        telling = next((tensor for tensor in module if not tensor.first.is_uniform), None)
        alike = telling.began_equal() if telling else [] if some_began_apart else module[0].began_equal()
        for tensor in module:
            training = {rank for rank, held in tensor.held.items() if held.use is Use.TRAINED}
            groups = merged(tuple(training & set(a) & set(b)) for a in alike for b in tensor.began_equal())
            parts = any(differ(values) for ranks in groups for values in tensor.among(ranks).values())
            # Where the program takes care to make shards differ, what began equal is no shard; but stages may be.
            may_be_shards = any(traffic.passes_activations(ranks, some_began_apart) for ranks in groups)
            if not groups:
                decided += tensor.left_out(Reason.OWN if len(training) > 1 else Reason.ALONE)
            elif may_be_shards and tensor.first.shape not in ((), (1,)):
                decided += tensor.left_out(Reason.MAYBE_SHARDS)
            elif parts and optimizers and tensor.first.optimizer not in optimizers:
                decided += tensor.left_out(Reason.DOUBTFUL)
            else:
                decided += tensor.shared(groups, Basis.BEGAN_EQUAL)
    return decided


def _groups_of_the_model(decided: Outcome, traffic: _Traffic) -> list[Ranks]:
    """Those that share all the trained weights, if the job is plain data parallelism."""
    groups = {share.ranks for share in _shares(decided)}
    has_own = any(isinstance(entry, LeftOut) and entry.held.use is Use.TRAINED for entry in decided)
    return [] if traffic.exchanges or has_own or len(merged(groups)) < len(groups) else sorted(groups)


def _trained_values(timeline: Timeline) -> set[int]:
    return {
        value
        for replica in timeline.replicas.values()
        for name, parts in replica.parts.items()
        if replica.held[name].use in (Use.TRAINED, Use.BUFFER)
        for value in parts.get(VALUE, {}).values()
    }
