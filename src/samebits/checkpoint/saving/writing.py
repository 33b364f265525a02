"""Makes the snapshots of all ranks into one checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...model.errors import CheckpointError
from ...model.wording import listed
from ...probe.supervisor import Clearance
from ..stored.folders import Folder, begin_folder
from ..stored.manifest import INDEX, MANIFEST, File, Item, Manifest, Place, data_files, encode, of_bytes
from ..stored.storage import Storage
from ..team import Team
from .files import Written, arrange
from .index import encode_index
from .sharing import Version, join, share_out, versions_of
from .snapshot import Contents, Snapshot


@dataclass(frozen=True)
class Label:
    step: int
    save: tuple[str, int]
    names: list[str]
    clearance: Clearance

    def manifest(self, world_size: int, files: dict[str, File], items: list[Item]) -> Manifest:
        return Manifest(
            step=self.step, world_size=world_size, save=self.save, names=self.names, files=files, items=items
        )


class Writing:
    """Every rank runs one. `finished` gives the rank's snapshot, or raises what went wrong with it."""

    def __init__(self, storage: Storage, team: Team, label: Label, finished: Callable[[], tuple[Snapshot, Contents]]):
        self._storage, self._team, self._label, self._finished = storage, team, label, finished
        self.trusted = label.step  # the latest step that no rank doubts; these five are known to the first rank only
        self._begun: Folder | None = None
        self._committed: Folder | None = None
        self._versions: list[Version] = []
        self._shares: list[dict[int, Version]] = []

    def run(self) -> Folder | None:
        """The first rank is given the folder."""
        try:
            name, share = self._team.decide(self._offer, self._begin)
            self._team.agree(lambda: self._write(Folder(self._storage, name), share), self._commit)
        except CheckpointError:
            with contextlib.suppress(OSError):  # then the next save does it
                if self._begun is not None and self._committed is None:
                    self._begun.discard()
            raise
        return self._committed

    def _offer(self) -> tuple[int, list[Item], int]:
        return self._label.step, self._finished()[1].items, self._label.clearance.wait(self._label.step)

    def _begin(self, held: list[tuple[int, list[Item], int]]) -> Sequence[tuple[str, list[int]]]:
        self.trusted = min(trusted for _, _, trusted in held)
        if len(steps := {step for step, _, _ in held}) > 1:
            raise CheckpointError(f"the ranks saved different steps: {listed(list(map(str, sorted(steps))))}")
        self._versions = versions_of([items for _, items, _ in held])
        self._shares = share_out(self._versions, len(held))
        self._begun = begin_folder(self._storage, self._label.step)
        return [(self._begun.name, list(share)) for share in self._shares]

    def _write(self, folder: Folder, share: list[int]) -> Written:
        snapshot, contents = self._finished()
        self._label.clearance.storing(folder.address, False)
        written, parts = arrange(contents, share, self._team.rank)
        for name, content in parts.items():
            self._storage.write(folder.path(name), content)
        snapshot.require_intact(is_last=True)
        return written

    def _commit(self, reports: list[Written]) -> None:
        folder = self._begun
        assert folder is not None
        files = {name: file for report in reports for name, file in report.files.items()}
        sizes = self._storage.entries(folder.name)
        if unseen := [name for name, file in files.items() if sizes.get(name) != file.size]:
            raise CheckpointError(
                f"rank 0 does not see {listed(unseen)} as written. All ranks must share the directory"
            )
        archives: dict[int, Place] = {}
        for share, report in zip(self._shares, reports, strict=True):
            for number, version in share.items():
                version.piece.place, archives[id(version.piece)] = report.places[number], report.archives[number]
        items = join(self._versions)
        index = encode_index(items, archives, self._finished()[0].structure)
        files[INDEX] = File(len(index), of_bytes(index))
        self._storage.write(folder.path(INDEX), [index])
        self._storage.write(folder.path(MANIFEST), [encode(self._label.manifest(len(reports), files, items))])
        folder.unmark()
        self._committed = folder


def seal_in_memory(folder: Folder, contents: Contents, label: Label, team: Team, check: Callable[[], None]) -> None:
    """The buffer is the folder's file of tensors already. The folder holds all that this rank has."""
    label.clearance.wait(label.step)
    label.clearance.storing(folder.address, True)
    held = [number for number, item in enumerate(contents.items) if item.pieces]
    written, parts = arrange(contents, held, 0, whole_buffer=True)
    for number in held:
        contents.items[number].pieces[0].place = written.places[number]
    value_file = data_files(0)[1]
    folder.storage.write(folder.path(value_file), parts[value_file])
    folder.storage.write(folder.path(MANIFEST), [encode(label.manifest(team.size, written.files, contents.items))])
    check()
    folder.unmark()
