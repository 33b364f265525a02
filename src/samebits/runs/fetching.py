"""Tells from the program that writes a file whether it is a download. For Python, the probe tells."""

from __future__ import annotations

import os
from collections.abc import Collection

import psutil

_DOWNLOADERS = frozenset({"curl", "wget", "wget2", "aria2c"})
_COMPRESSORS = frozenset({"gzip", "bzip2", "xz", "zstd", "gunzip", "bunzip2", "unxz", "unzstd"})


class Fetching:
    def __init__(self) -> None:
        self._has_downloaded = False

    def is_fetching(self, thread: int, downloads: Collection[str]) -> bool:
        """Whether the thread's program downloads, or unpacks a download."""
        with open(f"/proc/{thread}/comm", errors="replace") as file:
            program = file.read().strip()
        if program in _DOWNLOADERS:
            self._has_downloaded = True
            return True
        if not self._has_downloaded or program not in ("tar", "unzip", *_COMPRESSORS):
            return False
        try:
            process = psutil.Process(thread)
            words, folder = process.cmdline()[1:], process.cwd()
        except psutil.Error:
            return False
        reads_download = any(os.path.realpath(os.path.join(folder, word)) in downloads for word in words)
        is_piped = os.readlink(f"/proc/{thread}/fd/0").startswith("pipe:")
        return (reads_download or is_piped) and _unpacks(program, words)


def _unpacks(program: str, words: list[str]) -> bool:
    short = "".join(word for word in words if word.startswith("-") and not word.startswith("--"))
    if program == "tar":
        return "--extract" in words or "x" in short or (bool(words) and words[0].isalpha() and "x" in words[0])
    return "un" in program or "--decompress" in words or "d" in short
