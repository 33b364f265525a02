"""The settings that a position depends on, and what is left of one when they change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import distributed

from ....torch_private import iterators
from ....torch_private.groups import is_in_group
from ....torch_private.iterators import Loader
from .epoch import has_stock_sampler, is_stream

RANKS, _BATCH_SIZE = "the number of ranks", "the batch size"


def shape_of(loader: Loader) -> dict[str, Any]:
    return {
        "the kind of loader": [is_stream(loader), iterators.is_stateful(loader)],
        "the dataset's length": None if is_stream(loader) else _length_of(loader.dataset),
        _BATCH_SIZE: loader.batch_size,
        RANKS: _ranks(),
        "drop_last": loader.drop_last,
        "the number of workers": loader.num_workers,
        "persistent_workers": loader.persistent_workers,
    }


def same_share(delivered: int, length: int | None, shape: Mapping[str, Any], loader: Loader) -> int:
    """How many of the loader's batches make up what `delivered` did before."""
    now = batches_in(loader)
    if length and now is not None:
        return delivered * now // length
    samples: int = delivered * (shape[_BATCH_SIZE] or 1) * shape[RANKS]
    return samples // ((loader.batch_size or 1) * _ranks())


def batches_in(loader: Loader) -> int | None:
    """A custom sampler is not asked: its __len__ may draw, take long, or be a guess."""
    return _length_of(loader) if has_stock_sampler(loader) and not is_stream(loader) else None


def _ranks() -> int:
    return distributed.get_world_size() if is_in_group() else 1


def _length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
