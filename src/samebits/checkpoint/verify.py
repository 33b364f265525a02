"""`samebits verify`."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ..model.errors import DamagedCheckpointError, UsageError
from ..model.findings import Entry, Finding, Report, Verdict
from ..model.wording import count, first_few
from .buffers import Buffer
from .restoring.inspecting import damage_in
from .stored.folders import Condition, Folder, condition_of, emptied_in, folders_in, step_in_name
from .stored.manifest import INDEX, MANIFEST, Manifest
from .stored.storage import Storage, open_storage

_NAMED = 6


@dataclass(frozen=True)
class _Inspected:
    folder: Folder
    manifest: Manifest | None
    damage: list[Entry]


def verify_checkpoints(location: str) -> Report:
    """Of one checkpoint, or of all in a directory."""
    storage = open_storage(location)
    if "://" not in location and not os.path.isdir(location):
        hint = (
            "is a file; give a folder that a Checkpointer has written" if os.path.exists(location) else "does not exist"
        )
        raise UsageError(f"{location} {hint}")
    folders, buffer = _folders(storage, location), Buffer()
    found = [_inspect(folder, buffer) for folder in folders if folder.condition() is Condition.COMPLETE]
    # A running job's retention may have taken one away meanwhile.
    found = [entry for entry in found if not entry.damage or entry.folder.condition() is Condition.COMPLETE]
    sound = [entry for entry in found if not entry.damage]
    notes = []
    if unfinished := [str(folder) for folder in folders if folder.condition() is Condition.INCOMPLETE]:
        notes.append(f"Still being written, or left by a kill, and never restored: {first_few(unfinished, _NAMED)}.")
    if emptied := list(map(str, emptied_in(storage, after=-1))):
        notes.append(f"Without any file, and never restored: {first_few(emptied, _NAMED)}.")
    if not found:
        verdict, summary = Verdict.INCONCLUSIVE, f"{storage.name_of()} holds no complete checkpoint of a Checkpointer."
        notes.append("Other checkpoints have no fingerprints. To compare two of those: samebits diff A B")
    elif len(sound) == len(found):
        verdict = Verdict.HEALTHY
        summary = f"{count(len(found), 'checkpoint')} in {storage.name_of()}, and every byte is as it was saved."
    else:
        verdict, damaged = Verdict.FAULTY, len(found) - len(sound)
        verb = "is" if damaged == 1 else "are"
        summary = f"{damaged} of {count(len(found), 'checkpoint')} in {storage.name_of()} {verb} damaged."
    return Report(
        guarantee=None,
        verdict=verdict,
        summary=summary,
        findings=tuple(_finding(entry, found) for entry in found if entry.damage),
        notes=tuple(notes),
        facts=tuple((entry.folder.name or "sound", _describe(entry.manifest)) for entry in sound if entry.manifest),
    )


def _folders(storage: Storage, location: str) -> list[Folder]:
    """Under another name than ours, only a manifest tells that a folder is our checkpoint."""
    names = storage.entries()
    step = step_in_name(os.path.basename(location.rstrip("/")))
    if condition_of(names) is not Condition.NO_CHECKPOINT and (step is not None or _has_manifest(storage, "")):
        return [Folder(storage, "", step)]
    others = [name for name, size in sorted(names.items()) if size is None and step_in_name(name) is None]
    return [*folders_in(storage), *(Folder(storage, name) for name in others if _has_manifest(storage, name))]


def _has_manifest(storage: Storage, name: str) -> bool:
    try:
        names = storage.entries(name)
    except PermissionError:  # such as lost+found
        return False
    return MANIFEST in names and any(file == INDEX or file.endswith(".distcp") for file in names)


def _inspect(folder: Folder, buffer: Buffer) -> _Inspected:
    try:
        manifest = folder.manifest()
    except (DamagedCheckpointError, FileNotFoundError) as error:
        return _Inspected(folder, None, [Entry(MANIFEST, str(error).removeprefix(f"{MANIFEST} "))])
    return _Inspected(folder, manifest, damage_in(folder, manifest, buffer))


def _finding(damaged: _Inspected, found: list[_Inspected]) -> Finding:
    usable = next((entry.folder for entry in found if not entry.damage and entry.folder.step is not None), None)
    advice = "Put these files back from a copy, if you have one."
    if damaged is found[0] or (usable is not None and usable.age < damaged.folder.age):
        advice += f" Otherwise restore() will take {usable}." if usable and damaged.folder.name else ""
    step = damaged.manifest.step if damaged.manifest else damaged.folder.step
    summary = f"{damaged.folder} is damaged." + " Its tensors cannot be checked." * (damaged.manifest is None)
    return Finding("corruption", summary, step=step, entries=tuple(damaged.damage), advice=advice)


def _describe(manifest: Manifest) -> str:
    tensors = sum(item.dtype is not None for item in manifest.items)
    size = sum(file.size for file in manifest.files.values()) / 2**20
    return (
        f"step {manifest.step}, {count(tensors, 'tensor')}, {size:,.1f} MiB, from {count(manifest.world_size, 'rank')}"
    )
