"""Process groups, and the store through which their ranks found each other."""

from __future__ import annotations

import datetime
import weakref
from typing import Any

import torch.distributed as dist

# They live as long as the job's group. To end one sooner could cut off its last message.
_twins: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def is_in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def gloo_twin(group: Any, timeout: float) -> Any:
    """Not by new_group(), which needs the other ranks too, or that these have each made equally many groups."""
    group = dist.group.WORLD if group is None else group
    twins = _twins.setdefault(group, [])
    store = dist.PrefixStore(f"samebits/{len(twins)}", group.get_group_store())  # type: ignore[attr-defined]
    twins.append(dist.ProcessGroupGloo(store, group.rank(), group.size(), datetime.timedelta(seconds=timeout)))
    return twins[-1]


def ranks_of(group: Any) -> tuple[int, ...]:
    """Empty for a group that torch.distributed does not know."""
    try:
        return tuple(sorted(dist.get_process_group_ranks(group)))
    except (KeyError, ValueError):
        return ()


def default_store() -> tuple[Any, int] | None:
    """With the world size. None outside a process group."""
    if not is_in_group():
        return None
    return dist.distributed_c10d._get_default_store(), dist.get_world_size()


def rank_in_group(boxed_group: Any) -> int:
    return dist.ProcessGroup.unbox(boxed_group).rank()
