"""A baseline as JSON, with a few lines for each tensor (docs/reference/testing.md)."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec

from ...model.errors import FormatError, UsageError
from ...model.files import replacing
from ...model.platforms import Platform
from ...model.records import Kind, Slot
from .snapshot import Moment, Snapshot, Taken

__tracebackhide__ = True

BASELINE_FORMAT = 1
MAX_BYTES = 16 << 20
_KIND = "samebits baseline"
_ABSENT = "-"
_CONFLICT = re.compile(rb"^(<{7}|>{7}) ", re.MULTILINE)
_REMEDY = "Restore it from version control, or store it anew: pytest --samebits-update"


class NewerBaselineError(FormatError):
    """Unlike a damaged file, this one must not be replaced."""


@dataclass
class _Tensor:
    type: str
    fingerprints: str  # one for each step
    samples: list[str] = field(default_factory=list)


@dataclass
class _Document:
    platform: Platform
    tensors: dict[str, _Tensor]


def encode(snapshot: Snapshot, test: str) -> bytes:
    tensors = {}
    for slot in dict.fromkeys(slot for moment in snapshot.moments for slot in moment):
        history = [moment.get(slot) for moment in snapshot.moments]
        fields: dict[str, object] = {
            "type": next(taken.type for taken in history if taken),
            "fingerprints": " ".join(f"{taken.fingerprint:016x}" if taken else _ABSENT for taken in history),
        }
        if any(samples := [" ".join(map(repr, taken.samples)) if taken else "" for taken in history]):
            fields["samples"] = samples
        tensors[slot.key] = fields
    head = {"kind": _KIND, "format": BASELINE_FORMAT, "test": test, "platform": asdict(snapshot.platform)}
    data = json.dumps({**head, "tensors": tensors}, indent=1).encode() + b"\n"
    if len(data) > MAX_BYTES:
        raise UsageError(
            f"This baseline would take more than {MAX_BYTES >> 20} MiB. Make fewer steps or check fewer values; "
            "for a long run, use samebits check --against RECORD."
        )
    return data


def read(path: Path, shown: str) -> Snapshot | None:
    """None if there is no such file. `shown` is its name in messages."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise FormatError(f"{shown} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise FormatError(f"{shown} is larger than {MAX_BYTES >> 20} MiB, which no baseline is. {_REMEDY}")
    try:
        document = json.loads(data)  # which allows for a byte order mark
        if not isinstance(document, dict) or document.get("kind") != _KIND or type(document.get("format")) is not int:
            raise ValueError("it is not a baseline")
        if document["format"] > BASELINE_FORMAT:
            raise NewerBaselineError(f"{shown} is of the newer format {document['format']}. Upgrade samebits.")
        return _snapshot(msgspec.convert(document, _Document))
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        what = "holds a merge conflict" if _CONFLICT.search(data) else f"is damaged ({str(error)[:200]})"
        raise FormatError(f"{shown} {what}. {_REMEDY}") from None


def _snapshot(document: _Document) -> Snapshot:
    moments: list[Moment] = []
    for key, tensor in document.tensors.items():
        kind, _, name = key.partition(":")
        slot, words = Slot(Kind(kind), name), tensor.fingerprints.split()
        moments = moments or [{} for _ in words]
        if not words or len(words) != len(moments) or len(tensor.samples) not in (0, len(words)):
            raise ValueError(f"{key} has another number of steps")
        for moment, word, samples in zip(moments, words, tensor.samples or [""] * len(words), strict=True):
            if word != _ABSENT:
                moment[slot] = Taken(int(word, 16), tensor.type, tuple(map(float, samples.split())))
    if not any(moments):
        raise ValueError("it holds no tensor")
    return Snapshot(document.platform, moments)


def write(path: Path, data: bytes, shown: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise UsageError(f"{shown} cannot be written: {error.strerror}.") from None
