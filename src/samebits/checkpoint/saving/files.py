"""A rank's data files, as stretches of its snapshot."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..buffers import extents_of
from ..stored.manifest import File, Place, data_files, gaps, of_bytes
from .snapshot import Contents


@dataclass
class Written:
    """Items go by their numbers in the snapshot."""

    files: dict[str, File] = field(default_factory=dict)
    places: dict[int, Place] = field(default_factory=dict)  # of the bytes that the fingerprint is of
    archives: dict[int, Place] = field(default_factory=dict)  # of the whole, as DCP reads it


def arrange(
    contents: Contents, share: Iterable[int], rank: int, whole_buffer: bool = False
) -> tuple[Written, dict[str, list[bytes | memoryview]]]:
    """Also the parts of each file. Tensors go in whole pages, so a few bytes of their neighbours may come along."""
    tensor_file, value_file = data_files(rank)
    image, written = contents.image, Written()
    sources = {number: contents.sources[number] for number in share}
    extents = extents_of(image.archives[source] for source in sources.values() if isinstance(source, int))
    extents = [(0, len(contents.view))] if whole_buffer else extents
    shifts, size = [], 0
    for start, end in extents:
        shifts.append(size - start)
        size += end - start
    values: list[bytes | memoryview] = []
    elements: list[Place] = []
    end_of_values = 0
    for number, source in sources.items():
        if isinstance(source, bytes):
            written.places[number] = written.archives[number] = Place(value_file, end_of_values, len(source))
            values.append(source)
            end_of_values += len(source)
        else:
            start, length = image.archives[source]
            shift = shifts[bisect.bisect(extents, start, key=lambda extent: extent[0]) - 1]
            elements.append(Place(tensor_file, image.starts[source], image.forms[source][2]))
            written.places[number] = Place(tensor_file, elements[-1].start + shift, elements[-1].size)
            written.archives[number] = Place(tensor_file, start + shift, length)
    parts: dict[str, list[bytes | memoryview]] = {}
    if extents:
        unwritten = gaps(tensor_file, len(contents.view), (Place("", start, end - start) for start, end in extents))
        frame = gaps(tensor_file, len(contents.view), [*elements, *unwritten])
        written.files[tensor_file] = File(size, of_bytes(*(contents.view[p.start : p.start + p.size] for p in frame)))
        parts[tensor_file] = [contents.view[start:end] for start, end in extents]
    if values:
        written.files[value_file] = File(end_of_values, of_bytes())
        parts[value_file] = values
    return written, parts
