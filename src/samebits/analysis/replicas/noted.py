"""The causes that show in what the ranks have noted, without a trace."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.sharing import GRADIENT, At, Forward, Moment, Route, Standing
from .advice import advice_on
from .holders import Basis
from .suspect import Cause, Noted, Suspect, named_ranks, sentence
from .timeline import differ, point_of


def noted_cause(suspect: Suspect) -> Cause | None:
    """None if it takes a trace to tell."""
    parting = suspect.parting
    if parting.part != GRADIENT or suspect.flip() is not None:
        return None
    return _skipped_step(suspect) or (None if None in parting.values.values() else _unsynchronised(suspect))


def _cause(suspect: Suspect, fault: str, summary: str, *places: Noted, ranks: tuple[int, ...] | None = None) -> Cause:
    return Cause("collective", sentence(summary), advice_on(fault, suspect.framework, suspect.name), places, ranks)


def _skipped_step(suspect: Suspect) -> Cause | None:
    """The ranks kept pace until some made a backward pass, perhaps several, and no update."""
    turn = suspect.parting.point.turn
    counts = [
        {rank: len(replica.passes_before(point_of(at, At.DONE))) for rank, replica in suspect.replicas.items()}
        for at in range(turn + 1)
    ]
    if not differ(counts[-1]) or any(map(differ, counts[:-1])):
        return None
    fewest = min(counts[-1].values())
    late = tuple(rank for rank, count in counts[-1].items() if count > fewest)
    if not turn and differ({rank: _gradient(suspect, rank, suspect.passes(rank)[fewest - 1]) for rank in counts[-1]}):
        return None  # they may accumulate unevenly by design
    summary = f"{named_ranks(late)} skipped an update that the others made, and went on to the next backward pass."
    punctual = next(rank for rank in counts[-1] if rank not in late)
    update = suspect.moment(punctual).lines, "the update that was skipped"
    backward = suspect.passes(late[0])[fewest - 1].lines, "the backward pass before it"
    return _cause(suspect, "skipped", summary, update, backward, ranks=late)


def _gradient(suspect: Suspect, rank: int, moment: Moment) -> int | None:
    return suspect.replicas[rank].fingerprint(moment, suspect.name, GRADIENT)


def _unsynchronised(suspect: Suspect) -> Cause | None:
    before = suspect.values_before()
    if not differ(before):  # they were equal after the backward pass, so something has come between
        return None
    is_untouched = all(before[rank] == value for rank, value in suspect.parting.values.items())
    if _is_in_ddp(suspect) and not _is_reduced_after_backward(suspect):
        return _past_ddp(suspect)
    return never_reduced(suspect) if is_untouched and not _is_reduced_in_backward(suspect) else None


def _is_in_ddp(suspect: Suspect) -> bool:
    wrapping = suspect.held.wrapping
    return wrapping is not None and wrapping.by == "DDP" and wrapping.standing is not Standing.IGNORED


def _earlier_turns(suspect: Suspect) -> Iterator[tuple[bool, bool]]:
    """For each, whether the gradients differed after the backward pass, and whether they did at the update."""
    for point, values in suspect.timeline.series(suspect.name, GRADIENT, suspect.replicas).items():
        passes = {rank: suspect.replicas[rank].passes_before(point) for rank in values}
        if point < suspect.parting.point and all(passes.values()):
            yield differ({rank: _gradient(suspect, rank, own[-1]) for rank, own in passes.items()}), differ(values)


def _is_reduced_after_backward(suspect: Suspect) -> bool:
    return any(after_pass and not at_update for after_pass, at_update in _earlier_turns(suspect))


def _is_reduced_in_backward(suspect: Suspect) -> bool:
    return suspect.has_majority and any(not after_pass for after_pass, _ in _earlier_turns(suspect))


def _past_ddp(suspect: Suspect) -> Cause | None:
    rank = suspect.pair[0]
    wrapping, passes = suspect.replicas[rank].held[suspect.name].wrapping, suspect.passes(rank)
    if wrapping is None or not passes:
        return None
    wrapped = wrapping.lines, "the model is wrapped here"
    if wrapping.standing is Standing.LATE:
        summary = (
            f"{suspect.name} was added or unfrozen after DDP had wrapped the model, so its gradient is not reduced."
        )
        return _cause(
            suspect, "late", summary, suspect.made(), wrapped, (passes[-1].lines, "its gradient is made here")
        )
    gradients = [None, *(_gradient(suspect, rank, moment) for moment in passes)]
    last = max((i for i in range(len(passes)) if gradients[i] != gradients[i + 1]), default=len(passes) - 1)
    backward = passes[last].lines, "this backward pass reduces nothing"
    forward = _last_forward(passes[: last + 1], wrapping.wrapper)
    if forward is None or forward.route is Route.BYPASSED:
        summary = "The forward pass does not go through the DDP wrapper, so the gradients are not reduced."
        called = forward.lines if forward else (), "calls the model inside the wrapper"
        return _cause(suspect, "bypassed", summary, called, backward, wrapped)
    if forward.route is Route.NO_SYNC:
        summary = "The step's last forward pass runs under no_sync(), so its gradients are not reduced."
        entered = forward.no_sync_lines, "no_sync() begins here"
        return _cause(suspect, "no-sync", summary, entered, (forward.lines, "the last forward pass"), backward)
    if suspect.has_majority:
        return None
    summary = f"{suspect.subject} was not reduced in this backward pass, although a forward pass went through DDP."
    return _cause(
        suspect, "unfinished", summary, backward, (forward.lines, "the last forward pass through DDP"), wrapped
    )


def _last_forward(passes: list[Moment], wrapper: int) -> Forward | None:
    forwards = (forward for moment in reversed(passes) for forward in reversed(moment.forwards))
    return next((forward for forward in forwards if forward.wrapper == wrapper), None)


def never_reduced(suspect: Suspect) -> Cause:
    """For a gradient that no collective has touched between the backward pass and the update."""
    rank = suspect.pair[0]
    replica, passes = suspect.replicas[rank], suspect.passes(rank)
    number = replica.held[suspect.name].number
    reductions = [r for moment in replica.moments for r in moment.reductions if r.part == GRADIENT]
    own = next((reduction for reduction in reductions if reduction.number == number), None)
    backward = passes[-1].lines if passes else (), "each rank makes its own gradient here"
    update = suspect.moment(rank).lines, "and updates with it here"
    if own is not None or suspect.parting.share.basis is not Basis.BEGAN_EQUAL:
        summary = f"{suspect.subject} was not all-reduced between the last backward pass and this update."
        reduced = own.lines if own else (), "it is all-reduced here at other times"
        return _cause(suspect, "unreduced", summary, reduced, backward, update)
    summary = f"{suspect.name} began equal on the ranks, but nothing synchronises it or its gradient."
    if reductions:
        others = reductions[0].lines, "other gradients are all-reduced here"
        return _cause(suspect, "unreduced", summary, others, suspect.made(), backward, update)
    wrappings = [held.wrapping for held in replica.held.values() if held.wrapping and held.wrapping.lines]
    if wrappings:
        wrapped = wrappings[0].lines, "what is wrapped here does not include it"
        return _cause(suspect, "outside", summary, suspect.made(), wrapped, update)
    return _cause(suspect, "outside", summary, backward, update, suspect.made())


def other_settings(suspect: Suspect) -> tuple[str, str, str] | None:
    """A setting with which the pair updated differently, and its two values."""
    ours, theirs = (suspect.group(rank) for rank in suspect.pair)
    if suspect.parting.point.at is not At.DONE or suspect.parting.part == GRADIENT or not (ours and theirs):
        return None
    keys = (key for key, value in ours.settings.items() if theirs.settings.get(key, value) != value)
    return next(((key, ours.settings[key], theirs.settings[key]) for key in keys), None)
