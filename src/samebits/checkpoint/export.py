"""`samebits.export_safetensors`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..model.errors import CheckpointError, DamagedCheckpointError, UsageError
from ..model.files import path_text
from ..model.installing import install_command
from ..model.wording import listed
from .buffers import Buffer
from .restoring.fetching import Fetcher, require_sizes
from .restoring.staging import stage, whole_box
from .stored.folders import Folder, folder_at


def export_safetensors(
    checkpoint: str | os.PathLike[str],
    file: str | os.PathLike[str],
    name: str = "model",
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> int:
    """Write the whole, verified tensors that were saved under `name` to a new file, and return their step.

    `checkpoint` is one checkpoint, or a directory whose newest is meant. One process does it, however many saved.
    """
    try:
        from safetensors import SafetensorError
        from safetensors.torch import save_file
    except ImportError:
        raise UsageError(f"exporting needs the safetensors package: {install_command('safetensors')}") from None
    checkpoint, file = path_text(checkpoint, "checkpoint"), os.path.expanduser(path_text(file, "file"))
    if os.path.lexists(file):
        raise UsageError(f"{file} exists already; remove it, or name another file")
    folder = folder_at(checkpoint, storage_options)
    try:
        step, tensors = _read(folder, name)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(f"{folder} is damaged: {error}. samebits verify lists the sound ones") from None
    unfinished = f"{file}.{os.getpid()}.partial"
    try:
        Path(unfinished).touch()
        usual_mode = os.stat(unfinished).st_mode  # safetensors lets only the owner read
        save_file(tensors, unfinished, {"format": "pt"})
        os.chmod(unfinished, usual_mode)
        os.rename(unfinished, file)
    except (SafetensorError, KeyError, OSError) as error:
        raise CheckpointError(f"cannot write {file}: {error}") from None
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(unfinished)
    return step


def _read(folder: Folder, name: str) -> tuple[int, dict[str, Any]]:
    manifest, prefix = folder.manifest(), f"{name}."
    require_sizes(folder, manifest)
    items = [item for item in manifest.items if item.key.startswith(prefix) and item.dtype and not item.ranks]
    if not items:
        raise UsageError(f"{folder} has no tensors under {name!r}; its names are {listed(manifest.names, 10)}")
    fetcher, tensors = Fetcher(folder, Buffer()), {}
    for item in items:
        (staged,), _ = stage(fetcher, manifest, [(item, whole_box(item))])
        if not staged.is_sound:
            raise DamagedCheckpointError(f"{item.key} has other bits than were saved")
        tensors[item.key.removeprefix(prefix)] = staged.tensor.clone()
    return manifest.step, tensors
