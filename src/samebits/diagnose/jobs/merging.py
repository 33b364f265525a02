"""Puts together the episodes that are of one failure, as when each rank or node has a log of its own."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from .signs import Episode

_NEAR_SECONDS, _TIMEOUT_SECONDS = 120, 1800  # echoes come as late as the longest usual timeout
_RECENT = 50  # the groups that an episode is tried with


@dataclass
class _Group:
    whole: Episode
    files: set[str]
    ranks: set[int]
    span: tuple[float, float] | None
    has_own_fault: bool

    @staticmethod
    def of(episode: Episode) -> _Group:
        times = episode.times
        span = (min(times), max(times)) if times else None
        return _Group(episode, {episode.file}, episode.ranks, span, episode.has_own_fault)


def merged(episodes: Iterable[Episode]) -> list[Episode]:
    groups: list[_Group] = []
    parts = [_Group.of(episode) for episode in episodes if episode.has_failed]
    for part in sorted(parts, key=lambda part: part.span[0] if part.span else float("inf")):
        known = next((group for group in reversed(groups[-_RECENT:]) if _are_one(group, part)), None)
        if known is None:
            groups.append(part)
        else:
            _absorb(known, part)
    order = {id(part): number for number, part in enumerate(parts)}
    return [group.whole for group in sorted(groups, key=lambda group: order[id(group)])]


def _are_one(ours: _Group, theirs: _Group) -> bool:
    one, other = ours.whole, theirs.whole
    if (one.job and other.job and one.job != other.job) or ours.ranks & theirs.ranks:
        return False
    gap = max(ours.span[0], theirs.span[0]) - min(ours.span[1], theirs.span[1]) if ours.span and theirs.span else None
    both_have_own = ours.has_own_fault and theirs.has_own_fault
    is_echo = _only_echoes(one) or _only_echoes(other)
    if ours.files & theirs.files:  # attempts, unless the logs of several nodes were joined
        are_apart = bool(one.hosts and other.hosts) and one.hosts.isdisjoint(other.hosts)
        if not (are_apart and is_echo) and (gap is None or gap > 0):
            return False
    if gap is not None and gap > _NEAR_SECONDS + _TIMEOUT_SECONDS * is_echo:
        return False
    if is_echo or (one.job and one.job == other.job):
        return True
    if one.has_ended and other.has_ended:  # two whole stories
        return gap is not None and both_have_own and _have_a_sign_in_common(ours, theirs)
    if both_have_own:
        return not (one.has_ended or other.has_ended) and bool(ours.ranks and theirs.ranks)
    return True  # a launcher's log, and a rank's


def _only_echoes(episode: Episode) -> bool:
    return bool(episode.of_role("echo", "timeout")) and not episode.has_own_fault


def _have_a_sign_in_common(ours: _Group, theirs: _Group) -> bool:
    return bool(ours.ranks and theirs.ranks) and not ours.whole.signs.keys().isdisjoint(theirs.whole.signs)


def _absorb(group: _Group, part: _Group) -> None:
    whole, other = group.whole, part.whole
    before = len(whole.signs)
    for key, sign in other.signs.items():
        whole.add(key, sign)
    for end in other.exits.values():
        end.after += before
        whole.add_exit(end)
    whole.is_merged |= whole.file != other.file
    whole.closed |= other.closed
    whole.gpus |= other.gpus
    whole.hosts |= other.hosts
    whole.size, whole.job = max(whole.size, other.size), whole.job or other.job
    whole.has_launcher |= other.has_launcher
    whole.ends_the_rest |= other.ends_the_rest
    whole.ending = whole.ending or other.ending
    group.files |= part.files
    group.ranks |= part.ranks
    group.has_own_fault |= part.has_own_fault
    spans = [span for span in (group.span, part.span) if span]
    group.span = (min(span[0] for span in spans), max(span[1] for span in spans)) if spans else None
