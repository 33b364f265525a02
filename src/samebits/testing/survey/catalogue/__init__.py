"""The ops of the survey, at sizes for which torch uses several threads. Odd sizes leave tails for vector loops."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from dataclasses import replace

from ....model.errors import UsageError
from ..entries import Op
from . import algebra, arithmetic, indexing, layers

GROUPS = {**indexing.GROUPS, **arithmetic.GROUPS, **algebra.GROUPS, **layers.GROUPS}
OPS = tuple(replace(op, group=group) for group, ops in GROUPS.items() for op in ops)


def select(filters: Sequence[str]) -> list[Op]:
    """A filter is a group, a part of a name, or a pattern with `*` for a whole name."""
    for wanted in filters:
        if not any(_matches(op, wanted) for op in OPS):
            groups = ", ".join(GROUPS)
            raise UsageError(f"no op matches {wanted[:80]!r}; --list names them all. The groups are {groups}.")
    return [op for op in OPS if not filters or any(_matches(op, wanted) for wanted in filters)]


def _matches(op: Op, wanted: str) -> bool:
    wanted = wanted.lower()
    return wanted == op.group or wanted in op.name.lower() or fnmatch.fnmatchcase(op.name.lower(), wanted)
