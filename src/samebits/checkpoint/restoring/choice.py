"""Which checkpoints there are to restore from, the newest first. All ranks get the same list."""

from __future__ import annotations

import contextlib

from ...model.errors import CheckpointError, SamebitsError
from ..stored.folders import Condition, Folder, condition_of, folders_in
from ..stored.memory import Tier
from ..stored.storage import Storage
from ..team import Team

_Save = tuple[int, int, str]  # its step, its number, and the start of the job that made it


def candidates(storage: Storage, tier: Tier | None, team: Team, step: int | None) -> list[Folder]:
    snapshots = _snapshots_in(tier)

    def survey(held: list[set[_Save]]) -> tuple[set[_Save], list[tuple[str, int, int]]]:
        if condition_of(storage.entries()) is not Condition.NO_CHECKPOINT:
            raise CheckpointError(
                f"{storage.name_of()} is itself a checkpoint. Give the Checkpointer the directory that holds such "
                "folders, and give this one to restore()"
            )
        complete = (folder for folder in folders_in(storage) if folder.condition() is Condition.COMPLETE)
        return set.intersection(*held), [(folder.name, *folder.age) for folder in complete]

    common, stored = team.agree(lambda: set(snapshots), survey)
    found = [(save[0], snapshots[save]) for save in sorted(common, reverse=True)]
    found += [(entry[1], Folder(storage, *entry)) for entry in stored]
    return [folder for at, folder in sorted(found, key=lambda pair: -pair[0]) if step in (None, at)]


def _snapshots_in(tier: Tier | None) -> dict[_Save, Folder]:
    found = {}
    for folder in tier.folders if tier is not None else ():
        with contextlib.suppress(SamebitsError, OSError):
            if folder.condition() is Condition.COMPLETE:
                manifest = folder.manifest()
                found[manifest.step, manifest.save[1], manifest.save[0]] = folder
    return found
