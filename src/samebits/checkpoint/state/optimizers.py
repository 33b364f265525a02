"""Optimizers. Their state goes by the numbers of their weights, so those must be the same weights on resuming."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ... import torch_private
from ...fingerprints.definition import dtype_name
from .objects import TensorPart
from .parts import Origin, Part, Stored, form, refuse
from .trees import leaves_by_path


def weights_in(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def tensors_owned_by(optimizer: Optimizer) -> list[torch.Tensor]:
    values = [value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values()]
    return [*weights_in(optimizer), *(value for value in values if isinstance(value, torch.Tensor))]


def stepping_core(optimizer: Any) -> Optimizer:
    """Wrappers, such as Accelerate's, have no hooks of their own."""
    while isinstance(vars(optimizer).get("optimizer"), Optimizer):
        optimizer = optimizer.optimizer
    core: Optimizer = optimizer
    return core


class OptimizerPart(Part):
    def __init__(self, name: str, optimizer: Optimizer) -> None:
        self._name, self._optimizer = name, optimizer

    def capture(self) -> Any:
        return self._optimizer.state_dict()

    def fit(self, saved: Any, origin: Origin) -> None:
        """State that is there already is filled again, which spares memory."""
        if not origin.same_world and any(key.startswith(f"{self._name}.") for key in origin.varying):
            refuse([f"its ranks held different states of {self._name}, so it needs the same number of ranks"])
        taken = {_address(weight) for weight in weights_in(self._optimizer)}
        for weight, state in self._by_weight(saved):
            live = leaves_by_path(self._optimizer.state.get(weight, {}))
            for path, stored in leaves_by_path(state).items():
                if not isinstance(stored, Stored):
                    continue
                tensor = live.get(path)
                if isinstance(tensor, torch.Tensor) and stored.has_form_of(tensor) and _address(tensor) not in taken:
                    taken.add(_address(tensor))
                    stored.go_into(tensor)
                else:
                    stored.allocate(like=weight)

    def load(self, saved: Any, origin: Origin) -> None:
        with warnings.catch_warnings():  # newer releases of torch warn of the cast that is undone below
            warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
            self._optimizer.load_state_dict(saved)
        # That casts all state to the dtype of its weight, which would round float32 moments of bfloat16 weights.
        for weight, state in self._by_weight(saved):
            loaded = self._optimizer.state.get(weight, {})
            for key in state.keys() & loaded.keys():
                exact, cast = state[key], loaded[key]
                if not isinstance(exact, torch.Tensor) or getattr(cast, "dtype", exact.dtype) != exact.dtype:
                    loaded[key] = exact

    def _by_weight(self, saved: Any) -> Iterator[tuple[torch.Tensor, Any]]:
        numbers = (number for group in saved.get("param_groups", ()) for number in group["params"])
        states = saved.get("state", {})
        pairs = zip(numbers, weights_in(self._optimizer), strict=False)
        return ((weight, states[number]) for number, weight in pairs if isinstance(states.get(number), dict))


@functools.lru_cache(maxsize=1024)
def _form_of(dtype: torch.dtype, shape: torch.Size) -> str:
    return form(dtype_name(dtype), shape)


def _address(tensor: torch.Tensor) -> int:
    address: int = torch_private.local_part(tensor).data_ptr() if tensor.layout is torch.strided else 0
    return address


class OptimizedWeights(Part):
    """Which weights it has; and the values of those that nothing else holds, such as master copies in float32."""

    def __init__(self, name: str, optimizer: Optimizer, names: Mapping[int, str]) -> None:
        self._name, self._optimizer, self._names = name, optimizer, names

    def capture(self) -> Any:
        weights = weights_in(self._optimizer)
        return {
            "values": {number: weight for number, weight in enumerate(weights) if id(weight) not in self._names},
            "groups": [len(group["params"]) for group in self._optimizer.param_groups],
            "names": [self._names.get(id(weight)) for weight in weights],
            "forms": [_form_of(weight.dtype, weight.shape) for weight in weights],
        }

    def fit(self, saved: Any, origin: Origin) -> None:
        live = self.capture()
        if saved["groups"] != live["groups"]:
            sizes = f"{saved['groups']} weights in the checkpoint but {live['groups']} here"
            cure = ". Add its later groups before restore()" * (len(saved["groups"]) > len(live["groups"]))
            refuse([f"the groups of {self._name} have {sizes}{cure}"])
        changes = []
        for number, names in enumerate(zip(saved["names"], live["names"], strict=True)):
            forms = saved["forms"][number], live["forms"][number]
            was, now = names if all(names) and names[0] != names[1] else forms
            if was != now:
                changes.append(f"weight {number} of {self._name} is {was} in the checkpoint but {now} here")
        refuse(changes)
        for part, stored in self._unnamed(saved):
            part.fit(stored, origin)

    def load(self, saved: Any, origin: Origin) -> None:
        for part, value in self._unnamed(saved):
            part.load(value, origin)

    def _unnamed(self, saved: Any) -> list[tuple[TensorPart, Any]]:
        weights = weights_in(self._optimizer)
        return [(TensorPart(f"weight {n} of {self._name}", weights[n]), v) for n, v in saved["values"].items()]


class Settings:
    """The learning rates and so on of an optimizer whose state is saved otherwise."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        return {"groups": [{k: v for k, v in group.items() if k != "params"} for group in self._optimizer.param_groups]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for group, settings in zip(self._optimizer.param_groups, state["groups"], strict=True):
            group.update(settings)
