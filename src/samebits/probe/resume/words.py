"""Names objects, keys and changes as the user would."""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import Any

import torch

from ...fingerprints.definition import dtype_name
from ...model.resume import Part
from ...torch_private import local_part
from .holders import GlobalGenerator, Piece
from .values import fingerprint_of
from .walk import Found

BUCKETS = "DistributedDataParallel"
LOADER = "the loader"  # a root
BATCHES = "the DataLoader"
_GLOBAL = {"torch": "torch's", "torch.cuda": "CUDA's", "numpy": "NumPy's", "python": "Python's"}
_NUMBERS = (bool, int, float, type(None))


def for_holder(found: Found) -> str:
    holder = found.holder
    if isinstance(holder, GlobalGenerator):
        return f"{_GLOBAL[holder.name]} global generator"
    if isinstance(holder, types.FrameType):
        return "the script" if holder.f_code.co_name == "<module>" else f"{holder.f_code.co_name}()"
    if isinstance(holder, types.ModuleType):
        return f"the module {holder.__name__}"
    kind = type(holder).__name__
    if found.path[0] == LOADER:
        return f"the DataLoader's {found.label} ({kind})" if found.label else f"the {kind}"
    is_short = not found.in_library or found.label.count(".") <= 2
    return f"`{found.label}` ({kind})" if found.is_named and is_short else f"the {kind}"


def keys_of(piece: Piece, theirs: Any, weight_names: Mapping[int, str]) -> list[str]:
    if piece.part is not Part.OPTIMIZER:
        return [piece.key] if piece.key else []
    weight = weight_names.get(id(piece.weight), piece.key)
    differing = (key for key in {**theirs, **piece.value} if _differ(theirs.get(key), piece.value.get(key)))
    return [f"{weight}/{key}" for key in differing]


def for_change(piece: Piece, theirs: Any) -> str:
    """What the resumed run has in place of `theirs`, as a clause; nothing if that cannot be put briefly."""
    ours = local_part(piece.value)
    if piece.part is Part.OPTIMIZER and not ours:
        return "it is empty"
    pairs = [(ours.get(key), theirs[key]) for key in theirs] if piece.part is Part.OPTIMIZER else [(ours, theirs)]
    for here, there in ((local_part(here), there) for here, there in pairs if _differ(here, there)):
        if isinstance(here, torch.Tensor) and isinstance(there, torch.Tensor) and there.is_floating_point():
            for dtype in (torch.float16, torch.bfloat16, torch.float32):
                if not _differ(here, there.to(dtype).to(here.dtype)):
                    return f"the values are rounded to {dtype_name(dtype)}"
        here, there = (v.item() if isinstance(v, torch.Tensor) and v.numel() == 1 else v for v in (here, there))
        here, there = (float(v) if isinstance(v, float) else v for v in (here, there))  # NumPy's has a longer repr
        if isinstance(here, _NUMBERS) and piece.part is not Part.OPTIMIZER:
            return f"{piece.key} is {here!r}" + (f", not {there!r}" if isinstance(there, _NUMBERS) else "")
    return ""


def _differ(ours: object, theirs: object) -> bool:
    return fingerprint_of(ours) != fingerprint_of(theirs)
