"""What torch.save writes, as a zip archive or in its older form, and plain pickles."""

from __future__ import annotations

import io
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from ...model.errors import FormatError
from .allowed import refusal
from .pickles import parse_pickle, steps_for
from .regions import Region, inflate
from .tensors import Layout, StoredTensor, item_size, stored_whole
from .values import Leaves, leaves_of

ZIP_MAGIC = b"PK\x03\x04"
_OLDER_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_STORAGE_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


def is_pickle(head: bytes) -> bool:
    return head[:1] == pickle.PROTO and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


def read_archive(region: Region) -> Leaves | None:
    """None for a zip archive that is not torch's."""
    try:
        archive = zipfile.ZipFile(region.stream())
    except zipfile.BadZipFile:
        raise FormatError("it is cut off or damaged: the end of its zip archive is missing") from None
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries:
        return None
    names = [entry.filename.partition("/")[2] for entry in archive.infolist() if not entry.is_dir()]
    if len(set(names)) < len(names):  # of which only the last would be compared
        raise FormatError("its zip archive holds several checkpoints, or a member twice; unpack it first")
    if min(entry.header_offset for entry in entries.values()):  # zipfile would quietly read only the last
        raise FormatError("it is several archives in a row, like a data file of DCP; for that, give its folder")
    if "constants.pkl" in entries:
        raise refusal("TorchScript program")
    packed = {name: entry for name, entry in entries.items() if entry.compress_type != zipfile.ZIP_STORED}
    if any(entry.flag_bits & 1 for entry in entries.values()):
        raise FormatError("it is encrypted")
    if any(entry.compress_type != zipfile.ZIP_DEFLATED for entry in packed.values()):  # zipfile sets those no limit
        raise FormatError("its zip archive is damaged, or packed in a way that torch does not read")
    inflated = inflate(map(archive.open, packed.values()), region.packed_size) if packed else []
    unpacked = dict(zip(packed, inflated, strict=True))

    def member(name: str) -> Region:
        return unpacked.get(name) or _stored_member(region, entries[name])

    if "byteorder" in entries and member("byteorder").read(0, 9) != b"little":
        raise FormatError("it was saved on a big-endian machine; load and save it on this one first")
    description = member("data.pkl")
    if description.fails_its_crc():
        raise FormatError("it is damaged: the description of its contents fails its CRC")
    storages = _storages(lambda key, _: member(f"data/{key}"))
    value = parse_pickle(io.BytesIO(description.read()), steps_for(description), storages)
    return leaves_of(value, description.size)


def _stored_member(region: Region, entry: zipfile.ZipInfo) -> Region:
    magic, *lengths = _LOCAL_HEADER.unpack(region.read(entry.header_offset, _LOCAL_HEADER.size))
    if magic != ZIP_MAGIC:
        raise ValueError(f"no header before {entry.filename}")
    return region.part(entry.header_offset + _LOCAL_HEADER.size + sum(lengths), entry.file_size, entry.CRC)


def _storages(find: Callable[[str, int], Region]) -> Callable[[Any], StoredTensor]:
    """Each storage as a flat tensor. The device that it was saved from does not matter."""

    def storage(reference: Any) -> StoredTensor:
        if reference[0] == "module":
            raise refusal(reference[1].text)
        _, storage_class, key, _, elements, *view = reference
        if any(view):
            raise FormatError("it was saved by a torch before 0.4; load and save it with a later one first")
        name = storage_class.text.rpartition(".")[2].removesuffix("Storage")
        dtype = _STORAGE_DTYPES.get(name, name.lower())
        return stored_whole(dtype, [elements], Layout(find(key + "", int(elements) * item_size(dtype)), 0, (1,)))

    return storage


def read_pickles(region: Region) -> Leaves:
    stream, steps = region.stream(), steps_for(region)
    values = [parse_pickle(stream, steps)]
    if type(values[0]) is int and values[0] == _OLDER_MAGIC:
        return _read_older(region, stream.tell(), steps)
    while stream.tell() < region.size:
        values.append(parse_pickle(stream, steps))
    return leaves_of(values if len(values) > 1 else values[0], region.size)


def _read_older(region: Region, start: int, steps: Iterator[object]) -> Leaves:
    """The storages follow the pickle, which alone tells their sizes. So it is parsed twice."""
    stream, sizes, regions = region.stream(), {}, {}
    stream.seek(start)
    parse_pickle(stream, steps)  # the version of the format, which has never changed
    if not parse_pickle(stream, steps).named()["little_endian"]:
        raise FormatError("it was saved on a big-endian machine; load and save it on this one first")

    def measure(key: str, size: int) -> Region:
        sizes[key] = size
        return region

    start = stream.tell()
    parse_pickle(stream, steps, _storages(measure))
    keys = parse_pickle(stream, steps)
    position = end = stream.tell()
    for key in keys:
        regions[key + ""] = region.part(position + 8, sizes[key + ""])  # after its number of elements
        position += 8 + sizes[key]
    if position != region.size:
        raise ValueError("there are bytes after its last tensor")
    stream.seek(start)
    return leaves_of(parse_pickle(stream, steps, _storages(lambda key, _: regions[key])), end)
