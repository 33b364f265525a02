"""Reads every byte of a checkpoint, and finds all that is damaged in it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ...model.errors import DamagedCheckpointError
from ...model.findings import Entry
from ..buffers import Buffer
from ..stored.folders import Folder
from ..stored.manifest import INDEX, Item, Manifest, of_bytes
from .fetching import Fetcher, faults_of_size
from .staging import stage

_BATCH_BYTES = 128 << 20


def damage_in(folder: Folder, manifest: Manifest, buffer: Buffer) -> list[Entry]:
    """Files first, then tensors and other values."""
    files, values = dict(faults_of_size(folder, manifest)), []
    sizes = folder.storage.entries(folder.name)
    by_file: dict[str, list[Item]] = {name: [] for name in manifest.files}
    for item in manifest.items:
        for piece in item.pieces:
            by_file[piece.place.file].append(replace(item, pieces=[piece]))
    for name, items in by_file.items():
        fetcher, size = Fetcher(folder, buffer, may_map=False), sizes.get(name) or 0
        there = [item for item in items if _end(item) <= size and name in sizes]
        values += [Entry(i.stored_key, f"lost from {name}") for i in items if _end(i) > size or name not in sizes]
        try:
            changed = [item for batch in _batches(there) for item in _changed(fetcher, manifest, batch)]
            values += [Entry(item.stored_key, f"has other bits, in {name}") for item in changed]
            if name not in files and (changed or stage(fetcher, manifest, [], [name])[1]):
                files[name] = "has other bits" + " around its values" * (not changed and name != INDEX)
        except DamagedCheckpointError as error:
            files.setdefault(name, str(error))
    return [*(Entry(name, fault) for name, fault in files.items()), *values]


def _end(item: Item) -> int:
    return item.pieces[0].place.start + item.pieces[0].place.size


def _batches(items: Sequence[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    for item in sorted(items, key=_end):
        if batch and _end(item) - batch[0].pieces[0].place.start > _BATCH_BYTES:
            yield batch
            batch = []
        batch.append(item)
    yield batch


def _changed(fetcher: Fetcher, manifest: Manifest, items: Sequence[Item]) -> list[Item]:
    staged, _ = stage(fetcher, manifest, [(item, item.pieces[0].box) for item in items if item.dtype])
    others = [item for item in items if item.dtype is None]
    views = fetcher.fetch([item.pieces[0].place for item in others])
    changed = [item for item, view in zip(others, views, strict=True) if of_bytes(view) != item.pieces[0].sum]
    return [tensor.item for tensor in staged if not tensor.is_sound] + changed
