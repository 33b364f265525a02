"""Restores one checkpoint in two phases. Until every rank has verified all that it needs, nothing is changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...model.errors import DamagedCheckpointError
from ...model.wording import listed
from ..buffers import Buffer
from ..reading.tensors import Box, box_at, tile
from ..shards import local_of
from ..state import values
from ..state.holdings import Holdings
from ..state.parts import Origin, Stored, key_changes, refuse
from ..state.trees import map_leaves, rebuild
from ..stored.folders import Folder
from ..stored.manifest import STRUCTURE, Item, Manifest, of_bytes
from ..team import Team
from .fetching import Fetcher, require_sizes
from .staging import Staged, copy_into, is_whole, stage

_Sums = list[tuple[int, Box, int, bool]]  # an item's number, a box, its sum, and whether that is in doubt


class Restoring:
    def __init__(self, folder: Folder, holdings: Holdings, team: Team, buffer: Buffer, partial: bool) -> None:
        self._folder, self._holdings, self._team, self._partial = folder, holdings, team, partial
        self._fetcher = Fetcher(folder, buffer)

    def run(self) -> tuple[Manifest, Origin]:
        self._team.agree(self._prepare, self._combine)
        self._team.each(self._load)
        return self._manifest, self._origin

    def _prepare(self) -> _Sums:
        self._manifest = manifest = self._folder.manifest()
        require_sizes(self._folder, manifest)
        rank, size = self._team.rank, self._team.size
        varying = frozenset(item.key for item in manifest.items if item.ranks)
        self._origin = Origin(manifest.world_size == size, rank >= manifest.world_size, varying)
        self._fit(items_of_rank(manifest, rank, self._origin.same_world))
        targets = [local_of(stored.allocate() if stored.target is None else stored.target) for stored in self._stored]
        needed = [
            (stored.item, local) for stored, local in zip(self._stored, targets, strict=True) if local.tensor.numel()
        ]
        wanted = [(item, box_at(local.offsets, local.tensor.shape)) for item, local in needed]
        self._targets = [local for _, local in needed]
        self._staged, damaged = stage(self._fetcher, manifest, wanted, self._files_to_check())
        _require_none([_where(staged) for staged in self._staged if staged.is_sound is False] + damaged)
        numbers = {id(item): number for number, item in enumerate(manifest.items)}
        shards = (staged for staged in self._staged if staged.tensor.shape != staged.item.shape)
        return [(numbers[id(s.item)], s.box, s.keyed_sum, s.is_sound is None) for s in shards]

    def _fit(self, items: Mapping[str, Item]) -> None:
        others = [item for item in items.values() if item.dtype is None]
        views = self._fetcher.fetch([item.pieces[0].place for item in others])
        data = {item.key: bytes(view) for item, view in zip(others, views, strict=True)}
        _require_none(
            [f"{i.key} in {i.pieces[0].place.file}" for i in others if of_bytes(data[i.key]) != i.pieces[0].sum]
        )
        structure, self._parts = values.load(STRUCTURE, data[STRUCTURE]), self._holdings.parts()
        names = [name for name in self._manifest.names if name in structure]
        if self._partial and not set(names).isdisjoint(self._holdings.names):
            self._parts = {name: part for name, part in self._parts.items() if name in structure}
        else:
            hint = " (restore(partial=True) takes what both have)" * (not self._partial)
            refuse([change + hint for change in key_changes("", names, self._holdings.names)])
        self._stored: list[Stored] = []

        def leaf(key: str) -> Any:
            if items[key].dtype is None:
                return values.load(key, data[key])
            self._stored.append(Stored(items[key]))
            return self._stored[-1]

        self._saved = rebuild(structure, leaf, only=self._parts)
        for name, part in self._parts.items():
            part.fit(self._saved[name], self._origin)

    def _files_to_check(self) -> list[str]:
        """Each file's frame is checked by one rank, which is its writer if the ranks are the same."""
        files = self._manifest.files
        if self._folder.is_in_memory:
            return list(files)
        writers = {name: int(name.split("_")[2]) if name.startswith("__") else 0 for name in files}
        return [name for name, writer in writers.items() if writer % self._team.size == self._team.rank]

    def _combine(self, reports: list[_Sums]) -> None:
        """The manifest has no sum for a box that is cut otherwise than it was saved, but has one for all together."""
        doubtful = {number for report in reports for number, _, _, is_in_doubt in report if is_in_doubt}
        sums: dict[int, set[tuple[Box, int]]] = defaultdict(set)
        for number, box, keyed_sum, _ in (entry for report in reports for entry in report if entry[0] in doubtful):
            sums[number].add((box, keyed_sum))
        items = self._manifest.items
        _require_none(
            [
                items[number].key
                for number, found in sums.items()
                if not tile(items[number].shape, [box for box, _ in found])
                or not is_whole(items[number], sum(value for _, value in found))
            ]
        )

    def _load(self) -> None:
        with torch.no_grad():
            copy_into(self._targets, self._staged)
            for name, part in self._parts.items():
                saved = map_leaves(self._saved[name], lambda leaf: leaf.target if isinstance(leaf, Stored) else leaf)
                part.load(saved, self._origin)
        self._holdings.in_mid_step -= self._parts.keys()


def items_of_rank(manifest: Manifest, rank: int, same_world: bool) -> dict[str, Item]:
    """On other ranks than saved it, a rank's own version of a shard is of no use."""
    ours = (item for item in manifest.items if not item.ranks or rank in item.ranks)
    return {item.key: item for item in ours if same_world or not (item.ranks and item.placements)}


def _where(staged: Staged) -> str:
    return staged.item.key + (f" in {staged.piece.place.file}" if staged.piece is not None else "")


def _require_none(damaged: Sequence[str]) -> None:
    if damaged:
        raise DamagedCheckpointError(
            f"{listed(damaged)} {'has' if len(damaged) == 1 else 'have'} other bits than were saved"
        )
