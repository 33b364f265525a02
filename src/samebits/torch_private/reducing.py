"""What a data-parallel step of our own needs from torch."""

from __future__ import annotations

import contextlib
import datetime
import struct
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

TWISTER_WORDS = 624
# The seed, draws left, whether it is seeded, the next word, and the words. Checkpoints hold this, so it is stable.
_TWISTER = struct.Struct(f"<QiiQ{TWISTER_WORDS}Q")
_STATE_BYTES = 5056
# They live as long as the job's group. To end one sooner could cut off its last message.
_twins: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def set_twister(seed: int, words: Sequence[int]) -> None:
    """The whole state of the CPU's global generator."""
    state = bytearray(_TWISTER.pack(seed, 1, 1, 0, *words).ljust(_STATE_BYTES, b"\0"))
    torch.default_generator.set_state(torch.frombuffer(state, dtype=torch.uint8))


def persistent_buffers(module: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Each of its own, as the table that holds it and its key."""
    for key, buffer in module._buffers.items():
        if buffer is not None and key not in module._non_persistent_buffers_set:
            yield module._buffers, key


# Many tensors in one call


def copy_each(targets: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, values)


def add_each(targets: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_add_(targets, values)


def divide_each(values: list[torch.Tensor], divisor: float) -> Sequence[torch.Tensor]:
    return torch._foreach_div(values, divisor) if values else []


# Writes that version counters miss, such as those through `.data`


def watch_for_writes(tensor: torch.Tensor) -> None:
    """Mark its memory as copy-on-write. Nothing is ever copied, since the other owner is gone at once."""
    with contextlib.suppress(RuntimeError):  # then it counts as written
        torch._lazy_clone(tensor)


def is_unwritten(tensor: torch.Tensor) -> bool:
    """Since `watch_for_writes`. Asking for its address counts as a write."""
    return tensor.layout is torch.strided and bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


# Process groups


def gloo_twin(group: Any, timeout: float) -> Any:
    """Not by new_group(), which needs the other ranks too, or that these have each made equally many groups."""
    group = dist.group.WORLD if group is None else group
    twins = _twins.setdefault(group, [])
    store = dist.PrefixStore(f"samebits/{len(twins)}", group.get_group_store())  # type: ignore[attr-defined]
    twins.append(dist.ProcessGroupGloo(store, group.rank(), group.size(), datetime.timedelta(seconds=timeout)))
    return twins[-1]


def begin_all_gather(whole: torch.Tensor, part: torch.Tensor, group: Any) -> Any:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13
    return gather(whole, part, group, async_op=True)


def collectives_so_far(group: Any) -> int:
    """0 for a backend that does not count them."""
    try:
        return int((dist.group.WORLD if group is None else group)._get_sequence_number_for_group())  # type: ignore[union-attr]
    except RuntimeError:
        return 0
