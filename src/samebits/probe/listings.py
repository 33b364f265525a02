"""A script that searches its whole folder for checkpoints must not find those of earlier runs in the store."""

from __future__ import annotations

import os
from typing import Any


class _Listing:
    """Stands in for os.listdir or os.scandir. Like them, it can be pickled, and is not bound when a class stores it."""

    def __init__(self, name: str, store: str) -> None:
        self.__name__ = self.__qualname__ = name
        self.__module__ = "os"
        self._list, self._store, self._store_name = getattr(os, name), store, os.path.basename(store)

    def __call__(self, path: Any = None) -> Any:
        is_named_so = isinstance(path, str | os.PathLike) and self._store_name in os.fsdecode(path)
        if is_named_so and os.path.realpath(path) == self._store:
            return self._list(os.path.join(self._store, "empty"))
        return self._list(path)

    def __reduce__(self) -> str:
        return self.__name__


def hide_store(store: str) -> None:
    for name in ("scandir", "listdir"):
        listing = _Listing(name, store)
        os.supports_fd.add(listing)
        setattr(os, name, listing)
