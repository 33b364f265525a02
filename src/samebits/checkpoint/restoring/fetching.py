"""Reads stretches of a checkpoint's files, and checks what lies around the values."""

from __future__ import annotations

import bisect
import errno
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...model.errors import DamagedCheckpointError
from ...model.wording import listed
from ..buffers import Buffer, extents_of
from ..stored.folders import Folder
from ..stored.manifest import Manifest, Place, gaps


class Fetcher:
    """What is not mapped goes into the buffer, and large files then come from the disk itself."""

    def __init__(self, folder: Folder, buffer: Buffer, may_map: bool = True) -> None:
        self._folder, self._buffer, self._may_map = folder, buffer, may_map

    def fetch(self, places: Sequence[Place]) -> list[memoryview]:
        """The views hold until the next call."""
        try:
            return self._fetch(places)
        except OSError as error:
            # Anything else, such as an outage or a lack of rights, says nothing about the checkpoint.
            if isinstance(error, FileNotFoundError) or (error.errno == errno.EIO and self._folder.is_on_disk):
                raise DamagedCheckpointError(f"its files cannot be read: {error}") from None
            raise

    def _fetch(self, places: Sequence[Place]) -> list[memoryview]:
        storage, stretches = self._folder.storage, defaultdict(list)
        for place in places:
            stretches[place.file].append((place.start, place.size))
        extents, held = {}, {}
        for file, wanted in stretches.items():
            runs = extents_of(wanted)
            if self._may_map and (whole := storage.mapped(self._folder.path(file), runs)) is not None:
                held[file] = [(0, whole)]
            else:
                extents[file] = runs
        self._buffer.reserve(sum(end - start for runs in extents.values() for start, end in runs))
        used = 0
        for file, runs in extents.items():
            held[file] = []
            for start, end in runs:
                held[file].append((start, self._buffer.view[used : used + end - start]))
                used += end - start
            storage.read_into(self._folder.path(file), [entry for entry in held[file] if len(entry[1])])
        starts = {file: [start for start, _ in runs] for file, runs in held.items()}
        found = (held[place.file][bisect.bisect(starts[place.file], place.start) - 1] for place in places)
        return [
            view[p.start - start : p.start - start + p.size] for p, (start, view) in zip(places, found, strict=True)
        ]


def faults_of_size(folder: Folder, manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Each file that is missing, cut or too long, and how."""
    sizes = folder.storage.entries(folder.name)
    for name, file in manifest.files.items():
        if (size := sizes.get(name)) != file.size:
            yield name, "is missing" if size is None else f"has {size:,} bytes, not {file.size:,}"


def require_sizes(folder: Folder, manifest: Manifest) -> None:
    if faults := [f"{name} {fault}" for name, fault in faults_of_size(folder, manifest)]:
        raise DamagedCheckpointError(listed(faults))


def frames_of(manifest: Manifest, files: Sequence[str]) -> dict[str, list[Place]]:
    """The bytes of each file that are in no piece. Only DCP reads those, but they must be sound too."""
    places: dict[str, list[Place]] = {file: [] for file in files}
    for place in (piece.place for item in manifest.items for piece in item.pieces):
        if place.file in places:
            places[place.file].append(place)
    return {file: list(gaps(file, manifest.files[file].size, used)) for file, used in places.items()}
