"""Identifies the program that is running, without giving away its text or its arguments."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Mapping, Sequence

from ...intercept.callers import USER, kinds
from ...model.platforms import Program, import_path

_MAX_SOURCES = 1000
_MAX_SOURCE_BYTES = 4 << 20
_CONFIGURATIONS = (".py", ".yaml", ".yml", ".toml", ".json", ".gin", ".cfg", ".ini")
# Options whose values are secrets, or only say where results go.
_UNTELLING = re.compile(
    r"(token|key|secret|password|passwd|credentials?)$"
    r"|(^|[-_.])(pass|pwd|pin|auth|o|out|output|dir|folder|log|logdir|outdir|save|run[-_]?(name|id)|port|local.rank)$"
)


def identify(pins: Sequence[str]) -> Program:
    files = {import_path(name, file): file for name, file in loaded_files().items() if kinds[file] == USER}
    given = [value for _, value in _telling_options(sys.argv[1:]) if value.endswith(_CONFIGURATIONS)]
    files |= {f"configuration file {number}": file for number, file in enumerate(given, 1)}
    main = os.path.basename(loaded_files().get("__main__", ""))
    names = sorted(files, key=lambda name: (name != main, name))[:_MAX_SOURCES]
    sources = source_digests({name: files[name] for name in names})
    return Program(main, sources, arguments_digest(sys.argv[1:]), tuple(pins))


def source_digests(files: Mapping[str, str]) -> dict[str, str]:
    """Of those that can be read, under the same names."""
    digests = {}
    for name, path in files.items():
        with contextlib.suppress(OSError):
            if os.path.isfile(path) and os.path.getsize(path) <= _MAX_SOURCE_BYTES:
                with open(path, "rb") as file:
                    digests[name] = _digest(file.read().replace(b"\r\n", b"\n"), 2)
    return digests


def loaded_files() -> dict[str, str]:
    """By module. Asking a lazy module for an attribute would load it."""
    files = {}
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(AttributeError, TypeError):
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str) and os.path.isabs(file):
                files[name] = file
    return files


def arguments_digest(arguments: Sequence[str]) -> str:
    """One byte, which a secret cannot be recovered from. It misses one change in 256."""
    options = [(name, _without_folders(value)) for name, value in _telling_options(arguments)]
    return _digest(repr(options).encode(errors="replace"), 1)


def _telling_options(arguments: Sequence[str]) -> list[tuple[str, str]]:
    """Names and values, either of which may be empty."""
    options: list[tuple[str, str]] = []
    for word in arguments:
        if "=" in word or re.match(r"--?[A-Za-z]", word):
            options.append(word.partition("=")[::2])
        elif options and not options[-1][1]:
            options[-1] = options[-1][0], word
        else:
            options.append(("", word))
    return [(name, value) for name, value in options if not (value and _UNTELLING.search(name.lower()))]


def _without_folders(value: str) -> str:
    """`{out}` and another checkout change those."""
    if os.path.isfile(value):
        return os.path.basename(value)
    return "" if os.path.isdir(value) or os.path.isabs(value) or "://" in value else value


def _digest(data: bytes, size: int) -> str:
    return hashlib.sha256(data).digest()[:size].hex()
