"""Sorts dumps into jobs and ranks. A dump does not hold its rank: PyTorch puts that at the end of its name."""

from __future__ import annotations

import functools
import os
import re
from collections import defaultdict
from collections.abc import Sequence

from .reading import Dump

_NAME = re.compile(r"(.*?)(\d{1,7})(?:\.[A-Za-z]\w*)*")


@functools.lru_cache(maxsize=4096)
def ranks_in(text: str) -> tuple[int, ...]:
    return tuple(int(rank) for rank in re.findall(r"\d{1,7}", text))


def sorted_into_jobs(dumps: Sequence[Dump]) -> tuple[list[dict[int, Dump]], list[Dump]]:
    """And those whose rank is not known. Folders are of one job, as those of its nodes are, unless a rank repeats."""
    folders = defaultdict[tuple[str, str], dict[int, Dump]](dict)
    unplaced = []
    for dump in dumps:
        folder, name = os.path.split(dump.file)
        match, possible = _NAME.fullmatch(name), _possible_ranks(dump)
        if match and (not possible or int(match[2]) in possible):
            folders[match[1], folder][int(match[2])] = dump
        elif len(possible) == 1:
            folders["", folder][min(possible)] = dump
        else:
            unplaced.append(dump)
    jobs: list[dict[int, Dump]] = []
    for ranks in folders.values():
        if jobs and jobs[-1].keys().isdisjoint(ranks):
            jobs[-1] |= ranks
        else:
            jobs.append(ranks)
    return jobs, unplaced


def _possible_ranks(dump: Dump) -> set[int]:
    """A rank is in each of its groups."""
    groups = sorted(filter(None, map(ranks_in, dump.members.values())), key=len)
    return set(groups[0]).intersection(*groups[1:4]) if groups else set()
