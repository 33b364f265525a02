"""The checkpoints in a directory: their names, their beginning and their end.

A folder holds a marker until its last file is durable, and again while it is deleted. No folder is ever rewritten.
"""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...model.errors import CheckpointError, DamagedCheckpointError, FormatError
from ...model.files import INCOMPLETE_MARKER
from .disk import DiskStorage
from .manifest import KIND, MANIFEST, MAX_MANIFEST_BYTES, OUR_FILES, Manifest, decode
from .storage import Storage, open_storage

MARKER = INCOMPLETE_MARKER
_NAME = re.compile(r"step-([0-9]{8,})(?:\.([0-9]+))?")


class Condition(enum.Enum):
    COMPLETE = enum.auto()  # or it was, before it was damaged
    INCOMPLETE = enum.auto()
    NO_CHECKPOINT = enum.auto()


@dataclass(frozen=True)
class Folder:
    storage: Storage
    name: str  # empty for the directory itself
    step: int | None = None  # if its name tells
    revision: int = 1  # a step can be saved more than once

    def __str__(self) -> str:
        return self.storage.name_of(self.name)

    @property
    def address(self) -> str:
        """By which another process knows it, whatever its working directory."""
        return os.path.normpath(self.storage.path_of(self.name)) if isinstance(self.storage, DiskStorage) else str(self)

    @property
    def age(self) -> tuple[int, int]:
        return self.step or 0, self.revision

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self.storage, DiskStorage)

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self.storage, DiskStorage) and self.storage.is_memory

    def path(self, file: str) -> str:
        return f"{self.name}/{file}" if self.name else file

    def condition(self) -> Condition:
        return condition_of(self.storage.entries(self.name))

    def manifest(self) -> Manifest:
        size = self.storage.entries(self.name).get(MANIFEST)
        if size is None:
            raise DamagedCheckpointError(f"{MANIFEST} is missing")
        if size > MAX_MANIFEST_BYTES:
            raise DamagedCheckpointError(f"{MANIFEST} has more than {MAX_MANIFEST_BYTES:,} bytes")
        manifest = decode(self.storage.read(self.path(MANIFEST)), self.storage.name_of(self.path(MANIFEST)))
        if self.step not in (None, manifest.step):
            raise DamagedCheckpointError(f"{MANIFEST} is that of step {manifest.step}")
        return manifest

    def mark(self) -> None:
        self.storage.write(self.path(MARKER), [])

    def unmark(self) -> None:
        self.storage.remove(self.path(MARKER))

    def discard(self) -> None:
        """Files that the user has put here stay."""
        names = self.storage.entries(self.name)
        if MARKER not in names:
            self.mark()
        for name in filter(OUR_FILES.fullmatch, names):
            self.storage.remove(self.path(name))
        self.unmark()
        self.storage.remove_folder(self.name)

    def names_if_ours(self) -> list[str] | None:
        """A link may lead to another job's checkpoint."""
        if isinstance(self.storage, DiskStorage) and os.path.islink(self.storage.path_of(self.name)):
            return None
        try:
            manifest = self.manifest()
        except (DamagedCheckpointError, FormatError):
            return None
        return manifest.names if manifest.kind == KIND else None


def condition_of(names: Mapping[str, object]) -> Condition:
    if MARKER in names:
        return Condition.INCOMPLETE
    return Condition.COMPLETE if any(map(OUR_FILES.fullmatch, names)) else Condition.NO_CHECKPOINT


def step_in_name(name: str) -> int | None:
    return int(match[1]) if (match := _NAME.fullmatch(name)) else None


def folders_in(storage: Storage) -> list[Folder]:
    """Those that are named like ours, the newest first."""
    matches = (_NAME.fullmatch(name) for name, size in storage.entries().items() if size is None)
    found = [Folder(storage, match[0], int(match[1]), int(match[2] or 1)) for match in matches if match]
    return sorted(found, key=lambda folder: folder.age, reverse=True)


def emptied_in(storage: Storage, after: int) -> list[Folder]:
    """Those without any file: purged, or left by a kill just as they were made or deleted."""
    return [folder for folder in folders_in(storage) if folder.age[0] > after and not storage.entries(folder.name)]


def folder_at(location: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Folder:
    """One checkpoint, whatever its folder is called; or the newest of a directory."""
    storage = open_storage(location, options)
    whole = [Folder(storage, ""), *folders_in(storage)]
    if (found := next((folder for folder in whole if folder.condition() is Condition.COMPLETE), None)) is None:
        raise CheckpointError(f"there is no complete checkpoint at {storage.name_of()}")
    return found


def begin_folder(storage: Storage, step: int) -> Folder:
    revision = 1
    for folder in folders_in(storage):
        if folder.step == step and folder.condition() is Condition.INCOMPLETE:
            folder.discard()
        if folder.step == step and storage.entries(folder.name):
            revision = max(revision, folder.revision + 1)
    folder = Folder(storage, f"step-{step:08}" + f".{revision}" * (revision > 1), step, revision)
    folder.mark()
    return folder
