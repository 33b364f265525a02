"""Folders of torch.distributed.checkpoint: a pickled index, and data files that are torch.save archives in a row."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Iterator
from typing import Any

from ...model.errors import FormatError
from .pickles import Call, parse_pickle
from .rebuilding import dtype_of, shape_of
from .regions import Region, naming
from .tensors import Box, Layout, Piece, StoredTensor, box_at, stored_in_pieces
from .torch_files import ZIP_MAGIC, read_archive
from .values import Leaves, gather, joined

INDEX_CLASS = b"torch.distributed.checkpoint.metadata"
DATA_SUFFIX = ".distcp"
# What a Checkpointer adds to such a folder.
MANIFEST, KIND = "manifest.json", "samebits checkpoint"
OWN = "samebits"  # the keys under this one are not the user's
STRUCTURE = f"{OWN}.structure"


def file_inside(folder: str, name: str) -> str:
    """A file that an index names."""
    if os.path.isabs(name) or os.pardir in name.split(os.sep):
        raise FormatError(f"it points to {name!a}, which is outside its folder")
    path = os.path.normpath(os.path.join(folder, name))
    if not os.path.isfile(path):
        raise FormatError(f"it is incomplete: its file {name!a} is missing")
    return path


def read_dcp(index: Region, folder: str) -> tuple[Leaves, set[str]]:
    """The values, and the paths of the data files."""
    metadata = parse_pickle(io.BytesIO(index.read())).fields()
    file_of = functools.cache(lambda name: Region.of(file_inside(folder, name)))
    places: dict[tuple[str, tuple[int, ...] | None], Region] = {}
    for key, place in metadata["storage_data"].pairs():
        item, where = key.fields(), place.fields()
        if where.get("transform_descriptors"):
            raise FormatError("it was saved through an extension of DCP, such as compression; save it without")
        file = file_of(where["relative_path"] + "")
        offsets = None if item.get("offset") is None else shape_of(item["offset"])
        with naming(str(file.source)):
            places[item["fqn"] + "", offsets] = file.part(where["offset"], where["length"])
    items = [(name, item) for name, item in metadata["state_dict_metadata"].pairs() if name != STRUCTURE]
    leaves = gather(leaf for name, item in items for leaf in _item(name + "", item, places))
    return leaves, {str(place.source) for place in places.values()}


def _item(name: str, item: Call, places: dict[Any, Region]) -> Iterator[tuple[str, Any]]:
    if not item.name.endswith(".TensorStorageMetadata"):
        yield from ((joined(name, inner), value) for inner, value in _archive(places[name, None]).items())
        return
    fields, pieces = item.fields(), []
    properties = fields["properties"]
    dtype = dtype_of(properties.state[0] if isinstance(properties.state, tuple) else properties.fields()["dtype"])
    for chunk in map(Call.fields, fields["chunks"]):
        offsets = shape_of(chunk["offsets"])
        if all(box := box_at(offsets, shape_of(chunk["sizes"]))):
            pieces.append(Piece(box, functools.partial(_layout, places[name, offsets], dtype, box)))
    yield name, stored_in_pieces(name, dtype, shape_of(fields["size"]), pieces)


def _layout(place: Region, dtype: str, box: Box) -> Layout:
    tensor = _archive(place).get("")
    with naming(str(place.source)):
        if not isinstance(tensor, StoredTensor) or (tensor.dtype, tensor.shape) != (dtype, tuple(map(len, box))):
            raise FormatError("it does not hold what .metadata says; the two may be from different saves")
    return tensor.pieces[0].layout()


def _archive(place: Region) -> Leaves:
    with naming(str(place.source)):
        leaves = read_archive(place) if place.read(0, len(ZIP_MAGIC)) == ZIP_MAGIC else None
        if leaves is None:
            raise FormatError(f"it is damaged, or was not saved in DCP's default form: no archive at {place.start:,}")
    return leaves
