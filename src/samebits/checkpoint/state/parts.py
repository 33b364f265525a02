"""What every kind of state has in common: it is captured as a tree, fitted to the job, and only then loaded."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ... import torch_private
from ...fingerprints.definition import dtype_name
from ...fingerprints.tensors import has_data
from ...model.errors import CheckpointMismatchError
from ...model.wording import first_few
from ...torch_private.tensors import version_of
from ..buffers import ask_for_huge_pages
from ..stored.manifest import Item
from .values import device_of_kind

Mark = tuple["weakref.ref[torch.Tensor]", int]
_SHOWN = 5


@dataclass(frozen=True)
class Origin:
    """How the job that saved a checkpoint stands to this one."""

    same_world: bool
    is_new_rank: bool
    varying: frozenset[str]  # the keys in which its ranks differed


class Part:
    """The state under one key."""

    def capture(self) -> Any:
        raise NotImplementedError

    def fit(self, saved: Any, origin: Origin) -> None:
        """Change nothing. Raise if it cannot be loaded; else say where its tensors go, if not into fresh memory."""

    def load(self, saved: Any, origin: Origin) -> None:
        """By now each `Stored` has been replaced by its target, which holds its bits."""


@dataclass(eq=False)
class Stored:
    """A tensor in a checkpoint."""

    item: Item
    target: torch.Tensor | None = None

    def __str__(self) -> str:
        return form(self.item.dtype, self.item.shape)

    def has_form_of(self, live: torch.Tensor) -> bool:
        return live.shape == self.item.shape and dtype_name(live.dtype) == self.item.dtype

    def change_from(self, live: torch.Tensor) -> str:
        return f"{self.item.key} is {self} in the checkpoint but {form(dtype_name(live.dtype), live.shape)} here"

    def go_into(self, live: torch.Tensor) -> None:
        if not has_data(torch_private.local_part(live)):
            raise CheckpointMismatchError(f"{self.item.key} has no memory here; call to_empty() before restore()")
        self.target = live

    def allocate(self, like: Any = None) -> torch.Tensor:
        """On the device and the mesh of `like`. Strides are the saved ones, since kernels round by them."""
        item, dtype = self.item, getattr(torch, str(self.item.dtype))
        if torch_private.is_dtensor(like) and (item.placements or item.shape):
            self.target = _on_mesh_of(like, item, dtype)
        else:
            follows = like is not None and (item.device != "cpu" or item.shape == like.shape != ())
            device = like.device if follows else device_of_kind(item.device)
            order = item.order or range(len(item.shape))
            self.target = torch.empty_permuted(item.shape, tuple(order), dtype=dtype, device=device)
        local = torch_private.local_part(self.target)
        if local.is_cpu:
            ask_for_huge_pages(local.data_ptr(), local.nbytes)
        return self.target


def _on_mesh_of(like: Any, item: Item, dtype: torch.dtype) -> torch.Tensor:
    from torch.distributed import tensor

    if like.shape == item.shape:
        return torch.empty_like(like, dtype=dtype)
    mesh, kinds = like.device_mesh, {"R": tensor.Replicate(), "P": tensor.Partial()}
    saved = item.placements if len(item.placements) == mesh.ndim else ("R",) * mesh.ndim
    placements = [kinds.get(text) or tensor.Shard(int(text[1:])) for text in saved]
    return tensor.empty(item.shape, dtype=dtype, device_mesh=mesh, placements=placements)


def mark_of(tensor: torch.Tensor) -> Mark:
    return weakref.ref(tensor), version_of(tensor)


def is_as_marked(tensor: torch.Tensor, mark: Mark | None) -> bool:
    """Whether it is the same tensor, and has not been written to since."""
    return mark is not None and mark[0]() is tensor and mark[1] == version_of(tensor)


def form(dtype: str | None, shape: Iterable[int]) -> str:
    return f"{dtype}{list(shape)}"


def key_changes(name: str, saved: Iterable[object], live: Iterable[object]) -> list[str]:
    saved_keys, live_keys = dict.fromkeys(saved), dict.fromkeys(live)
    lacking = [f"{name}{key}" for key in live_keys if key not in saved_keys]
    surplus = [f"{name}{key}" for key in saved_keys if key not in live_keys]
    changes = [(lacking, "the checkpoint has no {}"), (surplus, "only the checkpoint has {}")]
    return [text.format(first_few(keys, _SHOWN)) for keys, text in changes if keys]


def refuse(changes: list[str]) -> None:
    if changes:
        more = f"; and {len(changes) - _SHOWN} more" if len(changes) > _SHOWN else ""
        raise CheckpointMismatchError("; ".join(changes[:_SHOWN]) + more)
