"""Finds what would make the bits depend on the number of ranks, before it does."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from .. import torch_private
from ..model.errors import ParallelError, ParallelWarning

_Kind = TypeVar("_Kind")
_IN_PLACE_OF = "InvariantDataParallel takes its place, so give it the plain model"
_REFUSED = {  # by name, since importing FSDP takes a second
    "DistributedDataParallel": f"is wrapped in DistributedDataParallel. {_IN_PLACE_OF}",
    "DDP": f"has gone through replicate(). {_IN_PLACE_OF}",
    "DataParallel": f"is wrapped in DataParallel. {_IN_PLACE_OF}",
    "FullyShardedDataParallel": "is sharded by FSDP, but every rank must hold the whole model",
    "FSDPModule": "is sharded by FSDP, but every rank must hold the whole model",
    "SyncBatchNorm": "is a SyncBatchNorm, whose statistics depend on the number of ranks. Use plain BatchNorm",
}


def require_plain(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        for kind in type(module).__mro__:
            if kind.__name__ in _REFUSED and kind.__module__.startswith("torch."):
                raise ParallelError(f"{name or 'the model'} {_REFUSED[kind.__name__]}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if is_lazy(tensor) or tensor.is_meta:
            raise ParallelError(f"{name} has no values yet. Run one forward pass, or load it, on every rank first")
        if torch_private.is_dtensor(tensor):
            raise ParallelError(f"{name} is a DTensor, but every rank must hold the whole model")


def require_no_wrapper_around(weights: Collection[torch.Tensor]) -> None:
    ours = set(map(id, weights))

    def is_wrapped() -> bool:
        return any(not ours.isdisjoint(map(id, wrapper.parameters())) for wrapper in alive(DistributedDataParallel))

    if is_wrapped():
        gc.collect()  # the program may have dropped it
        if is_wrapped():
            raise ParallelError(f"the model is also wrapped in DistributedDataParallel. {_IN_PLACE_OF}")


def alive(kind: type[_Kind]) -> list[_Kind]:
    """Nothing leads from a model to its wrapper or its scaler. This is slow, so it is done once."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def require_alike(descriptions: Sequence[Mapping[str, Any]], advice: str) -> None:
    if difference := _first_difference(descriptions):
        raise ParallelError(f"{difference}. {advice}")


def warn_of_other_platforms(platforms: Sequence[Mapping[str, Any]]) -> None:
    if difference := _first_difference(platforms):
        warnings.warn(f"The bits may depend on who does the work, since {difference}.", ParallelWarning, stacklevel=3)


def platform_of(devices: Collection[torch.device]) -> dict[str, Any]:
    names = {
        torch.backends.cpu.get_cpu_capability()
        if device.type == "cpu"
        else getattr(torch.get_device_module(device), "get_device_name", lambda device: device.type)(device)
        for device in devices
    }
    return {"torch's version": str(torch.__version__), "the kind of device": ", ".join(sorted(names))}


def _first_difference(descriptions: Sequence[Mapping[str, Any]]) -> str | None:
    first = descriptions[0]
    for rank, other in enumerate(descriptions):
        for key in {**first, **other} if other != first else ():
            if first.get(key) != other.get(key):
                return f"{key} is {first.get(key, 'missing')} on rank 0, but {other.get(key, 'missing')} on rank {rank}"
    return None
