"""Lines up the names of two checkpoints of which one holds the other under some key."""

from __future__ import annotations

import collections
from collections.abc import Collection

from .reading.tensors import StoredTensor
from .reading.values import Leaves

_MAX_LEVELS = 8


def enclosing_keys(first: Leaves, second: Leaves) -> tuple[str, str]:
    """What to put before the names of each, such as "model" or "module". For one of them, or both, that is nothing."""
    ours, theirs = ([name for name, leaf in side.items() if isinstance(leaf, StoredTensor)] for side in (first, second))
    if not set(ours).isdisjoint(theirs):
        return "", ""
    (before_first, matches), (before_second, other_matches) = _best_key(theirs, set(ours)), _best_key(ours, set(theirs))
    return (before_first, "") if matches >= other_matches else ("", before_second)


def _best_key(outer: Collection[str], inner: Collection[str]) -> tuple[str, int]:
    """It must hold most of the inner names: `weight` alone is the end of almost any name."""
    keys: collections.Counter[str] = collections.Counter()
    for name in outer:
        parts = name.split(".", _MAX_LEVELS)
        keys.update(".".join(parts[:cut]) for cut in range(1, len(parts)) if ".".join(parts[cut:]) in inner)
    key, matches = max(keys.items(), key=lambda item: item[1], default=("", 0))
    return (key, matches) if 2 * matches > len(inner) else ("", 0)
