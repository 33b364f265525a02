"""Collectives, and how far a process has come with them. Any thread may ask that, and asking communicates nothing."""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from .groups import is_in_group

GROUP_SETUP = "_register_backend"  # a method of ProcessGroup that every new group has called
# Methods of a process group. The functions of torch.distributed are left alone: torch knows them by their identity.
ALL_REDUCING = ("allreduce", "allreduce_coalesced")
GATHERING = ("allgather", "_allgather_base", "all_gather_single")
SCATTERING = ("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single")
POINT_TO_POINT = ("send", "recv", "recv_anysource")
PASSING = (*POINT_TO_POINT, "alltoall", "alltoall_base", "all_to_all_single")
# By the beginnings of their names.
WAITING_MODULES = (
    "torch.distributed.distributed_c10d",
    "torch.distributed.rendezvous",
    "torch.distributed._functional",
)
_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")  # the flight recorders of gloo and of NCCL


def _groups() -> dict[Any, str]:
    """Each with a name that is the same on its ranks, and another for other ranks."""
    if not is_in_group():
        return {}
    world = dist.distributed_c10d._world
    names, ranks = dict(world.pg_names), dict(world.pg_group_ranks)
    return {
        group: f"{name}/{zlib.crc32(repr(sorted(ranks.get(group, ()))).encode()):x}" for group, name in names.items()
    }


def counts() -> dict[str, int]:
    """How many have been begun in each group."""
    found = {}
    for group, name in _groups().items():
        with contextlib.suppress(RuntimeError, AttributeError):
            found[name] = int(group._get_sequence_number_for_group())
    return found


def pending() -> list[tuple[str, int, str, str]]:
    """Each group's oldest that has not ended: the group, its number there, its name, and what it is given."""
    names = {name.rpartition("/")[0]: name for name in _groups().values()}
    oldest: dict[str, tuple[str, int, str, str]] = {}
    for dump in _DUMPS if names else ():
        with contextlib.suppress(AttributeError, RuntimeError, TypeError, ValueError, LookupError):
            for entry in unfinished_in(json.loads(getattr(torch._C._distributed_c10d, dump)(True, True))):
                if group := names.get(entry["process_group"][0]):
                    given = f"{entry['input_dtypes'][:4]} {entry['input_sizes'][:4]}"
                    name = entry["profiling_name"].partition(":")[2]
                    oldest.setdefault(group, (group, entry["collective_seq_id"], name, given))
    return list(oldest.values())


def unfinished_in(dump: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """NCCL leaves the members of a coalesced call "scheduled" for good, so its count of completed calls decides."""
    for entry in dump.get("entries", ()):
        if entry["retired"] or entry["is_p2p"] or entry["state"] == "completed":
            continue
        completed = int(dump.get("pg_status", {}).get(str(entry["pg_id"]), {}).get("last_completed_collective", -1))
        is_member = entry["profiling_name"].startswith("nccl:") and entry["state"] == "scheduled"
        if not (is_member and entry["collective_seq_id"] <= completed):
            yield entry


def begin_all_gather(whole: torch.Tensor, part: torch.Tensor, group: Any) -> Any:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13
    return gather(whole, part, group, async_op=True)


def collectives_so_far(group: Any) -> int:
    """0 for a backend that does not count them."""
    try:
        return int((dist.group.WORLD if group is None else group)._get_sequence_number_for_group())  # type: ignore[union-attr]
    except RuntimeError:
        return 0
