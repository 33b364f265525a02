"""What FSDP knows of its shards and their gradients. Nothing here communicates."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .groups import ranks_of

FSDP_MODULE = "torch.distributed.fsdp.fully_sharded_data_parallel"


def fsdp_shards(fsdp: Any) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    """Each weight of one FullyShardedDataParallel unit, with the ranks that hold the same shard of it."""
    if (handle := getattr(fsdp, "_handle", None)) is None:
        return
    group = getattr(fsdp, "_inter_node_pg", None) if handle.uses_sharded_strategy else fsdp.process_group
    ranks = (dist.get_rank(),) if group is None else ranks_of(group)
    for weight in (handle.flat_param, *(handle.flat_param._params or ())):
        yield weight, ranks


def has_unreduced_gradients(module: torch.nn.Module) -> bool:
    """FSDP2 keeps those out of `.grad` while its gradient sync is off."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(module, fsdp.FSDPModule):
        return False
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return any(
        weight.unsharded_accumulated_grad is not None
        or getattr(getattr(weight, "_unsharded_param", None), "grad", None) is not None
        for group in filter(None, groups)
        for weight in group.fsdp_params
    )
