"""Private parts of DCP, DDP, FSDP and tensors that the Checkpointer needs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from . import is_dtensor, local_tensor, shard_offsets


def storage_info(file: str, start: int, size: int) -> Any:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, start, size)


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write that autograd knows of. A tensor made in inference mode has none."""
    try:
        return tensor._version + (local_tensor(tensor)._version if is_dtensor(tensor) else 0)
    except RuntimeError:
        return 0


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


def run_first(hook: Any) -> None:
    """Of the handle that registering a hook has returned."""
    hook.hooks_dict_ref().move_to_end(hook.id, last=False)


def transient_buffers(module: torch.nn.Module) -> set[str]:
    """The names of its own buffers that state_dict() leaves out."""
    return getattr(module, "_non_persistent_buffers_set", set())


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


# DDP's buckets


def rounds_by_bucket(ddp: Any) -> bool:
    """The sum of two is the same in any order. With find_unused_parameters alone, the buckets never change."""
    is_fixed = (ddp.find_unused_parameters and not ddp.static_graph) or ddp._use_python_reducer
    return hasattr(ddp, "reducer") and not is_fixed and (ddp.process_group.size() > 2 or bool(ddp._comm_hooks))


def sort_buckets(ddp: Any) -> bool:
    """Whether they are in their final order. Once that is known, this does what the next forward pass would."""
    if not ddp._has_rebuilt_buckets and ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True
    return bool(ddp._has_rebuilt_buckets)


def buckets_of(ddp: Any) -> list[list[int]]:
    """The numbers of the weights in each."""
    numbers = {id(weight): number for number, weight in enumerate(ddp._build_params_for_reducer()[0])}
    return [[numbers[id(w)] for w in bucket.parameters()] for bucket in ddp.reducer._get_zeros_like_grad_buckets()]


def gradients_in_buckets(ddp: Any) -> list[int]:
    """The numbers of those that are views of a bucket. DDP divides these, and multiplies others by the reciprocal."""
    if not ddp.gradient_as_bucket_view or ddp.static_graph or ddp._use_python_reducer:
        return []
    weights = ddp._build_params_for_reducer()[0]
    return [number for number, weight in enumerate(weights) if weight.grad is not None and weight.grad._is_view()]


def rehearse_backward(ddp: Any, order: Sequence[int] | None = None) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Let the reducer see zero gradients arrive in this order. No module runs, and no hook of a weight.

    Returns each weight with the gradient that the reducer gave it, though it has its own back.
    """
    weights, are_sparse = ddp._build_params_for_reducer()
    kept = [weight.grad for weight in weights]
    for weight, is_sparse in zip(weights, are_sparse, strict=True):
        weight.grad = torch.zeros_like(weight).to_sparse(1) if is_sparse else torch.zeros_like(weight)

    def arrive(_: torch.Tensor) -> None:
        for number in range(len(weights)) if order is None else order:
            ddp.reducer._autograd_hook(number)

    with torch.enable_grad():
        root = torch.zeros((), device=weights[0].device, requires_grad=True)
        root.register_hook(arrive)
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([w.view_as(w) for w in weights] if ddp.find_unused_parameters else [])
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward((root,), (torch.zeros_like(root),), False, False, (), True, True)
    given = [(weight, weight.grad) for weight in weights]
    for weight, gradient in zip(weights, kept, strict=True):
        weight.grad = gradient
    return given
