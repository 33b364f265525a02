"""Finds the fewest remedies that cure: pins for a rerun, or state to put back for a resume."""

from __future__ import annotations

from collections.abc import Callable, Sequence


def fewest(remedies: Sequence[str], cures: Callable[[Sequence[str]], bool]) -> list[str]:
    """Of remedies that cure together, some that still cure, and of which none can be left out.

    The likelier ones come first. Halving, as in Junker's QuickXplain, finds a few among many in a logarithmic
    number of trials.
    """

    def needed(given: list[str], open_ones: list[str], is_new: bool) -> list[str]:
        if is_new and cures(given):
            return []
        if len(open_ones) <= 1:
            return open_ones
        likely, unlikely = open_ones[: len(open_ones) // 2], open_ones[len(open_ones) // 2 :]
        of_unlikely = needed(given + likely, unlikely, True)
        return needed(given + of_unlikely, likely, bool(of_unlikely)) + of_unlikely

    return needed([], list(remedies), False)
