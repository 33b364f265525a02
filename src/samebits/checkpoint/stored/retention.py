"""Deletes old checkpoints, once a newer one is durable."""

from __future__ import annotations

import warnings

from ...model.errors import CheckpointWarning
from .folders import Condition, Folder, folders_in


class Retention:
    def __init__(self, keep: int | None) -> None:
        self._keep = keep
        self._has_told = False
        self.damaged: set[str] = set()  # these take none of the places
        self._complete: set[str] = set()  # which spares an object store a listing of each

    def after(self, newest: Folder) -> None:
        """Checkpoints of later steps than this one are left alone: they are another history's."""
        self.damaged.discard(newest.name)
        kept, folders = {newest.step}, folders_in(newest.storage)
        self._tell_of_later([folder for folder in folders if folder.age > newest.age], newest)
        for folder in (folder for folder in folders if folder.age < newest.age):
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

    def _tell_of_later(self, later: list[Folder], newest: Folder) -> None:
        rivals = (f for f in later if f.name not in self.damaged and f.condition() is Condition.COMPLETE)
        if not self._has_told and (rival := next(rivals, None)) is not None:
            self._has_told = True
            message = (
                f"{rival} is of a later step than {newest.step}, which has just been saved, so restore() would take "
                "that one. If it is from another run, move it away, or save to another directory."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=1)
