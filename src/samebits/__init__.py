"""Make a PyTorch training run give the same bits, and find out where it does not."""

from __future__ import annotations

import importlib

TYPE_CHECKING = False  # importing typing would cost every Python process that the probe enters

if TYPE_CHECKING:
    from .checkpoint.checkpointer import Checkpointer
    from .checkpoint.export import export_safetensors
    from .fingerprints.shards import Shard, combine_shards, fingerprint_shard
    from .fingerprints.values import Fingerprint, fingerprint
    from .model.errors import (
        AuditError,
        CheckpointError,
        CheckpointMismatchError,
        CheckpointWarning,
        DamagedCheckpointError,
        FormatError,
        NoDataError,
        ParallelError,
        ParallelWarning,
        PinWarning,
        SamebitsError,
        SamebitsWarning,
        ShardError,
        UnsupportedValueError,
        UsageError,
    )
    from .parallel.data_parallel import InvariantDataParallel
    from .pins.apply import Pinned, pin
    from .probe.marker import step

__version__ = "0.1.0"
__all__ = [
    "AuditError",
    "CheckpointError",
    "CheckpointMismatchError",
    "CheckpointWarning",
    "Checkpointer",
    "DamagedCheckpointError",
    "Fingerprint",
    "FormatError",
    "InvariantDataParallel",
    "NoDataError",
    "ParallelError",
    "ParallelWarning",
    "PinWarning",
    "Pinned",
    "SamebitsError",
    "SamebitsWarning",
    "Shard",
    "ShardError",
    "UnsupportedValueError",
    "UsageError",
    "combine_shards",
    "export_safetensors",
    "fingerprint",
    "fingerprint_shard",
    "pin",
    "step",
]

_HOMES = {
    "AuditError": ".model.errors",
    "CheckpointError": ".model.errors",
    "CheckpointMismatchError": ".model.errors",
    "CheckpointWarning": ".model.errors",
    "Checkpointer": ".checkpoint.checkpointer",
    "DamagedCheckpointError": ".model.errors",
    "Fingerprint": ".fingerprints.values",
    "FormatError": ".model.errors",
    "InvariantDataParallel": ".parallel.data_parallel",
    "NoDataError": ".model.errors",
    "ParallelError": ".model.errors",
    "ParallelWarning": ".model.errors",
    "PinWarning": ".model.errors",
    "Pinned": ".pins.apply",
    "SamebitsError": ".model.errors",
    "SamebitsWarning": ".model.errors",
    "Shard": ".fingerprints.shards",
    "ShardError": ".model.errors",
    "UnsupportedValueError": ".model.errors",
    "UsageError": ".model.errors",
    "combine_shards": ".fingerprints.shards",
    "export_safetensors": ".checkpoint.export",
    "fingerprint": ".fingerprints.values",
    "fingerprint_shard": ".fingerprints.shards",
    "pin": ".pins.apply",
    "step": ".probe.marker",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
