"""A rank's part of a DTensor. Nothing here communicates."""

from __future__ import annotations

import functools
import sys
from typing import Any

from torch import Tensor


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor._api")
    return module is not None and isinstance(value, module.DTensor)


def local_part(value: Any) -> Any:
    """This rank's part of a DTensor; anything else as it is."""
    return local_tensor(value) if is_dtensor(value) else value


def local_tensor(dtensor: Any) -> Tensor:
    local: Tensor = dtensor._local_tensor
    return local


def shard_offsets(dtensor: Any) -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(dtensor.shape, dtensor.device_mesh, dtensor.placements)[1]


def shard_of(dtensor: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The offsets of the local part, and the placements as text."""
    return _shard_of(_Layout(dtensor))


class _Layout:
    def __init__(self, dtensor: Any) -> None:
        self.dtensor, self._spec = dtensor, dtensor._spec

    def __hash__(self) -> int:
        return hash(self._spec)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Layout) and bool(self._spec == other._spec)


@functools.lru_cache(maxsize=4096)
def _shard_of(layout: _Layout) -> tuple[tuple[int, ...], tuple[str, ...]]:
    dtensor, layout.dtensor = layout.dtensor, None  # the cache must not keep its memory
    placements = (f"S{p.dim}" if hasattr(p, "dim") else "R" if p.is_replicate() else "P" for p in dtensor.placements)
    return tuple(shard_offsets(dtensor)) or (0,) * dtensor.dim(), tuple(placements)


def holders_of_shard(dtensor: Any) -> tuple[int, ...]:
    """The ranks whose local part of a DTensor is this rank's."""
    mesh = dtensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return ()
    places = zip(dtensor.placements, coordinate, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else place for placement, place in places)
    return tuple(sorted(mesh.mesh[index].reshape(-1).tolist()))


def like_distributed(local: Tensor, dtensor: Any) -> Tensor:
    """`local` as this rank's part of a tensor that is laid out like `dtensor`."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        local, dtensor.device_mesh, dtensor.placements, shape=dtensor.shape, stride=dtensor.stride()
    )
