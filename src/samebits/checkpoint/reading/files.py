"""Reads a file or a folder of files, whatever they are called."""

from __future__ import annotations

import collections
import gzip
import json
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any, cast

from ...model.errors import FormatError
from .dcp import DATA_SUFFIX, INDEX_CLASS, KIND, MANIFEST, file_inside, read_dcp
from .dcp_ranks import rank_of_index, read_ranks
from .pickles import DICT, Call
from .regions import Region, inflate, naming
from .safetensors import METADATA, SHARD_OFFSETS, is_safetensors, join_rank_files, read_safetensors
from .torch_files import ZIP_MAGIC, is_pickle, read_archive, read_pickles
from .values import Leaves, gather, joined, leaves_of

MAX_FILES = 100_000
_MAX_JSON_BYTES = 256 << 20
_HEAD_BYTES = 128
_SUFFIXES = re.compile(r"\.(pt|pth|ckpt|bin|pkl|safetensors|metadata)(\.gz)?$")
_NOT_IN_NAMES = re.compile(r"(^|(?<=/))pytorch_(?=model\.)|(\.(safetensors|bin)\.index)?\.[^./]*(\.gz)?$")
_JSON, _RANK_FILE = "JSON", "safetensors of DCP"


@dataclass(frozen=True)
class Checkpoint:
    path: str
    formats: tuple[str, ...]
    leaves: Leaves  # in a folder, a file of no known format is one Region
    skipped: tuple[str, ...] = ()  # what in a folder is no part of the state


@dataclass(frozen=True)
class _Content:
    format: str
    leaves: Leaves
    parts: set[str] = field(default_factory=set)  # the other files that it takes in


def read_checkpoint(path: str) -> Checkpoint:
    with naming(path):
        if os.path.isdir(path):
            return _read_folder(path)
        content = _read_file(path)
        if content is None or content.format == _JSON:
            raise FormatError(_why_not(path))
        return Checkpoint(path, (content.format,), content.leaves)


def _why_not(path: str) -> str:
    head = Region.of(path).read(0, _HEAD_BYTES)
    if not head:
        return "it is empty"
    if head.startswith(b"version https://git-lfs"):
        return "it is only a pointer of Git LFS; run git lfs pull"
    return "it is neither a record of samebits nor a checkpoint (torch.save, safetensors, or a folder such as DCP's)"


def _read_file(path: str, may_be_index: bool = True) -> _Content | None:
    """None if it is of no known format."""
    with naming(path):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FormatError("it is not a regular file")
        region = Region.of(path)
        head = region.read(0, _HEAD_BYTES)
        if head.startswith(b"\x1f\x8b\x08") and not is_safetensors(head):
            unpacked = gzip.GzipFile(fileobj=region.stream())
            head = unpacked.peek(_HEAD_BYTES)
            if head.startswith(ZIP_MAGIC) or is_safetensors(head) or is_pickle(head):
                (region,) = inflate([cast("IO[bytes]", unpacked)], region.size)
            else:
                return None
        if is_safetensors(head):
            leaves = read_safetensors(region)
            return _Content(_RANK_FILE if SHARD_OFFSETS in leaves else "safetensors", leaves)
        if head.startswith(ZIP_MAGIC):
            archived = read_archive(region)
            return None if archived is None else _Content("torch.save", archived)
        if is_pickle(head) and INDEX_CLASS in head[:_HEAD_BYTES]:
            return _Content("DCP", *read_dcp(region, os.path.dirname(path)))
        if is_pickle(head):
            return _Content("torch.save" if b"\x6c\xfc\x9c\x46" in head[:20] else "pickle", read_pickles(region))
        return _read_json(path, region) if may_be_index else None


def _read_json(path: str, region: Region) -> _Content | None:
    start = region.read(0, _HEAD_BYTES).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")
    if not start.startswith((b"{", b"[")) or region.size > _MAX_JSON_BYTES:
        return None
    try:
        document = json.loads(region.read(), object_pairs_hook=_as_parsed_dict)
    except ValueError:
        if path.endswith(".json"):
            raise
        return None  # a log, or JSON lines
    shards = dict(document.pairs()).get("weight_map") if isinstance(document, Call) else None
    if isinstance(shards, Call):
        return _read_shards(os.path.dirname(path), dict(shards.pairs()))
    return _Content(_JSON, leaves_of(document, region.size))


def _as_parsed_dict(pairs: list[tuple[str, Any]]) -> Call:
    return Call(DICT, entries=[part for pair in pairs for part in pair])


def _read_shards(folder: str, files: dict[str, str]) -> _Content:
    paths = [file_inside(folder, name) for name in dict.fromkeys(files.values())]
    shards = [_required(path, _read_file(path, may_be_index=False)) for path in paths]
    metadata = {name: value for shard in shards for name, value in shard.leaves.items() if name.startswith(METADATA)}
    leaves = gather(leaf for shard in shards for leaf in shard.leaves.items() if leaf[0] not in metadata)
    if missing := [name for name in files if name not in leaves]:
        raise FormatError(f"it is incomplete: no shard holds {missing[0]!a}")
    return _Content(f"sharded {shards[0].format.removesuffix(' of DCP')}", leaves | metadata, set(paths))


def _required(path: str, content: _Content | None) -> _Content:
    if content is None:
        raise FormatError(f"cannot read {path}: {_why_not(path)}")
    return content


def _read_folder(folder: str) -> Checkpoint:
    skipped: list[str] = []
    paths = list(_files_under(os.path.normpath(folder), skipped, {}))
    paths = [path for path in paths if not _is_our_manifest(path)]
    apart = {path for path in paths if rank_of_index(path) is not None or path.endswith(".metadata.tmp")}
    contents = _read_indices_of_ranks(sorted(apart), skipped)
    contents |= {path: _read_file(path) for path in paths if not path.endswith(DATA_SUFFIX) and path not in apart}
    taken = {part for content in contents.values() if content for part in content.parts}
    contents = {path: content for path, content in contents.items() if path not in taken}
    for path in (path for path in paths if path.endswith(DATA_SUFFIX) and path not in taken):
        if os.path.dirname(path) not in set(map(os.path.dirname, taken)):
            raise FormatError(f"it is incomplete: DCP writes .metadata last, and there is none beside {path}")
        skipped.append(path)  # from an earlier save with more ranks
    for path in filter(_SUFFIXES.search, filter(os.path.exists, contents)):
        if Region.of(path).read(0, 24) in (b"", b"version https://git-lfs.") or not path.endswith(".bin"):
            _required(path, contents[path])
    _join_rank_files(contents)
    formats = tuple(dict.fromkeys(content.format for content in contents.values() if content))
    if not set(formats) - {_JSON}:
        raise FormatError("the folder holds no checkpoint (torch.save, safetensors or DCP)")
    skipped = [os.path.relpath(path, folder) for path in skipped]
    return Checkpoint(folder, formats, gather(_named(folder, contents)), tuple(skipped))


def _read_indices_of_ranks(paths: list[str], skipped: list[str]) -> dict[str, _Content | None]:
    """As DCP does, we prefer the index of all ranks, and leave one that was never put in its place."""
    wholes: dict[str, dict[int, str]] = {}
    for path in paths:
        rank, whole = rank_of_index(path), os.path.join(os.path.dirname(path), ".metadata")
        if rank is None or os.path.exists(whole):
            skipped.append(path)
        else:
            wholes.setdefault(whole, {})[rank] = path
    contents: dict[str, _Content | None] = {}
    for whole, ranks in wholes.items():
        with naming(os.path.dirname(whole)):
            contents[whole] = _Content("DCP", *read_ranks(ranks))
    return contents


def _is_our_manifest(path: str) -> bool:
    """It says where the state lies, which is no part of the state."""
    is_named_so = os.path.basename(path) == MANIFEST and os.path.isfile(path)
    return is_named_so and KIND.encode() in Region.of(path).read(0, _HEAD_BYTES)


def _files_under(folder: str, skipped: list[str], seen: dict[str, None]) -> Iterator[str]:
    for name in sorted(os.listdir(folder)):
        path = os.path.normpath(os.path.join(folder, name))
        seen[path] = None
        if len(seen) > MAX_FILES:
            raise FormatError(f"it holds more than {MAX_FILES:,} files; give the folder of one checkpoint")
        if not os.path.isdir(path):
            yield path
        elif name.startswith("."):
            skipped.append(path)
        elif os.path.join(os.path.realpath(folder), "").startswith(os.path.join(os.path.realpath(path), "")):
            raise FormatError(f"the link {path} leads to a folder that contains it")
        else:
            yield from _files_under(path, skipped, seen)


def _join_rank_files(contents: dict[str, _Content | None]) -> None:
    by_folder = collections.defaultdict(list)
    for path, content in list(contents.items()):
        if content and content.format == _RANK_FILE:
            by_folder[os.path.dirname(path)].append(content.leaves)
            del contents[path]
    for folder, files in by_folder.items():
        name = os.path.join(folder, "model.safetensors")
        contents[name + ".ranks" * (name in contents)] = _Content(_RANK_FILE, join_rank_files(files))


def _named(folder: str, contents: dict[str, _Content | None]) -> Iterator[tuple[str, Any]]:
    """Values go by the name of their file without its ending, so that its format does not matter."""
    names = {path: os.path.relpath(path, folder) for path in contents}
    stems = {path: _NOT_IN_NAMES.sub("", name).strip("/").replace("/", ".") for path, name in names.items()}
    uses = collections.Counter(stems[path] for path, content in contents.items() if content)
    for path, content in contents.items():
        if content is None:
            yield names[path], Region.of(path)
        else:
            prefix = stems[path] if uses[stems[path]] == 1 else names[path]
            yield from ((joined(prefix, name), value) for name, value in content.leaves.items())
