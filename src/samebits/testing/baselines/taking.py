"""Takes the fingerprints of live values, with a few of their elements to show later how far they moved."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ... import torch_private
from ...fingerprints.definition import dtype_name
from ...fingerprints.values import MAX_DEPTH, fingerprint
from ...model.errors import UnsupportedValueError
from ...model.records import Kind, Slot
from ...probe.modules import Named
from ...probe.recorder import fingerprints_of, sample_of
from .snapshot import Moment, Taken

__tracebackhide__ = True

_VALUE_ELEMENTS = 16
_RUN_TENSORS, _RUN_ELEMENTS = 16, 4  # of each kind, at each step: samples of all would swell a large model's file
_SCALARS = (type(None), int, float, complex, str, bytes)


def leaves_of(value: object, name: str) -> Named:
    """The tensors and other values in a nest, each with its path. `name` is for a value that is no nest."""
    return distinctly_named([(path or name, leaf) for path, leaf in _leaves(value, "", 0)])


def distinctly_named(named: Named) -> Named:
    """The keys 1 and "1" read alike, and neither value may be lost."""
    found: dict[str, Any] = {}
    for name, value in named:
        while name in found:
            name += "'"
        found[name] = value
    return list(found.items())


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_DEPTH:
        raise UnsupportedValueError(f"the value contains itself, or is nested more than {MAX_DEPTH} deep")
    if not isinstance(value, type):
        if callable(getattr(value, "state_dict", None)):
            value = value.state_dict()
        elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    is_nest = isinstance(value, list | tuple) and not all(isinstance(item, _SCALARS) for item in value)
    if is_nest or (isinstance(value, Mapping) and value):
        for key, item in enumerate(value) if is_nest else value.items():
            yield from _leaves(item, f"{path}.{key}" if path else str(key), depth + 1)
    else:
        yield path, value


def take_values(leaves: Named) -> Moment:
    """Of what the user hands in. Whatever has no fingerprint is an error, since it could never differ."""
    moment = {}
    with torch_private.unobserved():
        for name, value in leaves:
            try:
                bits = fingerprint(value).value
            except UnsupportedValueError as error:
                raise type(error)(f"{name}: {error}") from None
            moment[Slot(Kind.MARKED, name)] = Taken(bits, _type_of(value), _samples(value, _VALUE_ELEMENTS))
    return moment


def take_state(kind: Kind, named: Named) -> Moment:
    """Of a run's own tensors, as the probe reads them."""
    with torch_private.unobserved():
        fingerprints = fingerprints_of(value for _, value in named)
        large = [name for name, value in named if getattr(value, "ndim", 0)] or [name for name, _ in named]
        sampled = large[:: (len(large) - 1) // _RUN_TENSORS + 1 | 1]  # an even stride would meet no bias
        return {
            Slot(kind, name): Taken(bits, _type_of(value), _samples(value, _RUN_ELEMENTS) if name in sampled else ())
            for (name, value), bits in zip(named, fingerprints, strict=True)
        }


def _type_of(value: Any) -> str:
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # a lazy or nested tensor has no shape
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    return f"sequence[{len(value)}]" if isinstance(value, list | tuple) else type(value).__name__


def _samples(value: Any, elements: int) -> tuple[float, ...]:
    numpy = sys.modules.get("numpy")
    with contextlib.suppress(RuntimeError, TypeError, ValueError, OverflowError):  # they are no real numbers
        if isinstance(value, torch.Tensor):
            numbers = sample_of(value, elements).tolist()
            digits = 17 if value.dtype is torch.float64 or not value.is_floating_point() else 9
            return tuple(float(f"{number:.{digits}g}") for number in numbers)
        if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
            value = value.reshape(-1)[:: (value.size - 1) // elements + 1 | 1].tolist()
        items = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(item, int | float) for item in items):
            return tuple(map(float, items[:: (len(items) - 1) // elements + 1 | 1]))
    return ()
