"""Who adds what, and who audits whom."""

import itertools

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from samebits.parallel.schedule import Schedule
from samebits.parallel.tree import plan_sum

SIZES = st.integers(1, 40) | st.integers(1, 4096)


def defined_tree(microbatches):
    """As the manual words it, with no thought of ranks."""

    def node(members, depth):
        if len(members) == 1:
            return members[0]
        halves = [list(half) for _, half in itertools.groupby(members, lambda m: m * 2**depth // microbatches)]
        return tuple(node(half, depth + 1) for half in halves)

    return node(range(microbatches), 1)


def folded(fold, pieces):
    """The stack that is left, and its greatest depth."""
    stack, deepest = [], 0
    for piece, additions in zip(pieces, fold.additions, strict=True):
        for _ in range(additions):
            piece = stack.pop(), piece
        stack.append(piece)
        deepest = max(deepest, len(stack))
    return stack, deepest


@given(SIZES, SIZES)
@example(4096, 4096)
@example(4095, 4096)
@example(8191, 4096)
@example(1, 4096)
@settings(max_examples=60)
def test_any_number_of_ranks_adds_the_same_tree_with_few_buffers(microbatches, ranks):
    plan, subtrees = plan_sum(microbatches, ranks), []
    for share, fold in zip(plan.shares, plan.within, strict=True):
        own, deepest = folded(fold, share)
        assert deepest <= 2 * len(share).bit_length()
        subtrees += own
    assert folded(plan.across, subtrees)[0] == [defined_tree(microbatches)]
    assert list(itertools.chain(*plan.shares)) == list(range(microbatches))
    assert max(map(len, plan.shares)) - min(map(len, plan.shares)) <= 1
    assert plan.shares[0]


@given(SIZES, st.integers(0, 12))
@settings(max_examples=30)
def test_on_a_power_of_two_of_ranks_each_sends_one_subtree(microbatches, power):
    assert all(len(fold.subtrees) <= 1 for fold in plan_sum(microbatches, 2**power).within)


def test_the_order_of_additions_never_changes():
    assert folded(plan_sum(5, 1).within[0], range(5))[0] == [(((0, 1), 2), (3, 4))]
    assert folded(plan_sum(6, 1).within[0], range(6))[0] == [(((0, 1), 2), ((3, 4), 5))]
    assert folded(plan_sum(8, 1).within[0], range(8))[0] == [(((0, 1), (2, 3)), ((4, 5), (6, 7)))]


@pytest.mark.parametrize(("microbatches", "ranks"), [(8, 2), (8, 3), (8, 8), (2, 5), (3, 7), (12, 5), (5, 6)])
def test_in_each_audit_every_rank_is_held_against_another(microbatches, ranks):
    schedule = Schedule(microbatches, 0, ranks, 0, audit_every=4)
    owners = {index: rank for rank, share in enumerate(schedule.plan.shares) for index in share}
    steps = [step for step in range(40) if schedule.has_audit(step)]
    assert steps == list(range(3, 40, 4))
    for step in steps:
        pairs = [(rank, owners[schedule.audited_by(rank, step)]) for rank in range(ranks)]
        assert all(auditor != owner for auditor, owner in pairs)
        assert {owner for _, owner in pairs} == set(owners.values())
