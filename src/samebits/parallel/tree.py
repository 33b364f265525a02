"""Who adds what. The tree of additions depends on the number of microbatches alone.

Node `i` at depth `d` holds the microbatches `m` with `m * 2**d // microbatches == i`. It is the sum of its halves.
Shares are cut by the same rule, so each is a single node when the number of ranks is a power of two.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Fold:
    """Put each piece on a stack, then add the top two as often as `additions` says. The `subtrees` are what is left."""

    additions: tuple[int, ...]
    subtrees: tuple[range, ...]


@dataclass(frozen=True)
class SumPlan:
    shares: tuple[range, ...]
    within: tuple[Fold, ...]  # for each rank, of its own microbatches
    across: Fold  # of all the ranks' subtrees, in order


def plan_sum(microbatches: int, ranks: int) -> SumPlan:
    starts = [-(-rank * microbatches // ranks) for rank in range(ranks + 1)]
    shares = tuple(map(range, starts, starts[1:]))
    within = tuple(_fold(microbatches, (range(index, index + 1) for index in share)) for share in shares)
    across = _fold(microbatches, (subtree for fold in within for subtree in fold.subtrees))
    return SumPlan(shares, within, across)


def _fold(microbatches: int, pieces: Iterable[range]) -> Fold:
    stack: list[range] = []
    additions = []
    for piece in pieces:
        depth = len(stack)
        while stack and _are_siblings(microbatches, stack[-1], piece):
            piece = range(stack.pop().start, piece.stop)
        additions.append(depth - len(stack))
        stack.append(piece)
    return Fold(tuple(additions), tuple(stack))


def _are_siblings(microbatches: int, left: range, right: range) -> bool:
    before, between, after = (_height(microbatches, cut) for cut in (left.start, right.start, right.stop))
    return between < min(before, after)


def _height(microbatches: int, cut: int) -> float:
    """Of the node whose halves meet just before the microbatch `cut`."""
    if cut in (0, microbatches):
        return math.inf
    places = 1 << microbatches.bit_length()
    return (((cut - 1) * places // microbatches) ^ (cut * places // microbatches)).bit_length()
