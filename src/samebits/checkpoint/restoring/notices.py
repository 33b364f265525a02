"""Warns of what a restore could not give back. Each warning points at the caller of restore()."""

from __future__ import annotations

import logging
import warnings

from ...model.errors import (
    CheckpointWarning,
)
from ...model.wording import count, listed
from ..state.objects import GlobalGenerators
from ..state.parts import Origin
from ..stored.folders import Folder, emptied_in
from ..stored.manifest import Manifest
from ..stored.storage import Storage
from ..team import Team

_log = logging.getLogger("samebits")


def tell_of_damaged(passed_over: list[str], folder: Folder, manifest: Manifest, team: Team) -> None:
    if passed_over:
        if team.rank == 0:  # many scripts silence all warnings
            _log.warning(
                "samebits: passed over %s, and went back to step %d",
                count(len(passed_over), "damaged checkpoint"),
                manifest.step,
            )
        warnings.warn(" ".join((*passed_over, f"Restored {folder} instead.")), CheckpointWarning, stacklevel=3)


def tell_of_other_ranks(origin: Origin, folder: Folder, manifest: Manifest, team: Team) -> None:
    varying = GlobalGenerators.without_keyed(origin.varying, {item.key for item in manifest.items})
    if varying and not origin.same_world:
        warnings.warn(
            f"The resume may not be exact: {folder} was saved by {count(manifest.world_size, 'rank')}, not by "
            f"{team.size}, and they differed in {listed(sorted(varying))}. Each rank has its own again. New "
            "ranks have rank 0's, but keep their generators.",
            CheckpointWarning,
            stacklevel=3,
        )


def tell_of_emptied(storage: Storage, step: int, team: Team) -> None:
    if team.rank == 0 and (lost := [str(folder) for folder in emptied_in(storage, after=step)]):
        gone = f"All files of {listed(lost)} are gone, or the job was killed before it wrote any."
        message = f"{gone} It goes on from step {step}."
        warnings.warn(message, CheckpointWarning, stacklevel=3)
