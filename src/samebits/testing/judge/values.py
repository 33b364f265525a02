"""Arguments and results as named tensors: walking, copying and comparing them."""

from __future__ import annotations

import copy
import dataclasses
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...fingerprints.definition import dtype_name
from ...fingerprints.values import MAX_DEPTH, fingerprint
from ...model.errors import UnsupportedValueError
from ...model.kernels import Mismatch
from .serial import serially

Tensor = torch.Tensor
Arguments = tuple[Any, ...]
Results = dict[str, Tensor]
Change = Callable[[str, Any], Any]


def mapped(change: Change, value: Any, name: str, depth: int = 0) -> Any:
    """`value`, with `change(name, leaf)` in place of each leaf."""
    if depth > MAX_DEPTH:
        raise UnsupportedValueError(f"{name[:40]} contains itself, or is nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        items = {key: mapped(change, part, f"{name}[{key!r}]", depth + 1) for key, part in value.items()}
        if type(value) is dict or not isinstance(value, dict):
            return items
        made = copy.copy(value)
        for key, part in items.items():
            made[key] = part
        return made
    if isinstance(value, list | tuple):
        parts = [mapped(change, part, f"{name}[{n}]", depth + 1) for n, part in enumerate(value)]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for key in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(instance, key, mapped(change, getattr(value, key), f"{name}.{key}", depth + 1))
        return instance
    return change(name, value)


def leaves(value: Any, name: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    mapped(found.setdefault, value, name)
    return found


def with_tensors(change: Callable[[str, Tensor], Tensor], arguments: Arguments) -> Arguments:
    def changed(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        made = change(name, leaf.detach())
        return made.requires_grad_() if leaf.requires_grad else made

    with serially(argument_leaves(arguments).values()):
        return with_leaves(changed, arguments)


def with_leaves(change: Change, arguments: Arguments) -> Arguments:
    return tuple(mapped(change, value, f"argument {number}") for number, value in enumerate(arguments, 1))


def argument_leaves(arguments: Arguments) -> dict[str, Any]:
    return {name: leaf for n, value in enumerate(arguments, 1) for name, leaf in leaves(value, f"argument {n}").items()}


def tensors_in(arguments: Arguments) -> Results:
    return {name: leaf for name, leaf in argument_leaves(arguments).items() if isinstance(leaf, Tensor)}


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_dense and type(tensor) in (Tensor, torch.nn.Parameter)


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def copied(arguments: Arguments) -> Arguments:
    """With the same strides and alignment, and sharing memory where the originals do."""
    storages: dict[int, torch.UntypedStorage] = {}
    copies: dict[int, Any] = {}

    def copy_of(leaf: Any) -> Any:
        if isinstance(leaf, torch.Generator):
            return leaf.clone_state()
        if not isinstance(leaf, Tensor):
            has_state = isinstance(leaf, torch.nn.Module | random.Random) or type(leaf).__module__.startswith("numpy")
            return copy.deepcopy(leaf) if has_state and not isinstance(leaf, random.SystemRandom) else leaf
        if not leaf.is_leaf:  # which may be written in place
            with torch.enable_grad():
                return leaf.detach().requires_grad_().clone()
        if not is_plain(leaf) or leaf.is_conj() or leaf.is_neg() or not leaf.numel():
            return leaf.detach().clone().requires_grad_(leaf.requires_grad)
        storage = leaf.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        made = torch.empty(0, dtype=leaf.dtype, device=leaf.device)
        made.set_(storages[storage.data_ptr()], leaf.storage_offset(), leaf.shape, leaf.stride())
        return made.requires_grad_(leaf.requires_grad)

    def once(_name: str, leaf: Any) -> Any:
        if id(leaf) not in copies:
            copies[id(leaf)] = copy_of(leaf)
        return copies[id(leaf)]

    with serially(argument_leaves(arguments).values()):
        return with_leaves(once, arguments)


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)


def kept(results: Mapping[str, Any]) -> Results:
    """Dense copies, which a later call cannot overwrite."""
    with serially(results.values()):
        return {name: _as_tensor(name, value) for name, value in results.items() if value is not None}


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        value = value.detach()
        if value.is_nested:
            return torch.cat([part.flatten() for part in value.unbind()])
        dense: Tensor = value.dequantize() if value.is_quantized else value.to_dense()
        return dense.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    if isinstance(value, str | bytes | torch.dtype | torch.device):
        return torch.tensor(list(value if isinstance(value, bytes) else str(value).encode()), dtype=torch.uint8)
    if is_array(value):
        return torch.as_tensor(value.copy())
    if isinstance(value, int):
        return torch.tensor((value + 2**63) % 2**64 - 2**63)
    if isinstance(value, float | complex):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.complex128)
    raise UnsupportedValueError(f"{name} is a {type(value).__name__}, not a tensor, an array or a number")


def bits(results: Any) -> int:
    with serially(results.values() if isinstance(results, dict) else [results]):
        return fingerprint(results).value


def contents_of(arguments: Arguments) -> int:
    """A fingerprint, in which objects other than tensors, arrays and numbers count by their class."""
    found = argument_leaves(arguments)
    return bits(
        {name: leaf if isinstance(leaf, Tensor) or is_array(leaf) else described(leaf) for name, leaf in found.items()}
    )


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def described(value: Any) -> str:
    if isinstance(value, Tensor) and not value.is_nested:
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    return repr(value)[:40] if isinstance(value, int | float | str | None) else type(value).__name__


def mismatch_at(name: str, got: Tensor, expected: Tensor, badness: Tensor, off: Tensor) -> Mismatch:
    worst = int(badness.flatten().argmax())
    index, rest = [], worst
    for size in reversed(got.shape):
        rest, position = divmod(rest, size)
        index.append(position)
    values = [tensor.flatten()[worst].item() for tensor in (got, expected)]
    texts = [
        f"{value:.{17 if got.element_size() == 8 else 9}g}" if type(value) is float else str(value) for value in values
    ]
    return Mismatch(name, tuple(reversed(index)), texts[0], texts[1], int(off.sum()), got.numel())


def bytes_of(tensor: Tensor) -> Tensor:
    """A row for each element."""
    return tensor.flatten().contiguous().view(torch.uint8).view(tensor.numel(), tensor.element_size())


def first_difference(got: Results, expected: Results) -> Mismatch | None:
    """In the bits. None if they are the same, or differ in form."""
    for name, tensor in got.items():
        other = expected.get(name)
        if other is not None and described(tensor) == described(other) and bits(tensor) != bits(other):
            ours, theirs = as_real(tensor), as_real(other.to(tensor.device))
            off = (bytes_of(ours) != bytes_of(theirs)).any(1)
            gap = (ours.double() - theirs.double()).abs().flatten().nan_to_num(torch.inf)
            return mismatch_at(name, ours, theirs, torch.where(off, gap, -1), off)
    return None
