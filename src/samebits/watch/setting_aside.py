"""Takes the checkpoints that a restart must not find out of its reach."""

from __future__ import annotations

import contextlib
import os
import time
import zipfile
from collections.abc import Iterable
from pathlib import Path

from ..model.files import INCOMPLETE_MARKER
from .ledger import Ledger


def set_aside_cut_short(paths: Iterable[str], home: Path) -> list[str]:
    """Those of the files that are seen to lack their end. Returns where they are now."""
    broken = (path for path in paths if os.path.isfile(path) and _is_cut_short(path))
    return [moved for path in broken if (moved := _set_aside(path, home))]


def distrust(ledger: Ledger, trusted: int, home: Path) -> list[str]:
    """Take all that was stored after the step `trusted` out of a restart's reach. Returns where it is now."""
    latest = {save.path or save.step: save for save in ledger.saves}.values()
    bad = [save for save in latest if save.step > trusted or (save.step == trusted and not save.is_clean)]
    ledger.saves, places = [save for save in latest if save not in bad], []
    for save in (save for save in bad if save.path):
        if save.by == "memory":
            with contextlib.suppress(OSError):
                Path(save.path, INCOMPLETE_MARKER).touch()
        elif moved := _set_aside(save.path, home):
            places.append(moved)
        elif save.by == "checkpointer" and ("://" in save.path or os.path.exists(save.path)):
            ledger.distrusted.append(save.path)
            places.append(save.path)
    return places


def _is_cut_short(path: str) -> bool:
    """torch.save writes a zip file, whose directory comes last. Of other formats we cannot tell."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return b"PK\x03\x04".startswith(file.read(4)) and not zipfile.is_zipfile(file)
    return False


def _set_aside(path: str, home: Path) -> str | None:
    """Into the store, or beside it if that is on another file system. Nothing is ever deleted or replaced."""
    source = Path(path)
    if not (source.is_file() or source.is_dir()) or Path.cwd().is_relative_to(source) or home.is_relative_to(source):
        return None
    for parent in (home, source.parent / ".samebits-set-aside"):
        folder = parent / time.strftime("%Y%m%d-%H%M%S")
        names = (folder / (source.name + f".{number}" * bool(number)) for number in range(1 << 20))
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            return str(source.rename(next(name for name in names if not name.exists())))
    return None
