"""What torch's wrappers for distributed training know about the tensors in them. Nothing here communicates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

DDP_FORWARD = "_pre_forward"  # the composable replicate() calls this too, and never forward()
FSDP_MODULE = "torch.distributed.fsdp.fully_sharded_data_parallel"


def ranks_of(group: Any) -> tuple[int, ...]:
    """Empty for a group that torch.distributed does not know."""
    try:
        return tuple(sorted(dist.get_process_group_ranks(group)))
    except (KeyError, ValueError):
        return ()


def reduced_by(ddp: Any) -> list[torch.Tensor]:
    """The weights whose gradients a DDP wrapper that has just been made will reduce."""
    return [weight for weight in (*ddp._module_parameters, *ddp._delay_all_reduce_params) if weight.requires_grad]


def ignored_by(ddp: Any) -> set[str]:
    return set(ddp.parameters_to_ignore)


def runs_local_sgd(ddp: Any) -> bool:
    return any(type(state).__name__ == "PostLocalSGDState" for _, state in ddp._comm_hooks)


def syncs_gradients(ddp: Any) -> bool:
    return bool(ddp.require_backward_grad_sync)


def holders_of_shard(dtensor: Any) -> tuple[int, ...]:
    """The ranks whose local part of a DTensor is this rank's."""
    mesh = dtensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return ()
    places = zip(dtensor.placements, coordinate, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else place for placement, place in places)
    return tuple(sorted(mesh.mesh[index].reshape(-1).tolist()))


def fsdp_shards(fsdp: Any) -> Iterator[tuple[torch.Tensor, tuple[int, ...]]]:
    """Each weight of one FullyShardedDataParallel unit, with the ranks that hold the same shard of it."""
    if (handle := getattr(fsdp, "_handle", None)) is None:
        return
    group = getattr(fsdp, "_inter_node_pg", None) if handle.uses_sharded_strategy else fsdp.process_group
    ranks = (dist.get_rank(),) if group is None else ranks_of(group)
    for weight in (handle.flat_param, *(handle.flat_param._params or ())):
        yield weight, ranks
