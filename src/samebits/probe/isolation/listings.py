"""A script that searches its whole folder for checkpoints must not find those of earlier runs in the store."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ...intercept.listings import wrap_listing


def hide_store(store: str) -> None:
    store_name = os.path.basename(store)

    def listing(original: Callable[..., Any], path: Any = None) -> Any:
        is_named_so = isinstance(path, str | os.PathLike) and store_name in os.fsdecode(path)
        return original(os.path.join(store, "empty") if is_named_so and os.path.realpath(path) == store else path)

    for name in ("scandir", "listdir"):
        wrap_listing(name, listing)
