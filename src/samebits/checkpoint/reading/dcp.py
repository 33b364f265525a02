"""Folders of torch.distributed.checkpoint: a pickled index, and data files that are torch.save archives in a row."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Iterator
from typing import Any

from ...model.errors import FormatError
from .pickles import Call, parse_pickle, steps_for
from .rebuilding import dtype_of, shape_of
from .regions import Region, naming
from .safetensors import is_safetensors, read_safetensors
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
    saved = Index(index, folder)
    return gather(leaf for name in saved.names for leaf in saved.leaves(name)), saved.files


class Index:
    def __init__(self, index: Region, folder: str) -> None:
        metadata = parse_pickle(io.BytesIO(index.read()), steps_for(index)).fields()
        file_of = functools.cache(lambda name: Region.of(file_inside(folder, name)))
        self._safetensors = functools.cache(_safetensors_from)
        self._places: dict[tuple[str, tuple[int, ...] | None], Region] = {}
        for key, place in metadata["storage_data"].pairs():
            item, where = key.fields(), place.fields()
            if where.get("transform_descriptors"):
                raise FormatError("it was saved through an extension of DCP, such as compression; save it without")
            file = file_of(where["relative_path"] + "")
            offsets = None if item.get("offset") is None else shape_of(item["offset"])
            with naming(str(file.source)):
                self._places[item["fqn"] + "", offsets] = file.part(where["offset"], where["length"])
        self._items = {name + "": item for name, item in metadata["state_dict_metadata"].pairs()}
        self.names = [name for name in self._items if name != STRUCTURE]
        self.files = {str(place.source) for place in self._places.values()}

    def leaves(self, name: str) -> Iterator[tuple[str, Any]]:
        if (kind := self.kind(name)) is None:
            yield from ((joined(name, inner), value) for inner, value in _archive(self.bytes_of(name)).items())
        else:
            yield name, stored_in_pieces(name, *kind, list(self.pieces(name, kind[0])))

    def kind(self, name: str) -> tuple[str, tuple[int, ...]] | None:
        """The dtype and the shape, if it is a tensor."""
        if not self._items[name].name.endswith(".TensorStorageMetadata"):
            return None
        fields = self._items[name].fields()
        properties = fields["properties"]
        dtype = dtype_of(properties.state[0] if isinstance(properties.state, tuple) else properties.fields()["dtype"])
        return dtype, shape_of(fields["size"])

    def bytes_of(self, name: str) -> Region:
        return self._places[name, None]

    def pieces(self, name: str, dtype: str) -> Iterator[Piece]:
        for chunk in map(Call.fields, self._items[name].fields()["chunks"]):
            offsets = shape_of(chunk["offsets"])
            if all(box := box_at(offsets, shape_of(chunk["sizes"]))):
                yield Piece(box, functools.partial(self._layout, name, self._places[name, offsets], dtype, box))

    def _layout(self, name: str, place: Region, dtype: str, box: Box) -> Layout:
        is_archive = place.read(0, len(ZIP_MAGIC)) == ZIP_MAGIC
        tensors = None if is_archive else self._safetensors(place.source, place.start)
        tensor = _archive(place).get("") if tensors is None else tensors.get(name)
        with naming(str(place.source)):
            if not isinstance(tensor, StoredTensor) or (tensor.dtype, tensor.shape) != (dtype, tuple(map(len, box))):
                raise FormatError("it does not hold what .metadata says; the two may be from different saves")
        return tensor.pieces[0].layout()


def _safetensors_from(source: str | bytes, start: int) -> Leaves | None:
    """In the format SAFETENSORS, all tensors of a file have one place: where such a file begins within it."""
    with naming(str(source)):
        whole = Region.of(source)
        rest = whole.part(start, whole.size - start)
        return read_safetensors(rest) if is_safetensors(rest.read(0, 9)) else None


def _archive(place: Region) -> Leaves:
    with naming(str(place.source)):
        leaves = read_archive(place) if place.read(0, len(ZIP_MAGIC)) == ZIP_MAGIC else None
        if leaves is None:
            raise FormatError(f"it is damaged, or was not saved in DCP's default form: no archive at {place.start:,}")
    return leaves
