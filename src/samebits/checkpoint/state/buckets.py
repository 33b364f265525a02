"""The order of DDP's buckets. A new wrapper learns it in its first backward pass, and rounds otherwise until then."""

from __future__ import annotations

import gc
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...model.errors import CheckpointWarning
from ...torch_private.ddp import buckets_of, gradients_in_buckets, rehearse_backward, rounds_by_bucket, sort_buckets
from ...torch_private.groups import is_in_group
from .parts import Origin, Part


class Buckets(Part):
    def __init__(self) -> None:
        self.names: Mapping[int, str] = {}  # of the job's weights, by their ids
        self.views: dict[int, torch.Tensor] = {}  # for `Gradients`
        self._wrappers: weakref.WeakValueDictionary[str, Any] | None = None
        self._sorted: dict[str, list[list[int]]] = {}

    def capture(self) -> Any:
        if self._wrappers is None:
            self._wrappers = weakref.WeakValueDictionary(self._find_wrappers())
        for name, ddp in self._wrappers.items():
            if name not in self._sorted and rounds_by_bucket(ddp) and sort_buckets(ddp):
                self._sorted[name] = buckets_of(ddp)
        return {
            name: {
                "buckets": self._sorted.get(name),
                "syncs_buffers": ddp.require_forward_param_sync,
                "views": gradients_in_buckets(ddp),
            }
            for name, ddp in self._wrappers.items()
        }

    def load(self, saved: Any, origin: Origin) -> None:
        wrappers = self._find_wrappers()
        for name, state in saved.items() if origin.same_world else ():
            if name in wrappers:
                wrappers[name].require_forward_param_sync = state["syncs_buffers"]
            if state["buckets"] is not None and (reason := _put_in_order(wrappers.get(name), state["buckets"])):
                message = f"The resume will not be exact: DDP will sum the next gradients in another order, {reason}."
                warnings.warn(message, CheckpointWarning, stacklevel=1)
            if state["views"] and name in wrappers and wrappers[name].gradient_as_bucket_view:
                given = dict(enumerate(rehearse_backward(wrappers[name])))
                self.views.update((id(given[n][0]), given[n][1]) for n in given.keys() & state["views"])

    def _find_wrappers(self) -> dict[str, Any]:
        """By the name of the first weight in each. Users often give us the module within, so look everywhere."""
        if not is_in_group():
            return {}
        everything = gc.get_objects()
        kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, DistributedDataParallel)}
        found = {}
        for ddp in (value for value in everything if type(value) in kinds and hasattr(value, "reducer")):
            if names := [self.names[id(weight)] for weight in ddp.parameters() if id(weight) in self.names]:
                found[names[0]] = ddp
        return dict(sorted(found.items()))


def _put_in_order(ddp: Any, buckets: list[list[int]]) -> str | None:
    """The reason, if that cannot be done."""
    if ddp is None:
        return "since the model is not wrapped yet. Call restore() after DistributedDataParallel()"
    if not rounds_by_bucket(ddp) or not sort_buckets(ddp):
        if ddp.static_graph:
            return "which cannot be helped with static_graph=True"
        order = [number for bucket in buckets for number in bucket]
        if rounds_by_bucket(ddp) and sorted(order) == sorted(n for bucket in buckets_of(ddp) for n in bucket):
            rehearse_backward(ddp, order)
            sort_buckets(ddp)
    return None if sorted(buckets_of(ddp)) == sorted(buckets) else "since its options or its weights have changed"
