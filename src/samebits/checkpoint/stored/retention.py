"""Deletes old checkpoints, once a newer one is durable."""

from __future__ import annotations

from .folders import Condition, Folder, folders_in


class Retention:
    def __init__(self, keep: int | None) -> None:
        self._keep = keep
        self.damaged: set[str] = set()  # these take none of the places
        self._complete: set[str] = set()  # which spares an object store a listing of each

    def after(self, newest: Folder) -> None:
        """Checkpoints of later steps than this one are left alone: they are another history's."""
        self.damaged.discard(newest.name)
        kept = {newest.step}
        for folder in (folder for folder in folders_in(newest.storage) if folder.age < newest.age):
            condition = Condition.COMPLETE if folder.name in self._complete else folder.condition()
            if condition is Condition.INCOMPLETE:
                folder.discard()
            elif condition is Condition.COMPLETE:
                self._complete.add(folder.name)
                if folder.step not in kept and (self._keep is None or len(kept) < self._keep):
                    kept |= set() if folder.name in self.damaged else {folder.step}
                elif folder.is_ours():
                    self._complete.remove(folder.name)
                    folder.discard()
