"""Sorts what the user has given into parts, in the order in which they must be loaded."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from ... import torch_private
from ...model.errors import CheckpointError, CheckpointWarning, UsageError
from ...parallel.data_parallel import InvariantDataParallel
from ...parallel.sampler import InvariantSampler
from ...torch_private.fsdp import has_unreduced_gradients
from ...torch_private.modules import run_first
from ..interruptions import USE_A_FLAG
from ..stored.manifest import OWN
from .buckets import Buckets
from .containers import ContainerPart, Histories
from .generators import is_generator
from .gradients import Gradients
from .loaders import follow
from .modules import ModulePart, TransientBuffers, Within, walk, weights_of
from .objects import GeneratorPart, GlobalGenerators, Kinds, LoaderPart, ObjectPart, TensorPart
from .optimizers import OptimizedWeights, OptimizerPart, Settings, stepping_core, tensors_owned_by, weights_in
from .parts import Part


class Holdings:
    def __init__(self, state: Mapping[str, Any], before_step: Callable[[], None] | None) -> None:
        if not isinstance(state, Mapping) or not state:
            raise UsageError('give the Checkpointer a dict of what to save, such as {"model": model}')
        for name in state:
            if not isinstance(name, str) or name.partition(".")[0] in ("", OWN):
                raise UsageError(f"{name!r} cannot be a name in a checkpoint: it must be text, and not {OWN!r}")
        self._holders = dict(entry for name, holder in state.items() for entry in _holders_in(name, holder))
        self.names = list(self._holders)
        self._optimizers: dict[str, Optimizer] = self._of_type(Optimizer)
        self._positions = {name: follow(loader, name) for name, loader in self._of_type(DataLoader).items()}
        self._containers: dict[str, ContainerPart] = self._of_type(ContainerPart)
        self._buckets, self._transient = Buckets(), TransientBuffers()
        self._gradients, self._before_step = Gradients(self._buckets.views), before_step
        cores = {name: stepping_core(optimizer) for name, optimizer in self._optimizers.items()}
        self._hooked = {name: core for name, core in cores.items() if "defaults" in vars(core)}
        self.in_mid_step: set[str] = set()
        self._hooks = [hook for name, core in self._hooked.items() for hook in self._hook(name, core)]
        self.parts()  # so that buffers are seen before they change

    def capture(self) -> dict[str, Any]:
        if self.in_mid_step:
            raise CheckpointError(
                f"{min(self.in_mid_step)} has not finished its step(), so the state is half updated. {USE_A_FLAG}"
            )
        parts = self.parts()
        if unmade := [name for name, weight in self._gradients.weights.items() if is_lazy(weight)]:
            raise CheckpointError(f"cannot save {unmade[0]}: its lazy module has not made it yet")
        if any(has_unreduced_gradients(module) for _, _, module in self._within):
            message = (
                "A resume from this checkpoint will not be exact: FSDP holds gradients that it has not reduced. Save "
                "after a step, or leave set_requires_gradient_sync() on."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=4)
        users = {name: parts.pop(name).capture() for name in self.names}  # the order of the files
        return users | {name: part.capture() for name, part in parts.items()}

    def addresses_of_optimized(self) -> set[int]:
        tensors = [tensor for optimizer in self._hooked.values() for tensor in tensors_owned_by(optimizer)]
        if {torch.Tensor, torch.nn.Parameter}.issuperset(map(type, tensors)):
            with contextlib.suppress(RuntimeError):  # one of them is sparse
                return set(map(torch.Tensor.data_ptr, tensors))
        return {local.data_ptr() for local in map(torch_private.local_part, tensors) if local.layout is torch.strided}

    def parts(self) -> dict[str, Part]:
        """Made for each use, since a model may gain and lose modules."""
        within = {name: list(walk(module, f"{name}.")) for name, module in self._of_type(torch.nn.Module).items()}
        self._within: Within = [entry for entries in within.values() for entry in entries]
        weights = weights_of(self._within) | {n: t for n, t in self._of_type(torch.Tensor).items() if t.is_leaf}
        names = {id(weight): name for name, weight in reversed(weights.items())}
        unnamed = {
            f"{name}.{number}": weight
            for name, optimizer in self._optimizers.items()
            for number, weight in enumerate(weights_in(optimizer))
            if id(weight) not in names
        }
        self._gradients.weights = {name: w for name, w in weights.items() if names[id(w)] == name} | unnamed
        self._buckets.names = names
        self._transient.look_at(self._within)
        any_weight = next(iter(weights.values()), None)
        users = {name: self._part(name, holder, within.get(name), any_weight) for name, holder in self._holders.items()}
        in_order = sorted(users.items(), key=lambda entry: _ORDER.index(type(entry[1])))
        return {
            f"{OWN}.kinds": Kinds(self._of_type((Optimizer, LRScheduler))),
            f"{OWN}.ddp": self._buckets,
            f"{OWN}.containers": Histories(self._containers),
            **{name: part for name, part in in_order if isinstance(part, ModulePart)},
            **{
                f"{OWN}.weights.{n}": OptimizedWeights(n, optimizer, names) for n, optimizer in self._optimizers.items()
            },
            **dict(in_order),
            f"{OWN}.buffers": self._transient,
            f"{OWN}.gradients": self._gradients,
            GlobalGenerators.KEY: GlobalGenerators(),
        }

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for position in self._positions.values():
            position.close()

    def _hook(self, name: str, optimizer: Optimizer) -> list[RemovableHandle]:
        def before(*_: object) -> None:
            if self._before_step is not None:
                self._before_step()
            self.in_mid_step.add(name)

        def after(*_: object) -> None:
            self.in_mid_step.discard(name)
            self._gradients.after_step(name, optimizer)

        run_first(last := optimizer.register_step_post_hook(_uncompiled(after)))  # the user's own may save
        return [optimizer.register_step_pre_hook(_uncompiled(before)), last]

    def _part(self, name: str, holder: Any, within: Within | None, any_weight: torch.Tensor | None) -> Part:
        if within is not None:
            return ModulePart(name, holder, within)
        if name in self._optimizers:
            return OptimizerPart(name, holder)
        if isinstance(holder, ContainerPart):
            holder.weight = any_weight
            return holder
        if name in self._positions:
            return LoaderPart(self._positions[name])
        if isinstance(holder, torch.Tensor):
            return TensorPart(name, holder)
        return GeneratorPart(name, holder) if is_generator(holder) else ObjectPart(name, holder, any_weight)

    def _of_type(self, kind: type | tuple[type, ...]) -> dict[str, Any]:
        return {name: holder for name, holder in self._holders.items() if isinstance(holder, kind)}


_ORDER = (ModulePart, TensorPart, OptimizerPart, ObjectPart, ContainerPart, LoaderPart, GeneratorPart)


def _is_holder(value: object) -> bool:
    has_state = callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))
    return has_state or isinstance(value, DataLoader) or is_generator(value)


def _holders_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    inner = dict(items)
    if type(value).__name__ == "ZeroRedundancyOptimizer":  # its own state_dict() would gather all on one rank
        yield from ((name, value.optim), (f"{name}.settings", Settings(value)))
    elif isinstance(getattr(value, "batch_sampler", value), InvariantDataParallel | InvariantSampler):
        return  # the step is all their state
    elif _is_holder(value) or isinstance(value, torch.Tensor):
        yield name, value
    elif any(map(_is_holder, inner.values())):
        yield from (entry for key, item in inner.items() for entry in _holders_in(f"{name}.{key}", item))
    elif isinstance(value, dict) and (hasattr(value, "_metadata") or value.keys() == {"state", "param_groups"}):
        raise UsageError(f"{name} is what state_dict() returned; give the Checkpointer the object itself")
    elif isinstance(value, dict | list):
        yield name, ContainerPart(name, value)
    elif value is not None:
        raise UsageError(
            f"{name} is a {type(value).__name__}, which restore() could not set. Give an object with state_dict() and "
            f'load_state_dict(), or keep it in a dict that restore() refills: {{"progress": progress}}'
        )


def _uncompiled(hook: Callable[..., None]) -> Callable[..., None]:
    """torch.compile of an optimizer's step must call the hook, not trace it."""
    disabled: Callable[..., None] = torch.compiler.disable(hook)
    return disabled
