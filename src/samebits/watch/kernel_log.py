"""Asks a node's kernel log whether its hardware explains an incident, with the readers of `diagnose`."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone

import msgspec

from ..diagnose.catalogue import Catalogue
from ..diagnose.evidence import HARDWARE, Fault
from ..diagnose.joining import explained, explanation
from ..diagnose.nodes.kernel import KernelReader
from ..diagnose.own import failure_of
from ..diagnose.text.clocks import with_year
from ..diagnose.text.scanning import scan
from ..diagnose.text.windows import windows
from ..model.findings import Finding

DEFAULT_KERNEL_LOG = "/dev/kmsg"
_TAIL_BYTES, _RECORD_BYTES, _MOST_FAULTS = 4 << 20, 8192, 20


def recent_faults(path: str, catalogue: Catalogue) -> tuple[str, ...]:
    """As JSON, for the leader. Most users may not read the kernel's log, and then there are none."""
    reader, now = KernelReader(path, catalogue), [time.time()]
    scan(windows([_tail(path)]), [reader], lambda _: None)
    faults = [fault for fault in reader.faults() if fault.cause in HARDWARE and fault.time and fault.until]
    dated = (replace(f, time=with_year(f.time or 0, now), until=with_year(f.until or 0, now)) for f in faults)
    return tuple(msgspec.json.encode(fault).decode() for fault in dated)[-_MOST_FAULTS:]


def with_its_cause(finding: Finding, told: Mapping[str, Sequence[str]], waited: float) -> Finding:
    """`told` has each node's recent faults."""
    faults = [_of_node(msgspec.json.decode(text, type=Fault), node) for node in told for text in told[node]]
    failure = replace(failure_of(finding), waited=waited, hosts=frozenset(told))
    fault = explanation(failure, faults)
    return finding if fault is None else explained(failure, fault).finding


def _of_node(fault: Fault, node: str) -> Fault:
    cited = tuple(replace(place, line=0) for place in fault.cited)  # only the log's end was read
    return replace(fault, host=node, gpus=tuple(replace(gpu, host=node) for gpu in fault.gpus), cited=cited)


def _tail(path: str) -> bytes:
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            return os.pread(file.fileno(), _TAIL_BYTES, max(status.st_size - _TAIL_BYTES, 0))
        records = iter(lambda: file.read(_RECORD_BYTES) or b"", b"")
        return b"".join(dated(record) for record, _ in zip(records, range(_TAIL_BYTES // 100), strict=False))
    return b""


def dated(record: bytes) -> bytes:
    """A record of /dev/kmsg has the microseconds since the boot as its third field."""
    fields, _, message = record.partition(b";")
    try:
        seconds = time.time() - time.monotonic() + int(fields.split(b",")[2]) / 1e6
        return f"{datetime.fromtimestamp(seconds, timezone.utc).isoformat()} ".encode() + message
    except (IndexError, ValueError, OverflowError, OSError):
        return b""
