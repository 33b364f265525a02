"""The key-value store through which the ranks found each other."""

from __future__ import annotations

from typing import Any

import torch


def default_store() -> tuple[Any, int] | None:
    """With the world size. None outside a process group."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    return torch.distributed.distributed_c10d._get_default_store(), torch.distributed.get_world_size()
