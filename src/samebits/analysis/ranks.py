"""Tells the ranks where a difference began from those that it spread to."""

from __future__ import annotations

from collections.abc import Sequence

from ..model.records import Kind
from .compare import Difference
from .origin import How, Origin

Traced = tuple[Difference, Origin]


def where_it_began(traced: Sequence[Traced]) -> list[Traced]:
    """Empty if that is not known."""
    local = [entry for entry in traced if entry[1].how is not How.RECEIVED]
    seen = [entry for entry in local if entry[1].how not in (How.UNSEEN, How.OVERWRITTEN)]
    if seen:
        earliest = min(origin.op.step for _, origin in seen)
        first = [entry for entry in seen if entry[1].op.step == earliest]
        # One of them may have sent the others a seed or a setting, which the trace cannot follow through Python.
        return [] if len(first) > 1 and any(origin.sent_before for _, origin in first) else first
    if len(local) <= 1:
        return local
    # Untraced code may have been communicating. But gradients are shared only after the loss is known.
    with_loss = [entry for entry in local if any(slot.kind is Kind.LOSS for slot in entry[0].slots)]
    return with_loss if len(with_loss) < len(traced) else []
