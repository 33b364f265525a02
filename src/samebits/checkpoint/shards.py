"""A rank's part of a tensor, and the sums of such parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import torch_private
from ..fingerprints.sums import WHOLE
from ..fingerprints.tensors import run_positions
from ..torch_private.dtensors import shard_of


class Local(NamedTuple):
    tensor: torch.Tensor
    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    placements: tuple[str, ...] = ()

    @property
    def positions(self) -> Sequence[int]:
        """Of its unbroken runs among the bytes of the whole."""
        shape = self.tensor.shape
        if shape == self.whole or 0 in shape:
            return WHOLE
        return run_positions(shape, self.offsets, self.whole, self.tensor.element_size())


def local_of(tensor: torch.Tensor) -> Local:
    shape = tuple(tensor.shape)
    if type(tensor) is torch.Tensor or not torch_private.is_dtensor(tensor):
        return Local(tensor, shape, (0,) * len(shape))
    local = torch_private.local_tensor(tensor)
    if tensor.device_mesh.get_coordinate() is None:  # type: ignore[attr-defined]
        local = local.new_empty((0,) * max(len(shape), 1))
    return Local(local, shape, *shard_of(tensor))
