"""Names the tensors of what a test says that it trains."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from ...model.errors import UsageError
from ...model.records import UNNAMED
from ...probe.modules import Census, Named, unwrapped
from .taking import distinctly_named

__tracebackhide__ = True


class Trained:
    def __init__(self, given: object) -> None:
        self._parts = list(_parts(given, "")) if given is not None else []
        self._others: dict[int, torch.Tensor] = {}  # held, so that their ids stay their own

    @property
    def modules(self) -> list[Module]:
        return [part for _, part in self._parts if isinstance(part, Module)]

    def census(self, updated: Iterable[torch.Tensor] = ()) -> Census:
        """As things are now. Whatever else an optimizer has `updated` counts from then on."""
        weights: Named = []
        buffers: Named = []
        for path, part in self._parts:
            if isinstance(part, Module):
                weights += unwrapped(part).named_parameters(path)
                buffers += unwrapped(part).named_buffers(path)
            else:
                weights.append((path, part))
        named = {id(weight) for name, weight in weights if name}
        unnamed = [*(weight for name, weight in weights if not name), *updated]
        self._others |= {id(weight): weight for weight in unnamed if id(weight) not in named}
        weights = [entry for entry in weights if entry[0]]
        weights += [(f"{UNNAMED}{number}", weight) for number, weight in enumerate(self._others.values(), 1)]
        weights = distinctly_named(weights)
        names = {id(weight): name for name, weight in reversed(weights)}  # tied weights keep their first name
        return Census(weights, distinctly_named(buffers), tensor_names=names)


def _parts(given: Any, path: str) -> Iterator[tuple[str, Module | torch.Tensor]]:
    if isinstance(given, Module | torch.Tensor):
        yield path, given
    elif isinstance(given, Iterable) and not isinstance(given, str | bytes | set | frozenset):
        for key, item in given.items() if isinstance(given, Mapping) else enumerate(given):
            yield from _parts(item, f"{path}.{key}" if path else str(key))
    else:
        raise UsageError(
            f"training() takes a module, a tensor, or a list or dict of those, but was given {type(given).__name__}. "
            "It finds optimizers by itself."
        )
