"""Sums up many jobs or nodes."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Sequence

from ..model.findings import Tally
from ..model.wording import as_facts, duration, first_few
from .evidence import Failure, Fault, short_host
from .text.clocks import has_year

_NO_FAILURES = ("idle", "throttling", "straggler")
_NOT_THE_NODES = ("user-code", "environment", "out-of-memory", "cancelled", "time-limit", "collective")


def tally_of(failures: Sequence[Failure], faults: Sequence[Fault]) -> Tally | None:
    """A script's errors are not held against the node that ran it."""
    every = [(f.finding.cause, f.finding.node, f.time) for f in failures]
    every += [(fault.cause, fault.host, None if fault.is_state else fault.time) for fault in faults]
    every = [item for item in every if item[0] not in _NO_FAILURES]
    if len(every) < 2 or (len(every) < 3 and len(failures) == 1):
        return None
    causes = collections.Counter(cause for cause, _, _ in every)
    nodes = collections.Counter(short_host(node) for cause, node, _ in every if node and cause not in _NOT_THE_NODES)
    times = sorted(time for _, _, time in every if time)
    times = [time for time in times if has_year(time) == has_year(times[-1])]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    recurring = {node: number for node, number in nodes.most_common() if number > 1}
    mean, median = (round(middle(gaps), 1) if gaps else None for middle in (statistics.fmean, statistics.median))
    return Tally(dict(causes.most_common()), recurring, mean, median)


def tally_facts(tally: Tally) -> tuple[tuple[str, str], ...]:
    mean, median = tally.mean_seconds_between, tally.median_seconds_between
    facts = {
        "by cause": ", ".join(f"{number} {cause}" for cause, number in tally.causes.items()),
        "nodes that recur": first_few([f"{node} ({number})" for node, number in tally.nodes.items()], 10),
        "between failures": "" if mean is None else f"{duration(mean)} on average, median {duration(median or 0)}",
    }
    return as_facts(facts)
