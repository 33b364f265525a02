"""The states of random generators, as plain data that compares with ==."""

from __future__ import annotations

import random
import sys
from array import array
from collections.abc import Mapping
from typing import Any

import torch

from .values import as_bytes


def is_generator(value: object) -> bool:
    if isinstance(value, torch.Generator | random.Random):
        return not isinstance(value, random.SystemRandom)
    numpy = sys.modules.get("numpy.random")
    return numpy is not None and isinstance(value, numpy.Generator | numpy.RandomState | numpy.BitGenerator)


def state_of(generator: Any) -> Any:
    """Of a generator, or of the module `random` or `numpy.random`."""
    if isinstance(generator, torch.Generator):
        return as_bytes(generator.get_state())
    if hasattr(generator, "getstate"):
        version, words, spare = generator.getstate()
        return version, array("I", words).tobytes(), spare
    if hasattr(generator, "get_state"):
        return _without_arrays(generator.get_state(legacy=False))
    return _without_arrays(getattr(generator, "bit_generator", generator).state)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(_as_tensor(state))
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(array("I", state[1])), state[2]))
    elif hasattr(generator, "set_state"):
        generator.set_state(_with_arrays(state))
    else:
        getattr(generator, "bit_generator", generator).state = _with_arrays(state)


def host_states() -> dict[str, Any]:
    """Of the global generators of torch, Python and NumPy."""
    states = {"torch": state_of(torch.default_generator), "python": state_of(random)}
    if "numpy.random" in sys.modules:
        states["numpy"] = state_of(sys.modules["numpy.random"])
    return states


def set_host_states(states: Mapping[str, Any]) -> None:
    set_state(torch.default_generator, states["torch"])
    set_state(random, states["python"])
    if "numpy" in states:
        import numpy.random

        set_state(numpy.random, states["numpy"])


def device_states() -> list[bytes]:
    """Of each device's generator, beginning with the current device's, which may have another number next time."""
    module, order = _devices()
    return [as_bytes(module.get_rng_state(device)) for device in order] if _is_in_use(module) else []


def set_device_states(states: list[bytes]) -> None:
    if states:
        module, order = _devices(start=True)
        for device, state in zip(order, states, strict=False):
            module.set_rng_state(_as_tensor(state), device)


def _devices(start: bool = False) -> tuple[Any, list[torch.device]]:
    kind = torch.accelerator.current_accelerator()
    module = None if kind is None else torch.get_device_module(kind)
    if kind is None or not (torch.accelerator.is_available() if start else _is_in_use(module)):
        return None, []
    count, current = torch.accelerator.device_count(), torch.accelerator.current_device_index()
    return module, [torch.device(kind.type, (current + offset) % count) for offset in range(count)]


def _is_in_use(module: Any) -> bool:
    """Asking an idle device for its generator would start it."""
    return module is not None and bool(getattr(module, "is_initialized", module.is_available)())


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return (state.dtype.str, state.tobytes()) if hasattr(state, "tobytes") else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    return sys.modules["numpy"].frombuffer(state[1], state[0]).copy() if isinstance(state, tuple) else state
