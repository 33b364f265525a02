"""What a Checkpointer holds for each loader."""

from __future__ import annotations

import weakref
from typing import Any

from ....torch_private import iterators
from ....torch_private.iterators import Loader
from . import flaws
from .follower import FollowedIterator, Follower

# Not on the loaders themselves, which can still be copied and pickled.
_followers: weakref.WeakKeyDictionary[Loader, Follower] = weakref.WeakKeyDictionary()


class Position:
    """Where a loader stands, as plain data and back."""

    def __init__(self, loader: Loader, follower: Follower) -> None:
        self._loader, self._follower = loader, follower
        self._token = object()  # not self, through which the follower would keep the loader and its workers alive
        follower.positions.add(self._token)

    def state_dict(self) -> dict[str, Any]:
        return self._follower.state(self._loader)

    def load_state_dict(self, state: dict[str, Any], same_world: bool) -> None:
        """Takes effect at the next iter(loader), or at the next batch of an iterator that is under way."""
        self._follower.load(self._loader, state, same_world)

    def close(self) -> None:
        self._follower.positions.discard(self._token)


def follow(loader: Loader, name: str) -> Position:
    """Follow the loader's iterators from now on. Warnings call it `name`."""
    warn = flaws.Warner(name)
    if iterators.has_own_iter(loader):
        warn(flaws.OWN_ITER)
        loader = vars(loader).get("base_dataloader", loader)  # Accelerate's
    if loader not in _followers:
        _followers[loader] = Follower(loader, warn)
    follower = _followers[loader]
    follower.warn.name = name
    if iterators.has_own_iterators(loader):
        follower.miss(flaws.OWN_ITERATORS)
    else:
        iterators.intercept_iterators(loader, _followed_iterator)
        if iterators.has_unfollowed_iterator(loader):
            follower.miss(flaws.BEGUN_BEFORE)
    return Position(loader, follower)


def _followed_iterator(loader: Loader) -> FollowedIterator | None:
    follower = _followers.get(loader)
    if follower is None:
        return None
    if not follower.positions:
        del _followers[loader]
        return None
    if iterators.is_being_loaded(loader):
        follower.miss(flaws.LOADED_BY_PROGRAM)
        return None
    return FollowedIterator(loader, follower)
