"""Why two checkpoints of one state may have other names."""

from __future__ import annotations

import collections
from collections.abc import Collection

from ..reading.tensors import StoredTensor
from ..reading.values import Leaves

_MAX_LEVELS = 8


def enclosing_keys(first: Leaves, second: Leaves) -> tuple[str, str]:
    """What to put before the names of each, such as "model" or "module". For one of them, or both, that is nothing."""
    ours, theirs = ([name for name, leaf in side.items() if isinstance(leaf, StoredTensor)] for side in (first, second))
    if not set(ours).isdisjoint(theirs):
        return "", ""
    (before_first, matches), (before_second, other_matches) = _best_key(theirs, set(ours)), _best_key(ours, set(theirs))
    return (before_first, "") if matches >= other_matches else ("", before_second)


def tied_names(holder: Leaves, other: Leaves) -> dict[str, str]:
    """For tensors that only `holder` has, a name in both that shares their memory. Safetensors keeps only one."""
    tensors = {name: leaf for name, leaf in holder.items() if isinstance(leaf, StoredTensor) and len(leaf.pieces) == 1}
    if tensors.keys() <= other.keys():
        return {}
    memory = {name: (leaf.pieces[0].layout(), leaf.shape) for name, leaf in tensors.items() if leaf.elements}
    shared = {
        place: name for name, place in memory.items() if name in other and isinstance(place[0].storage.source, str)
    }
    return {name: shared[place] for name, place in memory.items() if name not in other and place in shared}


def _best_key(outer: Collection[str], inner: Collection[str]) -> tuple[str, int]:
    """It must hold most of the inner names: `weight` alone is the end of almost any name."""
    keys: collections.Counter[str] = collections.Counter()
    for name in outer:
        parts = name.split(".", _MAX_LEVELS)
        keys.update(".".join(parts[:cut]) for cut in range(1, len(parts)) if ".".join(parts[cut:]) in inner)
    key, matches = max(keys.items(), key=lambda item: item[1], default=("", 0))
    return (key, matches) if 2 * matches > len(inner) else ("", 0)
