"""What DistributedDataParallel knows of its weights, and the order of its buckets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

DDP_FORWARD = "_pre_forward"  # the composable replicate() calls this too, and never forward()
DDP_BROADCAST = "_distributed_broadcast_coalesced"  # waits within C++, where no Work shows


def reduced_by(ddp: Any) -> list[Tensor]:
    """The weights whose gradients a DDP wrapper that has just been made will reduce."""
    return [weight for weight in (*ddp._module_parameters, *ddp._delay_all_reduce_params) if weight.requires_grad]


def ignored_by(ddp: Any) -> set[str]:
    return set(ddp.parameters_to_ignore)


def runs_local_sgd(ddp: Any) -> bool:
    return any(type(state).__name__ == "PostLocalSGDState" for _, state in ddp._comm_hooks)


def syncs_gradients(ddp: Any) -> bool:
    return bool(ddp.require_backward_grad_sync)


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


def rehearse_backward(ddp: Any, order: Sequence[int] | None = None) -> list[tuple[Tensor, Tensor]]:
    """Let the reducer see zero gradients arrive in this order. No module runs, and no hook of a weight.

    Returns each weight with the gradient that the reducer gave it, though it has its own back.
    """
    weights, are_sparse = ddp._build_params_for_reducer()
    kept = [weight.grad for weight in weights]
    for weight, is_sparse in zip(weights, are_sparse, strict=True):
        weight.grad = torch.zeros_like(weight).to_sparse(1) if is_sparse else torch.zeros_like(weight)

    def arrive(_: Tensor) -> None:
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


def settle_buckets(ddp: Any, args: Any, kwargs: Any) -> None:
    """DDP sorts its buckets by the order in which its first backward pass gave the gradients. Make that pass."""
    was_syncing, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, True
    outputs = _pytree.tree_leaves(ddp(*args, **kwargs))
    torch.stack([o.float().sum() for o in outputs if isinstance(o, Tensor) and o.requires_grad]).sum().backward()
    ddp.require_backward_grad_sync = was_syncing
