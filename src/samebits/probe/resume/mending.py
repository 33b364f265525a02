"""Keeps the uninterrupted run's state at a rendezvous; in a resumed run, compares with it and puts parts back."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from ... import torch_private
from ...model.resume import KEPT_STATE, Mending, Mismatch, Note, Part, Passage, Rendezvous
from ...torch_private.ddp import settle_buckets
from ..recorder import rank_and_world_size
from . import words
from .approach import Follower
from .batches import Batches
from .holders import GlobalGenerator, Piece, global_generators, pieces_of
from .loaders import Loaders
from .log import Log
from .mismatches import Differing, Kept, mismatch_of
from .origins import Origins
from .values import Shelf, fingerprint_of
from .walk import Found, Path, owned_by, resolve, roots_at, walk

_LINE, _EPOCH, _MODEL = "line", "epoch", "model"  # the moments of a rendezvous
_SUMS_IN_ONE_ORDER_UP_TO = 2  # ranks


class Mender:
    def __init__(self, plan: Mending, log: Log, loaders: Loaders, follower: Follower) -> None:
        self._plan, self._log, self._loaders = plan, log, loaders
        self._origins = Origins(log)
        self._origins.install()
        self._names: dict[int, tuple[str, str, object]] = {}
        self._reported: set[str] = set()
        self._has_met = False  # the rendezvous' last moment is past
        self._held: set[tuple[Path, Part, str]] = set()
        self._held_at = 0
        self._at_first: dict[tuple[Path, Part, str], int] = {}
        follower.on_line, follower.on_model = self._on_line, self._on_model
        loaders.on_epoch = self._on_epoch
        self._batches = Batches(log, lambda: self._shelf, lambda: dict(self._rendezvous.fetched))
        if plan.keeps:
            loaders.on_batch = self._batches.keep
        elif self._wants(Part.BATCHES.value, Part.BATCHES):
            loaders.on_batch = self._batches.replace

    @property
    def is_holding(self) -> bool:
        """Whether steps are being made only to advance the data, and are then taken back."""
        return self._wants(Part.POSITION.value, Part.POSITION) and self._log.detector.steps_done < self._plan.taken_back

    @property
    def _rendezvous(self) -> Rendezvous:
        return dict(self._plan.rendezvous).get(rank_and_world_size()[0] or 0, Rendezvous("none"))

    @property
    def _shelf(self) -> Shelf:
        records = self._plan.kept_in or self._log.detector.plan.records
        return Shelf(os.path.join(records, KEPT_STATE, str(rank_and_world_size()[0] or 0)))

    def _is_due(self) -> bool:
        return not self._has_met and self._log.passes == self._plan.passes

    def _wants(self, remedy: str, part: Part) -> bool:
        return (remedy in self._plan.put or part.value in self._plan.put) and remedy not in self._plan.leave

    # Moments

    def before_backward(self) -> None:
        if self._plan.keeps and not self._log.passes:
            with torch_private.unobserved():
                for entry, pieces in _holdings(roots_at(sys._getframe())):
                    own = (piece for piece in pieces if piece.part in (Part.VARIABLE, Part.ATTRIBUTE))
                    self._at_first |= {(entry.path, p.part, p.key): fingerprint_of(p.value) for p in own}

    def _on_line(self, passage: Passage, frame: FrameType) -> None:
        rendezvous = self._rendezvous
        if rendezvous.line is None or (passage.name, passage.line) != (rendezvous.line.name, rendezvous.line.line):
            return
        with self._log.guarded():
            if self._is_due() and passage == rendezvous.line:
                self._meet(_LINE, roots_at(frame), is_last=not rendezvous.site)
            elif not rendezvous.site:
                self._take_back(_LINE, frame)

    def _on_epoch(self, passage: Passage, loader: object) -> None:
        if self._is_due() and passage == self._rendezvous.epoch:
            with self._log.guarded():
                self._meet(_EPOCH, {**global_generators(), words.LOADER: loader})

    def _on_model(self, site: str, frame: FrameType) -> None:
        if site != self._rendezvous.site:
            return
        if not self._is_due():
            self._take_back(_MODEL, frame)
            return
        self._meet(_MODEL, roots_at(frame), is_last=True)
        call = frame.f_locals
        is_ddp = isinstance(call["self"], torch.nn.parallel.DistributedDataParallel)
        if is_ddp and not self._plan.passes and (rank_and_world_size()[1] or 1) > _SUMS_IN_ONE_ORDER_UP_TO:
            created = self._origins.of_object(call["self"], None, "")
            self._report([Mismatch(Part.BUCKETS.value, Part.BUCKETS, words.BUCKETS, created=created)])
            if self._wants(Part.BUCKETS.value, Part.BUCKETS):
                self._log.detector.finished = True  # so that this pass is not taken for the program's
                settle_buckets(call["self"], call["args"], call["kwargs"])
                self._log.detector.finished = False
                self._put_held(_MODEL, frame)

    def _meet(self, moment: str, roots: Mapping[str, Any], is_last: bool = False) -> None:
        with torch_private.unobserved():
            if self._plan.keeps:
                self._keep(moment, roots)
            elif self._shelf.has(moment):
                self._mend(moment, roots, is_last)
        if is_last:
            self._has_met, self._held_at = True, self._log.detector.steps_done
            epochs = [epoch for epoch in self._loaders.current.values() if epoch.fetched]
            self._batches.meet(epochs)
            if epochs and not self._plan.keeps:
                epoch, part = self._loaders.last or epochs[0], Part.BATCHES
                self._report([Mismatch(part.value, part, words.BATCHES, created=epoch.lines, traits=epoch.traits)])

    # State

    def _keep(self, moment: str, roots: Mapping[str, Any]) -> None:
        shelf, kept = self._shelf, []
        for entry, pieces in _holdings(roots):
            if fingerprints := {(piece.part, piece.key): shelf.keep_value(piece.value) for piece in pieces}:
                fixed = {key for key, value in fingerprints.items() if self._at_first.get((entry.path, *key)) == value}
                kept.append(Kept(entry.path, *self._name(entry), fingerprints, fixed))
        shelf.keep(moment, kept)

    def _name(self, entry: Found) -> tuple[str, str]:
        named = "/".join(map(str, entry.path)), words.for_holder(entry)
        if isinstance(entry.holder, GlobalGenerator):  # made anew for each moment
            return named
        return self._names.setdefault(id(entry.holder), (*named, entry.holder))[:2]  # held, so that its id stays

    def _twins(self, moment: str, roots: Mapping[str, Any]) -> Iterator[tuple[Kept, Any, Piece, int]]:
        """Each piece here that the uninterrupted run had too, with its fingerprint there."""
        pairs = [(kept, resolve(roots, kept.path)) for kept in self._shelf.take(moment)]
        owned = owned_by(holder for _, holder in pairs)
        for kept, holder in pairs:
            for piece in list(pieces_of(holder, owned)):
                if (theirs := kept.fingerprints.get((piece.part, piece.key))) is not None:
                    yield kept, holder, piece, theirs

    def _mend(self, moment: str, roots: Mapping[str, Any], is_last: bool) -> None:
        shelf = self._shelf
        # By the call of the model, the line has read its variables, and may have moved other state on.
        only_generators = moment == _MODEL and self._rendezvous.line is not None
        differing: dict[str, list[Differing]] = defaultdict(list)
        names: dict[int, str] = {}
        for kept, holder, piece, theirs in self._twins(moment, roots):
            remedy = f"{kept.name}:{piece.part.value}:{piece.apart}"
            if piece.part is Part.WEIGHTS:
                names.setdefault(id(piece.value), piece.key)
            is_equal = fingerprint_of(piece.value) == theirs
            if not is_equal and shelf.has(theirs) and (piece.part is Part.GENERATOR or not only_generators):
                differing[remedy].append(Differing(kept, holder, piece, shelf.take(theirs)))
            if is_last and (is_equal or self._wants(remedy, piece.part)):
                self._held.add((kept.path, piece.part, piece.key))
        self._report([mismatch_of(remedy, each, roots, self._origins, names) for remedy, each in differing.items()])
        for remedy, entries in differing.items():
            for _, _, piece, value in entries:
                if self._wants(remedy, piece.part):
                    _put(piece, value)

    def _report(self, mismatches: list[Mismatch]) -> None:
        new = tuple(mismatch for mismatch in mismatches if mismatch.remedy not in self._reported)
        self._reported.update(mismatch.remedy for mismatch in new)
        self._log.write(Note(mismatches=new))

    def _take_back(self, moment: str, frame: FrameType) -> None:
        done = self._log.detector.steps_done
        if self._has_met and self._held_at < done <= self._plan.taken_back:
            self._held_at = done
            self._put_held(moment, frame)

    def _put_held(self, moment: str, frame: FrameType) -> None:
        """Everything that was right at the rendezvous is made so again."""
        with torch_private.unobserved():
            for kept, _, piece, theirs in self._twins(moment, roots_at(frame)):
                is_held = (kept.path, piece.part, piece.key) in self._held
                if is_held and fingerprint_of(piece.value) != theirs and self._shelf.has(theirs):
                    _put(piece, self._shelf.take(theirs))


def _holdings(roots: Mapping[str, Any]) -> Iterator[tuple[Found, Iterator[Piece]]]:
    found = walk(roots)
    owned = owned_by(entry.holder for entry in found)
    return ((entry, pieces_of(entry.holder, owned)) for entry in found)


def _put(piece: Piece, value: object) -> None:
    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # another shape, say: then the run shows no cure
        piece.put(value)
