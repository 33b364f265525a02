"""The one private class in the index of torch.distributed.checkpoint."""

from __future__ import annotations

from typing import Any


def storage_info(file: str, start: int, size: int) -> Any:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, start, size)
