"""Safetensors files: a JSON header, then the tensors' bytes."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from ...model.errors import FormatError
from .regions import Region
from .tensors import Layout, StoredTensor, box_at, item_size, natural_numbers, row_major, stored_in_pieces, stored_whole
from .values import Leaves, gather, joined

METADATA = "__metadata__"
SHARD_OFFSETS = f"{METADATA}.DCP_SHARDING_INFO"  # from DCP's HuggingFaceStorageWriter, which saves a file per rank
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}
_DTYPES = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _MAX_HEADER_BYTES


def read_safetensors(region: Region) -> Leaves:
    length = int.from_bytes(region.read(0, 8), "little")
    header = json.loads(region.part(8, length).read())
    data = region.part(8 + length, region.size - 8 - length)
    metadata = [(joined(METADATA, key), str(text)) for key, text in (header.pop(METADATA, None) or {}).items()]
    tensors = [(name, _tensor(data, entry)) for name, entry in header.items()]
    if sum(tensor.elements * item_size(tensor.dtype) for _, tensor in tensors) != data.size:
        raise ValueError("its tensors do not fill the file")
    return gather([*tensors, *metadata])


def _tensor(data: Region, entry: dict[str, Any]) -> StoredTensor:
    (start, end), code = entry["data_offsets"], entry["dtype"]
    dtype = _DTYPES.get(code) or re.sub(r"^[A-Z]+(?=\d)", lambda kind: _KINDS.get(kind[0], kind[0]), code).lower()
    shape = natural_numbers(entry["shape"])
    if math.prod(shape) * item_size(dtype) != end - start:
        raise ValueError("a tensor does not have the size of its shape")
    return stored_whole(dtype, shape, Layout(data.part(start, end - start), 0, row_major(shape)))


def join_rank_files(files: Iterable[Leaves]) -> Leaves:
    """Whole tensors from the files that have SHARD_OFFSETS."""
    shards: dict[str, dict[Any, StoredTensor]] = {}
    for leaves in files:
        places = json.loads(leaves[SHARD_OFFSETS])
        for name, tensor in leaves.items():
            if isinstance(tensor, StoredTensor):
                box = box_at(places[name]["saved_offsets"], tensor.shape)
                if shards.setdefault(name, {}).setdefault(box, tensor) is not tensor:
                    raise FormatError(f"two files hold the same shard of {name!a}")
    return {name: _joined(name, parts) for name, parts in shards.items()}


def _joined(name: str, shards: dict[Any, StoredTensor]) -> StoredTensor:
    (dtype,) = {tensor.dtype for tensor in shards.values()}
    shape = tuple(max(indices.stop for indices in ranges) for ranges in zip(*shards, strict=True))
    pieces = [dataclasses.replace(tensor.pieces[0], box=box) for box, tensor in shards.items()]
    return stored_in_pieces(name, dtype, shape, pieces)
