"""Modules, under the keys that they have without DDP and torch.compile around them."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ... import torch_private
from ...fingerprints.tensors import has_data, is_plain
from ...fingerprints.values import fingerprint
from ...torch_private.modules import WRAPPED_ATTRIBUTES, transient_buffers
from .parts import Mark, Origin, Part, Stored, is_as_marked, key_changes, mark_of, refuse

Within = list[tuple[str, str, torch.nn.Module]]  # as `walk` gives them
_SMALL_BYTES = 64 << 10
_WRAPPERS = (DistributedDataParallel, torch.nn.DataParallel)


def walk(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, str, torch.nn.Module]]:
    """Each module within, after the prefix that it has without wrappers, and the one that it has."""
    stack = [(prefix, "", module)]
    while stack:
        yield (entry := stack.pop())
        plain, actual, outer = entry
        for name, child in reversed(torch_private.own_tensors(outer)[2].items()):
            if child is not None:
                is_inner = name in WRAPPED_ATTRIBUTES or (name == "module" and isinstance(outer, _WRAPPERS))
                stack.append((plain if is_inner else f"{plain}{name}.", f"{actual}{name}.", child))


class ModulePart(Part):
    def __init__(self, name: str, module: torch.nn.Module, within: Within) -> None:
        self._name, self._module = name, module
        wrapped = [(plain[len(name) + 1 :], actual) for plain, actual, _ in within]
        self._prefixes = {actual: plain for plain, actual in wrapped if plain != actual}
        self._within = within

    def capture(self) -> Any:
        state = self._module.state_dict()
        return {self._plain(key): value for key, value in state.items()} if self._prefixes else state

    def fit(self, saved: Any, origin: Origin) -> None:
        live = self.capture()
        changes = key_changes(f"{self._name}.", saved if isinstance(saved, Mapping) else (), live)
        tied: dict[object, Stored] = {}
        for key, tensor in live.items() if not changes else ():
            stored = saved[key]
            if not isinstance(stored, Stored) or not isinstance(tensor, torch.Tensor):
                continue
            if is_lazy(tensor) or key.endswith("_extra_state") or tensor.numel() == 0:  # loading gives it its shape
                continue
            if not stored.has_form_of(tensor):
                if self._is_of_observer(key):
                    continue
                changes.append(stored.change_from(tensor))
                continue
            stored.go_into(tensor)
            address = torch_private.local_part(tensor).data_ptr()
            twin = (
                tied.setdefault((address, tensor.dtype, tensor.shape, tensor.stride()), stored) if address else stored
            )
            if twin.item.fingerprint != stored.item.fingerprint:
                changes.append(f"{stored.item.key} is tied to {twin.item.key} here, but not in the checkpoint")
        if not origin.same_world and (varying := [key for key in weights_of(self._within) if key in origin.varying]):
            changes.append(f"its ranks held different values of {varying[0]}, so it needs the same number of ranks")
        refuse(changes)

    def load(self, saved: Any, origin: Origin) -> None:
        """The tensors are in place already. This is for the module's hooks and extra state."""
        live = self._module.state_dict()
        state: Any = collections.OrderedDict((key, saved[self._plain(key)]) for key in live)
        vars(state).update(getattr(live, "__dict__", {}))  # the versions of the modules
        self._module.load_state_dict(state)

    def _is_of_observer(self, key: str) -> bool:
        """Those of quantization find their shapes in the first forward pass, or on loading."""
        prefix = f"{self._name}.{key}".rpartition(".")[0] + "."
        kinds = (kind for plain, _, module in self._within if plain == prefix for kind in type(module).__mro__)
        return any(kind.__module__.startswith("torch.ao.quantization.") for kind in kinds)

    def _plain(self, key: str) -> str:
        prefix = key[: key.rfind(".") + 1]
        return self._prefixes.get(prefix, prefix) + key[len(prefix) :]


def weights_of(within: Within) -> dict[str, torch.Tensor]:
    return {
        prefix + name: weight
        for prefix, _, module in within
        for name, weight in torch_private.own_tensors(module)[0].items()
        if weight is not None
    }


class TransientBuffers(Part):
    """Buffers with persistent=False are mostly caches, which the program makes anew. Those that change are state.

    Version counters miss some writes, and to look at the bits would wait for the device. So small ones are all saved.
    """

    def __init__(self) -> None:
        self._places: dict[str, tuple[torch.nn.Module, str]] = {}
        self._marks: dict[str, Mark] | None = None  # of the large ones, as they were at first
        self._first_bits: list[str] = []  # of the small ones
        self._to_load: set[str] = set()

    def look_at(self, within: Within) -> None:
        self._places = {prefix + name: (m, name) for prefix, _, m in within for name in transient_buffers(m)}
        if self._marks is None:
            buffers = self._buffers()
            small = {key: b for key, b in buffers.items() if has_data(b) and is_plain(b) and b.nbytes <= _SMALL_BYTES}
            self._marks = {key: mark_of(buffer) for key, buffer in buffers.items() if key not in small}
            self._first_bits = [f"{key} {fingerprint(buffer)}" for key, buffer in sorted(small.items())]

    def capture(self) -> Any:
        marks = self._marks or {}
        values = {key: b for key, b in sorted(self._buffers().items()) if not is_as_marked(b, marks.get(key))}
        return {"values": values, "first_bits": self._first_bits}

    def fit(self, saved: Any, origin: Origin) -> None:
        """A cache that never changed, and that the program now makes otherwise, stays as it is made."""
        buffers, made_otherwise = self._buffers(), set(saved["first_bits"]).difference(self._first_bits)
        self._to_load = saved["values"].keys() & self._places.keys()
        for key, stored in saved["values"].items():
            if not isinstance(stored, Stored) or key not in buffers:
                continue
            if f"{key} {stored.item.fingerprint}" in made_otherwise:
                self._to_load.remove(key)
            else:
                (stored.go_into if stored.has_form_of(buffers[key]) else stored.allocate)(buffers[key])

    def load(self, saved: Any, origin: Origin) -> None:
        for key in self._to_load:
            setattr(*self._places[key], saved["values"][key])
            (self._marks or {}).pop(key, None)

    def _buffers(self) -> dict[str, torch.Tensor]:
        buffers = {key: getattr(module, name, None) for key, (module, name) in self._places.items()}
        return {key: buffer for key, buffer in buffers.items() if isinstance(buffer, torch.Tensor)}
