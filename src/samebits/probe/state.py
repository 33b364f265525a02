"""Finds the tensors and generators that make up the state of training."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from .modules import Census, Named


def weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def gradients_of(weights: Iterable[torch.Tensor]) -> Iterator[tuple[torch.Tensor, Any]]:
    return ((weight, weight.grad) for weight in weights if weight.is_leaf)


def optimizer_state(optimizer: torch.optim.Optimizer, census: Census) -> Named:
    states = census.named((weight, optimizer.state.get(weight)) for weight in weights_of(optimizer))
    return [
        (f"{name}/{key}", value)
        for name, state in states
        for key, value in (state.items() if isinstance(state, (dict, Mapping)) else [("state", state)])
    ]


def settings_of(optimizer: torch.optim.Optimizer) -> Named:
    return [("learning rates", [group.get("lr") for group in optimizer.param_groups])]


def graph_nodes(outputs: Iterable[Any]) -> Iterator[Any]:
    """Every autograd node behind `outputs`, depth first."""
    waiting = [output.grad_fn if isinstance(output, torch.Tensor) else output.node for output in outputs]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [following for following, _ in reversed(node.next_functions)]


def graph_leaves(outputs: Iterable[Any]) -> list[torch.Tensor]:
    return [node.variable for node in graph_nodes(outputs) if type(node).__name__ == "AccumulateGrad"]


def is_dry_run(values: Iterable[Any]) -> bool:
    """A pass on the meta device, as for counting FLOPs, computes nothing."""
    return any(isinstance(value, torch.Tensor) and value.is_meta for value in values)


def is_capturing_graph() -> bool:
    """Any work of ours would become part of the CUDA graph, or break its capture."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def generator_states() -> Named:
    """The global generators' states. Reading them draws nothing, and imports and initialises nothing."""
    states: Named = [("torch", torch.get_rng_state())]
    if torch.cuda.is_initialized():
        states.append(("torch.cuda", torch.cuda.get_rng_state()))
    if (random := sys.modules.get("random")) and hasattr(random, "getstate"):
        states.append(("python", array("L", random.getstate()[1]).tobytes()))
    if (numpy_random := sys.modules.get("numpy.random")) and hasattr(numpy_random, "get_state"):
        words = numpy_random.get_state(legacy=False)["state"].values()
        states.append(("numpy", [word.tobytes() if hasattr(word, "tobytes") else word for word in words]))
    return states


def tensors_in(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a nest of containers, each with its path."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif depth < 8 and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{name}.{key}" if name else str(key), depth + 1)
