"""Which of a dump's entries had not finished. No one field says so: it depends on the backend and the kind of call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

Entry = dict[str, Any]

# NCCL's entry for a batch, as of batch_isend_irecv. Those of its calls stand before it, and stay "scheduled" for good.
_BATCHES = (":coalesced", ":ALLGATHER_coalesced", ":REDUCE_SCATTER_coalesced")
_NEVER = -1  # a group's count before its first call, and always under TORCH_NCCL_BLOCKING_WAIT


def group_of(entry: Entry) -> Any:
    return entry["process_group"][0] if "process_group" in entry else entry["pg_id"]


def number_of(entry: Entry, is_between_two: bool) -> int:
    """Collectives are counted apart from sends and receives."""
    name = "p2p_seq_id" if is_between_two else "collective_seq_id"
    return int(entry[name] if name in entry else entry.get("seq_id", 0))


def unfinished(entries: Sequence[Entry], counts: Mapping[str, tuple[int, int]]) -> list[Entry]:
    """`counts` has the numbers last enqueued and completed, by the id of the group."""
    # Gloo calls nothing completed, and a dump of only the active calls leaves those out.
    tells_completion = any(entry.get("state") == "completed" for entry in entries)
    batches: dict[Any, tuple[Entry, bool]] = {}
    went_on: set[Any] = set()
    found = []
    for entry in reversed(entries):
        if entry.get("retired") and not tells_completion:
            continue
        group, is_between_two = group_of(entry), bool(entry.get("is_p2p"))
        is_batch = str(entry.get("profiling_name")).endswith(_BATCHES)
        batch, is_done = batches.get(group, (None, False))
        if entry.get("state") == "completed":
            is_done = True
            went_on.add(group)
        elif batch is None or is_batch or number_of(batch, is_between_two) != number_of(entry, is_between_two):
            if entry.get("retired"):  # NCCL also retires a call that has timed out
                is_done = group in went_on
            else:
                is_done = _is_counted(entry, counts, entry is entries[-1], tells_completion)
        if is_batch:
            batches[group] = entry, is_done
        if not is_done:
            found.append(entry)
    return found[::-1]


def _is_counted(entry: Entry, counts: Mapping[str, tuple[int, int]], is_last: bool, tells_completion: bool) -> bool:
    enqueued, completed = counts.get(str(entry.get("pg_id")), (_NEVER, _NEVER))
    number = number_of(entry, is_between_two := bool(entry.get("is_p2p")))
    if is_between_two and not tells_completion and max(number - 1, number_of(entry, False)) < completed:
        return True  # its batch has been left out, and the count is not that of collectives
    is_in_the_call = is_last and number == enqueued + 1  # it is recorded before NCCL is called, and enqueued after
    return enqueued == completed != _NEVER and not is_in_the_call
