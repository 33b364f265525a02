"""Private parts of DataLoader, DDP and DTensor that the proof of a resume needs."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree

LoaderIterator: type = torch.utils.data.dataloader._BaseDataLoaderIter


def like_distributed(local: torch.Tensor, dtensor: Any) -> torch.Tensor:
    """`local` as this rank's part of a tensor that is laid out like `dtensor`."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        local, dtensor.device_mesh, dtensor.placements, shape=dtensor.shape, stride=dtensor.stride()
    )


def settle_buckets(ddp: Any, args: Any, kwargs: Any) -> None:
    """DDP sorts its buckets by the order in which its first backward pass gave the gradients. Make that pass."""
    was_syncing, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, True
    outputs = _pytree.tree_leaves(ddp(*args, **kwargs))
    torch.stack([o.float().sum() for o in outputs if isinstance(o, torch.Tensor) and o.requires_grad]).sum().backward()
    ddp.require_backward_grad_sync = was_syncing
