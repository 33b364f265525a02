""".metadata, through which stock DCP opens a checkpoint. samebits itself never reads it."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp

from ...torch_private.dcp import storage_info
from ..state.trees import paths_of
from ..stored.manifest import Item, Place

_DCP_VERSION = "1.0.0"


def encode_index(items: Sequence[Item], archives: Mapping[int, Place], structure: Mapping[str, Any]) -> bytes:
    """`archives` goes by the id of each piece."""
    described: dict[str, Any] = {}
    stored = {}
    for item in items:
        key = item.stored_key
        if item.dtype is None:
            described[key] = dcp.BytesStorageMetadata()
            indices = [dcp.MetadataIndex(key)]
        else:
            chunks = [dcp.ChunkStorageMetadata(torch.Size(p.offsets), torch.Size(p.shape)) for p in item.pieces]
            size = torch.Size(item.shape)
            if item.ranks:  # a tensor of its own, since the other boxes are elsewhere
                size = chunks[0].sizes
                chunks[0].offsets = torch.Size([0] * len(size))
            described[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(getattr(torch, item.dtype)), size, chunks)
            indices = [dcp.MetadataIndex(key, chunk.offsets, number) for number, chunk in enumerate(chunks)]
        for index, piece in zip(indices, item.pieces, strict=True):
            place = archives[id(piece)]
            stored[index] = storage_info(place.file, place.start, place.size)
    paths = paths_of(structure)
    metadata = dcp.Metadata(described, {key: paths.get(key, (key,)) for key in described}, stored)
    metadata.version = _DCP_VERSION
    return pickle.dumps(metadata, 4)
