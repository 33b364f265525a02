"""Decides whether the first iter() after a restore goes on with the saved epoch or begins the next."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from .loops import Site

# How an epoch stood at the save.
HELD = "held"  # the program had its iterator
STOPPED = "stopped"  # it had dropped it, and left the loop over epochs as well
LEFT = "left"  # it had dropped it within that loop
OVER = "over"


@dataclass(frozen=True)
class Standing:
    """Saved as a dict."""

    status: str
    delivered: int
    length: int | None  # if it is known
    is_asked_again: bool | None  # whether the loop, if it now ends, first asks for a batch; None: if there is none
    previous: tuple[int, bool] | None  # how many batches the epoch before delivered, and whether it was exhausted
    place: str
    is_for_loop: bool
    counters: dict[str, int]
    step_counters: list[str]
    beginning: dict[str, int]  # digests of the generators' states at iter()

    @property
    def is_at_end(self) -> bool | None:
        return None if self.length is None else self.delivered >= self.length


class Verdict(Enum):
    GO_ON = auto()
    GO_ON_IF_ANY = auto()  # and begin the next epoch if no batch is left
    NEXT = auto()


def decide(saved: Standing, site: Site, has_later_sampler_epoch: bool, retries: set[str]) -> Verdict:
    """`retries` are the counters of loops around the restore, which count attempts and not epochs."""
    risen = risen_counters(saved, site) - retries - set(saved.step_counters)
    is_elsewhere = site.place != saved.place
    if saved.status == OVER or not risen.isdisjoint(site.epoch_counters):
        return Verdict.NEXT
    if saved.status == LEFT:
        counter = site.loop_counter or ""
        is_same_round = counter in saved.counters.keys() - retries and saved.counters[counter] == site.counters.get(
            counter
        )
        return Verdict.GO_ON if is_same_round and not is_elsewhere else Verdict.NEXT
    if saved.status == STOPPED and is_elsewhere and (saved.is_for_loop or saved.delivered <= 1):
        return Verdict.NEXT  # it was another loop, or a look at one batch
    if not (risen or has_later_sampler_epoch):
        return Verdict.GO_ON
    return Verdict.NEXT if saved.is_at_end else Verdict.GO_ON_IF_ANY  # in mid-epoch, these may well count steps


def risen_counters(saved: Standing, site: Site) -> set[str]:
    return {name for name, value in site.counters.items() if value > saved.counters.get(name, value)}


def skips_the_rest(saved: Standing) -> bool:
    """Whether beginning the next epoch loses batches, to judge by the epoch before."""
    is_early = saved.previous is not None and saved.previous[0] > saved.delivered + bool(saved.is_asked_again)
    return saved.status == HELD and saved.delivered > 0 and not saved.is_at_end and is_early
