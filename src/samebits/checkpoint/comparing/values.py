"""Compares two values of the same name."""

from __future__ import annotations

import array
import dataclasses
import pathlib
import struct
from dataclasses import dataclass
from typing import Any

from ...model.findings import Entry
from ..reading.regions import Region
from ..reading.tensors import NoData, StoredTensor
from .bookkeeping import may_be_secret
from .distance import Distance, entry_for
from .elements import unequal_blocks

_SHOWN_CHARACTERS = 60
_FAR_ULPS = 1_000_000  # beyond this, two numbers speak for themselves


@dataclass(frozen=True)
class Undecided:
    """Why two values could not be compared."""

    reason: str


def compare(name: str, first: Any, second: Any) -> Entry | Undecided | None:
    """None if they are the same."""
    if isinstance(first, NoData) or isinstance(second, NoData):
        return Undecided("a tensor that was saved without its elements, as on the meta device")
    if isinstance(first, Region) or isinstance(second, Region):
        return None if _are_equal_files(first, second) else Undecided("a file of an unknown format, whose bytes differ")
    if isinstance(first, StoredTensor) and isinstance(second, StoredTensor):
        return _compare_tensors(name, first, second)
    if are_equal_values(first, second):
        return None
    if may_be_secret(name):
        return Entry(name, "other values, which are not shown")
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return _compare_lists(name, first, second)
    both = _both(first, second)
    if type(first) is type(second) is float:
        entry = entry_for(name, _between_floats([first], [second]), 1, "float64", both)
        return entry if (entry.ulps or 0) < _FAR_ULPS else dataclasses.replace(entry, summary=both)
    return Entry(name, both)


def _are_equal_files(first: Any, second: Any) -> bool:
    if not (isinstance(first, Region) and isinstance(second, Region) and first.size == second.size):
        return False
    return all(ours == theirs for ours, theirs in zip(first.blocks(), second.blocks(), strict=True))


def are_equal_values(first: Any, second: Any) -> bool:
    """Unlike ==, this tells 1 from 1.0 and True, and 0.0 from -0.0, and finds a NaN equal to itself."""
    return bool(_exact(first) == _exact(second))


def _exact(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_exact, value))
    if isinstance(value, float | complex):
        return type(value), struct.pack("<dd", value.real, value.imag)
    return type(value), value


def _both(first: Any, second: Any) -> str:
    """Long texts are shown from near their first difference."""
    texts = [_text(first), _text(second)]
    shared = next((place for place, pair in enumerate(zip(*texts, strict=False)) if pair[0] != pair[1]), None)
    start = min(map(len, texts)) if shared is None else shared
    start = start - _SHOWN_CHARACTERS // 2 if start > _SHOWN_CHARACTERS - 10 else 0
    end = start + _SHOWN_CHARACTERS
    return " against ".join("..." * (start > 0) + text[start:end] + "..." * (len(text) > end) for text in texts)


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"a list of {len(value):,} values" if len(value) > 8 else f"[{', '.join(map(_text, value))}]"
    if isinstance(value, pathlib.PurePath):
        return f"Path({str(value)!r})"
    return hex(value) if type(value) is int and value.bit_length() > 256 else repr(value)


def _compare_lists(name: str, first: tuple[Any, ...], second: tuple[Any, ...]) -> Entry:
    places = [place for place, pair in enumerate(zip(first, second, strict=True)) if not are_equal_values(*pair)]
    ours, theirs = [first[place] for place in places], [second[place] for place in places]
    are_floats = all(type(value) is float for value in ours + theirs)
    entry = entry_for(name, _between_floats(ours, theirs) if are_floats else Distance(len(places)), len(first), "float")
    return dataclasses.replace(entry, summary=f"{entry.summary}; at {places[0]}, {_both(ours[0], theirs[0])}")


def _between_floats(first: list[float], second: list[float]) -> Distance:
    from .arithmetic import distance_between

    return distance_between(array.array("d", first).tobytes(), array.array("d", second).tobytes(), "float64")


def _compare_tensors(name: str, first: StoredTensor, second: StoredTensor) -> Entry | Undecided | None:
    if first.shard != second.shard:
        held = " against ".join(tensor.shard or "the whole" for tensor in (first, second))
        return Undecided(f"torch.save kept one rank's shard of this DTensor: {held}")
    others = [f"dtype {first.dtype} against {second.dtype}"] * (first.dtype != second.dtype)
    others += [f"shape {list(first.shape)} against {list(second.shape)}"] * (first.shape != second.shape)
    if others:
        return Entry(name, ", ".join(others))
    distance, values = Distance(), ""
    storages: dict[str, set[Region]] = {"first": set(), "second": set()}
    for ours, theirs, our_storage, their_storage in unequal_blocks(first, second):
        from .arithmetic import distance_between, text_of

        distance += distance_between(ours, theirs, first.dtype)
        storages["first"].add(our_storage)
        storages["second"].add(their_storage)
        if first.elements == 1:
            values = f"{text_of(ours, first.dtype)} against {text_of(theirs, first.dtype)}"
    if not distance.elements:
        return None
    entry = entry_for(name, distance, first.elements, first.dtype, values)
    damaged = [side for side, regions in storages.items() if any(map(Region.fails_its_crc, regions))]
    remarks = "".join(f"; in the {side} it fails its CRC, so it changed after it was saved" for side in damaged)
    return dataclasses.replace(entry, summary=entry.summary + remarks)
